"""Answering wants from this node's cache. As their owner, it fetches and keeps what it lacks."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from ssdcache._base.notices import Warn
from ssdcache._fetch.demand import DemandFetcher
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.ref import Ref, member_ref, table_key
from ssdcache._fetch.request import Goal, PartRequest, Request
from ssdcache._peers.calls import MOST_BYTES_IN_A_RESPONSE, Fetch, Fetched
from ssdcache._peers.origins import Origins
from ssdcache._peers.overlaps import Overlaps
from ssdcache._read.reader import Reader
from ssdcache._run.counters import FETCHED_FOR_PEERS, SENT_TO_PEERS
from ssdcache._samples.archives import TableRequest
from ssdcache._source.archives.paths import index_candidates
from ssdcache._source.archives.table import Indexes
from ssdcache._source.base import Stat
from ssdcache._source.source import Backends
from ssdcache._store.blocks import PAGE, Blocks, Piece, gaps
from ssdcache._store.entry import LARGEST_PACKED, OVERFLOWED, PART_SIZE, Entry
from ssdcache._transfer.wire import Answer, Outcome, Terms, Want

LACKING = Answer(Outcome.LACKING)
LONGEST_RANGE = PART_SIZE
_AGAIN = Answer(Outcome.AGAIN)
_LOOKS_AT_ONCE, _SCAN_THREADS = 32, 16
_RANKS_DRAW_WITHIN = 0.2  # seconds, after which a check shares their sample and its answers
_ROUND_TRIP = 0.0005  # seconds; looks that take longer are worth a thread each

_Conclusion = Callable[[], Answer]


class _ServingFetcher(DemandFetcher):
    """This node's own readers must not notice it, and no peer gets a copy unchecked."""

    asker = 0  #: a process of this node that waits for us, so that we must not wait for it

    def _is_honoured(self, request: Request, entry: Entry) -> bool:
        return entry.claimant != self.asker and super()._is_honoured(request, entry)

    def _note_late(self, count: int) -> None:
        pass

    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        return super()._load(request, entry._replace(unread=0), slot)

    def _serve_unchecked(self, request: Request, entry: Entry, cause: str | None = None) -> bool:
        return False


