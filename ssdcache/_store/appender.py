"""Appending files to a series of packs, each presized within the cap."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ssdcache._store import layout
from ssdcache._store.entry import OVERFLOWED, PACKED
from ssdcache._store.folder import CacheFolder
from ssdcache._store.locks import Locks
from ssdcache._store.space import BLOCK, Space, Use
from ssdcache._store.writer import NewFile, PackWriter, name_record, padded

_SMALLEST_PACK, _LARGEST_PACK, _LARGEST_OVERFLOW_PACK = 4 << 20, 1 << 30, 64 << 20
_PACKS_IN_THE_CAP = 64  # at least, since an open pack's unused end counts against the cap
_PACKS_IN_THE_OVERFLOW = 32  # at least, since room comes back a pack at a time
_SMALL_FILE = 64 << 10  # if even this has no room, the open pack's end is of no use either
_SPARE_NAMES = 2048  # bytes, for names that are longer than a pack's first

Address = tuple[int, int]  #: a pack and an offset in it


class Presizer(NamedTuple):
    """How an appender gets its room."""

    create: Callable[[dict[str, int]], bool]  #: presize files of these names and sizes
    failed: Callable[[OSError], None]


class Appender:
    """One process's open pack for one use. Its methods never raise because the disk failed.

    A pack's id is held in the lock file until the pack is full and all its rows are written. Before
    that, compaction would take it for waste.
    """

    def __init__(
        self,
        use: Use,
        folder: CacheFolder,
        locks: Locks,
        space: Space,
        presizer: Presizer,
        mutex: threading.RLock,
    ) -> None:
        self._use, self._folder, self._locks, self._space = use, folder, locks, space
        self._presizer, self._mutex = presizer, mutex
        self._writer: PackWriter | None = None
        self._finished: set[int] = set()  # packs that are full, but still held
        self._unindexed: dict[int, set[int]] = {}  # by thread: the packs in which it owes rows
        self._written = 0
        self.is_full = False  #: a file was turned away, and no room has come since

    def append(self, files: Sequence[NewFile]) -> list[Address | None]:
        """Return where each file went, if there was room. Call `indexed` after writing its row."""
        addresses: list[Address | None] = []
        with self._mutex:
            try:
                is_new = False
                while len(addresses) < len(files):
                    writer, rest = self._writer, files[len(addresses) :]
                    if writer and (offsets := writer.append(rest)):
                        addresses += [(writer.pack, offset) for offset in offsets]
                        self._unindexed.setdefault(threading.get_ident(), set()).add(writer.pack)
                        is_new = False
                    elif is_new or not (is_new := self._start_pack(rest)):
                        addresses.append(None)
                        is_new = False
                if self._use is Use.BORROW and (writer := self._writer):
                    is_spent = None in addresses or writer.used == writer.size
                    if is_spent:  # an open pack cannot be evicted
                        self.finish_pack()
            except OSError as error:
                self._presizer.failed(error)
                self.finish_pack()
        addresses += [None] * (len(files) - len(addresses))
        self.is_full |= None in addresses
        return addresses

    def has_room_for(self, size: int) -> bool:
        """Tell whether a file of this size can be appended now, and if so reserve the room."""
        with self._mutex:
            if self._writer and self._writer.size - self._writer.used >= size:
                return True
            try:
                return self._start_pack([NewFile(bytes(16), bytes(256), bytes(size))])
            except OSError as error:
                self._presizer.failed(error)
                return False

    def indexed(self) -> None:
        """Say that what this thread appended has its rows."""
        with self._mutex:
            self._unindexed.pop(threading.get_ident(), None)
            for pack in self._finished.difference(*self._unindexed.values()):
                self._finished.remove(pack)
                self._locks.release(pack)

    def finish_pack(self) -> None:
        with self._mutex:
            writer, self._writer = self._writer, None
            if writer:
                writer.close()
                if self._use is not Use.OVERFLOW:  # such a pack lives as long as its lock
                    self._finished.add(writer.pack)

    def remove(self, pack: int) -> None:
        """Delete an overflow pack."""
        with self._mutex:
            if self._writer and self._writer.pack == pack:
                self.finish_pack()
        self._folder.remove(layout.overflow_pack(pack))
        self._locks.release(pack)

    def close(self) -> None:
        with self._mutex:
            self.finish_pack()
            self._unindexed.clear()
            self.indexed()

    def _start_pack(self, files: Sequence[NewFile]) -> bool:
        first = files[0]
        least = max(padded(len(first.data)), BLOCK)
        record = len(name_record(first.key, least, first.name))

        def names_size(size: int) -> int:
            return min(size // 8, 2 * record * size // least) + record + _SPARE_NAMES

        is_refused = self._space.is_refused(least + names_size(least), self._use)
        if is_refused or least >= 1 << 31:  # a row's offset has 32 bits
            return False
        if self._writer:
            self._written += self._writer.used
        for size in self._sizes_to_try(self._best_size(files), least):
            pack = layout.new_id(self._use is Use.BORROW)
            if self._presize(pack, size, names_size(size)):
                self.finish_pack()
                self.is_full = False
                kind = OVERFLOWED if self._use is Use.OVERFLOW else PACKED
                self._writer = PackWriter(self._folder, pack, kind, size, names_size(size))
                return True
        if least <= _SMALL_FILE:
            self.finish_pack()
        return False

    def _best_size(self, files: Sequence[NewFile]) -> int:
        if self._use is Use.SPARE:
            return sum(padded(len(file.data)) for file in files)
        cap = self._space.cap()
        if self._use is Use.OVERFLOW:
            share = self._space.overflow_slice(cap) // _PACKS_IN_THE_OVERFLOW
            return min(share, _LARGEST_OVERFLOW_PACK)
        doubled = max(self._written, _SMALLEST_PACK)  # which keeps the packs few
        return min(doubled, cap // _PACKS_IN_THE_CAP, _LARGEST_PACK)

    def _sizes_to_try(self, size: int, least: int) -> Iterator[int]:
        """Halving what room is left keeps the last packs few."""
        yield max(size // least, 1) * least  # whole files, since each pack's end is waste
        if (half := min(size, self._space.room(self._use)) // 2 // least * least) > least:
            yield half
        if size >= 2 * least:
            yield least

    def _presize(self, pack: int, size: int, names_size: int) -> bool:
        sizes = {layout.open_names(pack): names_size, layout.pack(pack): size}
        if self._use is Use.OVERFLOW:
            sizes = {layout.overflow_pack(pack): size}
        self._locks.hold(pack)
        if not (is_made := self._presizer.create(sizes)):
            self._locks.release(pack)
        return is_made
