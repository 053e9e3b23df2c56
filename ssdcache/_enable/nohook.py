"""Open files without the C extension: only Python's own file objects read from the cache."""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ssdcache._base.cluster import sharing_cluster
from ssdcache._enable import patches
from ssdcache._enable.job import Job, JobPlan
from ssdcache._enable.roots import Roots, Written

if TYPE_CHECKING:
    from ssdcache._enable.board import Place
    from ssdcache._enable.telling import Teller
    from ssdcache._runtime import Runtime

_open, _fstat = os.open, os.fstat


class _OpenCopy(NamedTuple):
    path: bytes
    size: int
    version: int
    inode: int


_copies: dict[int, _OpenCopy] = {}  # by descriptor, which may have been closed since


def install() -> None:
    def patch(fcntl: Any) -> None:
        for name in ("flock", "lockf", "fcntl"):
            patches.wrap(fcntl, name, _locking)

    patches.when_imported("fcntl", patch)
    patches.wrap(os, "lockf", _locking)


def _locking(real: Any) -> Any:
    def lock(file: Any, *arguments: Any) -> Any:
        _become_the_source(file.fileno() if hasattr(file, "fileno") else file)
        return real(file, *arguments)

    return lock


def _copy_at(descriptor: int) -> _OpenCopy | None:
    with contextlib.suppress(OSError, KeyError):
        if (copy := _copies[descriptor]).inode == _fstat(descriptor).st_ino:
            return copy
    _copies.pop(descriptor, None)
    return None


def _become_the_source(descriptor: int) -> None:
    """A copy of a file that has since been replaced stays, as the old file would."""
    if not (copy := _copy_at(descriptor)):
        return
    from ssdcache._source.base import holds_status

    with contextlib.suppress(OSError), io.FileIO(copy.path) as source:
        if holds_status(copy.version, _fstat(source.fileno())):
            source.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
            os.dup2(source.fileno(), descriptor, os.get_inheritable(descriptor))


class NoHook:
    """It has the methods of `hook.Hook`."""

    def __init__(self, plan: JobPlan, job: Job, roots: Roots, marks: Callable[[], Written]) -> None:
        self._plan, self._job = plan, job
        self._roots, self._marks, self._is_immutable = roots, marks, False
        self._teller: Teller | None = None

    def start(self, place: "Place", runtime: "Runtime | None") -> None:
        self._is_immutable = place.immutable
        if sharing_cluster():
            from ssdcache._enable.telling import Teller

            self._teller = Teller(self._plan, self._job, place)

    def stop(self) -> None:
        _copies.clear()

    def open(self, name: bytes, flags: int, mode: int, folder: int | None) -> int:
        try:
            return _open(name, flags, mode, dir_fd=folder)
        except OSError as error:
            return -(error.errno or 0)

    def fresh_copy(self, path: bytes) -> int:
        return -1

    def adopt_copy(self, descriptor: int, path: bytes, size: int, version: int) -> None:
        _copies[descriptor] = _OpenCopy(path, size, version, _fstat(descriptor).st_ino)

    def copy_of(self, descriptor: int) -> tuple[bytes, int] | None:
        copy = _copy_at(descriptor)
        return copy and (copy.path, copy.version)

    def copied(self) -> int:
        """A closed copy counts until its number is used again, which is soon."""
        return sum(copy.size for copy in list(_copies.values()))

    def will_change(self, path: bytes, is_in_place: bool) -> None:
        from ssdcache._source.base import version_of_status

        marks, name, status = self._marks(), self._roots.locate(os.fsdecode(path)), None
        names = [alias.rstrip("/") for alias in self._roots.aliases(name)] if name else []
        for alias in names:
            marks.add(alias)
        with contextlib.suppress(OSError):  # which marks it by any other name too
            marks.add_version(version_of_status(status := os.stat(path)))
        if self._teller:
            self._teller.will_change(names, status)
        for descriptor, copy in list(_copies.items()):
            if marks.has_version(copy.version) or os.fsdecode(copy.path) in marks:
                _become_the_source(descriptor)

    def set_loading(self, this_thread: bool, this_process: bool) -> None:
        pass

    def end_batch(self) -> None:
        for descriptor in () if self._is_immutable else list(_copies):
            _become_the_source(descriptor)

    def has_files(self) -> bool:
        return False

    def is_locked(self, path: bytes, version: int) -> bool:
        return False

    def begin_dry_run(self, spy: Callable[[str], str]) -> None:
        pass

    def count(self) -> int:
        return 0

    def start_the_filler(self) -> None:
        pass

    def keep_the_filler(self) -> None:
        if self._teller:
            self._teller.keep_the_filler()

    def begin_later_epoch(self) -> None:
        pass

    def settle(self) -> None:
        pass


#: It opens through the cache the version of a file that a status describes, if it can.
OpenVersion = Callable[[os.stat_result], BinaryIO | None]


class CachedFileIO(io.FileIO):
    """The source's own descriptor. It is read from the cache for as long as it has one version."""

    def __init__(self, name: Any, descriptor: int, open_version: OpenVersion) -> None:
        super().__init__(name, opener=lambda *_: descriptor)
        self._status, self._open_version = _fstat(descriptor), open_version
        self._cached: BinaryIO | None = None
        self._is_served, self._reading = stat.S_ISREG(self._status.st_mode), threading.Lock()

    def read(self, size: int | None = -1) -> bytes:
        data = self._from_cache(-1 if size is None else size)
        return super().read(-1 if size is None else size) if data is None else data

    def readall(self) -> bytes:
        return super().readall() if (data := self._from_cache(-1)) is None else data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        if (data := self._from_cache(len(target))) is None:
            return super().readinto(buffer) or 0
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._cached = None
        super().close()

    def _from_cache(self, size: int) -> bytes | None:
        position = self.tell()
        if not (self._is_served and self._reading.acquire(blocking=False)):
            return None
        try:
            then, now = self._status, _fstat(self.fileno())
            if (now.st_size, now.st_ctime_ns) == (then.st_size, then.st_ctime_ns):
                self._cached = self._cached or self._open_version(then)
                if self._cached:
                    self._cached.seek(position)
                    self.seek(position + len(data := self._cached.read(max(size, -1))))
                    return data
        except (OSError, ValueError):  # it has been replaced or deleted, but the descriptor has it
            pass
        finally:
            self._reading.release()
        self._is_served = False
        return None
