"""A run's state: since when a check counts, and whether the run is still going."""

import time
from typing import Any, NamedTuple

from ssdcache._base.prolog import PrologCheck
from ssdcache._base.settings import Settings
from ssdcache._order.schedule import has_dealt_by_home
from ssdcache._run.memory import RunMemory
from ssdcache._run.misses import MissRing
from ssdcache._store.entry import Entry

_CLOCK_SLACK = 10**9  # ns. A check from further in the future means that the clock was set back


class Run(NamedTuple):
    """How any process finds a run. Pickles hold these fields, in this order."""

    id: int
    trainer: int  #: the pid that began it, and ends it
    memory: int  #: the descriptor of its RunMemory in that process
    settings: Settings


class Freshness(NamedTuple):
    """The rule by which a copy is served without asking the source."""

    since: int
    until: int
    prolog: PrologCheck | None = None

    def covers(self, checked: Any) -> Any:
        """Tell whether a check at some time counts, or do so for each time in an array."""
        return (self.since <= checked) & (checked <= self.until)

    def holds(
        self, entry: Entry, version: int = 0, file: bytes = b"", is_pinned: bool = False
    ) -> bool:
        """`version` is what a listing of this run gave for the file, or the only one that will do.

        Without one, a check by the job's prolog counts too. That takes the `file`'s location.
        """
        if is_pinned and version:
            return version == entry.version
        if self.covers(entry.checked) or 0 < version == entry.version:
            return True
        if version or not self.prolog:
            return False
        since, folders = self.prolog
        return self._replace(since=since).covers(entry.checked) and file.startswith(folders)


class _Word:
    """An integer in the run's memory."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __get__(self, state: "RunState", owner: type) -> int:
        return state.words[self._number]

    def __set__(self, state: "RunState", value: int) -> None:
        state.words[self._number] = value


class RunState:
    started = _Word(0)  #: in ns since 1970
    since = _Word(1)  #: checks from this time on count. 0 trusts them all, for an immutable source
    closed = _Word(2)
    helper = _Word(3)  #: its pid
    late = _Word(4)  #: roughly how many files were not ready when a reader needed them
    unread = _Word(5)  #: roughly how many bytes passed through overflow packs without being read
    listed = _Word(6)  #: the `since` under which a listing last gave the versions of files
    changed = _Word(7)  #: when a pass's check last found a change
    _named = _Word(8)  # how many bytes of names have gone through the ring
    pass_began = _Word(9)  #: when the latest did
    _by_home = _Word(10)
    wants_statuses = _Word(11)  #: a sample has asked the source for a file's `stat`
    is_unforeseen = _Word(12)  #: the latest pass is known to read files that it does not announce

    def __init__(self, memory: RunMemory, prolog: PrologCheck | None = None) -> None:
        self.words, self._prolog = memory.regions["state"].cast("q"), prolog
        self._memory, self._ring = memory, memory.regions["ahead"]
        self.misses = MissRing(memory)

    def freshness(self) -> Freshness:
        since = self.since
        was_refreshed = since > self.started
        return Freshness(
            since, time.time_ns() + _CLOCK_SLACK, None if was_refreshed else self._prolog
        )

    def reads_by_home(self) -> bool:
        """Tell whether any process of the run follows an order that keeps samples on one node."""
        if has_dealt_by_home():
            self._by_home = True
        return bool(self._by_home)

    def name_ahead(self, records: bytes) -> None:
        """Remember the latest names of files in overflow packs, which have no list of their own."""
        size = len(self._ring)
        records = records[-size:]
        with self._memory.locked():
            start = self._named % size
            head, rest = records[: size - start], records[size - start :]
            self._ring[start : start + len(head)], self._ring[: len(rest)] = head, rest
            self._named += len(records)

    def names_ahead(self) -> bytes:
        """Return those records. The first may be cut short."""
        turns, end = divmod(self._named, len(self._ring))
        return b"".join((self._ring[end:] if turns else b"", self._ring[:end]))

    def is_first_use(self, entry: Entry) -> bool:
        """Tell whether this run prefetched an entry that nobody has read yet, which is a miss."""
        return bool(entry.unread and self.are_first_uses(entry.unread, entry.checked))

    def are_first_uses(self, unread: Any, checked: Any) -> Any:
        """Of an immutable source, a peer's copy may have had its last check before this run."""
        has_our_mark = (unread == self.peer_mark()) & (not self.since)
        return (unread != 0) & ((checked >= self.started) | has_our_mark)

    def peer_mark(self) -> int:
        """Return the `unread` of what this run prefetches from peers, which few other runs have."""
        return 2 + self.started % 254
