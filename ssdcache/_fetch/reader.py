"""Reading through the cache: hits first, and a fetcher for the rest."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic_ns, sleep, thread_time_ns

import numpy as np
from xxhash import xxh3_128_digest

from ssdcache._base.stall import profiled
from ssdcache._fetch.demand import DemandFetcher
from ssdcache._fetch.fetcher import UNLIMITED, FetchContext
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.hits import Batch, read_hits
from ssdcache._fetch.ref import Ref, keys_of
from ssdcache._fetch.request import Goal, Kind, Request
from ssdcache._fetch.staged import Staged
from ssdcache._run.counters import SOURCE_WAIT, SSD_WAIT, Tally
from ssdcache._run.notices import Notices
from ssdcache._source.source import Backends
from ssdcache._store.entry import Entry
from ssdcache._store.packs import Bytes, Load, Packs

_LEAST_WAIT = 50_000  # ns; anything shorter is the clocks' noise
# If the helper has claimed this many of a batch, watching the last is cheaper than a fetcher.
_WORTH_AWAITING, _AWAIT_FOR, _AWAIT_POLL = 16, 100_000_000, 0.002


class Reader:
    def __init__(
        self, context: FetchContext, backends: Backends, health: SourceHealth, notices: Notices
    ) -> None:
        self._context, self._backends, self._health = context, backends, health
        self._store, _, self._state, self._counters = context
        self._notices, self.store = notices, self._store
        self.staged = Staged(self._store, backends)

    def read(
        self, refs: Sequence[Ref], load: Load = Packs.copies, tally: Tally | None = None
    ) -> list[Bytes]:
        """Return each ref's bytes. Those that the store has ready are taken from it with `load`."""
        tally = tally or Tally()
        batch = self._read_hits(refs, load, tally)
        if batch.unclaimed:
            self._read_staged(batch)
        if batch.claimed or batch.unclaimed:
            with profiled("wait for the source"), self.timed(tally):
                self._read_misses(batch, load)
        self._count(batch, tally)
        return batch.found

    def read_if_hit(self, ref: Ref) -> Bytes | None:
        batch = self._read_hits([ref], Packs.copies, tally := Tally())
        data: Bytes | None = batch.found[0]
        if data is not None:
            self._count(batch, tally)
        return data

    def request(self, ref: Ref, goal: Goal = Goal.READ) -> Request:
        return Request(ref, ref.key(self._backends), Kind.FILE, goal)

    def sends_ranges(self, ref: Ref) -> bool:
        return self._backends.sends_ranges(ref.location)

    def key_of(self, ref: Ref) -> bytes:
        return ref.key(self._backends)

    def about(self, kind: Kind, location: bytes) -> Request:
        """Return a request for a listing, a resolved folder or a size."""
        key = xxh3_128_digest(kind.name.encode() + self._backends.key(location))
        return Request(Ref(location), key, kind)

    def entry(self, ref: Ref) -> Entry:
        """Return what the index has for a ref, however old."""
        return self._store.index.get(ref.key(self._backends))

    def fetcher(self, memory: int = UNLIMITED) -> DemandFetcher:
        return DemandFetcher(self._context, self._health, self._notices.warn, memory)

    def fetched(
        self, requests: Iterable[Request], fetcher: DemandFetcher | None = None
    ) -> Iterator[Request]:
        """Yield each request when it has its outcome, or raise the first error."""
        fetcher = self.fetcher() if fetcher is None else fetcher
        with contextlib.closing(fetcher.run(requests)) as outcomes:
            for request in outcomes:
                if request.error:
                    raise request.error
                yield request

    def fetch(self, requests: Iterable[Request], fetcher: DemandFetcher | None = None) -> None:
        for _ in self.fetched(requests, fetcher):
            pass

    @contextlib.contextmanager
    def timed(self, tally: Tally) -> Iterator[None]:
        """Count the time with requests open as the source's, or else idle time as the SSD's."""
        counters = self._counters
        began, busy, before = monotonic_ns(), thread_time_ns(), counters.this_thread.waited
        yield
        if waited := counters.this_thread.waited - before:
            tally.source_wait += counters.add_wait(SOURCE_WAIT, waited)
        else:
            tally.ssd_wait += self._count_idle(began, busy)

    def count(self, requests: Sequence[Request], more_hits: int = 0) -> None:
        """Count files that were handed out other than by `read`."""
        misses = sum(request.missed for request in requests)
        size = sum(request.entry.length for request in requests)
        self._counters.add_reads(len(requests) + more_hits, misses, size)
        self._notices.show()

    def count_miss_after_all(self, opened: Request) -> None:
        """Count as a miss a file that was a hit when it was opened, but needs the source now."""
        opened.missed = True
        self._counters.add_reads(0, 1, 0)

    def count_unread(self, size: int) -> None:
        """Count bytes that were fetched into an overflow pack, and that their reader skipped."""
        self._state.unread += size

    def _read_hits(self, refs: Sequence[Ref], load: Load, tally: Tally) -> Batch:
        batch = Batch(refs, keys_of(refs, self._backends))
        began, busy = monotonic_ns(), thread_time_ns()
        self._store.refresh()
        read_hits(self._store, self._state, batch, range(len(refs)), load)
        tally.ssd_wait += self._count_idle(began, busy)
        self._mark_read(batch)
        return batch

    def _read_staged(self, batch: Batch) -> None:
        for number in batch.unclaimed:
            batch.found[number] = self.staged.member(batch.refs[number])
        batch.unclaimed = [number for number in batch.unclaimed if batch.found[number] is None]

    def _read_misses(self, batch: Batch, load: Load) -> None:
        if len(claimed := batch.claimed) >= _WORTH_AWAITING:
            self._fetch_into(batch, batch.unclaimed)
            self._await_briefly(batch.keys[claimed[-1]])
            read_hits(self._store, self._state, batch, claimed, load)
            self._mark_read(batch)
        self._fetch_into(batch, sorted(batch.claimed + batch.unclaimed))

    def _fetch_into(self, batch: Batch, numbers: list[int]) -> None:
        requests = {batch.keys[n]: Request(batch.refs[n], batch.keys[n]) for n in numbers}
        if requests:
            self.fetch(requests.values())
        for number in numbers:
            request = requests[batch.keys[number]]
            assert request.data is not None
            batch.found[number] = np.frombuffer(request.data, np.uint8)
            batch.misses += request.missed

    def _await_briefly(self, key: bytes) -> None:
        index, began = self._store.index, monotonic_ns()
        while index.get(key).claimant and monotonic_ns() < began + _AWAIT_FOR:
            sleep(_AWAIT_POLL)
            index.refresh()
        self._counters.this_thread.waited += monotonic_ns() - began

    def _mark_read(self, batch: Batch) -> None:
        if batch.first_reads:
            self._store.index.mark_read(batch.first_reads)
            batch.first_reads.clear()

    def _count_idle(self, began: int, busy: int) -> int:
        idle = monotonic_ns() - began - (thread_time_ns() - busy)
        return self._counters.add_wait(SSD_WAIT, idle) if idle > _LEAST_WAIT else 0

    def _count(self, batch: Batch, tally: Tally) -> None:
        self._counters.add_reads(len(batch.found), batch.misses, sum(map(len, batch.found)))
        self._notices.show()
        tally.samples += len(batch.found)
        tally.hits += len(batch.found) - batch.misses