class Serving:
    """Any thread may call it."""

    def __init__(
        self,
        context: FetchContext,
        reader: Reader,
        backends: Backends,
        origins: Origins,
        check_a_pass: Callable[[int], int],
        may_serve: Callable[[bytes], bool],
        warn: Warn,
    ) -> None:
        self._context, self._reader, self._origins = context, reader, origins
        self._store, self._check_a_pass = context.store, check_a_pass
        self._may_serve, self._warn = may_serve, warn
        self._checking, self._checked_at = threading.Lock(), 0
        self._backends, self._forgot_at = backends, 0
        #: When the latest pass began that a process of this node, or a peer, has told us of.
        self.pass_began = 0
        self._overlaps = Overlaps()
        self._looks = ThreadPoolExecutor(_LOOKS_AT_ONCE)

    def respond(self, call: Fetch) -> Fetched:
        now, ages = time.time_ns(), call.ages
        terms = Terms(*(age and max(1, now - age) for age in (ages.since, ages.pass_began)))
        allowed = [
            item
            for item in call.items
            if _is_well_formed(item.want)
            and self._may_serve(item.want.location)
            and self._origins.is_same(item.want.location, item.origin, call.machine)
        ]
        counters, requests = self._context.counters, list[Request]()
        waited = counters.this_thread.waited
        wants = [item.want for item in allowed]
        found = self.answer(wants, [item.is_yours for item in allowed], terms, requests)
        by_item = dict(zip(map(id, allowed), self._without_links(wants, found)))
        waited = counters.this_thread.waited - waited
        sent = sum(one.size for one in by_item.values() if one.data is not None)
        fetched = sum(len(one.data) for one in requests if one.missed and one.data is not None)
        counters.row[SENT_TO_PEERS] += sent
        counters.row[FETCHED_FOR_PEERS] += fetched
        return Fetched([by_item.get(id(item), LACKING) for item in call.items], waited / 1e9)

    def answer(
        self,
        wants: Sequence[Want],
        are_ours: Sequence[bool],
        terms: Terms,
        requests: list[Request],
        asker: int = 0,
    ) -> list[Answer]:
        """`requests` is empty, and gets those that this makes of the cache."""
        if self._forgot_at < max(terms.since, self._context.state.since):
            now = time.time_ns()  # As the asker has, forget where the paths on NFS lead.
            self._backends.begin_run(now)
            self._forgot_at = now
        if not all(want.version for want in wants):
            self._check_since(terms.pass_began)
        self._store.refresh(now=self._store.index.is_outdated())
        pairs = list(zip(wants, are_ours))
        ranges = [want for want, is_ours in pairs if is_ours and want.length]
        with self._overlaps.turn(ranges) as waited:
            self._context.counters.this_thread.waited += waited  # for another's fetch
            conclusions = [self._begin(want, is_ours, terms, requests) for want, is_ours in pairs]
            if requests:
                fetcher = _ServingFetcher(self._context, self._warn, MOST_BYTES_IN_A_RESPONSE)
                fetcher.asker = asker
                deque(fetcher.run(requests), 0)
        answers, room = [], MOST_BYTES_IN_A_RESPONSE
        for answer in (conclude() for conclude in conclusions):
            size = 0 if answer.data is None else answer.size
            fits, room = size <= room, room - size * (size <= room)
            answers.append(answer if fits else _AGAIN)
        return answers

    def is_claimed_by(self, pid: int, want: Want) -> bool:
        """Tell whether a process has a claim on a range, which peers' calls will wait for."""
        self._store.index.refresh()  # the process may have just made it
        parts = self._parts(want, [])
        return any(self._store.index.get(part.key).claimant == pid for part in parts)

    def check_with_the_ranks(self, began: int) -> None:
        """Check beside this node's ranks, and not after them, if peers are likely to want that."""
        if self._checked_at:
            time.sleep(_RANKS_DRAW_WITHIN)
            self._check_since(began)

    def _check_since(self, began: int) -> None:
        """Our copies must have had the check that the asker's own have had."""
        if self._checked_at < began:
            thread = self._context.counters.this_thread
            waited_before, waiting_from = thread.waited, time.monotonic_ns()
            with self._checking:
                if self._checked_at < began:
                    self.pass_began = max(self.pass_began, began)
                    self._checked_at = self._check_a_pass(began)
            thread.waited = waited_before + time.monotonic_ns() - waiting_from  # for the source

    def _begin(self, want: Want, is_ours: bool, terms: Terms, todo: list[Request]) -> _Conclusion:
        if want.length:
            return self._range(want, is_ours, todo)
        return (self._table if want.is_table else self._whole)(want, is_ours, terms, todo)

    def _table(self, want: Want, is_ours: bool, terms: Terms, todo: list[Request]) -> _Conclusion:
        key, indexes = table_key(self._backends, want.location), index_candidates(want.location)
        if not (is_ours or self._store.index.get(key).is_kept):
            return lambda: LACKING
        todo.append(request := TableRequest(want.location, key, Indexes(indexes), _SCAN_THREADS))
        request.since = terms.since
        # The asker must meet a warning for itself, since nobody reads ours.
        return lambda: LACKING if request.warnings else _outcome_of(request)

    def _whole(self, want: Want, is_ours: bool, terms: Terms, todo: list[Request]) -> _Conclusion:
        ref = Ref(want.location, version=want.version, size=want.size)
        if want.member:
            archive = want.location, Stat(want.size, want.version)
            ref = member_ref(archive, want.path, want.member)
        request = self._reader.request(ref, Goal.OPEN)
        entry = self._store.index.get(request.key)
        if not entry.is_kept and (data := self._reader.staged.member(ref)) is not None:
            return lambda: _found(data, want.version)
        if not (is_ours or entry.is_kept):
            return lambda: LACKING
        request.whole_up_to = min(want.largest, LARGEST_PACKED)
        if entry.is_standalone and entry.length <= request.whole_up_to:
            request.goal = Goal.READ
        if not want.version:  # Only the run that prefetched into an overflow pack watches that.
            request.since = max(terms.since, terms.pass_began * (entry.kind == OVERFLOWED))
        todo.append(request)
        return lambda: _outcome_of(request)

    def _range(self, want: Want, is_ours: bool, todo: list[Request]) -> _Conclusion:
        start, stop = want.start, want.start + want.length
        whole = self._reader.staged.read(want.location, want.version, start, want.length)
        if whole is not None:
            return lambda: _found(whole, want.version)
        file = self._file(want)
        blocks = Blocks(file.key, file.name, file.entry)
        pieces = list(blocks.find(self._store, start, stop))
        if (parts := self._parts(want, pieces)) and not is_ours:
            return lambda: LACKING
        todo += parts

        def conclude() -> Answer:
            pieces.extend(Piece(one.start, one.data) for one in parts if one.data is not None)
            if (data := _joined(pieces, start, stop)) is None:
                # Of a gap that another thread has fetched, a request brings only the first block.
                pieces.extend(blocks.find(self._store, start, stop))
                data = _joined(pieces, start, stop)
            return LACKING if data is None else _found(data, want.version)

        return conclude

    def _file(self, want: Want) -> Request:
        """Return a request as if it had opened a range's file, whose blocks then go into packs."""
        file = self._reader.request(Ref(want.location))
        file.entry = Entry(length=want.size, version=want.version)
        return file

    def _parts(self, want: Want, pieces: list[Piece]) -> list[PartRequest]:
        file, stop = self._file(want), want.start + want.length
        pages = want.start - want.start % PAGE, min(stop + -stop % PAGE, want.size)
        return [PartRequest(file, *gap, is_exact=True) for gap in gaps(pieces, *pages)]

    def _without_links(self, wants: list[Want], answers: list[Answer]) -> list[Answer]:
        """A file that was wanted without its version may be a link to this node's own disk."""
        origins = self._origins
        unsure = {
            at: (want.location, answer.version)
            for at, (want, answer) in enumerate(zip(wants, answers))
            if answer.outcome is Outcome.FOUND
            and not (want.version or origins.is_known_to_stay(want.location, answer.version))
        }
        began, stay = time.monotonic(), dict[int, bool]()
        while unsure and time.monotonic() < began + _ROUND_TRIP * (1 + len(stay)):
            at, file = unsure.popitem()  # the kernel knows one that it has only just read
            stay[at] = origins.stays_on_its_mount(*file)
        looks = self._looks.map(lambda file: origins.stays_on_its_mount(*file), unsure.values())
        stay |= zip(unsure, looks)
        self._context.counters.this_thread.waited += int((time.monotonic() - began) * 1e9)
        return [answer if stay.get(at, True) else LACKING for at, answer in enumerate(answers)]


