"""The table of an archive's members, and the limits on it.

Encoded, it has in this order:

- a `Header` of 32 bytes: three counts of 8 bytes, a byte for each other field, and zeros;
- 30 bytes for each `Member`: three numbers of 8 bytes, a check of 4, and two single bytes;
- the names, as a tar stores them or as decoded from a zip, each ended by a NUL;
- the targets of the symbolic links in order, each ended by a NUL.
"""

import contextlib
import errno
import io
import mmap
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

T = TypeVar("T")
R = TypeVar("R")

MOST_MEMBERS = 50_000_000
LONGEST_NAME = 4096
MOST_EXPANDED = 1 << 30  #: a deflated member is expanded in memory, and must be smaller than this
LARGEST_WHOLE = 8 << 20  #: a larger member is read in parts, unless it is deflated
LONGEST_RUN = 512 << 10  #: of members that one read brings; more would cost parallelism
_WIDEST_GAP = 2048  # padding, and the PAX header that wds2idx leaves out
#: Of the checks that a scan makes. A table that passed fewer is checked again before it is used.
REVISION = 1


class ArchiveError(OSError, ValueError):
    """An archive cannot be read, and asking again will not help. The caller adds its name."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*((errno.EINVAL, *arguments) if len(arguments) == 1 else arguments))


class MemberKind(IntEnum):
    """How a member is stored. These numbers are on disk."""

    TAR = 0
    STORED = 1
    DEFLATED = 2
    FOLDER = 3
    SYMLINK = 4
    DANGLING = 5
    SPARSE = 6
    ENCRYPTED = 7
    OTHER_METHOD = 8
    TOO_LARGE = 9
    UNLISTABLE = 10  #: stands for the contents of an inner tar that could not be scanned


class Member(NamedTuple):
    """All that is needed to fetch one member, and to know that it is the right one."""

    offset: int  #: of its first header
    length: int  #: of the range that holds its headers and data
    size: int  #: once extracted
    #: In a tar, the CRC-32 of its name. In a zip, that of its contents, XOR its `name_check`
    #: unless the scan has seen its header, as it has for a stored member over `LARGEST_WHOLE`.
    check: int
    kind: int
    is_link: bool = False  #: a hard link, whose other fields are its target's

    def comes_next(self, end: int) -> bool:
        """Tell whether a read that ends there could go on into this member."""
        return 0 <= self.offset - end <= _WIDEST_GAP


ROW = np.dtype(list(zip(Member._fields, ("<i8", "<i8", "<i8", "<u4", "u1", "?"))))
Rows = NDArray[np.void]
Piece = bytes | bytearray | memoryview
_ROW = struct.Struct("<qqqIB?")
_BATCH = 256 << 10  # bytes of names
_MOVED_AT_ONCE = 1 << 20  # bytes
_SYMLINK = int(MemberKind.SYMLINK)
_HEADER = struct.Struct("<QQQ?B6x")


class Header(NamedTuple):
    """Of encoded `Members`."""

    rows: int
    own: int
    names: int  #: their bytes
    is_complete: bool
    revision: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Header":
        return cls(*_HEADER.unpack_from(data))


class ArchiveFile(NamedTuple):
    """One version of an archive."""

    read: Callable[[int, int], bytes]  #: by start and length, from any thread
    size: int
    threads: int = 1  #: how many requests may be under way at once

    def part(self, start: int, size: int) -> "ArchiveFile":
        return ArchiveFile(lambda at, length: self.read(start + at, length), size)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if self.threads == 1 or len(items) < 2:
            return list(map(function, items))
        pool = ThreadPoolExecutor(self.threads, "ssdcache-scan")
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True, eq=False)
class Members:
    """The archive's own members in their order, and then those of the tars inside it."""

    rows: Rows
    joined: bytes  #: the names as they are stored, each ended by a NUL
    targets: Sequence[bytes]  #: of the symbolic links, in order
    own: int  #: how many rows are the archive's own
    is_complete: bool = True  #: a wds2idx file leaves out links, folders and hidden files
    revision: int = REVISION

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Member:
        return Member(*self.rows.item(row))

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return starts_of(self.joined)

    def name(self, row: int) -> bytes:
        return self.joined[self.starts[row] : self.starts[row + 1] - 1]

    def pieces(self, prefix: bytes = b"") -> list[Piece]:
        """Return its encoding, for `glued`."""
        counts = (len(self), self.own, len(self.joined))
        header = _HEADER.pack(*counts, self.is_complete, self.revision)
        rows = getattr(self.rows.base, "obj", None)
        if not (type(rows) is bytearray and len(rows) == self.rows.nbytes):  # as a `Builder` has it
            rows = self.rows.view(np.uint8).data
        return [prefix, header, rows, self.joined, join(self.targets)]

    def encode(self, prefix: bytes = b"") -> bytes:
        return b"".join(self.pieces(prefix))

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "Members":
        _, own, length, is_complete, revision = Header.of(data)
        rows = cls.rows_in(data)
        names = _HEADER.size + rows.nbytes
        targets = bytes(data[names + length :]).split(b"\0")[:-1]
        return cls(rows, bytes(data[names : names + length]), targets, own, is_complete, revision)

    @staticmethod
    def rows_in(data: bytes | memoryview) -> Rows:
        return np.frombuffer(data, ROW, Header.of(data).rows, _HEADER.size)


