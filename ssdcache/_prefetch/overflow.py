"""Prefetching when the cache is full, through temporary packs in a slice of the cap.

An overflow pack goes once it has been read. One that nobody is going to read would block the
slice, which shows as readers that find their samples missing. But so does each file that was given
up, so that many late samples are excused; otherwise giving up one pack would doom the next.
"""

import time
from collections import deque
from collections.abc import Sequence

from ssdcache._run.state import RunState
from ssdcache._store.appender import Address
from ssdcache._store.space import Use
from ssdcache._store.store import Store
from ssdcache._store.writer import File, padded

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 60.0  # seconds, doubling, while nothing at all has room
_USABLE = 0.75  # of the slice; the rest is the unused ends of packs


class Overflow:
    def __init__(self, store: Store, state: RunState, lanes: int) -> None:
        self._store, self._state, self._lanes = store, state, lanes
        self._unread: dict[int, deque[bytes]] = {}  # for each pack, oldest first
        self._sizes: dict[int, int] = {}
        self._share, self._share_until = 0, 0.0
        self._excused = 0
        self._pause, self._paused_until = 0.0, 0.0

    def append(self, files: Sequence[File]) -> list[Address | None]:
        if not self._sizes:
            self._excuse_all()
        addresses = self._store.overflow.append(files)
        for file, address in zip(files, addresses):
            if address:
                pack, _ = address
                self._unread.setdefault(pack, deque()).append(file.key)
                self._sizes[pack] = self._sizes.get(pack, 0) + padded(len(file.data) + 1)
        self._excused += self._lanes * addresses.count(None)
        if any(addresses):
            self._pause = 0
        elif time.monotonic() > self._paused_until:  # what is fetched now is fetched in vain
            self._pause = min(2 * self._pause + _FIRST_PAUSE, _LONGEST_PAUSE)
            self._paused_until = time.monotonic() + self._pause
            self._store.reclaimer.sweep()
        return addresses

    def room(self, typical_size: int) -> int:
        """Return how many files may be under way without any being fetched in vain."""
        if time.monotonic() < self._paused_until:
            return 0
        if not self._store.kept.is_full:
            return 1 << 30
        if time.monotonic() > self._share_until:
            self._share_until = time.monotonic() + 1
            self._share = int(self._store.space.limit(Use.OVERFLOW) * _USABLE)
            self._share //= self._lanes * max(1, len(self._store.runs.live()))
        while self._sizes and sum(self._sizes.values()) > self._share // 2 and self._is_spent():
            self._remove(next(iter(self._sizes)))
        free = self._share - sum(self._sizes.values())
        return max(free // typical_size, 0 if self._sizes else 1)

    def close(self) -> None:
        for pack in list(self._sizes):
            self._remove(pack)

    def _is_spent(self) -> bool:
        """Tell whether the oldest pack has been read, or passed over."""
        pack, keys = next(iter(self._unread.items()))
        before = len(keys)
        while keys and not (
            (entry := self._store.index.get(keys[0])).unread and entry.pack == pack
        ):
            keys.popleft()
        if len(keys) < before:
            self._excuse_all()
        return not keys or self._state.late > self._excused

    def _excuse_all(self) -> None:
        self._excused = max(self._excused, self._state.late)

    def _remove(self, pack: int) -> None:
        self._store.overflow.remove(pack)
        self._excused += self._lanes * len(self._unread.pop(pack))
        del self._sizes[pack]
