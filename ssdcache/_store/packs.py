"""Reading packs. Nothing leaves here unless its checksum matches."""

import contextlib
import errno
import mmap
import os
import resource
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ssdcache import _native
from ssdcache._base import libc, limits
from ssdcache._store.descriptors import Held
from ssdcache._store.entry import OVERFLOWED, PACKED, PART, PART_SIZE, Entry, Rows
from ssdcache._store.folder import CacheFolder

Bytes = NDArray[np.uint8]

checksum: Callable[[Any], int] = xxh3_64_intdigest

_MADV_POPULATE_READ = 22  # Linux 5.14
_MOST_OPEN = 4096  # and at most a quarter of the descriptors. A mapped pack takes two


class _Open(Held):
    """An open pack. It closes with its last user, and its map with the last view."""

    def __init__(self, path: str, largest_map: float) -> None:
        super().__init__(os.open(path, os.O_RDONLY))
        self.size = os.fstat(self.descriptor).st_size
        self.map = None
        if 0 < self.size <= largest_map:
            # Not `self.size`: the writer may cut off the pack's unused end at any moment.
            with contextlib.suppress(OSError):  # out of address space, so hits are copies
                self.map = mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ)
                self.bytes: Bytes = np.frombuffer(self.map, np.uint8)


class Packs:
    def __init__(self, folder: CacheFolder, use_mmap: bool, pin: Callable[[int], None]) -> None:
        self._folder, self._pin = folder, pin
        self._open: dict[int, _Open] = {}
        self._most_open = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_OPEN)
        self._most_mapped = self._most_open // 2 if use_mmap else 0
        self._can_populate = True
        self._address_space = limits.address_space()

    def read(self, entry: Entry, name: bytes = b"", into: Bytes | None = None) -> Bytes | None:
        """Return a copy of an entry's bytes, or None if they are gone or damaged.

        The kernel copies and the copy is checked, so no damage at any moment can get through.
        """
        pack_id, length, expected, _, _, offset, _, _, kind, _, _ = entry
        if kind == PART:
            offset *= PART_SIZE
        try:
            pack = self._open.get(pack_id) or self._opened(entry, name)
            if into is None:
                into = np.frombuffer(os.pread(pack.descriptor, length, offset), np.uint8)
            else:
                os.preadv(pack.descriptor, (into,), offset)  # type: ignore[arg-type,unused-ignore]
            if checksum(into) == expected:
                return into
        except (OSError, ValueError):
            pass
        self._open.pop(pack_id, None)
        return None

    def copies(self, entries: Sequence[Entry]) -> list[Bytes | None]:
        return list(map(self.read, entries))

    def views(self, entries: Sequence[Entry]) -> list[Bytes | None]:
        return list(map(self.view, entries))

    def copy_joined(self, rows: Rows, kinds: dict[int, int], memory: Bytes) -> bool:
        """Like `read` for a batch, end to end, in C. Tell whether all are sound.

        `kinds` says of each of their packs whether it is PACKED or OVERFLOWED.
        """
        try:
            packs = {  # held meanwhile
                one: self._open.get(one) or self._opened(Entry(one, kind=kind), b"")
                for one, kind in kinds.items()
            }
        except (OSError, ValueError):
            return False
        descriptors = {one: pack.descriptor for one, pack in packs.items()}
        return _native.loops.copy_hits(rows, descriptors, memory)

    def view(self, entry: Entry) -> Bytes | None:
        """Like `read`, but without a copy where the pack is mapped."""
        pack_id, length, expected, _, _, offset, _, _, _, _, _ = entry
        try:
            pack = self._open.get(pack_id) or self._opened(entry, b"")
            if pack.map is None or not length:
                return self.read(entry)
            self._touch(pack, pack.map, offset, length)
            data = pack.bytes[offset : offset + length]
            if checksum(data) == expected:
                return data
        except (OSError, ValueError):
            pass
        self._open.pop(pack_id, None)
        return None

    def _will_need(self, entry: Entry) -> bool:
        """Start reading a packed entry into the page cache. Return whether its pack is there."""
        try:
            pack = self._open.get(entry.pack) or self._opened(entry, b"")
        except (OSError, ValueError):
            return False
        if entry.length:
            libc.will_need(pack.descriptor, entry.offset, entry.length)
        return entry.offset + entry.length <= pack.size

    def exists(self, entry: Entry, name: bytes) -> bool:
        """Tell whether an entry's file is there. Packed bytes start coming into the page cache."""
        if entry.kind == PACKED:
            return self._will_need(entry)
        return entry.is_stored and os.path.exists(self._folder.at(entry.file_name(name)))

    def drop_changed(self) -> None:
        """Let go of deleted packs, whose space is not free until then, and of shortened ones."""
        for pack_id, pack in list(self._open.items()):
            if libc.linked_size(pack.descriptor) != pack.size:
                self._open.pop(pack_id, None)

    def stop_mapping(self) -> None:
        self._most_mapped = 0
        self.close()

    def close(self) -> None:
        self._open.clear()

    def _opened(self, entry: Entry, name: bytes) -> _Open:
        kept = entry.kind == PACKED and len(self._open) < self._most_open
        mapped = kept and len(self._open) < self._most_mapped
        path, largest_map = self._folder.at(entry.file_name(name)), self._address_space * mapped
        if mapped and largest_map < limits.UNLIMITED:
            largest_map -= sum(one.size for one in list(self._open.values()) if one.map)
        try:
            pack = _Open(path, largest_map)
        except OSError as error:
            if error.errno != errno.EMFILE or not self._open:
                raise
            self.close()  # the script needs the descriptors more than we do
            pack = _Open(path, 0)
        if entry.kind != OVERFLOWED:
            self._pin(entry.pack)
        if kept:
            self._open[entry.pack] = pack
        return pack

    def _touch(self, pack: _Open, memory: mmap.mmap, offset: int, length: int) -> None:
        """Fault pages in so that a short pack or a bad sector is an error rather than SIGBUS."""
        if self._can_populate:
            lead = offset % mmap.PAGESIZE
            try:
                return memory.madvise(_MADV_POPULATE_READ, offset - lead, length + lead)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._can_populate = False
        if os.fstat(pack.descriptor).st_size < offset + length:
            raise OSError(errno.EIO, "the pack is too short")


#: `Packs.copies`, `Packs.views` or the like
Load = Callable[[Packs, Sequence[Entry]], list[Bytes | None]]
