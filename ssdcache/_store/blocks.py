"""The ranges that have been read of a file, kept as blocks in the packs.

A block has one of a few sizes and starts at a multiple of it, so a lookup need try only a few keys.
A range is stored as the fewest blocks that cover it. The largest block is a part. A part that has
smaller blocks also has a marker, which spares the search for them in all the others.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ssdcache._store.entry import NOTHING, PACKED, PART_SIZE, Entry, part_key, ranges_key
from ssdcache._store.packs import Bytes, checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile

PAGE = 4 << 10  #: the least that a mount sends, and so the least that we ask for
BLOCK_SIZES = (PART_SIZE, 256 << 10, 32 << 10, PAGE)
BLOCK_ENDING = b"/.."  #: what a block's name adds to its file's
MARKER = 0  #: the size in a marker's key


def block_key(key: bytes, whole: Entry, start: int, size: int) -> bytes:
    key = part_key(key, whole, start // PART_SIZE)
    return key if size == PART_SIZE else xxh3_128_digest(b"%s %d+%d" % (key, start, size))


class Piece(NamedTuple):
    start: int
    data: bytes | Bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


def gaps(pieces: Iterable[Piece], start: int, stop: int) -> list[tuple[int, int]]:
    """Return the ranges that some pieces, in order, leave open. None goes beyond its part."""
    found = []
    for piece in (*pieces, Piece(stop, b"")):
        while start < min(piece.start, stop):
            found.append((start, min(piece.start, stop, start - start % PART_SIZE + PART_SIZE)))
            start = found[-1][1]
        start = max(start, piece.stop)
    return found


class Blocks(NamedTuple):
    """One version of one file. A standalone file has no other blocks than its parts."""

    key: bytes
    file_name: bytes
    whole: Entry

    @property
    def name(self) -> bytes:
        return self.file_name if self.whole.is_standalone else self.file_name + BLOCK_ENDING

    def key_at(self, start: int, size: int) -> bytes:
        key = self.key if self.whole.is_standalone else ranges_key(self.key, self.file_name)
        return block_key(key, self.whole, start, size)

    def size_at(self, start: int, stop: int) -> int:
        """Return the size of the first block of a range. A file's last block may fall short."""
        return next(
            size
            for size in BLOCK_SIZES
            if not start % size and min(start + size, self.whole.length) <= stop
        )

    def is_marked(self, store: Store, start: int) -> bool:
        """Tell whether the part around a position has smaller blocks."""
        if self.whole.is_standalone:
            return False
        return store.index.get(self.key_at(start - start % PART_SIZE, MARKER)).is_stored

    def find(self, store: Store, start: int, stop: int) -> Iterator[Piece]:
        """Yield in order the sound pieces that the store has of a range. They may jut out."""
        position, missing = start - start % PAGE, dict.fromkeys(BLOCK_SIZES, -1)
        while position < stop:
            for size in BLOCK_SIZES:
                if (first := position - position % size) == missing[size]:
                    continue
                if piece := self._load(store, first, size, position, stop):
                    yield piece
                    break
                missing[size] = first
                if size == PART_SIZE and not self.is_marked(store, first):
                    break
            position = first + size

    def write(self, store: Store, start: int, data: bytes, is_borrowed: bool = False) -> Entry:
        """Keep what fits of a range within one part. The caller indexes its first block."""
        files, view, at = [], memoryview(data), 0
        while at < len(data):
            size = self.size_at(start + at, start + len(data))
            files.append(NewFile(self.key_at(start + at, size), self.name, view[at : at + size]))
            at += size
        addresses = store.borrowed.append(files) if is_borrowed else []
        if not self.is_marked(store, start):  # never borrowed, since kept blocks may rely on it
            files.append(NewFile(self.key_at(start - start % PART_SIZE, MARKER), self.name, b""))
        addresses += store.kept.append(files[len(addresses) :])
        entries = [
            Entry(0, len(file.data), checksum(file.data)).stored_at(*address, PACKED, False)
            if address
            else NOTHING
            for file, address in zip(files, addresses)
        ]
        if any(entry.is_stored for entry in entries[1:]):
            with store.index.writing():
                for file, entry in zip(files[1:], entries[1:]):
                    if entry.is_stored:
                        store.index.put(file.key, entry)
        if NOTHING in entries and not is_borrowed:
            store.warn_full()
        return entries[0]

    def _load(self, store: Store, first: int, size: int, start: int, stop: int) -> Piece | None:
        entry, slot = store.index.find(key := self.key_at(first, size))
        if not entry.is_stored or entry.length != min(size, self.whole.length - first):
            return None
        skipped, data = 0, None
        if size == PART_SIZE and (start > first or stop < first + entry.length):
            skipped, data = store.slices.read(entry, self.name, start - first, stop - first)
        else:
            data = store.packs.read(entry, self.name)
        if data is None:
            return None
        piece = Piece(first + skipped, data)
        if entry.unread and piece.stop == first + entry.length:  # a prefetched part may now go
            store.index.mark_read({key: slot})
        return piece
