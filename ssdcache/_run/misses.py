"""The latest files for which a loader's samples went to the source, as in _native/hook/notes.c.

Writers take no lock, so one may be lost or torn. That only spoils a guess.
"""

import struct
from typing import NamedTuple

from ssdcache._run.memory import RunMemory

SLOTS = 64
SLOT = struct.Struct("=q496s")
_COUNT_SIZE = 8


class Miss(NamedTuple):
    size: int
    path: bytes  #: with its folder's links resolved


class MissRing:
    def __init__(self, memory: RunMemory) -> None:
        region = memory.regions["misses"]
        self._count, self._slots = region[:_COUNT_SIZE].cast("q"), region[_COUNT_SIZE:]

    @property
    def count(self) -> int:
        return self._count[0]

    def add(self, miss: Miss) -> None:
        SLOT.pack_into(self._slots, self.count % SLOTS * SLOT.size, *miss)
        self._count[0] += 1

    def between(self, start: int, stop: int) -> list[Miss]:
        """Return those of some numbers that are still there, but for paths too long for a slot."""
        places = (number % SLOTS * SLOT.size for number in range(max(start, stop - SLOTS), stop))
        slots = (SLOT.unpack_from(self._slots, place) for place in places)
        return [
            Miss(size, text.partition(b"\0")[0])
            for size, text in slots
            if text.startswith(b"/") and b"\0" in text
        ]
