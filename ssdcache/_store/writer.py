"""Appending to packs.

No fsync: after a power cut an entry may point at bytes that never reached the disk. Its checksum
then fails, which reads as a miss.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._store import layout
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.folder import CacheFolder
from ssdcache._store.packs import Bytes

_ALIGNMENT = 64  # so that a view can be cast to any array type
_PADDING = bytes(_ALIGNMENT)
_IOV_MAX = 1024

Length = TypeVar("Length", int, NDArray[np.int64])


class File(NamedTuple):
    key: bytes
    name: bytes
    data: Any  #: bytes, or a view of some


def padded(length: Length) -> Length:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def name_record(key: bytes, length: int, name: bytes) -> bytes:
    return b"%s %d %s\0" % (key.hex().encode(), length, name)


def read_names(folder: CacheFolder, pack: int) -> bytes:
    for name in (layout.open_names(pack), layout.names(pack)):  # in the order of its renaming
        with contextlib.suppress(OSError), open(folder.at(name), "rb") as f:
            return f.read().rstrip(b"\0")
    return b""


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
    for start in range(0, len(buffers), _IOV_MAX):
        group = buffers[start : start + _IOV_MAX]
        size = sum(map(len, group))
        if os.pwritev(descriptor, group, offset) != size:  # type: ignore[arg-type,unused-ignore]
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        offset += size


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

    def append(self, files: Sequence[File]) -> list[int]:
        """Write as many of the files as fit, and return their offsets."""
        if libc.linked_size(self._descriptor) != self.size:
            return []
        offsets, records = [], []
        buffers: list[bytes | Bytes] = []
        end, names_end = self.used, self._names_used
        has_names = self.kind == PACKED
        for key, name, data in files:
            spare = -(length := len(data)) % _ALIGNMENT
            record = name_record(key, length, name) if has_names else b""
            if end + length + spare > self.size or names_end + len(record) > self._names_size:
                break
            offsets.append(end)
            records.append(record)
            buffers.append(data)
            if spare:
                buffers.append(_PADDING[:spare])
            end += length + spare
            names_end += len(record)
        # The names go first, so that sealing after a kill never cuts off an indexed file.
        if self.kind == PACKED:
            libc.pwrite(self._names, b"".join(records), self._names_used)
        write_all(self._descriptor, buffers, self.used)
        self.used, self._names_used = end, names_end
        return offsets

    def close(self) -> None:
        if self.kind != PACKED:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.used)
        os.close(self._descriptor)
        if self.kind == PACKED:
            os.close(self._names)
            seal(self._folder, self.pack, self.used)
