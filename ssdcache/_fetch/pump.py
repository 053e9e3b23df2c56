"""Getting many items at once, each from the store if it can be, else from the source.

Whoever asks the source for an item first puts a claim in its row, and others wait for that row.
A claim is void once its holder is gone, stopped or slow, so nobody depends on anybody.
"""

import os
import time
from collections import deque
from collections.abc import Generator, Iterable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from ssdcache._base.processes import is_working
from ssdcache._base.stall import Stall
from ssdcache._fetch import record
from ssdcache._fetch.item import Item, Kind, Reply, ask
from ssdcache._source.source import is_silence
from ssdcache._store.entry import ALONE, NOTHING, PART_SIZE, STREAMED, Entry
from ssdcache._watch.board import LATE, REPAIRS, REPLACED, SINCE, STARTED, UNCHECKED, Notice

if TYPE_CHECKING:
    from ssdcache._fetch.session import Session

_PATIENCE = 3.0  # seconds, before a request is made a second time
_PATIENCE_WITH_LISTINGS = 600.0
_DOUBT_AFTER = 1.0  # seconds without progress, before the source's health is in question
_LOOKUPS_AT_ONCE = 512
_GATHER = 0.003  # seconds; a step costs as much as several replies, so they are let pile up


def _is_outdated(item: Item, entry: Entry) -> bool:
    is_superseded = item.outdated.kind and item.outdated[:4] == entry[:4]
    return bool(is_superseded or (item.version and item.version != entry.version))


