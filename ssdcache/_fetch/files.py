"""File objects on cached files."""

import errno
import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from ssdcache._base.location import show
from ssdcache._fetch.reader import Reader
from ssdcache._fetch.request import Request
from ssdcache._store.entry import PART_SIZE
from ssdcache._store.packs import Bytes

_MOST_READ_AHEAD = 16  # parts
_PARTS_HELD = 2  # from earlier reads, for formats that jump between an index and their data


def in_memory(data: bytes | Bytes) -> BinaryIO:
    return io.BufferedReader(io.BytesIO(bytes(data)))  # type: ignore[type-var,unused-ignore]


def file_of(opened: Request, reader: Callable[[], Reader]) -> BinaryIO:
    """Return a file on a request whose goal was OPEN. It may be read after a fork."""
    return (
        io.BufferedReader(LargeFile(opened, reader))
        if opened.data is None
        else in_memory(opened.data)
    )


class LargeFile(io.RawIOBase):
    """One version of a file, fetched a part at a time as it is read."""

    def __init__(self, opened: Request, reader: Callable[[], Reader]) -> None:
        self._opened, self._reader, self._size = opened, reader, opened.entry.length
        self.name = show(opened.ref.location)
        self._position = 0
        self._held: dict[int, memoryview] = {}
        self._next_part, self._read_ahead = -1, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", self.name)
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self._position
        end = max(start, min(start + len(target), self._size))
        while self._position < end:
            number, skip = divmod(self._position, PART_SIZE)
            if number not in self._held:
                self._load(number, (end - 1) // PART_SIZE + 1)
            piece = self._held[number][skip : skip + end - self._position]
            target[self._position - start :][: len(piece)] = piece
            self._position += len(piece)
        return end - start

    def _load(self, first: int, stop: int) -> None:
        opened, reader = self._opened, self._reader()
        self._read_ahead = 2 * self._read_ahead + 1 if first == self._next_part else 0
        stop = max(stop, first + 1 + self._read_ahead)
        stop = min(stop, first + _MOST_READ_AHEAD, opened.entry.part_count)
        self._held = dict(list(self._held.items())[-_PARTS_HELD:])
        some = Request(opened.ref, opened.key, screened=opened.screened, entry=opened.entry)
        (fetcher := reader.fetcher()).add_parts(some, range(first, stop))
        reader.fetch([], fetcher)
        data = memoryview(some.data)  # type: ignore[arg-type]
        for number in range(first, stop):
            self._held[number] = data[(number - first) * PART_SIZE :][:PART_SIZE]
        self._next_part, self._read_ahead = stop, min(self._read_ahead, _MOST_READ_AHEAD)
