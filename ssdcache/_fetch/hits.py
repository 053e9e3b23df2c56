"""Reading a batch of hits. It needs no thread and no other process."""

import os
from collections.abc import Sequence
from typing import Any

from ssdcache._fetch.ref import Ref
from ssdcache._run.state import RunState
from ssdcache._store.entry import OVERFLOWED, PACKED
from ssdcache._store.packs import Load
from ssdcache._store.store import Store


class Batch:
    """Refs that are read together, each known by its number."""

    __slots__ = ("claimed", "first_reads", "found", "keys", "misses", "refs", "unclaimed")

    def __init__(self, refs: Sequence[Ref], keys: Sequence[bytes]) -> None:
        self.refs, self.keys = refs, keys
        self.found: list[Any] = [None] * len(refs)
        self.misses = 0
        self.first_reads: dict[bytes, int] = {}  #: prefetched keys, with the slots of their rows
        self.claimed: list[int] = []  #: what was not ready, and is being fetched by someone
        self.unclaimed: list[int] = []  #: the rest of what was not ready


def read_hits(
    store: Store, state: RunState, batch: Batch, numbers: Sequence[int], load: Load
) -> None:
    """Load those of a batch that are fresh, sound and in a pack, and sort out the others."""
    packs, is_fresh = store.packs, state.freshness().holds
    refs, keys, found = batch.refs, batch.keys, batch.found
    batch.claimed, batch.unclaimed = [], []
    entries, slots = store.index.find_all([keys[number] for number in numbers], os.pread)
    for number, entry, slot in zip(numbers, entries, slots):
        ref = refs[number]
        if PACKED <= entry.kind <= OVERFLOWED and is_fresh(entry, ref.version, ref.location):
            found[number] = load(packs, entry)
        if found[number] is None:
            (batch.claimed if entry.claimant else batch.unclaimed).append(number)
        elif entry.unread:
            batch.misses += state.is_first_use(entry)
            batch.first_reads[keys[number]] = slot
