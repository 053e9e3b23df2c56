"""Reading a little of a part or a packed file, whose checksum covers all of it.

The first read checks the whole, and caches a checksum for each of its slices, as a file would be.
Later reads copy and check only the slices that they need.
"""

import os
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_128_digest

from ssdcache._store.appender import Appender
from ssdcache._store.entry import OVERFLOWED, PACKED, PART, PART_SIZE, Entry
from ssdcache._store.folder import CacheFolder
from ssdcache._store.index import Index
from ssdcache._store.packs import Bytes, Packs, checksum
from ssdcache._store.writer import NewFile

_SLICE, _SUM = 16 << 10, 8
_MOST_REMEMBERED = 8192  # in a process, at 2 kB for a part


def _checksums(data: Bytes) -> bytes:
    view = data.data
    sums = [checksum(view[at : at + _SLICE]) for at in range(0, len(view), _SLICE)]
    return np.array(sums, "<u8").tobytes()


def _key(entry: Entry) -> bytes:
    return xxh3_128_digest(b"SLICES %d %d" % (entry.length, entry.checksum))


class Slices:
    def __init__(
        self,
        folder: CacheFolder,
        index: Index,
        packs: Packs,
        kept: Appender,
        pin: Callable[[int], None],
    ) -> None:
        self._folder, self._index, self._packs, self._kept = folder, index, packs, kept
        self._pin = pin
        self._known: dict[tuple[int, int], bytes] = {}

    def read(self, entry: Entry, name: bytes, start: int, stop: int) -> tuple[int, Bytes | None]:
        """Return where the slices around a range begin, and their bytes if those are sound."""
        first, last = start // _SLICE, -(-min(stop, entry.length) // _SLICE)
        start, stop = first * _SLICE, min(last * _SLICE, entry.length)
        if start >= stop or not entry.is_stored or (sums := self._sums(entry, name)) is None:
            return start, None
        offset = entry.offset * PART_SIZE if entry.kind == PART else entry.offset
        if entry.kind != OVERFLOWED:
            self._pin(entry.pack)
        try:
            descriptor = os.open(self._folder.at(entry.file_name(name)), os.O_RDONLY)
            try:
                data = np.frombuffer(os.pread(descriptor, stop - start, offset + start), np.uint8)
            finally:
                os.close(descriptor)
        except OSError:
            return start, None
        return start, data if _checksums(data) == sums[first * _SUM : last * _SUM] else None

    def save(self, entry: Entry, name: bytes, data: Bytes) -> None:
        """Spare the first reader of bytes that have just been stored."""
        self._save(NewFile(_key(entry), name + b"/", _checksums(data)))

    def prepare(self, entry: Entry, name: bytes) -> None:
        """Like `save`, for bytes that were stored before."""
        self._sums(entry, name)

    def _sums(self, entry: Entry, name: bytes) -> bytes | None:
        """They are known by the checksum of the whole, so they can never be out of date."""
        if sums := self._known.get(identity := (entry.length, entry.checksum)):
            return sums
        saved = self._index.get(key := _key(entry))
        if saved.is_stored and (data := self._packs.read(saved)) is not None:
            sums = data.tobytes()
        elif (data := self._packs.read(entry, name)) is not None:
            sums = _checksums(data)
            if entry.kind != OVERFLOWED:
                self._save(NewFile(key, name + b"/", sums))
        else:
            return None
        if len(self._known) >= _MOST_REMEMBERED:
            self._known = {}
        self._known[identity] = sums
        return sums

    def _save(self, file: NewFile) -> None:
        if address := self._kept.append([file])[0]:
            entry = Entry(length=len(file.data), checksum=checksum(file.data))
            with self._index.writing():
                self._index.put(file.key, entry.stored_at(*address, PACKED, False))
            self._kept.indexed()
