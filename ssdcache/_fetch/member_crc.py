"""The CRC of a zip's member that comes in parts, of which no one reply holds all."""

import functools
import time
import zlib

from xxhash import xxh3_128_digest

from ssdcache._base.location import show
from ssdcache._fetch.request import Request
from ssdcache._source.archives.extract import fails_its_crc
from ssdcache._source.archives.members import LARGEST_WHOLE, ArchiveError, MemberKind
from ssdcache._store.blocks import BLOCK_SIZES, Blocks
from ssdcache._store.entry import PART_SIZE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._store.store import Store

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # with their bits reversed, as a CRC-32 has them


class MemberCrc:
    """Takes a member's bytes in any order. A row notes that they passed, to spare later reads."""

    def __init__(self, file: Request, expected: int) -> None:
        self._file, self._expected = file, expected
        self._ahead: dict[int, tuple[int, int]] = {}  # the length and CRC of pieces, by their start
        self._checked = self._crc = 0

    @classmethod
    def of(cls, file: Request, store: Store) -> "MemberCrc | None":
        """Return the check that a file still needs, if any."""
        if not file.ref.member or file.ref.length <= LARGEST_WHOLE:  # `extract` has seen all of it
            return None
        member = file.ref.listed
        if member.kind != MemberKind.STORED or store.index.get(_passed_key(file)).checked:
            return None
        return cls(file, member.check)

    def add_part(self, start: int, data: bytes | Bytes) -> None:
        self._ahead[start] = len(data), zlib.crc32(data)  # type: ignore[arg-type,unused-ignore]
        while self._checked in self._ahead:
            length, crc = self._ahead.pop(self._checked)
            self._crc = _product(self._crc, _shift_by(length)) ^ crc
            self._checked += length

    def add_read(self, start: int, data: memoryview) -> bool:
        """Take what a reader got, and tell if it `is_complete`. That takes reads in order."""
        if start <= self._checked < start + len(data):
            self._crc = zlib.crc32(data[self._checked - start :], self._crc)
            self._checked = start + len(data)
        return self.is_complete

    @property
    def is_complete(self) -> bool:
        return self._checked == self._file.ref.length

    def conclude(self, store: Store) -> ArchiveError | None:
        """Note the outcome once it `is_complete`, and return the error if there is one."""
        file = self._file
        if self._crc == self._expected:
            with store.index.writing():
                store.index.put(_passed_key(file), Entry(checked=time.time_ns()))
            return None
        # The damage may have been done on the way, so the next reader asks the source again.
        blocks, length = Blocks(file.key, file.name, file.entry), file.ref.length
        for part in range(0, length, PART_SIZE):
            sizes = BLOCK_SIZES if blocks.is_marked(store, part) else [PART_SIZE]
            stop = min(part + PART_SIZE, length)
            keys = [blocks.key_at(at, size) for size in sizes for at in range(part, stop, size)]
            store.reclaimer.forget([key for key in keys if store.index.get(key).is_stored])
        error = fails_its_crc(file.ref.path[len(file.ref.location) + 1 :])
        return ArchiveError(error.errno, error.strerror, show(file.ref.path))


def _passed_key(file: Request) -> bytes:
    """Each standalone copy is checked anew, since its bytes were fetched anew."""
    copy = file.entry.pack if file.entry.is_standalone else 0
    return xxh3_128_digest(b"CRC%s %d" % (file.key, copy))


@functools.lru_cache(16)
def _shift_by(length: int) -> int:
    """Return what a CRC is multiplied by when this many bytes follow."""
    zeros = bytes(length)
    return zlib.crc32(zeros, _ONE) ^ zlib.crc32(zeros)


def _product(one: int, other: int) -> int:
    product = 0
    for bit in range(32):
        product ^= other * (one >> (31 - bit) & 1)
        other = other >> 1 ^ _POLYNOMIAL * (other & 1)
    return product
