"""Fetching for a reader who is waiting: every request gets its bytes or its error."""

import time
from collections.abc import Generator, Iterable

from ssdcache._base.notices import Notice, Warn
from ssdcache._base.stall import Stall
from ssdcache._fetch.fetcher import UNLIMITED, FetchContext, Fetcher
from ssdcache._fetch.request import Goal, Request
from ssdcache._run.counters import UNCHECKED
from ssdcache._source.source import is_silence
from ssdcache._store.entry import OVERFLOWED, SPARSE, Entry
from ssdcache._transfer.asks import Reply

_DOUBT_AFTER = 1.0  # seconds without progress, before the source's health is in question


class DemandFetcher(Fetcher):
    def __init__(self, context: FetchContext, warn: Warn, memory: int = UNLIMITED) -> None:
        super().__init__(context, memory)
        self._health, self._warn = context.transfers.health, warn
        self._stall = Stall(self._store.settings, self._describe)
        self._first_reads: dict[bytes, int] = {}  # with the slots of their rows

    def run(self, requests: Iterable[Request] = ()) -> Generator[Request, None, None]:
        """Yield each request when it has its outcome. More may be added to `todo` meanwhile."""
        self.todo.extend(requests)
        try:
            while self:
                yield from self.step()
        finally:
            self.close()

    def step(self, most: int = UNLIMITED) -> list[Request]:
        began, is_waiting = time.monotonic_ns(), bool(self.asked or self._awaited)
        if self._stall.seconds > _DOUBT_AFTER:
            self._serve_without_the_source()
        unfinished, sent = len(self), self._channel.sent
        finished = super().step(most)
        self._note_late(self._channel.sent - sent)
        if finished or len(self) < unfinished or not self:
            self._stall.progress()
        self._stall.check()
        if self._first_reads:
            self._store.index.mark_read(self._first_reads)
            self._first_reads.clear()
        if is_waiting:
            self._counters.this_thread.waited += time.monotonic_ns() - began
        return finished

    def _note_late(self, count: int) -> None:
        if count:
            self._state.late += count

    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        if entry.is_standalone or entry.kind == SPARSE:  # its parts are checked one by one
            return self._store.packs.exists(entry, request.name)
        request.data = self._store.packs.read(entry, request.name)
        if request.data is not None and entry.unread:
            request.missed = self._state.is_first_use(entry)
            request.from_peers = entry.length * (request.missed and entry.is_from_a_peer)
            if not (request.goal is Goal.LOCAL and entry.kind == OVERFLOWED):  # it was of no use
                self._first_reads[request.key] = slot
        return request.data is not None

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        if entry.kind == SPARSE:
            request.sparse = entry
        had_no_room = self._store.space.lacked_room or (entry.checked and not entry.is_kept)
        if request.goal is Goal.LOCAL and had_no_room:  # without room, the caller reads the source
            request.whole_up_to = 0
        is_down = entry.is_stored and self._health.is_still_down(request.ref.location)
        return not (is_down and self._serve_unchecked(request, entry))

    def _conclude(self, request: Request, reply: Reply, entry: Entry) -> None:
        error, known = reply.error, request.known
        is_down = error and is_silence(error) and self._health.is_still_down(request.ref.location)
        if not (error and is_down and self._serve_unchecked(request, known, error.strerror)):
            super()._conclude(request, reply, entry)

    def _finish(self, request: Request, entry: Entry) -> None:
        self._stall.progress()
        super()._finish(request, entry)

    def _serve_without_the_source(self) -> None:
        for request in [*self.asked.values(), *self._awaited, *self.todo]:
            entry = self._store.index.get(request.key)
            is_down = entry.is_stored and self._health.is_down(request.ref.location)
            if is_down and not request.done and self._serve_unchecked(request, entry):
                self._give_up(request)
        self._drop_the_done()

    def _drop_the_done(self) -> None:
        for queue in (self._awaited, self.todo):
            unfinished = [request for request in queue if not request.done]
            queue.clear()
            queue.extend(unfinished)

    def _serve_unchecked(
        self, request: Request, entry: Entry, cause: str | None = "it does not answer"
    ) -> bool:
        if request.is_outdated(entry) or not self._take(request, entry):
            return False
        self._counters.row[UNCHECKED] += 1
        self._warn(
            Notice.UNREACHABLE,
            f"Cannot reach the source to check {request}: {cause}. "
            "Serving cached copies, which may be out of date, until it answers again.",
        )
        return True

    def _describe(self) -> str:
        others = f" (and {len(self) - 1} more)" if len(self) > 1 else ""
        if begun := list(filter(began := self._channel.began, self.asked)):
            return f"the source to send {self.asked[min(begun, key=began)]}{others}"
        if self._awaited:
            holder = self._store.index.get(self._awaited[0].key).claimant
            return f"process {holder} to fetch {self._awaited[0]} from the source{others}"
        request = next(iter(self.asked.values() or self.todo), None)
        return f"a turn, under max_in_flight, to ask the source for {request}{others}"
