"""Appending to packs.

No fsync: after a power cut an entry may point at bytes that never reached the disk. Its checksum
then fails, which reads as a miss.
"""

import contextlib
import errno
import os
from binascii import hexlify
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import add
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._store import layout
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.folder import CacheFolder
from ssdcache._store.packs import Bytes

_ALIGNMENT = 64  # so that a view can be cast to any array type
_PADDINGS = [bytes(size) for size in range(_ALIGNMENT)]
_RECORD = b"%s %d %s\0"
LONGEST_RECORD = 8192
_UNUSED = bytes(16 << 10)
_IOV_MAX = 1024
# A longer write takes huge pages, which a virtual machine may first have to get back from its host.
_LONGEST_WRITE = 256 << 10

T = TypeVar("T")
Length = TypeVar("Length", int, NDArray[np.int64])


class NewFile(NamedTuple):
    key: bytes
    name: bytes
    data: Any  #: bytes, or a view of some


def padded(length: Length) -> Length:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def name_record(key: bytes, length: int, name: bytes) -> bytes:
    return _RECORD % (hexlify(key), length, name)


def _from_names(folder: CacheFolder, pack: int, read: Callable[[BinaryIO], T], missing: T) -> T:
    for name in (layout.open_names(pack), layout.names(pack)):  # in the order of its renaming
        with contextlib.suppress(OSError), open(folder.at(name), "rb") as file:
            return read(file)
    return missing


def read_names(folder: CacheFolder, pack: int, start: int = 0) -> bytes:
    def read(file: BinaryIO) -> bytes:
        file.seek(start)
        end = len(names := file.read())
        while names.endswith(_UNUSED, 0, end):  # megabytes of it, which `rstrip` is slow to pass
            end -= len(_UNUSED)
        return names[:end].rstrip(b"\0")

    return _from_names(folder, pack, read, b"")


def records_at(folder: CacheFolder, pack: int, starts: list[int]) -> list[bytes]:
    """Return the records that start at some places in a pack's names."""

    def read(file: BinaryIO) -> list[bytes]:
        texts = (os.pread(file.fileno(), LONGEST_RECORD, start) for start in starts)
        return [text.partition(b"\0")[0] for text in texts]

    return _from_names(folder, pack, read, [b""] * len(starts))


def parse_names(names: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield the key, length and name of each file that was written to a pack."""
    for record in names.split(b"\0"):
        with contextlib.suppress(ValueError):
            key, length, name = record.split(b" ", 2)
            if len(key) == 32:
                yield bytes.fromhex(key.decode()), int(length), name


def seal(folder: CacheFolder, pack: int, used: int | None = None) -> None:
    """Give back the unused end of a pack whose writer has finished or died."""
    contents, open_names = folder.at(layout.pack(pack)), folder.at(layout.open_names(pack))
    names = read_names(folder, pack)
    if used is None and not names:  # Cutting it to nothing would harm views, if names were lost.
        folder.remove(layout.pack(pack))
        folder.remove(layout.open_names(pack))
        return
    if used is None:
        used = sum(padded(length) for _, length, _ in parse_names(names))
    with contextlib.suppress(OSError):
        if used < os.stat(contents).st_size:
            os.truncate(contents, used)
        os.truncate(open_names, len(names) + 1)
        os.rename(open_names, folder.at(layout.names(pack)))


def write_all(descriptor: int, buffers: Sequence[bytes | Bytes], offset: int) -> None:
    if max(map(len, buffers), default=0) > _LONGEST_WRITE:
        buffers = [piece for buffer in buffers for piece in _cut(buffer)]
    starts, first = list(accumulate(map(len, buffers), initial=offset)), 0
    while first < len(buffers):
        stop = min(bisect(starts, starts[first] + _LONGEST_WRITE) - 1, first + _IOV_MAX)
        group: Any = buffers[first:stop]
        if os.pwritev(descriptor, group, starts[first]) != starts[stop] - starts[first]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        first = stop


def _cut(buffer: Any) -> list[Any]:
    view = memoryview(buffer)
    return [view[at : at + _LONGEST_WRITE] for at in range(0, len(view), _LONGEST_WRITE)]


class PackWriter:
    """Fills one presized pack. An overflow pack has no list of names."""

    def __init__(
        self, folder: CacheFolder, pack: int, kind: int, size: int, names_size: int
    ) -> None:
        self.pack, self.kind, self.size, self.used = pack, kind, size, 0
        self._folder = folder
        self._names_size, self._names_used = names_size, 0
        self._descriptor = os.open(folder.at(Entry(pack, kind=kind).file_name()), os.O_WRONLY)
        self._names = -1
        if kind == PACKED:
            try:
                self._names = os.open(folder.at(layout.open_names(pack)), os.O_WRONLY)
            except OSError:
                os.close(self._descriptor)
                raise

    def append(self, files: Sequence[NewFile]) -> list[int]:
        """Write as many of the files as fit, and return their offsets."""
        if libc.linked_size(self._descriptor) != self.size:
            return []
        lengths = [len(data) for _, _, data in files]
        spares = [-length % _ALIGNMENT for length in lengths]
        offsets = list(accumulate(map(add, lengths, spares), initial=self.used))
        count, names = bisect(offsets, self.size) - 1, b""
        if self.kind == PACKED:
            some = zip(files[:count], lengths)
            records = [_RECORD % (hexlify(key), length, name) for (key, name, _), length in some]
            count = bisect([*accumulate(map(len, records))], self._names_size - self._names_used)
            # The names go first, so that sealing after a kill never cuts off an indexed file.
            libc.pwrite(self._names, names := b"".join(records[:count]), self._names_used)
        buffers = [_PADDINGS[0]] * (2 * count)
        buffers[::2] = [data for _, _, data in files[:count]]
        buffers[1::2] = [_PADDINGS[spare] for spare in spares[:count]]
        write_all(self._descriptor, buffers, self.used)
        self.used, self._names_used = offsets[count], self._names_used + len(names)
        return offsets[:count]

    def close(self) -> None:
        if self.kind != PACKED:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.used)
        os.close(self._descriptor)
        if self.kind == PACKED:
            os.close(self._names)
            seal(self._folder, self.pack, self.used)
