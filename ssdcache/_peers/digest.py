"""Which node to ask for something: one whose *digest* lists it, or else its *owner*.

A digest is a Bloom filter of the keys that a node has. Owners come from rendezvous hashing over the
nodes' seeds, so a node that is lost moves only its own share.
"""

import threading
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ssdcache._fetch.ref import member_ref, table_key
from ssdcache._order.permutation import Hashes, mix
from ssdcache._source.base import Stat
from ssdcache._source.source import Backends
from ssdcache._store.entry import (
    LARGEST_PACKED,
    PACKED,
    PART_SIZE,
    STANDALONE,
    Entry,
    part_key,
    ranges_key,
)
from ssdcache._store.index import Index
from ssdcache._transfer.wire import Want

_BITS_FOR_A_KEY, _PROBES = 16, 5  # for one false yes in 700
_MOST_BYTES = 32 << 20
_REST = 20  # times as long as it took to make one, before the next
_MEMBERS_TOGETHER = 1 << 20  # bytes of an archive that have one owner, so that reads can be shared

#: For each want, the keys under which a node may have it, each as two words.
Keys = NDArray[np.uint64]


def part_in_packs(key: bytes, location: bytes, version: int, number: int) -> bytes:
    """Return the key of a part in a pack, which is the same on every node."""
    return part_key(ranges_key(key, location), Entry(version=version), number)


def keys_of(wants: Sequence[Want], backends: Backends) -> tuple[Keys, Hashes]:
    """Return the wants' keys, and the hashes that pick their owners."""
    keys, lots = [], []
    for want in wants:
        file = backends.key(location := want.location)
        file = table_key(backends, location) if want.is_table else file
        start = want.member.offset if want.member else want.start
        own = part = file
        if want.member or want.length:
            own = part = part_in_packs(file, location, want.version, start // PART_SIZE)
        if want.member:
            archive = location, Stat(want.size, want.version)
            own = member_ref(archive, want.path, want.member).key_within(file)
        keys.append(own + part + file)
        lots.append(start // (_MEMBERS_TOGETHER if want.member else PART_SIZE))
    words = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 3, 2)
    return words, mix(words[:, 2, 0] + np.array(lots, np.uint64))


def ranks(hashes: Hashes, seeds: Sequence[int]) -> Hashes:
    """Return for each hash a number for each node. The node with the highest is the owner."""
    return mix(hashes[:, None] ^ np.array(seeds, np.uint64)) | np.uint64(1)


def holds(digest: bytes, keys: Keys) -> NDArray[np.bool_]:
    """Tell for each want whether a digest seems to list one of its keys."""
    if not digest:
        return np.zeros(len(keys), bool)
    bits = _bits(keys, 8 * len(digest))
    found = np.frombuffer(digest, np.uint8)[bits >> 3] >> (bits & 7) & 1
    return np.asarray(found.all(-1).any(-1))


def _bits(keys: Keys, size: int) -> NDArray[np.intp]:
    steps = np.arange(_PROBES, dtype=np.uint64)
    return ((keys[..., :1] + steps * keys[..., 1:]) % np.uint64(size)).astype(np.intp)


class OwnDigest:
    def __init__(self, index: Index) -> None:
        self._index, self._mutex = index, threading.Lock()
        self._digest, self._good_until = b"", 0.0

    def unless(self, checksum: int) -> bytes:
        """Return the digest, or b"" if it has this checksum."""
        with self._mutex:
            if (began := time.monotonic()) > self._good_until:
                self._digest = self._make()
                self._good_until = began + _REST * (time.monotonic() - began)
            return b"" if xxh3_64_intdigest(self._digest) == checksum else self._digest

    def _make(self) -> bytes:
        self._index.refresh()
        found = []
        for keys, rows in self._index.pieces():
            are_standalone = rows["kind"] == STANDALONE
            are_whole = are_standalone & (rows["length"] <= LARGEST_PACKED)
            found.append(keys[(rows["kind"] == PACKED) | are_whole].tobytes())
            for key in keys[are_standalone].tolist():
                found += self._parts_of(key)
        words = np.frombuffer(b"".join(found), np.uint64).reshape(-1, 2)
        size = min(len(words) * _BITS_FOR_A_KEY // 8 + 1, _MOST_BYTES)
        bits = np.zeros(8 * size, bool)
        bits[_bits(words, len(bits))] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def _parts_of(self, key: bytes) -> list[bytes]:
        """A row does not tell a path from a URL, so each part is listed for both."""
        whole = self._index.get(key)
        parts, _ = self._index.find_all([part_key(key, whole, n) for n in range(whole.part_count)])
        return [
            part_in_packs(key, location, whole.version, number)
            for number, part in enumerate(parts)
            for location in (b"/", b"")
            if part.is_stored
        ]
