"""The archives on mounts that this process holds open."""

import contextlib
import os
import resource
import threading
from collections.abc import Callable

from ssdcache._source.base import Stat
from ssdcache._source.direct import go_direct, read_directly

_MOST_OPEN = 4096  # and at most a quarter of the descriptors
_LOCKS = 64


class OpenArchive:
    """It closes with its last user, so one thread may drop it while others read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # The page cache would read ahead into members that belong to other nodes.
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        go_direct(descriptor)

    def read(self, start: int, length: int) -> bytes:
        return read_directly(self.descriptor, start, length)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        with contextlib.suppress(OSError):
            close(self.descriptor)


class OpenArchives:
    def __init__(self) -> None:
        self._open: dict[tuple[bytes, Stat], OpenArchive] = {}
        self._most = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_OPEN))
        self._opening = [threading.Lock() for _ in range(_LOCKS)]

    def get(self, location: bytes, stat: Stat, open_it: Callable[[], OpenArchive]) -> OpenArchive:
        if found := self._open.get(key := (location, stat)):
            return found
        with self._opening[hash(key) % _LOCKS]:  # a hundred threads come to a new archive together
            if found := self._open.get(key):
                return found
            found = open_it()
            if len(self._open) >= self._most:
                with contextlib.suppress(KeyError):
                    self._open.popitem()  # under a shuffle, no choice is better than another
            self._open[key] = found
            return found

    def if_open(self, location: bytes, stat: Stat) -> OpenArchive | None:
        return self._open.get((location, stat))

    def drop(self, location: bytes, stat: Stat) -> None:
        self._open.pop((location, stat), None)

    def clear(self) -> None:
        self._open.clear()
