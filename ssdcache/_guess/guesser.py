"""The helper's thread that follows a run's misses with guesses."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ssdcache._fetch.fetcher import FetchContext, Fetcher
from ssdcache._fetch.ref import Ref, whole_files
from ssdcache._fetch.request import Goal, Kind, Request
from ssdcache._guess.evidence import WIDEST, Evidence, Width
from ssdcache._guess.neighbours import Neighbours, kind_of
from ssdcache._guess.statuses import Statuses
from ssdcache._read.files import ALWAYS_WHOLE
from ssdcache._read.reader import Reader
from ssdcache._run.counters import BYTES_READ, HITS, MISSES
from ssdcache._source.base import Listing
from ssdcache._store.appender import Address
from ssdcache._store.entry import LARGEST_PACKED, PACKED, PART_SIZE, SPARSE, Entry
from ssdcache._store.writer import NewFile
from ssdcache._transfer.asks import Reply

#: Checks and tiny files cost the source too. It is asked about this many, and more for each read.
_FIRST_REQUESTS, _REQUESTS_FOR_A_READ = 8192, 8
_TIMES_THE_MEAN = 4  # a larger file sends only its size, and waits for its own turn in the budget
_PAYING_SHARE, _PAYING_OVER = 0.25, 0.25  # of the reads of some seconds, that needed no request
_MEMORY, _WORTH_A_BATCH = 40 << 20, 8 << 20  # bytes
_LISTINGS_AT_ONCE, _LISTINGS_KEPT = 64, 1024
_POLL, _POLL_FOR_STATUSES, _TIME_TO_END = 0.02, 0.002, 1.0  # seconds
_EMPTY = Listing([], [], [], [])


class Budget(Protocol):
    def take(self, most: int, least: int) -> int: ...

    def charge(self, size: int) -> None: ...


class Guessing(NamedTuple):
    """A message: the run's samples report their misses."""

    budget: Budget
    roots: tuple[bytes, ...]  #: each with a slash
    mounts: int  #: see `facts.status`


class _Guess(Request):
    reserved = sent = 0  #: the bytes that it has of the budget, and those that it has cost


def _no_room(files: Sequence[NewFile]) -> list[Address | None]:
    return [None] * len(files)


class _GuessFetcher(Fetcher):
    def __init__(self, context: FetchContext, width: Width) -> None:
        super().__init__(context, _MEMORY, _no_room)
        self._width = width

    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        if request.kind is not Kind.LISTING:
            return self._store.packs.exists(entry, request.name)
        request.data = self._store.packs.read(entry)
        return request.data is not None

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        return True

    def _conclude(self, request: Request, reply: Reply, entry: Entry) -> None:
        has_data = reply.data is not None
        if type(guess := getattr(request, "file", request)) is _Guess and not reply.error:
            guess.sent += reply.size * has_data
            self._width.learn((request.kind, has_data, reply.is_from_peer), reply.seconds)
        super()._conclude(request, reply, entry)


