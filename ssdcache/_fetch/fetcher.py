"""Getting many requests at once, each from the store if it can be, else from the source.

Whoever asks the source for something first puts a claim in its row, and others wait for that row.
A claim is void once its holder is gone, stopped or slow, so nobody depends on anybody.
docs/design.md has the states of a request.
"""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ssdcache._base.location import is_url
from ssdcache._base.processes import is_working
from ssdcache._fetch import patience
from ssdcache._fetch.bulk import Bulk, Lot
from ssdcache._fetch.commit import Append, Committer
from ssdcache._fetch.downloads import Downloads
from ssdcache._fetch.inbox import NativeInbox
from ssdcache._fetch.parts import Parts
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._run.counters import REPAIRS, REPLACED, Counters
from ssdcache._run.state import Freshness, RunState
from ssdcache._store.entry import NOTHING, OVERFLOWED, PACKED, PART_SIZE, Entry
from ssdcache._store.store import Store
from ssdcache._store.upgrade import drop_doubtful_parts

UNLIMITED = 1 << 40

_MOST_STRAGGLERS = 16  # if more are late, the source is slow, and repeating them would not help
_REVIEW_EVERY, _RENEW_EVERY = 0.25, 1.0
# A step costs as much as several replies, so with many under way they are let pile up.
_GATHER_FOR, _GATHER_FOR_IN_BULK, _GATHER_FROM = 0.003, 0.02, 32
_ROUNDS, _ROUNDS_IN_BULK = 2, 4  # that are under way, so the threads stay busy during a step
_POLL, _POLL_IF_STARVED = 0.02, 0.002  # the second, while we wait for claims or for threads
_LOOKUPS_AT_ONCE = 512
_MEMORY_FOR_PARTS = 128 << 20
_FEWEST_THREADS = 4  # what to queue for, before the throttle has granted any


class FetchContext(NamedTuple):
    """What the fetchers of one process work with."""

    store: Store
    downloads: Downloads
    state: RunState
    counters: Counters


def _is_fresh(request: Request, entry: Entry, freshness: Freshness) -> bool:
    if request.kind is Kind.PART:  # its key names its version
        return True
    ref = request.ref
    file = ref.location if request.kind is Kind.FILE else b""
    holds = freshness.holds(entry, ref.version, file, ref.size > 0)
    return holds and entry.checked >= request.since