def _is_well_formed(want: Want) -> bool:
    location = want.location
    if not location or b"\0" in location + want.path or b"/../" in location or b"/./" in location:
        return False
    if want.member:
        return want.version > 0 and 0 <= want.member.offset <= want.size - want.member.length
    if want.length:
        is_inside = 0 <= want.start <= want.size - want.length
        return want.version > 0 and 0 < want.length <= LONGEST_RANGE and is_inside
    return True


def _joined(pieces: list[Piece], start: int, stop: int) -> memoryview | bytes | None:
    """Return a range from pieces that may overlap, if they cover it."""
    views, at = [], start
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if piece.start <= at < min(piece.stop, stop):
            views.append(_view(piece.data)[at - piece.start : stop - piece.start])
            at += len(views[-1])
    if at < stop:
        return None
    return views[0] if len(views) == 1 else b"".join(views)


def _view(data: Any) -> memoryview:
    return memoryview(data).cast("B") if len(data) else memoryview(b"")


def _found(data: Any, version: int) -> Answer:
    if len(data) > MOST_BYTES_IN_A_RESPONSE:
        return LACKING
    return Answer(Outcome.FOUND, len(data), version, xxh3_64_intdigest(data), 0, _view(data))


def _outcome_of(request: Request) -> Answer:
    entry = request.entry
    if request.error or not entry.version:
        return LACKING
    answer = Answer(Outcome.FOUND, entry.length, entry.version)
    if request.data is not None:
        answer = _found(request.data, entry.version)
    return replace(answer, age=max(0, time.time_ns() - entry.checked))
