"""What is enabled in this process: the roots, the cache and the hook."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ssdcache import _native
from ssdcache._enable import filler
from ssdcache._enable.board import CLOCK_TICK, YOUNG_FOR, Board, Place
from ssdcache._enable.epochs import Epochs
from ssdcache._enable.job import Job, JobPlan
from ssdcache._enable.roots import Roots, Written
from ssdcache._enable.shared import digest

if TYPE_CHECKING:
    from ssdcache._cache import Cache
    from ssdcache._enable.hook import Hook
    from ssdcache._enable.nohook import NoHook
    from ssdcache._enable.walks import Walk
    from ssdcache._runtime import Runtime
    from ssdcache._store.answers import SavedAnswers

_MOST_OUTSIDE = 100_000
_SAVE_EVERY = 1.0  # seconds

current: "State | None" = None
#: Folders, as the script spells them, that are known to lie under no root.
outside: set[str] = set()
#: In the copy of the process that learns a dataset's files: gives the file to read for a path.
spy: Callable[[str], str] | None = None
suffixes_in_dry_run: set[str] = set()  #: of the files that it has opened
#: This process does nothing but load samples, on any of its threads.
is_worker = False
#: Gives a descriptor to each file that a sample has left open in memory.
give_descriptors: Callable[[], object] = _native.loops.give_descriptors if _native.IS_USED else bool


class _Thread(threading.local):
    is_ours = False
    is_loading = False  #: it is making a batch for a torch loader
    drawing: Any = None  #: the iterator of the torch loader that is asking its sampler for indices
    walk: "Walk | None" = None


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


def begin_dry_run(redirect: Callable[[str], str], in_c: Callable[[str], str]) -> None:
    global spy, is_worker
    assert current
    spy, is_worker = redirect, True
    current.hook.begin_dry_run(in_c)


def is_in_sample() -> bool:
    return is_worker or this_thread.is_loading


def set_loading(is_loading: bool) -> None:
    this_thread.is_loading = is_loading
    if current:
        current.hook.set_loading(is_loading, is_worker)
        if not is_loading:
            end_batch()
            current.report_misses()


def end_batch() -> None:
    """Replace the copies that this thread still has open, as also before a fork."""
    if current and not spy:
        with contextlib.suppress(OSError):
            give_descriptors()
        current.hook.end_batch()


os.register_at_fork(before=end_batch)


def locate(file: Any) -> str | None:
    """Return the absolute name of a path that the script gives, if it is under a root."""
    if current is None or this_thread.is_ours or not isinstance(file, (str, bytes, os.PathLike)):
        return None
    try:
        path = os.fsdecode(file)
        folder = path[: path.rfind("/") + 1]
        if folder in outside or "\0" in path:
            return None
        with unpatched():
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


def will_change(file: Any, is_in_place: bool) -> None:
    """Say that the script is about to write to a file, or else to rename or delete it."""
    if this_thread.walk and not this_thread.is_ours:
        this_thread.walk.interrupt()
    if current and current.job.is_usable and not spy and not this_thread.is_ours:
        with unpatched(), contextlib.suppress(OSError, ValueError, TypeError):
            give_descriptors()
            current.hook.will_change(os.fsencode(file), is_in_place)


class State:
    def __init__(
        self, plan: JobPlan, job: Job, cache: "Cache | None", outer: "State | None"
    ) -> None:
        self.plan, self.job, self.roots = plan, job, Roots(plan.roots)
        self.roots.exclude(job.folder)
        self.is_finished = False
        self.is_immutable = self._has_peers = False
        self.hook = self._new_hook()
        self.epochs = Epochs(self.hook.begin_later_epoch)
        self._outer = None if cache else outer
        self._cache: Cache | None = None
        self._hooked_run = 0
        self._written: Written | None = None
        self._has_failed = not job.is_usable
        self._finish: Callable[[], None] = lambda: None
        self._told: set[str] = set()
        self._answers: SavedAnswers | None = None
        self._misses_reported, self._report_at = 0, 0.0
        if cache:
            self._own(cache, closes=False)
            self._cache = cache

    def activate(self) -> None:
        """Make this the state that the hook serves, or have it follow the cache to a new run."""
        from ssdcache._base.settings import resolve_settings
        from ssdcache._store.folder import folder_path

        with self._or_uncached():
            runtime = self.runtime if self._cache else None
            if runtime:
                place = Place.of(runtime.run.settings)
            else:
                place = Place(*self.plan.place) if self.plan.place else Place.of(resolve_settings())
            self.roots.exclude(folder_path(place.directory))
            self._place = place
            self.is_immutable, self._hooked_run = place.immutable, runtime.run.id if runtime else 0
            if place.immutable:
                self.job.put("immutable", b"yes")
            if self.job.is_usable:
                # This goes first since it loads `mmap`, which the hook's start must find loaded.
                board = Board(self.job.folder, place)
                self._has_peers |= filler.name_the_cluster(self.job, board, self.roots)
                self.hook.start(place, runtime)
                self.hook.keep_the_filler()

    @property
    def cache(self) -> "Cache | None":
        """The cache of this process or an ancestor, made on first need. None if that fails."""
        if self._cache is None and not self._has_failed:
            with _making, self._or_uncached():
                if self._cache is None:
                    self._cache = self._find_cache()
                    if self is current:
                        self.activate()
        return self._cache

    @property
    def runtime(self) -> "Runtime":
        assert self._cache
        return self._cache.__ssdcache__.runtime

    def begin_pass(self, is_checked: bool) -> None:
        if self.cache:
            if self.runtime.run.id != self._hooked_run:
                self.activate()
            if not is_checked:
                self.runtime.begin_pass()

    def start_guessing(self) -> None:
        """Have the helper follow the samples' misses. It is started if need be."""
        from ssdcache._enable.budget import GuessBudget
        from ssdcache._guess.guesser import Guessing

        roots = tuple(map(os.fsencode, self.roots.real_names.values()))
        (board := Board(self.job.folder, self._place)).create()
        self.runtime.helper.send((b"", Guessing(GuessBudget(board), roots, self.roots.mounts)))

    def report_misses(self) -> None:
        """Now and then, while samples miss, see that a helper follows them."""
        if not self._cache or spy or self.is_finished or time.monotonic() < self._report_at:
            return
        from ssdcache._guess.evidence import FEWEST_MISSES

        run = self._cache.__ssdcache__.latest.state
        is_ours_to_tell = (run.is_unforeseen or not is_worker) and not run.closed
        news = run.misses.count + FEWEST_MISSES * run.wants_statuses
        if is_ours_to_tell and news >= self._misses_reported + FEWEST_MISSES:
            self._misses_reported = news
            self._report_at = time.monotonic() + _SAVE_EVERY
            with contextlib.suppress(OSError), unpatched():
                self.start_guessing()

    def answers(self) -> "SavedAnswers | None":
        """Return those of an immutable source, unless the job has changed it."""
        if not (self.is_immutable and self.cache) or self.is_finished or self._marks():
            return None
        with unpatched():
            from ssdcache._store.answers import SavedAnswers

            if self.runtime.state.since:  # it has been refreshed
                return None
            if not self._answers or self._answers.store is not self.runtime.store:
                edition = int(digest(self.plan.text()), 16)
                self._answers = SavedAnswers(self.runtime.store, self.roots.mounts, edition)
        return self._answers

    def note_a_change(self) -> None:
        if self.job.is_usable and not spy:
            self._marks().add_any()

    def wanted(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not self.is_written(path)]

    def may_be_written(self, version: int) -> bool:
        """As in _native/hook/copies.c."""
        from ssdcache._source.base import ctime_in

        marks, began = self._marks(), self.plan.began - CLOCK_TICK
        since = began if marks else max(began, time.time_ns() - YOUNG_FOR)
        is_recent = bool(marks or self._has_peers) and (
            not version or ctime_in(version, began) >= since
        )
        return is_recent or marks.has_version(version)

    def is_written(self, path: str) -> bool:
        marks = self._marks()
        is_written = bool(marks) and any(one in marks for one in self.roots.aliases(path))
        if is_written and not _native.IS_USED:  # the hook names each such file
            self.explain("Files that changed during the job were read from the source.")
        return is_written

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
        with unpatched():
            if self.hook.count() or self._cache:
                self.hook.settle()
            self.epochs.finish()
        self._finish()

    @contextlib.contextmanager
    def _or_uncached(self) -> Iterator[None]:
        with unpatched():
            try:
                yield
            except (OSError, ValueError, ImportError) as error:
                self._has_failed = True
                self.job.say_once(f"This job runs uncached: {error}")
                self.explain(f"The cache could not be opened: {error}")

    def _new_hook(self) -> "Hook | NoHook":
        if _native.IS_USED:
            from ssdcache._enable.hook import Hook

            return Hook(self.plan, self.job, self.roots)
        from ssdcache._enable.nohook import NoHook

        why = _native.WHY_MISSING or f"{_native.SWITCH} turns it off"
        lack = "The C extension would also cache and count what libraries read in C or map"
        self.job.put("no-hook", f"{lack}, but {why}.".encode())
        return NoHook(self.plan, self.job, self.roots, self._marks)

    def _marks(self) -> Written:
        if self._written is None:
            with unpatched():
                self._written = Written(self.job.folder)
        return self._written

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

    def _own(self, cache: "Cache", closes: bool) -> None:
        """Offer the cache to descendants, and keep its counters saved in case we are killed."""
        import multiprocessing.util
        import pickle

        from ssdcache._cache import handle_of
        from ssdcache._enable.counts import Counts
        from ssdcache._store.answers import end_the_edition

        if monitor := handle_of(cache).latest.monitor:
            for root in self.plan.roots:
                monitor.add_dataset(root)
        pid, name = os.getpid(), f"counts-{os.urandom(8).hex()}"
        counts, stopped, saving = Counts(cache), threading.Event(), threading.Lock()
        offered = self.job.get(f"cache-{pid}")
        self.job.put(f"cache-{pid}", pickle.dumps(cache))

        def save() -> None:
            with saving, unpatched():
                if self.is_immutable and self._marks() and "edition" not in self._told:
                    self._told.add("edition")
                    end_the_edition(handle_of(cache).latest.store)
                self.job.put(name, json.dumps(counts.so_far()).encode())
                if (reason := counts.why_alone()) is not None:
                    self.job.put(f"peers-{name}", json.dumps(reason).encode())

        def keep_saving() -> None:
            while not stopped.wait(_SAVE_EVERY):
                save()
                self.hook.keep_the_filler()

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