class Fetcher(ABC):
    """Driven by one thread, which adds to `todo` or to `lots` and calls `step`."""

    def __init__(self, context: FetchContext, memory: int, overflow: Append | None = None) -> None:
        """`memory` bounds the bytes that are on their way."""
        self._store, self._downloads, self._state, self._counters = context
        self._memory = memory
        self._committer = Committer(self._store, self._counters, overflow)
        self.todo: deque[Request] = deque()
        self.lots: deque[Lot] = deque()  #: they come after `todo`
        self.asked: dict[Request, Entry] = {}  #: with the copy that the cache had
        self._awaited: deque[Request] = deque()  # claimed by others
        self._parts = Parts(self.todo, self._give_up, self._store)
        self._repeated: set[Request] = set()
        self._inbox = inbox = self._downloads.inbox()
        self._bulk = None
        if isinstance(inbox, NativeInbox):
            self._bulk = Bulk(self._store, self._downloads, self._counters, inbox, self.asked)
        self._finished: list[Request] = []
        self._working: dict[int, bool] = {}  # by claimant, until the next review
        self._review_at = time.monotonic() + _REVIEW_EVERY
        self._renew_at = time.monotonic() + _RENEW_EVERY
        self._pid = os.getpid()

    def __len__(self) -> int:
        return self.queued + self.under_way + len(self._awaited)

    @property
    def queued(self) -> int:
        return len(self.todo) + sum(len(lot.refs) - lot.taken for lot in self.lots)

    @property
    def under_way(self) -> int:
        return len(self.asked) + len(self._bulk or ())

    def step(self, most: int = UNLIMITED) -> list[Request]:
        """Commit a batch of replies and send at most `most` new requests. Return the finished."""
        store = self._store
        store.refresh(now=store.index.is_outdated())
        self._review()
        replies = self._collect(wait=not ((self.todo or self.lots) and min(most, self._room()) > 0))
        entries = self._committer.write(replies)
        wanted = self._look_up(self._open_lots(min(most, self._room() + len(replies))))
        if replies or wanted:
            with store.index.writing():
                for reply in replies:
                    self.asked.pop(reply.request, None)
                    self._repeated.discard(reply.request)
                entries = self._committer.index(replies, entries)
                self._claim(wanted)
            store.kept.indexed()
        self._downloads.pool.adjust()
        self._conclude_all(replies, entries)
        finished, self._finished = self._finished, []
        return finished

    def next_size(self) -> int:
        """Guess how many bytes the next request will bring."""
        is_part = self.todo and self.todo[0].kind is Kind.PART
        return PART_SIZE if is_part else self._downloads.typical_size

    def close(self) -> None:
        """Give up what is unfinished."""
        if self._bulk:
            self._bulk.hand_over_all()
        self._forget_outdated()
        for request in list(self.asked):
            self._give_up(request)
        self._inbox.close()
        self._downloads.pool.adjust(settle=True)

    @abstractmethod
    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        """Take from a stored copy what the caller needs of it. Return False if it is damaged."""

    @abstractmethod
    def _is_needed(self, request: Request, entry: Entry) -> bool:
        """Tell whether to go on with a request that has no fresh copy, or else dispose of it."""

    @abstractmethod
    def _on_claimed(self, request: Request) -> None:
        """Dispose of a request that someone else is fetching."""

    @abstractmethod
    def _on_asking(self, request: Request, is_claimed: bool) -> bool:
        """Tell whether to ask the source, given whether the index had room for our claim."""

    def _reserve_room(self, request: Request, entry: Entry) -> bool:
        """Tell whether the source may be asked now. If not, the request and all after it wait."""
        return True

    def _admit(self, lot: Lot, count: int) -> int:
        """Return how many of a lot's next files may go in bulk. If none, they get requests."""
        return 0 if self._store.kept.is_full else count

    def _sift(self, lot: Lot, numbers: Sequence[int]) -> Sequence[int]:
        """Dispose of those of a lot's files that need no request, and return the others."""
        return numbers

    def _open_lots(self, room: int) -> int:
        """Send files off in bulk, until some need requests. Return how much room is left."""
        lots, bulk = self.lots, self._bulk
        while lots and room > 0 and not self.todo:
            lot = lots[0]
            numbers = range(lot.taken, len(lot.refs))
            if bulk is not None and (count := self._admit(lot, min(room, len(numbers)))):
                left: Sequence[int] = bulk.start(lot, numbers := numbers[:count])
            else:
                left = numbers
            self.todo.extend(map(lot.request, self._sift(lot, left)))
            lot.taken, room = numbers.stop, room - len(numbers) + len(left)
            if lot.taken == len(lot.refs):
                lots.popleft()
        return room

    def _room(self) -> int:
        """Return how many more requests to queue: some rounds for each thread, if they fit."""
        size = self.next_size()
        fitting = (
            min(self._memory, _MEMORY_FOR_PARTS) if size == PART_SIZE else self._memory
        ) // size
        threads = max(self._downloads.pool.width, _FEWEST_THREADS)
        rounds = _ROUNDS_IN_BULK if self._bulk else _ROUNDS
        return min(rounds * threads, max(fitting, 1)) - self.under_way

    def _collect(self, wait: bool) -> list[Reply]:
        replies: dict[Request, Reply] = {}
        bulk, under_way = self._bulk, self.under_way
        if wait and (awaited := under_way + len(self._awaited)) >= _GATHER_FROM:
            longest = _GATHER_FOR_IN_BULK if under_way > 2 * len(self.asked) else _GATHER_FOR
            self._inbox.gather(awaited // _ROUNDS_IN_BULK, longest)
        is_starved = self._awaited or under_way > self._downloads.pool.width
        timeout = wait * (_POLL_IF_STARVED if is_starved else _POLL)
        for reply in self._inbox.take(timeout, bulk.commit if bulk else list):
            if reply.request in self.asked:  # else it is the slower of two, or was given up
                replies.setdefault(reply.request, reply)
        self._downloads.learn(replies.values(), under_way)
        return list(replies.values())

    def _review(self) -> None:
        """See to the requests that others have claimed, and repeat those that seem to hang."""
        if (now := time.monotonic()) > self._review_at:
            self._review_at = now + _REVIEW_EVERY
            self._working.clear()
            if self._bulk:
                self._bulk.hand_over_slow()
            self._inbox.review()
            self._forget_outdated()
            self.todo.extendleft(reversed(self._awaited))
            self._awaited.clear()
            self._see_to_the_slow(now)
        arrived = []
        while self._awaited and not self._store.index.get(self._awaited[0].key).claimant:
            arrived.append(self._awaited.popleft())
        self.todo.extendleft(reversed(arrived))

    def _see_to_the_slow(self, now: float) -> None:
        """Repeat what seems to hang, and renew the claims on what the link holds up."""
        link, crowd, held_up = self._downloads.link, self.under_way, []
        are_few = crowd <= _MOST_STRAGGLERS
        for request, known in self.asked.items():
            request.crowd = max(request.crowd, crowd)
            taken = now - request.began if request.began else 0
            if 0 < taken < link.transfer_time(request):
                held_up.append(request)
            elif are_few and taken > self._patience(request) and request not in self._repeated:
                self._repeated.add(request)
                self._inbox.start([(request, known)])
        if now > self._renew_at and any(now - one.began > _RENEW_EVERY for one in held_up):
            self._renew_at, index = now + _RENEW_EVERY, self._store.index
            with index.writing():
                for request in (*held_up, *(one for one in self.asked if not one.began)):
                    entry, slot = index.reserve(request.key)
                    if entry.claimant == self._pid:
                        index.put(request.key, entry._replace(claimed=int(time.time())), slot)

    def _forget_outdated(self) -> None:
        """Drop the copies whose successors are slow to come, or an outage could bring them back."""
        for request, known in self.asked.items():
            if known.is_stored and request.outdated.is_stored:
                self.asked[request] = NOTHING
                with self._store.index.writing():
                    now, slot = self._store.index.reserve(request.key)
                    if now.is_stored and now.same_contents(known):
                        self._counters.row[REPLACED] += 1
                        claim = NOTHING.claimed_by(now.claimant, now.claimed)
                        self._store.index.put(request.key, claim, slot)

    def _look_up(self, room: int) -> list[tuple[Request, Entry]]:
        """Finish the next requests that the store has. Return those to ask for, with their rows."""
        wanted: list[tuple[Request, Entry]] = []
        freshness, loaded = self._state.freshness(), 0
        for request, entry, slot in self._next_rows(room):
            if request.done:  # it was given up
                continue
            is_usable = entry is not NOTHING and request.can_use(entry)
            is_fresh = is_usable and _is_fresh(request, entry, freshness)
            if is_fresh and self._take(request, entry, slot):
                loaded += 0 if request.data is None else entry.length
            elif not self._is_needed(request, entry):
                continue
            elif entry.claimant and self._is_honoured(request, entry):
                self._on_claimed(request)
            elif request.file and self._parts.recall(request):
                self._finish(request, NOTHING)
            elif not self._reserve_room(request, entry):
                self.todo.appendleft(request)
                break
            else:
                if is_usable and not is_fresh and not self._store.packs.exists(entry, request.name):
                    self._note_damage(request, entry)
                wanted.append((request, entry))
            if len(wanted) >= room or loaded > self._memory:
                break
        return wanted

    def _next_rows(self, room: int) -> Iterator[tuple[Request, Entry, int]]:
        """Take requests off `todo` one by one, though their rows are found many at a time."""
        index, todo, left = self._store.index, self.todo, _LOOKUPS_AT_ONCE
        if todo and room > 0:
            index.refresh()
        while todo and min(room, left) > 0:
            some = list(islice(todo, min(room, left)))
            for found in zip(some, *index.find_all([request.key for request in some])):
                if todo[0] is not found[0]:  # a file's parts were put first
                    break
                todo.popleft()
                left -= 1
                yield found

    def _claim(self, wanted: list[tuple[Request, Entry]]) -> None:
        index, now, asking = self._store.index, int(time.time()), []
        new = [request.key for request, entry in wanted if entry is NOTHING]
        slots = iter(index.claim_new(new, self._pid, now))
        for request, entry in wanted:
            known, is_claimed = NOTHING, True
            if entry is not NOTHING or (slot := next(slots)) < 0:
                current, slot = index.reserve(request.key)
                if current.crc != entry.crc:  # someone was quicker
                    self.todo.appendleft(request)
                    continue
                known = entry if request.can_use(entry) else NOTHING
                if known is not NOTHING and request.is_outdated(known):
                    self._counters.row[REPLACED] += 1
                    known = NOTHING
                is_claimed = index.put(request.key, known.claimed_by(self._pid, now), slot)
                slot = slot if is_claimed and not entry.is_stored else -1
            if self._on_asking(request, is_claimed):
                self.asked[request], request.began, request.slot = known, 0.0, slot
                asking.append((request, known))
        self._inbox.start(asking)

    def _conclude_all(self, replies: list[Reply], entries: list[Entry]) -> None:
        for reply, entry in zip(replies, entries):
            request = reply.request
            if entry.kind == PACKED and reply.data is not None and not request.file:  # as most are
                request.missed, request.data = True, reply.data
                self._finish(request, entry)
            else:
                self._conclude(reply, entry)

    def _conclude(self, reply: Reply, entry: Entry) -> None:
        request = reply.request
        if reply.error:
            request.error = reply.error
            self._finish(request, NOTHING)
        elif reply.data is None and reply.known.is_stored:
            if not self._take(request, entry if entry.is_stored else reply.known):
                self.todo.appendleft(request)
        else:
            request.missed, request.data = True, reply.data
            self._finish(request, entry)

    def _take(self, request: Request, entry: Entry, slot: int = -1) -> bool:
        """Finish a request with the store's copy, if that is sound."""
        if not request.can_use(entry):
            return False
        if not self._load(request, entry, slot):
            self._note_damage(request, entry)
            return False
        if entry.is_standalone and not is_url(request.ref.location):
            drop_doubtful_parts(self._store, request.key, entry)
        self._finish(request, entry)
        return True

    def _note_damage(self, request: Request, entry: Entry) -> None:
        request.damaged = entry
        self._store.index.refresh()
        if entry.kind != OVERFLOWED and self._store.index.get(request.key).pack == entry.pack:
            self._counters.row[REPAIRS] += 1
            self._store.folder.damaged(f"its copy of {request} is missing or fails its checksum")

    def _finish(self, request: Request, entry: Entry) -> None:
        request.entry, request.done = entry, True
        if finished := self._parts.advance(request):
            self._finished.append(finished)

    def _give_up(self, request: Request) -> None:
        request.done = True
        if self.asked.pop(request, None) is not None:
            with self._store.index.writing():
                entry, slot = self._store.index.reserve(request.key)
                if entry.claimant == self._pid:
                    self._store.index.put(request.key, entry.unclaimed(), slot)

    def _patience(self, request: Request) -> float:
        return patience.usual(request, self._downloads.latency)

    def _is_honoured(self, request: Request, entry: Entry) -> bool:
        """Tell whether to leave a request to its claimant, whose time is in whole seconds."""
        if not 0 <= time.time() - entry.claimed < self._patience(request) + 1:
            return False
        if entry.claimant not in self._working:
            self._working[entry.claimant] = is_working(entry.claimant)
        return self._working[entry.claimant]
