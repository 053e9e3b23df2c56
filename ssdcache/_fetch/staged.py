"""Reading members from an archive that is itself in the cache, without copying them again.

A *unit* is what one checksum of the archive covers: a part, or all of a small one.
"""

import time
from collections.abc import Iterator

import numpy as np

from ssdcache._base.location import is_url
from ssdcache._fetch.ref import COMPLETED, Ref, member_ref, table_key
from ssdcache._source.archives.extract import extract
from ssdcache._source.archives.members import MemberKind, Members
from ssdcache._source.base import Stat, same_but_for_ctime
from ssdcache._source.source import Backends
from ssdcache._store.blocks import Blocks
from ssdcache._store.entry import NOTHING, OVERFLOWED, PACKED, PART_SIZE, SPARSE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._store.store import Store
from ssdcache._store.upgrade import drop_doubtful_parts

_LOOK_AGAIN = 1.0  # seconds, after which an archive may have been staged or evicted
_LOOKED_UP_AT_ONCE = 4096


class Staged:
    def __init__(self, store: Store, backends: Backends) -> None:
        self._store, self._backends = store, backends
        self._copies: dict[bytes, Entry] = {}
        self._forget_at = 0.0

    def holds(self, ref: Ref) -> bool:
        """Tell whether the last byte of a member's range is in a cached copy of its archive."""
        if not ref.member or (whole := self._copy(ref.location, ref.version)) is NOTHING:
            return False
        last = (member := ref.listed).offset + member.length - 1
        return (
            member.kind <= MemberKind.DEFLATED and self._unit(ref.location, whole, last).is_stored
        )

    def has_a_copy(self, archive: bytes, version: int) -> bool:
        return self._copy(archive, version) is not NOTHING

    def member(self, ref: Ref) -> Bytes | None:
        """Return a member's contents, or None if the source is to be asked."""
        if not (ref.member and self.holds(ref)):
            return None
        member = ref.listed
        if (data := self.read(ref.location, ref.version, member.offset, member.length)) is None:
            return None
        try:
            return np.frombuffer(extract(member, b"", data), np.uint8)
        except OSError:  # the usual way will meet it too, and say where
            return None

    def read(self, archive: bytes, version: int, start: int, length: int) -> bytes | None:
        """Return a range of an archive, if the cache has a sound copy of it in that version."""
        if (whole := self._copy(archive, version)) is NOTHING:
            return None
        size = whole.length if whole.kind == PACKED else PART_SIZE
        pieces, end = [], start + length
        for first in range(start - start % size, end, size):
            span = max(start - first, 0), min(end - first, size)
            if (
                piece := self._read_unit(archive, self._unit(archive, whole, first), *span)
            ) is None:
                return None
            pieces.append(piece)
        data = b"".join(pieces)
        return data if len(data) == length else None

    def cached_rows(self, archive: bytes, stat: Stat, members: Members) -> Iterator[int]:
        key = self._backends.key(archive)
        for first in range(0, len(members), _LOOKED_UP_AT_ONCE):
            rows = members.rows[first : first + _LOOKED_UP_AT_ONCE].tolist()
            keys = [member_ref((archive, stat), b"", row).key_within(key) for row in rows]
            entries, _ = self._store.index.find_all(keys)
            yield from (row for row, entry in enumerate(entries, first) if entry.is_stored)

    def forget_tables(self, archive: bytes) -> None:
        variants = (b"", COMPLETED)
        self._store.reclaimer.forget([table_key(self._backends, archive, one) for one in variants])

    def _copy(self, archive: bytes, version: int) -> Entry:
        if (now := time.monotonic()) > self._forget_at:
            self._copies, self._forget_at = {}, now + _LOOK_AGAIN
        if (entry := self._copies.get(archive)) is None:
            entry = self._store.index.get(key := self._backends.key(archive))
            if not is_url(archive):
                drop_doubtful_parts(self._store, key, entry)
            self._copies[archive] = entry
        if entry.version != version and same_but_for_ctime(entry.version, version):
            # A table from before versions held the ctime has the whole version only in its row.
            version = self._store.index.get(table_key(self._backends, archive)).version
        is_copy = entry.is_kept or (entry.kind == SPARSE and self._store.has_peers)
        return entry if entry.version == version and is_copy else NOTHING

    def _unit(self, archive: bytes, whole: Entry, position: int) -> Entry:
        if whole.kind == PACKED:
            return whole
        blocks = Blocks(self._backends.key(archive), archive, whole)
        part = self._store.index.get(blocks.key_at(position - position % PART_SIZE, PART_SIZE))
        return NOTHING if part.kind == OVERFLOWED else part

    def _read_unit(self, archive: bytes, unit: Entry, start: int, end: int) -> memoryview | None:
        first, data = self._store.slices.read(unit, Ref(archive).name, start, end)
        return None if data is None else data.data[start - first : end - first]
