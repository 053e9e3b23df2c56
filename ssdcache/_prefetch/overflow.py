"""Prefetching when the cache is full, through temporary packs in a slice of the cap.

An overflow pack goes once each of its files has been read, or its reader has passed it or left. A
reader that is paused while others go on keeps half of the room at most.

A prefetch outside a pass tells nothing of its reader. If nobody is going to read it, it blocks the
slice, which shows as readers that find their samples missing. But so does each file that was given
up, so that many late samples are excused; otherwise giving up one pack would doom the next.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ssdcache._prefetch.feeds import AheadRequest, Feed
from ssdcache._run.state import RunState
from ssdcache._store.appender import Address
from ssdcache._store.entry import OVERFLOWED, Entry
from ssdcache._store.space import Use
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile, name_record, padded

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 60.0  # seconds, doubling, while nothing at all has room
_USABLE = 0.9  # of the slice; the rest is for the open pack's end, and for sizes guessed wrong
_REMOVED_REMEMBERED = 4096  # packs


@dataclass(slots=True)
class _OverflowPack:
    size: int = 0
    seen_unread: int = 0  #: when it last was, in ns since 1970
    #: The key and length of each file or part, with its request, in their order of coming.
    unread: dict[Feed, deque[tuple[bytes, int, AheadRequest]]] = field(default_factory=dict)


class Overflow:
    def __init__(self, store: Store, state: RunState, lanes: int) -> None:
        self._store, self._state, self._lanes = store, state, lanes
        self._packs: dict[int, _OverflowPack] = {}  # oldest first
        self._removed: dict[int, int] = {}  # with their `seen_unread`
        self._share_until = 0.0
        self._excused = 0
        self._pause, self._paused_until = 0.0, 0.0
        self.share = 0  #: the bytes of the slice that this lane may use
        self.used = 0
        self.is_failing = False

    def append(self, files: Sequence[NewFile]) -> list[Address | None]:
        if not self._packs:
            self._excuse_all()
        self._state.name_ahead(b"".join(name_record(key, 0, name) for key, name, _ in files))
        addresses = self._store.overflow.append(files)
        for file, address in zip(files, addresses):
            if address:
                self._packs.setdefault(address[0], _OverflowPack()).size += padded(
                    len(file.data) + 1
                )
                self.used += padded(len(file.data) + 1)
        self._excused += self._lanes * addresses.count(None)
        if any(addresses):
            self._pause = 0
        elif time.monotonic() > self._paused_until:  # what is fetched now is fetched in vain
            self._pause = min(2 * self._pause + _FIRST_PAUSE, _LONGEST_PAUSE)
            self._paused_until = time.monotonic() + self._pause
            self._store.reclaimer.sweep()
        return addresses

    def hold(self, key: bytes, entry: Entry, request: AheadRequest) -> None:
        """Keep a pack for a file in it that a reader is going to need."""
        if pack := self._packs.get(entry.pack):
            pack.unread.setdefault(request.feed, deque()).append((key, entry.length, request))

    def was_read_since(self, entry: Entry, time_ns: int) -> bool:
        """Tell whether a copy lay in a pack that was read after that time, and has gone."""
        is_read = entry.kind == OVERFLOWED and not entry.unread
        return is_read and self._removed.get(entry.pack, 0) > time_ns

    def tidy(self, is_short: bool) -> None:
        """Remove the packs that are spent. If room `is_short`, take some from idle readers."""
        now = time.monotonic()
        self.is_failing = now < self._paused_until
        if now > self._share_until:
            self._share_until = now + 1
            self.share = int(self._store.space.limit(Use.OVERFLOW) * _USABLE)
            runs = len(self._store.runs.live()) - self._store.has_peers  # less the node server's
            self.share //= self._lanes * max(1, runs)
        newest = next(reversed(self._packs), 0)
        for number, pack in list(self._packs.items()):
            for feed in list(pack.unread):
                self._strike_off(number, pack, feed)
            if not pack.unread and (is_short or number != newest):  # that one may take more
                self._remove(number)
        if is_short:
            self._take_from_the_paused()
            self._give_up_if_late()

    def close(self) -> None:
        for number in list(self._packs):
            self._remove(number)

    def _strike_off(self, number: int, pack: _OverflowPack, feed: Feed) -> None:
        files = pack.unread[feed]
        while files:
            key, length, request = files[0]
            entry = self._store.index.get(key)
            if entry.unread and entry.pack == number:
                if not feed.has_passed(request.step):
                    pack.seen_unread = time.time_ns()
                    return
                self._state.unread += 0 if feed.is_abandoned else length
            elif not feed.has_steps:
                self._excuse_all()
            files.popleft()
        del pack.unread[feed]

    def _take_from_the_paused(self) -> None:
        idle = [
            number
            for number, pack in self._packs.items()
            if all(feed.is_paused() for feed in pack.unread)
        ]
        while sum(self._packs[number].size for number in idle) > self.share // 2:
            for feed in self._packs[idle[-1]].unread:
                feed.take_again()
            self._remove(idle.pop())

    def _give_up_if_late(self) -> None:
        if self._state.late <= self._excused:
            return
        for pack in self._packs.values():
            if blind := [feed for feed in pack.unread if not feed.has_steps]:
                for feed in blind:
                    files = pack.unread.pop(feed)
                    feed.give_up(sum(length for _, length, _ in files))
                    self._excused += self._lanes * len(files)
                return

    def _excuse_all(self) -> None:
        self._excused = max(self._excused, self._state.late)

    def _remove(self, number: int) -> None:
        self._store.overflow.remove(number)
        pack = self._packs.pop(number)
        self.used -= pack.size
        self._removed[number] = pack.seen_unread
        if len(self._removed) > _REMOVED_REMEMBERED:
            del self._removed[next(iter(self._removed))]
