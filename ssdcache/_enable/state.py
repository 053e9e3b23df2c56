"""What is enabled in this process, and the decision whether a read goes through the cache."""

import contextlib
import functools
import json
import os
import stat
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from ssdcache._enable.job import Job, Plan
from ssdcache._enable.roots import Roots, Written

if TYPE_CHECKING:
    from ssdcache._cache import Cache

_MOST_OUTSIDE = 100_000
_SAVE_EVERY = 1.0  # seconds

current: "State | None" = None
#: Folders, as the script spells them, that are known to lie under no root.
outside: set[str] = set()
#: In the copy of the process that learns a dataset's files: gives the file to read for a path.
spy: Callable[[str], str] | None = None
#: This process does nothing but load samples, on any of its threads.
is_worker = False


class _Thread(threading.local):
    is_ours = False
    is_loading = False  #: it is making a batch for a torch loader
    drawing: Any = None  #: the iterator of the torch loader that is asking its sampler for indices


this_thread = _Thread()
_making = threading.RLock()


def _after_fork() -> None:
    global _making
    _making = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class unpatched:
    """Let this thread's opens through untouched. It is a class since each sample passes here."""

    def __enter__(self) -> None:
        self._before, this_thread.is_ours = this_thread.is_ours, True

    def __exit__(self, *error: object) -> None:
        this_thread.is_ours = self._before


def is_in_sample() -> bool:
    return is_worker or this_thread.is_loading


def locate(file: Any) -> str | None:
    """Return the absolute name of a path that the script gives, if it is under a root."""
    if current is None or this_thread.is_ours or not isinstance(file, (str, bytes, os.PathLike)):
        return None
    try:
        path = os.fsdecode(file)
        folder = path[: path.rfind("/") + 1]
        if folder in outside or "\0" in path:
            return None
        located = current.roots.locate(path)
    except (OSError, ValueError, TypeError):  # for the real call to raise
        return None
    if located is None:
        if len(outside) > _MOST_OUTSIDE:
            outside.clear()
        outside.add(folder)
        if is_in_sample() and not path.startswith((*sys.path[1:], "/proc/", "/sys/", "/dev/")):
            current.note_elsewhere(folder or ".")
    return None if threading.current_thread().name.startswith("ssdcache") else located


def note_written(file: Any) -> None:
    if current and current.job.is_usable and not spy and (path := locate(file)):
        current.note_written(path)


@functools.lru_cache(_MOST_OUTSIDE)
def _is_in_an_archive(folder: str) -> bool:
    """The cache takes an archive for a folder, but the script expects the system's error."""
    from ssdcache._source.archives.paths import may_enter_archive

    return bool(may_enter_archive(os.fsencode(f"{folder}/file"))) and not os.path.isdir(folder)


def _is_cached_version(cache: "Cache", path: str, status: os.stat_result) -> bool:
    from ssdcache._cache import runtime_of
    from ssdcache._source.base import holds_status

    runtime = runtime_of(cache)
    entry = runtime.reader.entry(*runtime.resolver.refs([os.fsencode(path)]))
    return not entry.version or holds_status(entry.version, status)


