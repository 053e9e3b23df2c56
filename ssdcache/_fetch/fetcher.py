"""Getting many requests at once, each from the store if it can be, else from the source.

Whoever asks the source for something first puts a claim in its row, and others wait for that row.
A claim is void once its holder is gone, stopped or slow, so nobody depends on anybody.

Listings, resolved folders and tables are requests too. A request that is to do:

- is done if its row is fresh and its bytes are sound. Ahead of need, they are not loaded;
- is awaited if a working process has a recent claim, and looked at again four times a second.
  Ahead of need it is dropped, as it is if a reader has had it;
- is otherwise claimed and asked. The row keeps its copy, unless that is damaged or outdated.

One that is asked is done when:

- the source has the copy's version, and the time of checking moves;
- the source sends bytes, which are appended before the row is written. Ahead of need, they go to
  an overflow pack if the cache is full;
- it fails, after retries. Ahead of need, the error is left for the reader to meet again.

While a reply is slow, the claim is renewed, an outdated copy leaves the row, and a hung ask is
repeated. If the source is down, a reader gets, *unchecked*, a copy not known to be outdated. A
large file becomes a request for each part. If it changes, it starts again, at most four times.
"""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import compress, islice
from typing import NamedTuple

from ssdcache._base.location import is_url
from ssdcache._base.processes import is_working
from ssdcache._fetch.commit import Append, Committer
from ssdcache._fetch.parts import Parts
from ssdcache._fetch.request import Kind, PartRequest, Request
from ssdcache._run.counters import REPAIRS, REPLACED, Counters
from ssdcache._run.state import Freshness, RunState
from ssdcache._store.entry import ABSENT, NOTHING, OVERFLOWED, PACKED, PART_SIZE, Entry
from ssdcache._store.store import Store
from ssdcache._store.upgrade import drop_doubtful_parts
from ssdcache._transfer.asks import Reply
from ssdcache._transfer.channel import Channel
from ssdcache._transfer.transfers import Transfers

UNLIMITED = 1 << 40

_REVIEW_EVERY, _RENEW_EVERY = 0.25, 1.0
_LOOKUPS_AT_ONCE = 512
_MOST_BEYOND_ROOM = 8  # members that finish a sample, which would otherwise take a second read
_MEMORY_FOR_PARTS = 128 << 20


