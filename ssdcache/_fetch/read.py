"""Reading samples. A hit needs no lock, no thread and no other process."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic_ns, sleep, thread_time_ns, time_ns
from typing import Any

import numpy as np

from ssdcache._base.stall import profiled
from ssdcache._fetch import large
from ssdcache._fetch.item import Item
from ssdcache._fetch.session import Session
from ssdcache._store.entry import PACKED, STREAMED, Entry
from ssdcache._store.packs import Bytes, Packs
from ssdcache._watch.board import BYTES_READ, HITS, MISSES, SINCE, SOURCE_WAIT, SSD_WAIT, STARTED

_LEAST_WAIT = 50_000  # ns; anything shorter is the clocks' noise
_BRIEFLY = 100_000_000  # ns
_WORTH_AWAITING = 16

Read = Callable[[Packs, Entry], Bytes | None]


@dataclass(slots=True)
class Tally:
    """What some reads came to. Waits are in nanoseconds."""

    samples: int = 0
    hits: int = 0
    source_wait: int = 0
    ssd_wait: int = 0


def read_many(
    session: Session,
    locations: Sequence[bytes],
    versions: Sequence[int] = (),
    tally: Tally | None = None,
    *,
    read: Read = Packs.read,
) -> list[Bytes]:
    """Return each file's bytes. Those that the store has ready are taken from it with `read`."""
    board, batch = session.board, _Batch(session, locations, versions, read)
    began, busy = monotonic_ns(), thread_time_ns()
    session.store.tend()
    claimed, unclaimed = batch.take_ready(range(len(locations)))
    idle = monotonic_ns() - began - (thread_time_ns() - busy)
    ssd_wait = board.add_wait(SSD_WAIT, idle) if idle > _LEAST_WAIT else 0
    batch.mark_read()
    source_wait = 0
    if claimed or unclaimed:
        began, busy, before = monotonic_ns(), thread_time_ns(), session.clock.waited
        with profiled("wait for the source"):
            if len(claimed) >= _WORTH_AWAITING:
                batch.fetch(unclaimed)
                batch.await_briefly(claimed[-1])
                claimed, unclaimed = batch.take_ready(claimed)
                batch.mark_read()
            batch.fetch(sorted(claimed + unclaimed))
        if waited := session.clock.waited - before:
            source_wait = board.add_wait(SOURCE_WAIT, waited)
        else:  # large files, which were all here
            ssd_wait += board.add_wait(SSD_WAIT, monotonic_ns() - began - thread_time_ns() + busy)
    found = batch.found
    count(session, len(found), batch.misses, sum(map(len, found)))
    if tally:
        tally.samples += len(found)
        tally.hits += len(found) - batch.misses
        tally.source_wait += source_wait
        tally.ssd_wait += ssd_wait
    return found


def count(session: Session, reads: int, misses: int, size: int) -> None:
    row = session.board.row
    row[HITS] += reads - misses
    row[MISSES] += misses
    row[BYTES_READ] += size
    session.board.show_warnings()


class _Batch:
    """Files that are read together, each known by its number."""

    def __init__(
        self, session: Session, locations: Sequence[bytes], versions: Sequence[int], read: Read
    ) -> None:
        self._session, self._locations, self._read = session, locations, read
        self._keys = list(map(session.source.key, locations))
        self._versions = versions or [0] * len(locations)
        self.found: list[Any] = [None] * len(locations)
        self.misses = 0
        self._first_reads: dict[bytes, int] = {}  # with the places of their rows

    def mark_read(self) -> None:
        if self._first_reads:
            self._session.store.index.mark_read(self._first_reads)
            self._first_reads.clear()

    def take_ready(self, numbers: Iterable[int]) -> tuple[list[int], list[int]]:
        """Read what is fresh and sound. Return the rest: those with a claim, and the others."""
        store, header = self._session.store, self._session.board.header
        find, packs, pread = store.index.find, store.packs, os.pread
        keys, versions, found, read = self._keys, self._versions, self.found, self._read
        since, latest = header[SINCE], time_ns() + 10**9
        claimed: list[int] = []
        unclaimed: list[int] = []
        for number in numbers:
            entry, place = find(keys[number], pread)
            is_fresh = since <= entry.checked <= latest or 0 < versions[number] == entry.version
            if is_fresh and PACKED <= entry.kind <= STREAMED:
                found[number] = read(packs, entry)
            if found[number] is None:
                (claimed if entry.claimant else unclaimed).append(number)
            elif entry.unread:
                self.misses += entry.checked >= header[STARTED]
                self._first_reads[keys[number]] = place
        return claimed, unclaimed

    def await_briefly(self, number: int) -> None:
        """Let the helper finish, which costs far less than having the pump follow each file."""
        index, began = self._session.store.index, monotonic_ns()
        while index.get(self._keys[number]).claimant and monotonic_ns() < began + _BRIEFLY:
            sleep(0.002)
            index.refresh()
        self._session.clock.waited += monotonic_ns() - began

    def fetch(self, numbers: list[int]) -> None:
        items: dict[bytes, Item] = {}
        for number in numbers:
            if (key := self._keys[number]) not in items:
                version = self._versions[number]
                items[key] = Item(self._locations[number], key, version=version, tag=[])
            items[key].tag.append(number)
        if items:
            self._session.fetch(list(items.values()))
        for item in items.values():
            if item.data is None:
                large.read_whole(self._session, item)
            assert item.data is not None
            for number in item.tag:
                self.found[number] = np.frombuffer(item.data, np.uint8)
            self.misses += item.missed * len(item.tag)