class Pump:
    """Driven by one thread. With `overflow` it works ahead of need: it loads and awaits nothing."""

    def __init__(
        self,
        session: "Session",
        *,
        memory: int = 1 << 40,
        since: int = 0,
        overflow: record.Overflow | None = None,
    ) -> None:
        self._session, self._store = session, session.store
        self._memory, self._since, self._overflow = memory, since, overflow
        self._ahead = overflow is not None
        self.todo: deque[Item] = deque()
        self.asked: dict[Item, Entry] = {}  #: with the copy that the cache had
        self._awaited: deque[Item] = deque()  # claimed by others
        self._repeated: set[Item] = set()
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._finished: list[Item] = []
        self._first_reads: dict[bytes, int] = {}
        self._working: dict[int, bool] = {}
        self._review_at = time.monotonic() + 0.25
        self._pid = os.getpid()

    def __len__(self) -> int:
        return len(self.todo) + len(self.asked) + len(self._awaited)

    def run(self, items: Iterable[Item] = ()) -> Generator[Item, None, None]:
        """Yield each item when it has its outcome. More may be added to `todo` meanwhile."""
        self.todo.extend(items)
        stall = self.stall()
        try:
            while self:
                yield from self.step(stall)
        finally:
            self.close()

    def stall(self) -> Stall:
        return Stall(self._session.settings, self._describe)

    def step(self, stall: Stall | None = None, most: int = 1 << 30) -> list[Item]:
        """Make some progress, with at most `most` new requests, and return the finished items."""
        began, was_waiting = time.monotonic_ns(), bool(self.asked or self._awaited)
        self._store.tend(now=self._store.index.is_outdated())
        self._review()
        room = min(most, self._room())
        replies = self._collect(wait=not (self.todo and room > 0))
        entries = record.write(self._session, replies, self._overflow)
        wanted = self._look_up(min(most, self._room() + len(replies)))
        if replies or wanted:
            with self._store.index.writing():
                entries = [self._index(reply, entry) for reply, entry in zip(replies, entries)]
                self._claim(wanted)
            self._store.indexed()
        if wanted and not self._ahead:
            self._session.board.header[LATE] += len(wanted)
        self._session.pool.tend()
        for reply, entry in zip(replies, entries):
            self._conclude(reply, entry)
        if stall and (self._finished or not self):
            stall.progress()
        elif stall:
            if stall.seconds > _DOUBT_AFTER:
                self._serve_without_the_source()
            stall.check()
        if self._first_reads:
            self._store.index.mark_read(self._first_reads)
            self._first_reads.clear()
        if was_waiting:
            self._session.clock.waited += time.monotonic_ns() - began
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        """Give up what is unfinished."""
        self._forget_outdated()
        for item in list(self.asked):
            self._give_up(item)
        self._session.pool.tend(settle=True)

    def _give_up(self, item: Item) -> None:
        item.done = True
        if self.asked.pop(item, None) is not None:
            with self._store.index.writing():
                entry, place = self._store.index.reserve(item.key)
                if entry.claimant == self._pid:
                    self._store.index.put(item.key, entry._replace(claimant=0, claimed=0), place)

    def _room(self) -> int:
        """Return how many more requests to queue: a second round for each thread, if it fits."""
        size = PART_SIZE if self.todo and self.todo[0].kind is Kind.PART else 0
        fitting = self._memory // max(size, self._session.typical_size)
        return min(2 * max(self._session.pool.width, 4), max(fitting, 1)) - len(self.asked)

    def _collect(self, wait: bool) -> list[Reply]:
        replies: dict[Item, Reply] = {}
        if wait and len(self.asked) + len(self._awaited) >= 32:
            time.sleep(_GATHER)
        starved = self._awaited or len(self.asked) > self._session.pool.width
        timeout = 0.002 if starved else 0.02
        try:
            while True:
                reply = self._replies.get(wait, timeout)
                wait = False
                if reply.item in self.asked:  # else it is the slower of two, or was given up
                    replies.setdefault(reply.item, reply)
        except Empty:
            pass
        self._session.note(replies.values())
        return list(replies.values())

    def _review(self) -> None:
        """See to the items that others have claimed, and repeat requests that seem to hang."""
        now = time.monotonic()
        if now > self._review_at:
            self._review_at = now + 0.25
            self._working.clear()
            self._forget_outdated()
            self.todo.extendleft(reversed(self._awaited))
            self._awaited.clear()
            for item, known in self.asked.items() if len(self.asked) <= 16 else ():
                if 0 < item.began < now - self._patience(item) and item not in self._repeated:
                    self._repeated.add(item)
                    self._session.pool.submit(ask, (self._session, item, known), self._replies)
        arrived = []
        while self._awaited and not self._store.index.get(self._awaited[0].key).claimant:
            arrived.append(self._awaited.popleft())
        self.todo.extendleft(reversed(arrived))

    def _forget_outdated(self) -> None:
        """Drop the copies whose successors are slow to come, or an outage could bring them back."""
        for item, known in self.asked.items():
            if known.kind and item.outdated.kind:
                self.asked[item] = NOTHING
                with self._store.index.writing():
                    now, place = self._store.index.reserve(item.key)
                    if now.kind and now.version == known.version:
                        self._session.board.row[REPLACED] += 1
                        claim = Entry(claimant=now.claimant, claimed=now.claimed)
                        self._store.index.put(item.key, claim, place)

    def _look_up(self, room: int) -> list[tuple[Item, Entry]]:
        """Finish the next items that the store has. Return those to ask for, with their rows."""
        wanted: list[tuple[Item, Entry]] = []
        since = max(self._since, self._session.board.header[SINCE])
        latest, loaded = time.time_ns() + 10**9, 0
        is_still_down = self._session.health.is_still_down
        if self.todo:
            self._store.index.refresh()
        for _ in range(min(len(self.todo), _LOOKUPS_AT_ONCE)):
            if len(wanted) >= room or loaded > self._memory:
                break
            item = self.todo.popleft()
            entry, place = self._store.index.find(item.key)
            listed = item.version and item.version == entry.version
            fresh = since <= entry.checked <= latest or listed or item.kind is Kind.PART
            if (entry.kind and fresh and self._take(item, entry, place)) or (
                entry.kind and is_still_down(item.location) and self._serve_unchecked(item, entry)
            ):
                loaded += 0 if item.data is None else entry.length
            elif entry.claimant and self._is_honoured(item, entry):
                if not self._ahead:
                    self._awaited.append(item)
            elif not (self._ahead and not entry.kind and entry.checked > item.tag):
                # Ahead of need, an item's tag is when it was asked for. If a reader has had it
                # straight from the source since then, it is no longer needed.
                usable = entry.kind and entry[:6] != item.bad[:6]
                if usable and not self._store.packs.exists(entry, item.name):
                    self._note_loss(item, entry)
                wanted.append((item, entry))
        return wanted

    def _claim(self, wanted: list[tuple[Item, Entry]]) -> None:
        index, now = self._store.index, int(time.time())
        for item, entry in wanted:
            current, place = index.reserve(item.key)
            if current.crc != entry.crc:  # someone was quicker
                self.todo.appendleft(item)
                continue
            known = entry if entry.kind and entry[:6] != item.bad[:6] else NOTHING
            if known.kind and _is_outdated(item, known):
                self._session.board.row[REPLACED] += 1
                known = NOTHING
            claimed = index.put(item.key, Entry(*known[:6], self._pid, now, known.kind), place)
            if claimed or not self._ahead:
                self.asked[item], item.began = known, 0.0
                item.place = place if claimed and not entry.kind else -1
                self._session.pool.submit(ask, (self._session, item, known), self._replies)

    def _index(self, reply: Reply, entry: Entry) -> Entry:
        del self.asked[reply.item]
        self._repeated.discard(reply.item)
        return record.index(self._session, reply, entry)

    def _conclude(self, reply: Reply, entry: Entry) -> None:
        item, error = reply.item, reply.error
        if error:
            is_down = is_silence(error) and self._session.health.is_still_down(item.location)
            if not (is_down and self._serve_unchecked(item, reply.known, error.strerror)):
                item.error = error
                self._finish(item, NOTHING)
        elif reply.data is None and reply.known.kind:
            if not self._take(item, entry if entry.kind else reply.known):
                self.todo.appendleft(item)
        else:
            item.missed = True
            item.data = None if self._ahead else reply.data
            self._finish(item, entry)

    def _take(self, item: Item, entry: Entry, place: int = -1) -> bool:
        """Finish an item with the store's copy, if that is sound."""
        if entry[:6] == item.bad[:6]:
            return False
        if self._ahead or entry.kind == ALONE:
            sound = self._store.packs.exists(entry, item.name)
        else:
            item.data = self._store.packs.read(entry, item.name)
            sound = item.data is not None
        if not sound:
            self._note_loss(item, entry)
            return False
        if entry.unread and not self._ahead:
            item.missed = entry.checked >= self._session.board.header[STARTED]
            self._first_reads[item.key] = place
        self._finish(item, entry)
        return True

    def _note_loss(self, item: Item, entry: Entry) -> None:
        item.bad = entry
        self._store.index.refresh()
        if entry.kind != STREAMED and self._store.index.get(item.key).pack == entry.pack:
            self._session.board.row[REPAIRS] += 1
            self._store.folder.damaged(f"its copy of {item} is missing or fails its checksum")

    def _finish(self, item: Item, entry: Entry) -> None:
        item.entry, item.done = entry, True
        self._finished.append(item)

    def _serve_unchecked(
        self, item: Item, entry: Entry, cause: str | None = "it does not answer"
    ) -> bool:
        if self._ahead or not entry.kind or _is_outdated(item, entry):
            return False
        if not self._take(item, entry):
            return False
        self._session.board.row[UNCHECKED] += 1
        self._session.board.warn(
            Notice.UNREACHABLE,
            f"Cannot reach the source to check {item}: {cause}. "
            "Serving cached copies, which may be out of date, until it answers again.",
        )
        return True

    def _serve_without_the_source(self) -> None:
        for item in [*self.asked, *self._awaited, *self.todo]:
            entry = self._store.index.get(item.key)
            is_down = entry.kind and self._session.health.is_down(item.location)
            if is_down and self._serve_unchecked(item, entry):
                self._give_up(item)
        self._awaited = deque(item for item in self._awaited if not item.done)
        self.todo = deque(item for item in self.todo if not item.done)

    def _patience(self, item: Item) -> float:
        if item.kind is Kind.LISTING:
            return _PATIENCE_WITH_LISTINGS
        return max(_PATIENCE * (4 if item.kind is Kind.PART else 1), 6 * self._session.latency)

    def _is_honoured(self, item: Item, entry: Entry) -> bool:
        if not 0 <= time.time() - entry.claimed < self._patience(item) + 1:
            return False
        if entry.claimant not in self._working:
            self._working[entry.claimant] = is_working(entry.claimant)
        return self._working[entry.claimant]

    def _describe(self) -> str:
        others = f" (and {len(self) - 1} more)" if len(self) > 1 else ""
        if begun := [item for item in self.asked if item.began]:
            return f"the source to send {min(begun, key=lambda item: item.began)}{others}"
        if self._awaited:
            holder = self._store.index.get(self._awaited[0].key).claimant
            return f"process {holder} to fetch {self._awaited[0]} from the source{others}"
        item = next(iter(self.asked or self.todo), None)
        return f"a turn, under max_in_flight, to ask the source for {item}{others}"
