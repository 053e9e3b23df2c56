"""Reading samples. A hit needs no lock, no thread and no other process."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic_ns, thread_time_ns, time_ns

import numpy as np

from ssdcache._fetch import large
from ssdcache._fetch.item import Item
from ssdcache._fetch.session import Session
from ssdcache._store.entry import PACKED, STREAMED, Entry
from ssdcache._store.packs import Bytes, Packs
from ssdcache._watch.board import BYTES_READ, HITS, MISSES, SINCE, SOURCE_WAIT, SSD_WAIT, STARTED
from ssdcache._watch.stall import profiled

_LEAST_WAIT = 50_000  # ns; anything shorter is the clocks' noise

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
    store, board = session.store, session.board
    began, busy = monotonic_ns(), thread_time_ns()
    store.tend()
    key_of, get, packs, pread = session.source.key, store.index.get, store.packs, os.pread
    since, latest = board.header[SINCE], time_ns() + 10**9
    found: list[Bytes] = []
    missing: dict[bytes, Item] = {}
    unread: list[bytes] = []
    misses = 0
    for place, location in enumerate(locations):
        key = key_of(location)
        entry = get(key, pread)
        version = versions[place] if versions else 0
        data = None
        if PACKED <= entry.kind <= STREAMED and (
            since <= entry.checked <= latest or 0 < version == entry.version
        ):
            data = read(packs, entry)
        if data is None:
            missing.setdefault(key, Item(location, key, version=version, tag=[])).tag.append(place)
        elif entry.unread:
            misses += entry.checked >= board.header[STARTED]
            unread.append(key)
        found.append(data)  # type: ignore[arg-type]
    idle = monotonic_ns() - began - (thread_time_ns() - busy)
    ssd_wait = board.add_wait(SSD_WAIT, idle) if idle > _LEAST_WAIT else 0
    if unread:
        store.index.mark_read(unread)
    source_wait = 0
    if missing:
        began = monotonic_ns()
        misses += _read_missing(session, list(missing.values()), found)
        source_wait = board.add_wait(SOURCE_WAIT, monotonic_ns() - began)
    count(session, len(found), misses, sum(map(len, found)))
    if tally:
        tally.samples += len(found)
        tally.hits += len(found) - misses
        tally.source_wait += source_wait
        tally.ssd_wait += ssd_wait
    return found


def count(session: Session, reads: int, misses: int, size: int) -> None:
    row = session.board.row
    row[HITS] += reads - misses
    row[MISSES] += misses
    row[BYTES_READ] += size
    session.board.show_warnings()


def _read_missing(session: Session, items: list[Item], found: list[Bytes]) -> int:
    misses = 0
    with profiled("wait for the source"):
        session.fetch(items)
        for item in items:
            if item.data is None:
                large.read_whole(session, item)
            assert item.data is not None
            for place in item.tag:
                found[place] = np.frombuffer(item.data, np.uint8)
            misses += item.missed * len(item.tag)
    return misses
