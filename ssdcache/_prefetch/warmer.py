"""One process of `warm`: it fetches or checks each file, and reads back those that were cached."""

import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from ssdcache._base.location import show
from ssdcache._fetch.fetcher import UNLIMITED, FetchContext
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Request
from ssdcache._read.reader import Reader
from ssdcache._run.counters import BYTES_FETCHED
from ssdcache._store.entry import LARGEST_PACKED

REPORT_EVERY = 0.1
_QUEUED = 256
_MEMORY = 192 << 20
_ERRORS_KEPT = 20
_POLL = 0.02
_LONGEST_BURST = 0.5  # seconds of unused bandwidth that may be made up for


@dataclass
class WarmProgress:
    """Counts of `files` listed, then of those `fetched`, `cached`, `failed` and `did_not_fit`."""

    counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    listed: bool = False
    invalid: bool = False  #: a list file or an argument was at fault, not the source

    @property
    def done(self) -> int:
        return sum(self.counts[name] for name in ("fetched", "cached", "failed", "did_not_fit"))

    def add(self, other: "WarmProgress") -> None:
        self.counts.update(other.counts)
        self.errors = (self.errors + other.errors)[:_ERRORS_KEPT]
        self.listed |= other.listed
        self.invalid |= other.invalid


class Warmer:
    def __init__(self, context: FetchContext, reader: Reader, bytes_per_second: int | None) -> None:
        self._store, self._transfers, _, self._counters = context
        self._reader, self._rate = reader, bytes_per_second
        self._fetcher = reader.fetcher(_MEMORY)
        self._paid_until, self._paid_for = time.monotonic(), 0
        self._news = WarmProgress()
        self._refused: list[Request] = []  # fetched but not kept, perhaps for a passing reason
        self._retried: set[bytes] = set()
        self._is_full = False
        self._transfers.promise_not_to_fork()
        self._store.has_peers = False  # what it has counted as cached must stay, even if borrowed

    def run(self, work: Any, report: Callable[[WarmProgress], None], stop: Any) -> None:
        """Take lists from the queue `work` until it gives None, or `stop[0]` is set.

        They hold Refs as plain tuples, which are several times quicker to pickle.
        """
        fetcher, more, report_at = self._fetcher, True, 0.0
        while (more or fetcher or self._refused) and not stop[0]:
            if self._refused and not fetcher.asked:
                self._reconsider()
            while more and len(fetcher.todo) < _QUEUED:
                try:
                    refs = work.get(not fetcher, _POLL)
                except queue.Empty:
                    break
                more = refs is not None
                self._add(list(map(tuple.__new__, repeat(Ref), refs or ())))
            for request in fetcher.step(self._allowed()) if fetcher else ():
                self._note(request)
            if time.monotonic() > report_at:
                report_at = time.monotonic() + REPORT_EVERY
                report(self._news)
                self._news = WarmProgress()
        fetcher.close()
        self._store.close()
        report(self._news)

    def _add(self, refs: list[Ref]) -> None:
        if self._is_full:
            stored = [ref for ref in refs if self._reader.entry(ref).is_stored]
            self._news.counts["did_not_fit"] += len(refs) - len(stored)
            refs = stored
        keys = self._reader.keys_of(refs)
        self._fetcher.todo.extend(map(Request, refs, keys, repeat(Goal.KEEP)))

    def _reconsider(self) -> None:
        """Find out whether the cache is really full, once the store is willing to look again."""
        if pause := self._store.space.refused_for():
            return time.sleep(min(pause, _POLL))
        has_room_for = self._store.kept.has_room_for
        self._is_full = not has_room_for(self._transfers.typical_size)
        for request in self._refused:
            if self._is_full or not has_room_for(request.entry.length):
                self._news.counts["did_not_fit"] += 1
            else:
                self._retried.add(request.key)
                self._fetcher.todo.appendleft(self._reader.request(request.ref, Goal.KEEP))
        self._refused = []

    def _allowed(self) -> int:
        if self._refused:
            return 0
        if not self._rate:
            return UNLIMITED
        now, fetched = time.monotonic(), self._counters.row[BYTES_FETCHED]
        self._paid_until = max(self._paid_until, now - _LONGEST_BURST)
        self._paid_until += (fetched - self._paid_for) / self._rate
        self._paid_for, credit = fetched, (now - self._paid_until) * self._rate
        return int(credit // self._fetcher.next_size()) + 1 - len(self._fetcher.asked)

    def _note(self, request: Request) -> None:
        request.data, counts = None, self._news.counts
        if request.error:
            counts["failed"] += 1
            self._news.errors.append(f"{show(request.ref.location)}: {request.error.strerror}")
        elif request.entry.is_stored:
            counts["fetched" if request.missed else "cached"] += 1
            counts["bytes"] += request.entry.length
        elif self._is_full or request.key in self._retried or request.entry.length > LARGEST_PACKED:
            counts["did_not_fit"] += 1
        else:
            self._refused.append(request)