class Guesser:
    def __init__(
        self, context: FetchContext, reader: Reader, is_announced_busy: Callable[[], bool]
    ) -> None:
        self._context, self._reader, self._is_announced_busy = context, reader, is_announced_busy
        self._store, self._transfers, self._state, self._counters = context
        self.statuses, self._width = Statuses(self._store), Width()
        self._thread: threading.Thread | None = None
        self._pass: object = None
        self._listings: dict[bytes, Listing | None] = {}
        self._being_listed: set[bytes] = set()
        self._sized: deque[_Guess] = deque()  # too large to have come whole
        self._heard = self._asked = self._first_uses = 0
        self._is_paying, self._judged = False, (0.0, 0, 0)

    def start(self, guessing: Guessing, follows_misses: bool) -> None:
        """Every lane saves statuses, but one is enough to follow the misses."""
        self._follows_misses = follows_misses
        self._budget, self._roots, self._mounts = guessing
        if not self._thread:
            self._fetcher = _GuessFetcher(self._context, self._width)
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._thread.join(_TIME_TO_END)

    def _serve(self) -> None:
        fetcher, state = self._fetcher, self._state
        while not state.closed:
            has_taken = self._follows_misses and self._is_called_for() and self._guess()
            if has_statuses := bool(state.wants_statuses and self.statuses):
                self.statuses.advance(self._mounts)
            if fetcher:
                self._conclude(fetcher.step(max(0, self._most_open() - len(fetcher.asked))))
                if not fetcher:
                    self._transfers.rest()
            elif not has_taken:
                time.sleep(_POLL_FOR_STATUSES if has_statuses else _POLL)
        fetcher.close()

    def _is_called_for(self) -> bool:
        state, total, now = self._state, self._counters.total, time.monotonic()
        if self._pass != (state.since, state.pass_began):  # which may have dropped some copies
            self._pass, self._read_before = (state.since, state.pass_began), total(BYTES_READ)
            self._read_before *= self._heard > 0
            self._evidence, self._neighbours = Evidence(), Neighbours(self._roots, self._listing)
        evidence, is_foreseen = self._evidence, not state.is_unforeseen
        misses = state.misses.between(self._heard, count := state.misses.count)
        self._heard, is_busy = count, self._is_announced_busy()
        for miss in () if is_busy and is_foreseen else misses:
            evidence.add(miss, now)
            self._neighbours.note_miss(miss.path)
        if not evidence.missed:
            return False
        if not is_foreseen and self._first_uses != (first_uses := self._counters.shares().missed):
            self._first_uses = first_uses
            evidence.note_use(now)
        if now > self._judged[0] + _PAYING_OVER:
            (_, read, heard), self._judged = self._judged, (now, total(HITS) + total(MISSES), count)
            self._is_paying = count - heard <= (1 - _PAYING_SHARE) * (self._judged[1] - read)
        read = total(BYTES_READ) - self._read_before
        return evidence.calls_for_guesses(now, is_foreseen, read) and not is_busy

    def _most_open(self) -> int:
        return WIDEST if self._is_paying else self._width.value

    def _guess(self) -> bool:
        """Queue some guesses. Tell whether any file was dealt with."""
        fetcher, kept = self._fetcher, self._store.kept
        has_room = not kept.is_full and kept.has_room_for(ALWAYS_WHOLE)
        if self._sized and has_room and not any(one.kind is Kind.PART for one in fetcher.todo):
            size = self._sized[0].entry.length
            if self._budget.take(size, size):
                guess = _Guess(self._sized[0].ref, self._sized.popleft().key, Goal.KEEP)
                guess.reserved = size
                fetcher.todo.append(guess)
        allowed = _FIRST_REQUESTS + _REQUESTS_FOR_A_READ * self._judged[1] - self._asked
        most = min(self._most_open() - len(fetcher.todo), allowed)
        if most <= len(fetcher.todo):
            return False
        largest = max(map(self._whole_up_to, self._evidence.kinds))
        least = max(largest, min(most * largest, _WORTH_A_BATCH))
        if not (room := self._budget.take(most * largest, least)):
            return False
        # Of files that come in parts, one size at a time is enough.
        is_sizing = bool(self._sized or fetcher)
        but = {kind for kind in self._evidence.kinds if is_sizing and self._is_in_parts(kind)}
        is_in_parts = any(map(self._is_in_parts, self._evidence.kinds - but))
        paths = self._neighbours.take(1 if is_in_parts else room // largest, but)
        guesses = self._guesses_for(whole_files(paths), has_room)
        self._budget.charge(sum(guess.reserved for guess in guesses) - room)
        self._asked += len(guesses)
        fetcher.todo.extend(guesses)
        return bool(paths)

    def _guesses_for(self, refs: list[Ref], has_room: bool) -> list[_Guess]:
        store, guesses, checked = self._store, [], []
        store.refresh()
        keys, holds = self._reader.keys_of(refs), self._state.freshness().holds
        for ref, key, entry in zip(refs, keys, store.index.find_all(keys)[0]):
            if entry.kind == PACKED and holds(entry):
                checked.append((ref.location, entry.version))
            elif entry.is_standalone or ref.location in self._evidence.missed:
                continue  # the filler sees to it
            elif has_room or entry.kind == PACKED:
                guesses.append(guess := _Guess(ref, key, Goal.OPEN))
                guess.reserved = guess.whole_up_to = self._whole_up_to(kind_of(ref.location))
        self.statuses.add(checked)
        return guesses

    def _is_in_parts(self, kind: bytes) -> bool:
        return self._evidence.mean_size(kind) > PART_SIZE

    def _whole_up_to(self, kind: bytes) -> int:
        usual = 0 if self._is_in_parts(kind) else _TIMES_THE_MEAN * self._evidence.mean_size(kind)
        return max(ALWAYS_WHOLE, min(usual, LARGEST_PACKED))

    def _conclude(self, finished: list[Request]) -> None:
        unspent, cached = 0, []
        for request in finished:
            path, entry = request.ref.location, request.entry
            if type(request) is not _Guess:
                self._take_listing(request)
                continue
            unspent += request.reserved - request.sent
            if request.goal is Goal.OPEN and entry.is_stored:
                self._evidence.note_size(path, entry.length)
            if entry.kind == PACKED or entry.is_standalone:
                cached.append((path, entry.version))
            is_sized = entry.kind == SPARSE and request.goal is Goal.OPEN
            if is_sized and (entry.length <= LARGEST_PACKED or self._is_in_parts(kind_of(path))):
                self._sized.append(request)
        self._budget.charge(-unspent)
        self.statuses.add(cached)

    def _listing(self, folder: bytes) -> Listing | None:
        if folder not in self._listings and len(self._being_listed) < _LISTINGS_AT_ONCE:
            self._listings[folder] = None
            self._being_listed.add(folder)
            self._fetcher.todo.appendleft(self._reader.about(Kind.LISTING, folder))
            self._asked += 1
        return self._listings.get(folder)

    def _take_listing(self, request: Request) -> None:
        folder, listings = request.ref.location, self._listings
        self._being_listed.discard(folder)
        if request.error:
            listings[folder] = _EMPTY
        elif request.data is not None:
            listings[folder] = Listing.decode(bytes(request.data))
        else:  # another rank is listing it
            listings.pop(folder, None)
            self._asked -= 1
            time.sleep(_POLL_FOR_STATUSES * (not self._fetcher))
        if len(listings) > _LISTINGS_KEPT:
            del listings[next(one for one in listings if one not in self._being_listed)]