class State:
    def __init__(self, plan: Plan, job: Job, cache: "Cache | None", outer: "State | None") -> None:
        self.plan, self.job, self.roots = plan, job, Roots(plan.roots)
        self.roots.exclude(job.folder)
        self.lent = 0  #: reads that were ours, and not the script's
        self.is_finished = False
        self._outer = None if cache else outer
        self._cache: Cache | None = None
        self._written: Written | None = None
        self._has_failed = not job.is_usable
        self._is_immutable = False
        self._finish: Callable[[], None] = lambda: None
        self._told: set[str] = set()
        if cache:
            self._use(cache)
            self._own(cache, closes=False)

    @property
    def cache(self) -> "Cache | None":
        """The cache of this process or an ancestor, made on first need. None if that fails."""
        if self._cache is None and not self._has_failed:
            with _making, unpatched():
                try:
                    if self._cache is None:
                        self._use(self._find_cache())
                except (OSError, ValueError, ImportError) as error:
                    self._has_failed = True
                    self.job.say_once(f"This job runs uncached: {error}")
                    self.explain(f"The cache could not be opened: {error}")
        return self._cache

    def open(self, path: str, is_sample: bool = False) -> BinaryIO | None:
        """Open a located file through the cache, or return None to leave it to the source."""
        if not (cache := self.cache):
            return None
        with unpatched():
            try:
                if self._is_written(path) or _is_in_an_archive(path.rpartition("/")[0]):
                    return None
                if is_sample or is_in_sample() or self._is_immutable:
                    return cache.open(path)
                return self._open_if_unchanged(cache, path)
            except (OSError, ValueError):  # the source gives the error in its own words
                return None

    def wanted(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not self._is_written(path)]

    def note_written(self, path: str) -> None:
        with unpatched(), contextlib.suppress(OSError):
            for alias in {*self.roots.aliases(path), os.path.realpath(path)}:
                self._marks().add(alias.rstrip("/"))

    def note_elsewhere(self, folder: str) -> None:
        if "elsewhere" not in self._told:
            self._told.add("elsewhere")
            with unpatched():
                self.job.put("elsewhere", os.fsencode(f"A loader opened files in {folder}."))

    def explain(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            with unpatched():
                self.job.explain(reason)

    def finish(self) -> None:
        self.is_finished = True
        self._finish()

    def _marks(self) -> Written:
        if self._written is None:
            self._written = Written(f"{self.job.folder}/written")
        return self._written

    def _is_written(self, path: str) -> bool:
        marks = self._marks()
        if marks and any(alias in marks for alias in self.roots.aliases(path)):
            return self._explain_changes()
        return False

    def _open_if_unchanged(self, cache: "Cache", path: str) -> BinaryIO | None:
        """Ask the source, since another node, or a program not in Python, may have written.

        A loader's samples are spared this round trip.
        """
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except OSError:  # the cache knows what to do in an outage
            return cache.open(path)
        if not (stat.S_ISREG(status.st_mode) and status.st_size):  # an empty one may be a lock
            return None
        if status.st_ctime_ns < self.plan.began:
            file = cache.open(path)
            if _is_cached_version(cache, path, status):  # for a server whose clock is behind
                return file
            file.close()
        self.note_written(path)
        self._explain_changes()
        return None

    def _explain_changes(self) -> bool:
        self.explain("Files that changed during the job were read from the source.")
        return True

    def _find_cache(self) -> "Cache":
        import pickle

        import psutil

        from ssdcache._cache import Cache

        if self._outer and (inherited := self._outer.cache):
            return inherited
        for ancestor in psutil.Process().parents():
            if saved := self.job.get(f"cache-{ancestor.pid}"):
                return pickle.loads(saved)  # type: ignore[no-any-return]
        self._marks()
        self._own(cache := Cache(), closes=True)
        return cache

    def _use(self, cache: "Cache") -> None:
        from ssdcache._cache import handle_of

        settings = handle_of(cache).run.settings
        self.roots.exclude(settings.directory)
        self._cache, self._is_immutable = cache, settings.immutable

    def _own(self, cache: "Cache", closes: bool) -> None:
        """Offer the cache to descendants, and keep its counters saved in case we are killed."""
        import multiprocessing.util
        import pickle

        from ssdcache._enable.counts import Counts

        pid, name = os.getpid(), f"counts-{os.urandom(8).hex()}"
        counts, stopped, saving = Counts(cache), threading.Event(), threading.Lock()
        offered = self.job.get(f"cache-{pid}")
        self.job.put(f"cache-{pid}", pickle.dumps(cache))

        def save() -> None:
            with saving, unpatched():
                hits, *rest = counts.so_far()
                self.job.put(name, json.dumps([max(0, hits - self.lent), *rest]).encode())

        def keep_saving() -> None:
            while not stopped.wait(_SAVE_EVERY):
                save()

        def finish() -> None:
            if os.getpid() == pid and not stopped.is_set():
                stopped.set()
                save()
                self.job.put(f"cache-{pid}", offered or b"")
                if closes:
                    cache.close()

        self._finish = finish
        if multiprocessing.parent_process():  # which may end without running `atexit`
            multiprocessing.util.Finalize(None, finish, exitpriority=0)
        threading.Thread(target=keep_saving, name="ssdcache-counts", daemon=True).start()
