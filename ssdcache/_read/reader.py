"""Reading through the cache: hits first, and a fetcher for the rest."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic_ns, sleep, thread_time_ns

import numpy as np
from xxhash import xxh3_128_digest

from ssdcache import _native
from ssdcache._base.processes import is_working
from ssdcache._base.stall import profiled
from ssdcache._fetch.demand import DemandFetcher
from ssdcache._fetch.fetcher import UNLIMITED, FetchContext
from ssdcache._fetch.ref import Ref, keys_of
from ssdcache._fetch.request import Goal, Inquiry, Kind, Request
from ssdcache._fetch.staged import Staged
from ssdcache._read.hits import Allocate, Batch, Joined, read_hits, read_joined
from ssdcache._run.counters import SOURCE_WAIT, SSD_WAIT, Tally
from ssdcache._run.notices import Notices
from ssdcache._source.source import Backends
from ssdcache._store.entry import Entry
from ssdcache._store.packs import Bytes, Load, Packs

_LEAST_WAIT = 50_000  # ns; anything shorter is the clocks' noise
_MANY = 16  # misses of a batch, which are cheaper to await and then read as hits
# All in seconds.
_AWAIT_FOR, _SHORTEST_POLL, _LOOK_AT_CLAIMANT_AFTER = 0.25, 0.002, 0.04


class Reader:
    def __init__(
        self, context: FetchContext, backends: Backends, staged: Staged, notices: Notices
    ) -> None:
        self._context, self._backends = context, backends
        self._store, _, self._state, self._counters = context
        self._notices, self.store = notices, self._store
        self.staged = staged

    def read(
        self, refs: Sequence[Ref], load: Load = Packs.copies, tally: Tally | None = None
    ) -> list[Bytes]:
        """Return each ref's bytes. Those that the store has ready are taken from it with `load`."""
        return self._read(Batch(refs, self.keys_of(refs)), load, tally or Tally())

    def read_joined(
        self, refs: Sequence[Ref], allocate: Allocate, load: Load, tally: Tally
    ) -> Joined | list[Bytes]:
        """Like `read`, but in one piece of memory if that is quick, as it usually is."""
        batch = Batch(refs, self.keys_of(refs))
        if not _native.IS_USED:
            return self._read(batch, load, tally)
        joined = self._read_joined(batch, allocate, tally)
        is_staged = any(refs[n].member and self.staged.holds(refs[n]) for n in batch.unclaimed)
        if (batch.claimed or batch.unclaimed) and not is_staged:
            with profiled("wait for the source"), self.timed(tally):
                self._bring(batch)
            joined = self._read_joined(batch, allocate, tally)
        if not joined:
            return self._read(batch, load, tally)
        missed = int(joined.sizes[list(batch.missed)].sum()) if batch.missed else 0
        self._count(batch, len(joined.data), missed, tally)
        return joined

    def read_if_hit(self, ref: Ref) -> Bytes | None:
        self._read_hits(batch := Batch([ref], self.keys_of([ref])), Packs.copies, tally := Tally())
        data: Bytes | None = batch.found[0]
        if data is not None:
            self._count(batch, len(data), len(data) * len(batch.missed), tally)
        return data

    def request(self, ref: Ref, goal: Goal = Goal.READ) -> Request:
        return Request(ref, ref.key(self._backends), goal)

    def sends_ranges(self, ref: Ref) -> bool:
        return self._backends.sends_ranges(ref.location)

    def key_of(self, ref: Ref) -> bytes:
        return ref.key(self._backends)

    def keys_of(self, refs: Iterable[Ref]) -> list[bytes]:
        return keys_of(refs, self._backends)

    def about(self, kind: Kind, location: bytes) -> Inquiry:
        """Return a request for a listing, a resolved folder, a size or a version."""
        key = xxh3_128_digest(kind.name.encode() + self._backends.key(location))
        return Inquiry(location, key, kind)

    def entry(self, ref: Ref) -> Entry:
        """Return what the index has for a ref, however old."""
        return self._store.index.get(ref.key(self._backends))

    def fetcher(self, memory: int = UNLIMITED) -> DemandFetcher:
        return DemandFetcher(self._context, self._notices.warn, memory)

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
        """Count files that were handed out other than by `read`. A LargeFile counts its bytes."""
        misses = sum(request.missed for request in requests)
        whole = [one for one in requests if one.goal is not Goal.OPEN or one.data is not None]
        size = sum(request.entry.length for request in whole)
        missed = sum(request.entry.length for request in whole if request.missed)
        from_peers = sum(request.from_peers for request in whole)
        self._counters.add_reads(len(requests) + more_hits, misses, size, missed, from_peers)
        self._notices.show()

    def count_bytes(self, size: int, missed_size: int, from_peers: int) -> None:
        self._counters.add_reads(0, 0, size, missed_size, from_peers)

    def uncount(self, size: int) -> None:
        """Take back a read that was only ahead of a reader's. If it was a miss, that one is."""
        self._counters.add_reads(-1, 0, -size, 0)

    def count_miss_after_all(self, opened: Request) -> None:
        """Count as a miss a file that was a hit when it was opened, but needs the source now."""
        opened.missed = True
        self._counters.add_reads(0, 1, 0, 0)

    def count_unread(self, size: int) -> None:
        """Count bytes that were fetched into an overflow pack, and that their reader skipped."""
        self._state.unread += size

    def _read(self, batch: Batch, load: Load, tally: Tally) -> list[Bytes]:
        self._read_hits(batch, load, tally)
        if batch.unclaimed:
            self._read_staged(batch)
        if batch.claimed or batch.unclaimed:
            with profiled("wait for the source"), self.timed(tally):
                self._read_misses(batch, load)
        missed = sum(len(batch.found[number]) for number in batch.missed)
        self._count(batch, sum(map(len, batch.found)), missed, tally)
        return batch.found

    def _read_hits(self, batch: Batch, load: Load, tally: Tally) -> None:
        began, busy = monotonic_ns(), thread_time_ns()
        self._store.refresh()
        read_hits(self._store, self._state, batch, batch.unfound(), load)
        tally.ssd_wait += self._count_idle(began, busy)
        self._mark_read(batch)

    def _read_joined(self, batch: Batch, allocate: Allocate, tally: Tally) -> Joined | None:
        began, busy = monotonic_ns(), thread_time_ns()
        self._store.refresh()
        joined = read_joined(self._store, self._state, batch, allocate)
        tally.ssd_wait += self._count_idle(began, busy)
        self._mark_read(batch)
        return joined

    def _read_staged(self, batch: Batch) -> None:
        for number in batch.unclaimed:
            batch.found[number] = self.staged.member(batch.refs[number])
        batch.unclaimed = [number for number in batch.unclaimed if batch.found[number] is None]

    def _read_misses(self, batch: Batch, load: Load) -> None:
        if len(batch.claimed) + len(batch.unclaimed) >= _MANY:
            self._bring(batch)
            read_hits(self._store, self._state, batch, batch.unfound(), load)
            self._mark_read(batch)
        self._fetch_into(batch, sorted(batch.claimed + batch.unclaimed))

    def _bring(self, batch: Batch) -> None:
        """Fetch the misses that nobody has claimed, and give the others a moment to come."""
        self._fetch_into(batch, batch.unclaimed)
        self._await_briefly([batch.keys[number] for number in batch.claimed])

    def _fetch_into(self, batch: Batch, numbers: list[int]) -> None:
        if not numbers:
            return
        refs, keys = batch.refs, batch.keys
        requests = {keys[number]: Request(refs[number], keys[number]) for number in numbers}
        self.fetch(requests.values())
        for number in numbers:
            request = requests[keys[number]]
            assert request.data is not None
            batch.found[number] = np.frombuffer(request.data, np.uint8)
            if request.missed:
                batch.missed[number] = request.from_peers

    def _await_briefly(self, keys: list[bytes]) -> None:
        """Watch others' claims, the last first. That is cheaper than a fetcher, but not as sure."""
        index, began, waited = self._store.index, monotonic_ns(), 0.0
        while keys and waited < _AWAIT_FOR:
            if not (claimant := index.get(keys[-1]).claimant):
                keys = [key for key, now in zip(keys, index.find_all(keys)[0]) if now.claimant]
            elif waited > _LOOK_AT_CLAIMANT_AFTER and not is_working(claimant):
                break
            else:
                sleep(_SHORTEST_POLL + waited / 4)
                index.refresh()
            waited = (monotonic_ns() - began) / 1e9
        self._counters.this_thread.waited += int(waited * 1e9)

    def _mark_read(self, batch: Batch) -> None:
        if batch.first_reads:
            self._store.index.mark_read(batch.first_reads)
            batch.first_reads.clear()

    def _count_idle(self, began: int, busy: int) -> int:
        idle = monotonic_ns() - began - (thread_time_ns() - busy)
        return self._counters.add_wait(SSD_WAIT, idle) if idle > _LEAST_WAIT else 0

    def _count(self, batch: Batch, size: int, missed_size: int, tally: Tally) -> None:
        from_peers = sum(batch.missed.values())
        self._counters.add_reads(len(batch.found), len(batch.missed), size, missed_size, from_peers)
        self._notices.show()
        tally.samples += len(batch.found)
        tally.size += size
        tally.missed += missed_size
        tally.from_peers += from_peers
