"""Reading a batch of hits. It needs no thread and no other process."""

import os
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdcache import _native
from ssdcache._fetch.ref import LazyRefs, MountedFiles, Ref
from ssdcache._run.state import Freshness, RunState
from ssdcache._store.entry import OVERFLOWED, PACKED, Entry, Rows
from ssdcache._store.packs import Bytes, Load
from ssdcache._store.store import Store


class Joined(NamedTuple):
    """A batch's bytes, end to end."""

    data: Bytes
    sizes: NDArray[np.int64]


#: It gives memory of at least some size, if it can.
Allocate = Callable[[int], Bytes | None]


class Batch:
    """Refs that are read together, each known by its number."""

    __slots__ = ("claimed", "first_reads", "found", "keys", "missed", "refs", "unclaimed")

    def __init__(self, refs: Sequence[Ref], keys: list[bytes]) -> None:
        self.refs, self.keys = refs, keys
        self.found: list[Any] = [None] * len(refs)
        #: Those that were fetched, now or by prefetching, each with the bytes that peers sent.
        self.missed: dict[int, int] = {}
        self.first_reads: dict[bytes, int] = {}  #: prefetched keys, with the slots of their rows
        self.claimed: list[int] = []  #: what was not ready, and is being fetched by someone
        self.unclaimed: list[int] = []  #: the rest of what was not ready

    def unfound(self) -> list[int]:
        return [number for number, data in enumerate(self.found) if data is None]


def read_hits(
    store: Store, state: RunState, batch: Batch, numbers: Sequence[int], load: Load
) -> None:
    """Load those of a batch that are fresh, sound and in a pack, and sort out the others."""
    refs, keys, found = batch.refs, batch.keys, batch.found
    freshness, are_unpinned = state.freshness(), type(refs) is MountedFiles
    entries, slots = store.index.find_all([keys[number] for number in numbers], os.pread)
    ready = [
        PACKED <= entry.kind <= OVERFLOWED
        and (
            (are_unpinned and freshness.covers(entry.checked))  # which needs no Ref
            or freshness.holds(entry, (ref := refs[number]).version, ref.location, ref.size > 0)
        )
        for number, entry in zip(numbers, entries)
    ]
    for number, data in zip(
        compress(numbers, ready), load(store.packs, [*compress(entries, ready)])
    ):
        found[number] = data
    batch.claimed, batch.unclaimed = [], []
    for number, entry, slot in zip(numbers, entries, slots):
        if found[number] is None:
            (batch.claimed if entry.claimant else batch.unclaimed).append(number)
        elif entry.unread:
            if state.is_first_use(entry):
                batch.missed[number] = entry.length * entry.is_from_a_peer
            batch.first_reads[keys[number]] = slot


def read_joined(store: Store, state: RunState, batch: Batch, allocate: Allocate) -> Joined | None:
    """Like `read_hits` for a whole batch, in C, but load nothing unless all of it is ready."""
    rows, freshness = store.index.rows(batch.keys), state.freshness()
    are_ready, has_unread, size, kinds = _native.loops.survey(
        rows, freshness.since, freshness.until
    )
    batch.claimed, batch.unclaimed = [], []
    if not are_ready and len(waiting := np.flatnonzero(~_are_ready(freshness, batch.refs, rows))):
        is_claimed = rows["claimant"][waiting] != 0
        batch.claimed, batch.unclaimed = waiting[is_claimed].tolist(), waiting[~is_claimed].tolist()
        return None
    if (memory := allocate(size)) is None or not store.packs.copy_joined(rows, kinds, memory):
        return None
    if has_unread:
        unread = rows["unread"]
        missed = np.flatnonzero(state.are_first_uses(unread, rows["checked"]))
        from_peers = (rows["length"] * (unread > 1))[missed]
        batch.missed.update(zip(missed.tolist(), from_peers.tolist()))
        batch.first_reads.update(compress(zip(batch.keys, rows["slot"].tolist()), unread.tolist()))
    return Joined(memory[:size], rows["length"])


def _are_ready(freshness: Freshness, refs: Sequence[Ref], rows: Rows) -> NDArray[np.bool_]:
    kinds, times = rows["kind"], rows["checked"]
    are_packed = (kinds >= PACKED) & (kinds <= OVERFLOWED)
    ready: NDArray[np.bool_] = are_packed & freshness.covers(times)
    if isinstance(refs, LazyRefs) and refs.versions:  # as `holds` would say, without a Ref for each
        versions = np.array(refs.versions, np.uint64)
        ready |= are_packed & (versions != 0) & (versions == rows["version"])
    if len(older := np.flatnonzero(are_packed & ~ready)):
        found = zip(older.tolist(), rows["version"][older].tolist(), times[older].tolist())
        ready[older] = [
            freshness.holds(
                Entry(version=version, checked=checked), refs[at].version, refs[at].location
            )
            for at, version, checked in found
        ]
    return ready
