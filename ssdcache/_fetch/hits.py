"""Reading a batch of hits. It needs no thread and no other process."""

import os
from collections.abc import Sequence
from itertools import compress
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
    refs, keys, found = batch.refs, batch.keys, batch.found
    since, until, _ = freshness = state.freshness()
    entries, slots = store.index.find_all([keys[number] for number in numbers], os.pread)
    ready = [
        PACKED <= entry.kind <= OVERFLOWED
        and (
            since <= entry.checked <= until  # as `holds` begins, without the call
            or freshness.holds(entry, refs[number].version, refs[number].location)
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
            batch.misses += state.is_first_use(entry)
            batch.first_reads[keys[number]] = slot