class Builder:
    """Gathers members without keeping an object for each."""

    def __init__(self) -> None:
        self._rows, self._names = bytearray(), io.BytesIO()  # whose value is no copy
        self._targets: list[bytes] = []

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def add(self, name: bytes, member: tuple[int, ...], target: bytes = b"") -> None:
        """Add a name, with the fields of a `Member`."""
        if len(name) > LONGEST_NAME or len(target) > LONGEST_NAME:
            raise ArchiveError(f"A member's name is past the limit of {LONGEST_NAME:,} bytes")
        if len(self._rows) >= MOST_MEMBERS * _ROW.size:
            raise too_many()
        self._rows += _ROW.pack(*member)
        self._names.write(name + b"\0")
        _, _, _, _, kind, _ = member
        if kind == _SYMLINK:
            self._targets.append(target)

    def build(self) -> Members:
        """The builder is of no use afterwards."""
        names, self._names = self._names.getvalue(), io.BytesIO()
        return Members(np.frombuffer(self._rows, ROW), names, self._targets, len(self))


def glued(pieces: list[Piece]) -> memoryview:
    """Empty a list into one buffer. Unlike `join`, this frees each piece as it is copied."""
    whole = np.empty(end := sum(map(len, pieces)), np.uint8).data  # untouched, it takes no memory
    while pieces:
        start = end - len(pieces[-1])
        _move_the_last(pieces, whole[start:end])
        end = start
    return whole


def _move_the_last(pieces: list[Piece], into: memoryview) -> None:
    """Copy it from its end. Python shrinks a buffer in place, unless something else uses it."""
    source = io.BytesIO(pieces.pop()) if type(pieces[-1]) is bytes else pieces.pop()
    for start in reversed(range(0, len(into), _MOVED_AT_ONCE)):
        part = into[start : start + _MOVED_AT_ONCE]
        if isinstance(source, io.BytesIO):
            source.seek(start)
            source.readinto(part)
            source.truncate(start)
        else:
            part[:] = source[start : start + _MOVED_AT_ONCE]
            if isinstance(source, bytearray):
                with contextlib.suppress(BufferError):
                    del source[start:]


def too_many() -> ArchiveError:
    return ArchiveError(f"The archive is past the limit of {MOST_MEMBERS:,} members. Split it")


def nest(outer: Members, inner: Iterable[Members]) -> Members:
    tables = [outer, *inner]
    if len(tables) == 1:
        return outer
    if sum(map(len, tables)) > MOST_MEMBERS:
        raise too_many()
    rows = np.concatenate([table.rows for table in tables])
    targets = [target for table in tables for target in table.targets]
    return Members(rows, b"".join(table.joined for table in tables), targets, len(outer))


def name_check(stored: bytes) -> int:
    """Of a zip's member. Some writers turn its backslashes into slashes only in the directory."""
    return zlib.crc32(stored.replace(b"\\", b"/"))


def join(names: Sequence[bytes]) -> bytes:
    return b"\0".join(names) + b"\0" if names else b""


def starts_of(joined: bytes) -> NDArray[np.int64]:
    """Return where each name starts, and lastly where the next one would."""
    letters = np.frombuffer(joined, np.uint8)
    starts, count = np.zeros(joined.count(0) + 1, np.int64), 1
    for first in range(0, len(joined), _BATCH):
        ends = np.flatnonzero(letters[first : first + _BATCH] == 0)
        starts[count : (count := count + len(ends))] = ends + first + 1
    return starts


def in_batches(joined: bytes) -> Iterator[list[bytes]]:
    """Yield the names in order, without making objects of them all at once."""
    start = 0
    while start < len(joined):
        end = joined.find(b"\0", min(start + _BATCH, len(joined) - 1))
        yield joined[start:end].split(b"\0")
        start = end + 1


def hashes_of(joined: bytes) -> NDArray[np.uint64]:
    hashes, count = outside_the_heap(joined.count(0), np.uint64), 0
    for names in in_batches(joined):
        hashes[count : (count := count + len(names))] = list(map(xxh3_64_intdigest, names))
    return hashes


def outside_the_heap(count: int, kind: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros. The heap of a scan's thread would never give its memory back."""
    size = max(1, count * np.dtype(kind).itemsize)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), kind, count)


def clean(name: bytes) -> bytes:
    """Return the path at which a member would be unpacked, which is never above the top."""
    return b"/".join(part for part in name.split(b"/") if part not in (b"", b".", b".."))
