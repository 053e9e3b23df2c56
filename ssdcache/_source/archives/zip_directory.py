"""The entries of a zip's central directory, a piece at a time.

`zipfile` holds the whole directory and an object for each entry: 700 MB for a million members.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ssdcache._source.archives.members import ArchiveError, ArchiveFile

LARGEST_DIRECTORY = 2 << 30
UTF8 = 0x800  #: among an entry's flags

_PIECE, _PIECES_AT_ONCE = 512 << 10, 8
_END = struct.Struct("<4s6xHIIH")  # the directory's count, size and offset; a comment's length
_END64 = struct.Struct("<4s28xQQQ")  # the same three
_LOCATOR = struct.Struct("<4sI8xI")  # the disk that has the Zip64 record, and how many there are
_RECORDS = _END64.size + _LOCATOR.size + _END.size
_LONGEST_COMMENT = 1 << 16
_ENTRY = struct.Struct("<4sxBBxHH4xIIIHHH4xII")
_FIELD = struct.Struct("<HH")
_ZIP64, _IN_ZIP64 = 1, 0xFFFF_FFFF
_LATEST_VERSION = 63
_MOST_COUNTED = 0xFFFF  # without Zip64. Past that, some writers stop counting and some start over
_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


class MalformedError(Exception):
    """This is no zip, or a damaged one."""


class Entry(NamedTuple):
    name: bytes  #: as it is stored
    extra: bytes
    system: int  #: on which it was made
    flags: int
    method: int
    crc: int
    attributes: int
    size: int
    length: int  #: of its data in the zip
    offset: int  #: of its local header


class Directory:
    def __init__(self, file: ArchiveFile) -> None:
        self._file = file
        self._end, self._count, size, offset = _end_record(file)
        self.start = self._end - size
        self._shift = self.start - offset  # by what lies before the zip, as a self-extractor does
        if self.start < 0:
            raise MalformedError("its directory would start before the file")
        if size > LARGEST_DIRECTORY:
            raise ArchiveError("The zip's directory is past the limit of 2 GiB. Split the archive")

    def __iter__(self) -> Iterator[Entry]:
        data, at, found, shift, unpack = b"", 0, 0, self._shift, _ENTRY.unpack_from
        for piece in self._pieces():
            data, at = data[at:] + piece, 0
            while (name_at := at + _ENTRY.size) <= len(data):
                mark, system, version, flags, method, crc, length, size, *rest = unpack(data, at)
                in_name, in_extra, in_comment, attributes, offset = rest
                if mark != b"PK\1\2" or version > _LATEST_VERSION:
                    raise MalformedError(f"entry {found + 1:,} of its directory has no known form")
                extra_at = name_at + in_name
                if (end := extra_at + in_extra + in_comment) > len(data):
                    break
                name, extra = data[name_at:extra_at], data[extra_at : end - in_comment]
                if flags & UTF8 and not name.isascii() and decoded(name, "utf-8") is None:
                    raise MalformedError(f"{name!r} is marked as UTF-8, but is not")
                if extra:
                    size, length, offset = _widened(extra, [size, length, offset])
                offset, at, found = offset + shift, end, found + 1
                yield _new(
                    Entry,
                    (name, extra, system, flags, method, crc, attributes, size, length, offset),
                )
        if self._count not in (found, found & _MOST_COUNTED, min(found, _MOST_COUNTED)):
            raise ArchiveError(
                f"The zip is damaged: its directory has {found:,} entries, but should have "
                f"{self._count:,}. Copy or download it again"
            )
        if at < len(data):
            raise MalformedError("its directory ends within an entry")

    def _pieces(self) -> Iterator[bytes]:
        file, starts = self._file, range(self.start, self._end, _PIECE)
        for first in range(0, len(starts), _PIECES_AT_ONCE):
            some = starts[first : first + _PIECES_AT_ONCE]
            yield from file.each(lambda at: file.read(at, min(_PIECE, self._end - at)), some)


def fields_in(extra: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and the body of each of an entry's extra fields."""
    at = 0
    while at + _FIELD.size <= len(extra):
        kind, length = _FIELD.unpack_from(extra, at)
        body = extra[at + _FIELD.size : (at := at + _FIELD.size + length)]
        if len(body) < length:
            raise MalformedError(f"an extra field of kind {kind:#06x} is cut off")
        yield kind, body


def decoded(name: bytes, page: str) -> str | None:
    try:
        return name.decode(page)
    except UnicodeDecodeError:
        return None


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Take from the Zip64 field those of an entry's numbers that did not fit in 32 bits."""
    for kind, body in fields_in(extra):
        if kind == _ZIP64:
            places = [place for place, number in enumerate(numbers) if number == _IN_ZIP64]
            if len(body) < 8 * len(places):
                raise MalformedError("a Zip64 field is too short")
            for place, number in zip(places, struct.unpack_from(f"<{len(places)}Q", body)):
                numbers[place] = number
    return numbers


def _end_record(file: ArchiveFile) -> tuple[int, int, int, int]:
    """Return where the directory ends, and its count, size and offset as the zip gives them."""

    def last(length: int) -> bytes:
        return file.read(max(0, file.size - length), min(length, file.size)) if file.size else b""

    tail = last(_RECORDS)
    at = len(tail) - _END.size
    if at < 0 or not (tail.startswith(b"PK\5\6", at) and tail.endswith(b"\0\0")):  # a comment
        tail = last(_RECORDS + _LONGEST_COMMENT)
        at = tail.rfind(b"PK\5\6", max(0, len(tail) - _END.size - _LONGEST_COMMENT))
    if not 0 <= at <= len(tail) - _END.size:
        raise MalformedError("it has no end record")
    _, count, size, offset, _ = _END.unpack_from(tail, at)
    if (locator := at - _LOCATOR.size) >= 0 and tail.startswith(b"PK\6\7", locator):
        _, disk, disks = _LOCATOR.unpack_from(tail, locator)
        if disk or disks > 1:
            raise MalformedError("it spans several disks")
        if (wide := locator - _END64.size) >= 0 and tail.startswith(b"PK\6\6", wide):
            _, count, size, offset = _END64.unpack_from(tail, at := wide)
    return file.size - len(tail) + at, count, size, offset
