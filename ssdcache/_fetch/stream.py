"""Fetching ahead when the cache is full, through temporary packs in a slice of the cap.

A temporary pack goes once it has been read. One that nobody is going to read would block the
slice, which shows as readers that find their samples missing. But so does each file that was given
up, so that many late samples are excused; otherwise giving up one pack would doom the next.
"""

import time
from collections import deque
from collections.abc import Sequence

from ssdcache._fetch.session import Session
from ssdcache._store import reclaim
from ssdcache._store.space import Use
from ssdcache._store.store import Place
from ssdcache._store.writer import File
from ssdcache._watch.board import LATE


class Stream:
    def __init__(self, session: Session, lanes: int) -> None:
        self._session, self._store, self._lanes = session, session.store, lanes
        self._unread: dict[int, deque[bytes]] = {}  # for each pack, oldest first
        self._sizes: dict[int, int] = {}
        self._share, self._share_until = 0, 0.0
        self._excused = 0
        self._pause, self._paused_until = 0.0, 0.0

    def append(self, files: Sequence[File]) -> list[Place | None]:
        if not self._sizes:
            self._excuse_all()
        places = self._store.append(files, Use.STREAM)
        for file, place in zip(files, places):
            if place:
                self._unread.setdefault(place[0], deque()).append(file.key)
                self._sizes[place[0]] = self._sizes.get(place[0], 0) + len(file.data) + 64
        self._excused += self._lanes * places.count(None)
        if any(places):
            self._pause = 0
        elif time.monotonic() > self._paused_until:  # what is fetched now is fetched in vain
            self._pause = min(2 * self._pause + 0.1, 60)
            self._paused_until = time.monotonic() + self._pause
            reclaim.sweep(self._store)
        return places

    def room(self) -> int:
        """Return how many files may be under way without any being fetched in vain."""
        if time.monotonic() < self._paused_until:
            return 0
        if not self._store.is_full:
            return 1 << 30
        if time.monotonic() > self._share_until:
            self._share_until = time.monotonic() + 1
            self._share = self._store.space.limit(Use.STREAM) * 3 // 4
            self._share //= self._lanes * max(1, len(self._store.runs.live()))
        while self._sizes and sum(self._sizes.values()) > self._share // 2 and self._is_spent():
            self._remove(next(iter(self._sizes)))
        free = self._share - sum(self._sizes.values())
        return max(free // self._session.typical_size, 0 if self._sizes else 1)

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
        return not keys or self._session.board.header[LATE] > self._excused

    def _excuse_all(self) -> None:
        self._excused = max(self._excused, self._session.board.header[LATE])

    def _remove(self, pack: int) -> None:
        self._store.remove_streamed(pack)
        self._excused += self._lanes * len(self._unread.pop(pack))
        del self._sizes[pack]
