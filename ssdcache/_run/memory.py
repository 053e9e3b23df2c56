"""The memory that a run's trainer, workers and helper share.

It is an anonymous file, so a full or wiped disk cannot harm it and a kill cannot leak it. Forked
processes inherit it; others open it through the trainer's /proc entry.
"""

import contextlib
import fcntl
import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Iterator

from ssdcache._base import libc

_KILOBYTES = {"state": 1, "notices": 15, "epochs": 16, "counters": 256, "passes": 1}
_KILOBYTES |= {"misses": 32, "ahead": 4096}
_LOCK_TRIES, _LOCK_PAUSE = 100, 0.0002  # it is held for microseconds, unless its holder is stuck


def offset_of(region: str) -> int:
    return sum(list(_KILOBYTES.values())[: list(_KILOBYTES).index(region)]) << 10


class RunMemory:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        rest = memoryview(mmap.mmap(descriptor, 0))
        self.regions: dict[str, memoryview] = {}
        for name, size in _KILOBYTES.items():
            self.regions[name], rest = rest[: size << 10], rest[size << 10 :]
        self._mutex = threading.Lock()

    @classmethod
    def create(cls, run: int) -> "RunMemory":
        descriptor = libc.anonymous_file(f"ssdcache-{run:x}")
        size, limit = sum(_KILOBYTES.values()) << 10, resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        least = size - (_KILOBYTES["ahead"] - 1 << 10)  # the last region can be shorter
        os.ftruncate(descriptor, max(limit, least) if 0 <= limit < size else size)
        return cls(descriptor)

    @classmethod
    def find(cls, run: int, pid: int, descriptor: int) -> "RunMemory | None":
        path = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(f"/memfd:ssdcache-{run:x} "):
                return cls(os.open(path, os.O_RDWR))
        return None

    def inherited(self) -> "RunMemory":
        """Make it usable in a forked child, where a thread that is gone may hold the mutex."""
        self._mutex = threading.Lock()
        return self

    def take_number(self, count: int) -> int:
        """Return a number below `count` that no other live process has, or 0 if none is left."""
        return next((n for n in range(count) if libc.set_lock(self.descriptor, 1 + n)), 0)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes, unless one is stuck: no byte that is read is at stake."""
        with self._mutex:
            for _ in range(_LOCK_TRIES):
                if libc.set_lock(self.descriptor, 0):
                    break
                time.sleep(_LOCK_PAUSE)
            try:
                yield
            finally:
                libc.set_lock(self.descriptor, 0, fcntl.F_UNLCK)
