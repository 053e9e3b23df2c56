"""Reading a little of a part, whose checksum covers all of it.

The first read checks the whole part, and notes a checksum for each slice. Later reads copy and
check only the slices that they need.
"""

import os
from array import array

import numpy as np

from ssdcache._store.entry import PART, PART_SIZE, Entry
from ssdcache._store.folder import CacheFolder
from ssdcache._store.packs import Bytes, Packs, checksum

_SLICE = 32 << 10
_MOST_PARTS = 16384  # 64 GiB of data, for 20 MB of memory


def _checksums(data: Bytes) -> "array[int]":
    return array("Q", [checksum(data[at : at + _SLICE]) for at in range(0, len(data), _SLICE)])


class Slices:
    def __init__(self, folder: CacheFolder, packs: Packs) -> None:
        self._folder, self._packs = folder, packs
        self._known: dict[tuple[int, int, int], array[int]] = {}

    def read(self, entry: Entry, name: bytes, start: int, stop: int) -> tuple[int, Bytes | None]:
        """Return where the slices around a range begin, and their bytes if those are sound."""
        first, last = start // _SLICE, -(-min(stop, entry.length) // _SLICE)
        start, stop = first * _SLICE, min(last * _SLICE, entry.length)
        copy = (entry.pack, entry.offset, entry.checksum)
        if known := self._known.get(copy):
            data = self._unchecked(entry, name, start, stop)
            return start, data if _checksums(data) == known[first:last] else None
        if (whole := self._packs.read(entry, name)) is None:
            return start, None
        if len(self._known) >= _MOST_PARTS:
            self._known = {}
        self._known[copy] = _checksums(whole)
        return start, whole[start:stop].copy()

    def _unchecked(self, entry: Entry, name: bytes, start: int, stop: int) -> Bytes:
        offset = entry.offset * PART_SIZE if entry.kind == PART else entry.offset
        try:
            with open(self._folder.at(entry.file_name(name)), "rb", buffering=0) as file:
                data = os.pread(file.fileno(), stop - start, offset + start)
        except OSError:
            data = b""
        return np.frombuffer(data, np.uint8)