class FetchContext(NamedTuple):
    """What the fetchers of one process work with."""

    store: Store
    transfers: Transfers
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
    """Driven by one thread, which adds to `todo` and calls `step`."""

    def __init__(self, context: FetchContext, memory: int, overflow: Append | None = None) -> None:
        """`memory` bounds the bytes that are on their way.

        A fetcher with an `overflow` works ahead of need. It awaits no other process, and asks for
        nothing that it could not claim, since nobody would find what that brought.
        """
        self._store, self._transfers, self._state, self._counters = context
        self._memory, self._is_ahead = memory, overflow is not None
        self._committer = Committer(self._store, self._state, self._counters, overflow)
        self._channel = Channel(self._transfers, self._is_ahead)
        self.todo: deque[Request] = deque()
        self.asked: dict[int, Request] = {}  #: by ticket
        self._awaited: deque[Request] = deque()  # claimed by others
        self._parts = Parts(self.todo, self._give_up, self._store)
        self._finished: list[Request] = []
        self._working: dict[int, bool] = {}  # by claimant, until the next review
        self._review_at = time.monotonic() + _REVIEW_EVERY
        self._renew_at = time.monotonic() + _RENEW_EVERY
        self._pid = os.getpid()

    def __len__(self) -> int:
        return len(self.todo) + len(self.asked) + len(self._awaited)

    def step(self, most: int = UNLIMITED) -> list[Request]:
        """Commit a batch of replies and send at most `most` new asks. Return the finished."""
        store = self._store
        store.refresh(now=store.index.is_outdated())
        self._review()
        is_idle = not (self.todo and min(most, self._room()) > 0)
        replies = self._channel.take(is_idle, len(self._awaited))
        answered = [self.asked.pop(reply.ticket) for reply in replies]
        entries = self._committer.write(answered, replies)
        wanted, claimed = self._look_up(min(most, self._room())), []
        if replies or wanted:
            with store.index.writing():
                entries = self._committer.index(answered, replies, entries)
                claimed = self._claim(wanted)
            store.indexed()
        self._send(claimed)
        for request, reply, entry in zip(answered, replies, entries):
            self._conclude(request, reply, entry)
        finished, self._finished = self._finished, []
        return finished

    def next_size(self) -> int:
        """Guess how many bytes the next request will bring."""
        is_part = self.todo and self.todo[0].kind is Kind.PART
        return PART_SIZE if is_part else self._transfers.typical_size

    def close(self) -> None:
        """Give up what is unfinished."""
        self._forget_outdated(self._channel.outdated())
        self._channel.close()
        while self.asked:
            _, request = self.asked.popitem()
            request.done = True
            self._unclaim(request)

    @abstractmethod
    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        """Take from a stored copy what the caller needs of it. Return False if it is damaged."""

    @abstractmethod
    def _is_needed(self, request: Request, entry: Entry) -> bool:
        """Tell whether to go on with a request that has no fresh copy, or else dispose of it."""

    def _reserve_room(self, request: Request, entry: Entry) -> bool:
        """Tell whether the source may be asked now. If not, the request and all after it wait."""
        return True

    def _room(self) -> int:
        """Return how many more asks to send: enough to keep the channel busy, if they fit."""
        size = self.next_size()
        memory = min(self._memory, _MEMORY_FOR_PARTS) if size == PART_SIZE else self._memory
        return min(self._channel.capacity(), max(memory // size, 1)) - len(self.asked)

    def _review(self) -> None:
        """See to the requests that others have claimed, and to our own that are slow."""
        if (now := time.monotonic()) > self._review_at:
            self._review_at = now + _REVIEW_EVERY
            self._working.clear()
            self._forget_outdated(self._channel.outdated())
            self.todo.extendleft(reversed(self._awaited))
            self._awaited.clear()
            if (held_up := self._channel.review(_RENEW_EVERY)) and now > self._renew_at:
                self._renew_at = now + _RENEW_EVERY
                self._renew_claims(held_up)
        arrived = []
        while self._awaited and not self._store.index.get(self._awaited[0].key).claimant:
            arrived.append(self._awaited.popleft())
        self.todo.extendleft(reversed(arrived))

    def _renew_claims(self, tickets: list[int]) -> None:
        index = self._store.index
        with index.writing():
            for key in (self.asked[ticket].key for ticket in tickets):
                entry, slot = index.reserve(key)
                if entry.claimant == self._pid:
                    index.put(key, entry._replace(claimed=int(time.time())), slot)

    def _forget_outdated(self, tickets: list[int]) -> None:
        """Drop the copies whose successors are slow to come, or an outage could bring them back."""
        for request in map(self.asked.__getitem__, tickets):
            if request.outdated is not request.known:
                request.outdated = request.known
                with self._store.index.writing():
                    now, slot = self._store.index.reserve(request.key)
                    if now.is_stored and now.same_contents(request.known):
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
                if self._is_ahead:
                    self._finish(request, NOTHING)
                else:
                    self._awaited.append(request)
            elif type(request) is PartRequest and self._parts.recall(request):
                self._finish(request, NOTHING)
            elif not self._reserve_room(request, entry):
                self.todo.appendleft(request)
                break
            else:
                if is_usable and not is_fresh and not self._store.packs.exists(entry, request.name):
                    self._note_damage(request, entry)
                wanted.append((request, entry))
            if (beyond := len(wanted) - room) >= 0:
                is_mid_sample = self.todo and request.ref.is_just_before(self.todo[0].ref)
                if not is_mid_sample or beyond >= _MOST_BEYOND_ROOM:
                    break
            if loaded > self._memory:
                break
        return wanted

    def _next_rows(self, room: int) -> Iterator[tuple[Request, Entry, int]]:
        """Take requests off `todo` one by one, though their rows are found many at a time."""
        index, todo, left = self._store.index, self.todo, _LOOKUPS_AT_ONCE
        if todo and room > 0:
            index.refresh()
        while todo and min(room, left) > 0:
            some = list(islice(todo, min(room, left)))
            for request, entry, slot in zip(some, *index.find_all([one.key for one in some])):
                if todo[0] is not request:  # a file's parts were put first
                    break
                todo.popleft()
                left -= 1
                yield request, entry, slot

    def _claim(self, wanted: list[tuple[Request, Entry]]) -> list[Request]:
        """Write our claims, inside `index.writing`. Return the requests that are to be asked."""
        index, now, claimed = self._store.index, int(time.time()), []
        are_usual = [
            entry.kind == ABSENT or (request.can_use(entry) and not request.is_outdated(entry))
            for request, entry in wanted
        ]
        usual = list(compress(wanted, are_usual))
        keys, crcs = [request.key for request, _ in usual], [entry.crc for _, entry in usual]
        slots = iter(index.claim(keys, crcs, self._pid, now))
        for (request, entry), is_usual in zip(wanted, are_usual):
            has_a_copy = entry.kind != ABSENT
            known = entry if has_a_copy and is_usual else NOTHING
            if not is_usual or (slot := next(slots)) < 0:
                current, slot = index.reserve(request.key)
                if current.crc != entry.crc:  # someone was quicker
                    self.todo.appendleft(request)
                    continue
                if not is_usual and request.can_use(entry):
                    self._counters.row[REPLACED] += 1
                if not index.put(request.key, known.claimed_by(self._pid, now), slot):
                    slot = -1
                    if self._is_ahead:
                        self._finish(request, NOTHING)
                        continue
            request.known, request.slot = known, -1 if has_a_copy else slot
            claimed.append(request)
        return claimed

    def _send(self, requests: list[Request]) -> None:
        may_share = requests if self._channel.has_peers else ()
        private = {at for at, request in enumerate(may_share) if request.is_private}
        tickets = self._channel.send([request.ask() for request in requests], private)
        for ticket, request in zip(tickets, requests):
            request.ticket, self.asked[ticket] = ticket, request

    def _conclude(self, request: Request, reply: Reply, entry: Entry) -> None:
        if reply.error:
            request.error = reply.error
            self._finish(request, NOTHING)
        elif reply.data is None and request.known.is_stored:
            if not self._take(request, entry if entry.is_stored else request.known):
                self.todo.appendleft(request)
        else:
            request.missed, request.data = True, reply.data
            if reply.is_from_peer and reply.data is not None:
                request.from_peers = reply.size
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
        if entry.kind == PACKED and request.data is not None and type(request) is not PartRequest:
            self._finished.append(request)  # as most are: a small file, which has no parts
        elif finished := self._parts.advance(request):
            self._finished.append(finished)

    def _give_up(self, request: Request) -> None:
        request.done = True
        if self.asked.pop(request.ticket, None):
            self._channel.cancel(request.ticket)
            self._unclaim(request)

    def _unclaim(self, request: Request) -> None:
        with self._store.index.writing():
            entry, slot = self._store.index.reserve(request.key)
            if entry.claimant == self._pid:
                self._store.index.put(request.key, entry.unclaimed(), slot)

    def _is_honoured(self, request: Request, entry: Entry) -> bool:
        """Tell whether to leave a request to its claimant, whose time is in whole seconds."""
        patience = self._transfers.patience(type(request.ask()))
        if not 0 <= time.time() - entry.claimed < patience + 1:
            return False
        if entry.claimant not in self._working:
            self._working[entry.claimant] = is_working(entry.claimant)
        return self._working[entry.claimant]
