"""Reading members from an archive that is itself in the cache, without copying them again.

The archive's checksums cover 4 MiB each, which is far more than a member. So when such a *unit* is
first used and found sound, a checksum of each of its *slices* is cached, as a file would be.
"""

import os
import time

import numpy as np
from xxhash import xxh3_128_digest

from ssdcache._fetch.ref import Ref
from ssdcache._source.archives.extract import extract
from ssdcache._source.archives.members import Kind, Member
from ssdcache._source.source import Backends
from ssdcache._store.entry import NOTHING, PACKED, PART_SIZE, Entry, part_key
from ssdcache._store.packs import Bytes, checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import File

_SLICE = 16 << 10
_LOOK_AGAIN = 1.0  # seconds, after which an archive may have been staged or evicted
_MOST_UNITS = 8192  # whose checksums a process remembers, at 2 kB each


class Staged:
    def __init__(self, store: Store, backends: Backends) -> None:
        self._store, self._backends = store, backends
        self._copies: dict[bytes, Entry] = {}
        self._forget_at = 0.0
        self._sums: dict[tuple[int, int], list[int]] = {}

    def holds(self, ref: Ref) -> bool:
        """Tell whether the last byte of a member's range is in a cached copy of its archive."""
        if not ref.member or (whole := self._copy(ref.location, ref.version)) is NOTHING:
            return False
        offset, length, _, _, kind = ref.member[1][:5]
        return (
            kind <= Kind.DEFLATED and self._unit(ref.location, whole, offset + length - 1).is_stored
        )

    def member(self, ref: Ref) -> Bytes | None:
        """Return a member's contents, or None if the source is to be asked."""
        if not (ref.member and self.holds(ref)):
            return None
        member = Member._make(ref.member[1][:6])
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

    def _copy(self, archive: bytes, version: int) -> Entry:
        if (now := time.monotonic()) > self._forget_at:
            self._copies, self._forget_at = {}, now + _LOOK_AGAIN
        if (entry := self._copies.get(archive)) is None:
            entry = self._copies[archive] = self._store.index.get(self._backends.key(archive))
        return entry if entry.version == version and entry.is_kept else NOTHING

    def _unit(self, archive: bytes, whole: Entry, position: int) -> Entry:
        if whole.kind == PACKED:
            return whole
        key = part_key(self._backends.key(archive), whole, position // PART_SIZE)
        return self._store.index.get(key)

    def _read_unit(self, archive: bytes, unit: Entry, start: int, end: int) -> memoryview | None:
        name = Ref(archive).name
        if not unit.is_stored or (sums := self._slice_sums(unit, name)) is None:
            return None
        first, stop = start - start % _SLICE, min(end + -end % _SLICE, unit.length)
        base = unit.offset if unit.kind == PACKED else unit.offset * PART_SIZE
        self._store.runs.pin(unit.pack)
        try:
            descriptor = os.open(self._store.folder.at(unit.file_name(name)), os.O_RDONLY)
            try:
                data = memoryview(os.pread(descriptor, max(stop - first, 0), base + first))
            finally:
                os.close(descriptor)
        except OSError:
            return None
        is_sound = _sums_of(data) == sums[first // _SLICE : -(-stop // _SLICE)]
        return data[start - first : end - first] if is_sound else None

    def _slice_sums(self, unit: Entry, name: bytes) -> list[int] | None:
        """They are known by the unit's own checksum, so they can never be out of date."""
        if sums := self._sums.get(identity := (unit.length, unit.checksum)):
            return sums
        store, key = self._store, xxh3_128_digest(b"SLICES %d %d" % identity)
        entry = store.index.get(key)
        if entry.is_stored and (saved := store.packs.read(entry)) is not None:
            sums = saved.view("<u8").tolist()
        elif (data := store.packs.read(unit, name)) is not None:
            sums = _sums_of(data.data)
            self._save(File(key, name + b"/", np.array(sums, "<u8").tobytes()))
        else:
            return None
        if len(self._sums) >= _MOST_UNITS:
            self._sums = {}
        self._sums[identity] = sums
        return sums

    def _save(self, file: File) -> None:
        store = self._store
        if address := store.kept.append([file])[0]:
            entry = Entry(length=len(file.data), checksum=checksum(file.data))
            with store.index.writing():
                store.index.put(file.key, entry.stored_at(*address, PACKED, False))
            store.kept.indexed()


def _sums_of(data: memoryview) -> list[int]:
    return [checksum(data[at : at + _SLICE]) for at in range(0, len(data), _SLICE)]
