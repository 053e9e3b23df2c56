"""The index: a hash table in one file, a page to a bucket.

A lookup is one read and takes no lock. Writers lock a bucket to keep each other's rows, not for
safety: a torn, stale or junk row fails its CRC or its checksum, and reads as a miss. So they go on
without a lock whose holder is stuck. Rows are never deleted or moved, so a row whose slot is known
is changed without its bucket's lock. A full bucket makes the table be written anew, without the
rows whose packs are gone; only that makes all the other writers wait.

There is a power of two of 4,096-byte buckets. A key's bucket is the top bits of its first four
bytes. A bucket has 51 rows, filled from the front, and then 16 zero bytes. It is read with `pread`,
not through a map, since truncating the index must be a miss and not SIGBUS. A rank that lost its
core while it held a lock on the whole table would stall the others.
"""

import contextlib
import errno
import itertools
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from ssdcache import _native
from ssdcache._base import libc
from ssdcache._base.settings import Settings
from ssdcache._store import layout
from ssdcache._store.descriptors import Held
from ssdcache._store.entry import (
    CHECKED_SIZE,
    FOUND,
    NOTHING,
    ROW,
    ROW_SIZE,
    SPARSE,
    UNREAD_AT,
    USED_AT,
    Entry,
    Rows,
    encode,
    row_dtype,
)
from ssdcache._store.folder import CacheFolder
from ssdcache._store.locks import Locks
from ssdcache._store.space import Space, Use

_PAGE = 4096
_ROWS = _PAGE // ROW_SIZE
_FEWEST_BUCKETS = 4
_ROWS_AFTER_REBUILD = 18  # a bucket's mean; one of them is full when the mean nears 30
_ROWS_WHEN_EXPECTED = 25
_TRACES_KEPT = 2  # a bucket's mean, beside the live rows
_CAP_PER_EXPECTED_BYTE = 256  # the rows may never come, so they get little of the cap
_BUCKETS_AT_ONCE = 1024
_MOST_READ_AHEAD, _READ_AHEAD_STEP = 512 << 20, 128 << 10  # the kernel cuts a longer hint short
_REBUILD_PAUSE = 2.0  # seconds, after one found no room
_OLDEST_CLAIM = 3600  # seconds; an older one's holder is long gone
_CRC = Entry._fields.index("crc")
_BUCKET_LOCKS = 1 << 32  # where they start in the lock file
_HASH = struct.Struct(">I").unpack_from
_new = tuple.__new__
_FIELDS = row_dtype(hash=(">u4", 0), key=("V16", 0))

_Pread = Callable[[int, int, int], bytes]


class _IndexFile(Held):
    """One file of the index. A row's slot is its offset plus `base`: void in other tables."""

    _serials = itertools.count()

    def __init__(self, descriptor: int = -1, buckets: int = 0) -> None:
        super().__init__(descriptor)
        self.buckets, self.size, self.base = buckets, buckets * _PAGE, next(self._serials) << 48
        self.pieces = max(1, buckets // _BUCKETS_AT_ONCE)  #: in which it is scanned
        self.for_c = (descriptor, buckets, self.base)

    def has(self, slot: int) -> bool:
        return 0 <= slot - self.base < self.size


class Index:
    def __init__(self, folder: CacheFolder, locks: Locks, space: Space, settings: Settings) -> None:
        self._folder, self._locks, self._space, self._settings = folder, locks, space, settings
        self._table = _IndexFile()
        self._locked = 0  # the byte of the bucket that we hold
        self._no_rebuild_until = 0.0
        self.is_malformed = False
        self.refresh()

    def is_outdated(self) -> bool:
        table = self._table
        return bool(table.size) and libc.linked_size(table.descriptor) != table.size

    def refresh(self) -> None:
        """Follow the table to its current file. Until then, lookups may miss."""
        if self._table.size and not self.is_outdated():
            return
        try:
            descriptor = _open(self._folder.at(layout.INDEX))
        except OSError:
            self._table = _IndexFile()
            return
        buckets, rest = divmod(os.fstat(descriptor).st_size, _PAGE)
        # Else read-ahead makes large folios, and each small write dirties a whole one.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.is_malformed = buckets.bit_count() != 1 or bool(rest)
        self._table = _IndexFile(descriptor, 0 if self.is_malformed else buckets)
        if self.is_malformed:
            self._folder.damaged("its index has the wrong size")

    def read_ahead(self) -> None:
        """Bring a table of moderate size into the page cache."""
        table = self._table
        for start in range(0, min(table.size, _MOST_READ_AHEAD), _READ_AHEAD_STEP):
            libc.will_need(table.descriptor, start, _READ_AHEAD_STEP)

    def get(self, key: bytes, read: _Pread = libc.pread) -> Entry:
        return self.find(key, read)[0]

    def find(self, key: bytes, read: _Pread = libc.pread) -> tuple[Entry, int]:
        """Return a key's entry, and the slot where its row is or could go: -1 if nowhere."""
        table = self._table
        start = (_HASH(key)[0] * table.buckets >> 32) * _PAGE
        try:
            page = read(table.descriptor, _PAGE if table.buckets else 0, start)
        except OSError:
            return NOTHING, -1
        start += table.base
        at = page.find(key)
        if at < 0 or at + ROW_SIZE > len(page):
            free = -1 if page[-1:] != b"\0" else page[USED_AT::ROW_SIZE].find(0)  # not in junk
            return NOTHING, -1 if free < 0 else start + free * ROW_SIZE
        row = ROW.unpack_from(page, at)
        if row[_CRC] != crc32(page[at : at + CHECKED_SIZE]):
            return NOTHING, start + at
        return _new(Entry, row), start + at

    def find_all(
        self, keys: list[bytes], read: _Pread = libc.pread
    ) -> tuple[list[Entry], list[int]]:
        if _native.IS_USED:
            table = self._table  # which keeps its descriptor open
            return _native.loops.find_rows(table.for_c, keys, NOTHING)
        found = [self.find(key, read) for key in keys]
        return [entry for entry, _ in found], [slot for _, slot in found]

    def rows(self, keys: list[bytes]) -> Rows:
        """Like `find_all`, as an array. With the C extension, no object is made for each.

        Keys that are sorted then share the reads of their buckets.
        """
        if not _native.IS_USED:
            found = ((*one, slot) for one, slot in map(self.find, keys))
            return np.fromiter(found, FOUND, len(keys))
        table = self._table
        return np.frombuffer(_native.loops.find_items(table.for_c, keys), FOUND)

    def claim(self, keys: list[bytes], crcs: list[int], pid: int, now: int) -> list[int]:
        """Claim keys whose rows still have these CRCs, inside `writing`, and return their slots.

        A row keeps its copy. This is a short cut, which gives -1 for those that are left to
        `reserve` and `put`.
        """
        if not _native.IS_USED:
            return [-1] * len(keys)
        self._unlock_bucket()
        table = self._table
        return _native.loops.claim_rows(table.for_c, keys, crcs, self._locks.descriptor, pid, now)

    def put_at(self, keys: list[bytes], entries: list[Entry], slots: list[int]) -> list[int]:
        """Set rows whose slots are known, inside `writing`. A short cut, like `claim`."""
        if not _native.IS_USED:
            return [-1] * len(keys)
        table = self._table
        return _native.loops.put_rows(table.for_c, keys, entries, slots)

    def mark_read(self, slots: dict[bytes, int]) -> None:
        """Clear `unread` for some keys, given with the slots at which they were found."""
        with self.writing():
            self._mark_read(slots)

    def _mark_read(self, slots: dict[bytes, int]) -> None:
        with contextlib.suppress(OSError):
            table = self._table
            if _native.IS_USED:
                return _native.loops.mark_rows(table.for_c, list(slots), list(slots.values()))
            for key, slot in slots.items():
                if table.has(slot) or table.has(slot := self.find(key)[1]):
                    libc.pwrite(table.descriptor, b"\0", slot - table.base + UNREAD_AT)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._locks.shared("index", self._settings):
            self.refresh()
            try:
                yield
            finally:
                self._unlock_bucket()

    def reserve(self, key: bytes) -> tuple[Entry, int]:
        """Like `find`, inside `writing`: make room, and keep others out until the next call."""
        found = self._find_locked(key)
        if found[1] < 0 and time.monotonic() > self._no_rebuild_until:
            self.rebuild(unless=lambda: self.find(key)[1] >= 0)
            found = self._find_locked(key)
        return found

    def put(self, key: bytes, entry: Entry, slot: int = -1) -> bool:
        """Set a key's row, inside `writing`. Give its slot if it is reserved or was ever set."""
        if not self._table.has(slot):
            slot = self.reserve(key)[1]
        if not (table := self._table).has(slot):
            return False
        try:
            libc.pwrite(table.descriptor, encode(key, entry), slot - table.base)
        except OSError as error:
            self._folder.unwritable(error)
            return False
        return True

    def _find_locked(self, key: bytes) -> tuple[Entry, int]:
        self._unlock_bucket()
        self._locked = _BUCKET_LOCKS + (_HASH(key)[0] * self._table.buckets >> 32)
        self._locks.take(self._locked, "bucket", self._settings)
        return self.find(key)

    def _unlock_bucket(self) -> None:
        if self._locked:
            self._locks.drop(self._locked)
            self._locked = 0

    def entries(self) -> Iterator[tuple[bytes, Entry, bool]]:
        """Yield the key and entry of each row that points at bytes, and whether it is sound."""
        self.refresh()
        for rows in self._scan(self._table):
            for row in rows[rows.view(_FIELDS)["pack"] != 0].tolist():
                entry = Entry(*ROW.unpack(row))
                yield row[:16], entry, entry.crc == crc32(row[:CHECKED_SIZE])

    def claimed_or_in(self, packs: list[int]) -> Iterator[tuple[bytes, Entry]]:
        """Yield the key and entry of each sound row that is claimed or points into some packs."""
        self.refresh()
        for rows in self._scan(self._table):
            fields = rows.view(_FIELDS)
            is_in = np.isin(fields["pack"], np.array(packs, np.uint64))
            for row in rows[is_in | (fields["claimed"] != 0)].tolist():
                if (entry := Entry(*ROW.unpack(row))).crc == crc32(row[:CHECKED_SIZE]):
                    yield row[:16], entry

    def pieces(self) -> Iterator[tuple[NDArray[np.void], Rows]]:
        """Yield all the rows a piece at a time, unchecked: their keys, and their other fields."""
        self.refresh()
        for rows in self._scan(self._table):
            yield (fields := rows.view(_FIELDS))["key"], fields

    def live_bytes(self) -> dict[int, int]:
        """Return, for each pack, the size of the rows that point into it."""
        self.refresh()
        totals: dict[int, int] = {}
        for rows in self._scan(self._table):
            fields = rows.view(_FIELDS)
            packs, which = np.unique(fields["pack"], return_inverse=True)
            lengths = fields["length"] * (fields["kind"] != SPARSE)
            sizes = np.bincount(which, np.maximum(lengths, 1), len(packs))
            for pack, size in zip(packs.tolist(), sizes.tolist()):
                totals[pack] = totals.get(pack, 0) + int(size)
        return totals

    def grow_for(self, count: int) -> None:
        """Grow to hold this many rows now, since all writers pause each time that it doubles."""
        affordable = self._space.cap() // (_CAP_PER_EXPECTED_BYTE * _PAGE) // 2
        buckets = 1 << min(count // _ROWS_WHEN_EXPECTED, affordable).bit_length()
        if buckets > max(self._table.buckets, _FEWEST_BUCKETS):
            with self.writing():
                self.rebuild(lambda: self._table.buckets >= buckets, buckets)

    def rebuild(self, unless: Callable[[], bool] = bool, least: int = _FEWEST_BUCKETS) -> None:
        """Write the table anew at the size that suits its live rows, inside `writing`."""
        self._unlock_bucket()
        with self._locks.upgraded("index", self._settings):
            self.refresh()
            if not unless():
                self._rebuild(least)

    def _rebuild(self, least: int) -> None:
        names = self._folder.names(layout.PACKS) + self._folder.names(layout.OVERFLOW)
        packs = np.array(sorted({layout.id_of(name) for name in names} - {0}), np.uint64)
        old = self._table
        count = sum(len(_live(rows, packs)) for rows in self._scan(old))
        suiting = 1 << (count // _ROWS_AFTER_REBUILD).bit_length()
        buckets = max(least, old.pieces, min(suiting, 2 * old.buckets))  # the cap has room for two
        number = layout.new_id()
        name, unread = layout.draft(number), list[bytes]()
        self._locks.hold(number)
        try:
            if not self._space.create(Use.SPARE, {name: buckets * _PAGE}):
                self._no_rebuild_until = time.monotonic() + _REBUILD_PAUSE
                return
            with open(self._folder.at(name), "r+b", buffering=0) as file:
                share = buckets // old.pieces
                for piece, rows in enumerate(self._scan(old)):
                    kept = (_live(rows, packs), _latest_traces(rows, share * _TRACES_KEPT))
                    fields = kept[0].view(_FIELDS)
                    unread += fields["key"][fields["unread"] != 0].tolist()
                    for bucket, data in _by_bucket(np.concatenate(kept), buckets):
                        if bucket // share == piece:  # else it is junk, out of its place
                            libc.pwrite(file.fileno(), data, bucket * _PAGE)
            os.rename(self._folder.at(name), self._folder.at(layout.INDEX))
        except OSError as error:
            self._folder.unwritable(error)
            pause = _REBUILD_PAUSE * (error.errno != errno.ENOENT)
            self._no_rebuild_until = time.monotonic() + pause
        finally:
            self._folder.remove(name)
            self._locks.release(number)
        # The hook takes no lock, so it may have marked old rows since they were copied.
        read = list(itertools.compress(unread, (self.rows(unread)["unread"] == 0).tolist()))
        self.refresh()
        self._mark_read(dict.fromkeys(read, -1))

    def _scan(self, table: _IndexFile) -> Iterator[NDArray[Any]]:
        size = table.size // table.pieces
        for piece in range(table.pieces):
            try:
                data = os.pread(table.descriptor, size, piece * size)
            except OSError:
                data = b""
            pages = np.frombuffer(data, np.uint8, len(data) // _PAGE * _PAGE).reshape(-1, _PAGE)
            if pages[:, _ROWS * ROW_SIZE :].any():  # nothing is ever written there
                self._folder.damaged("its index holds junk")
            rows = pages[:, : _ROWS * ROW_SIZE].view(f"V{ROW_SIZE}")
            fields = rows.view(_FIELDS)
            yield rows[(fields["pack"] != 0) | (fields["checked"] != 0) | (fields["claimed"] != 0)]


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES):
            raise
    return os.open(path, os.O_RDONLY)  # a read-only cache still gives hits


def _live(rows: NDArray[Any], packs: NDArray[np.uint64]) -> NDArray[Any]:
    fields = rows.view(_FIELDS)
    claims = (fields["pack"] == 0) & (np.abs(fields["claimed"] - time.time()) < _OLDEST_CLAIM)
    kept: NDArray[Any] = rows[claims | np.isin(fields["pack"], packs)]
    return kept


def _latest_traces(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """Return rows of files that were read but not kept. They tell the helper not to fetch those."""
    fields = rows.view(_FIELDS)
    are_traces = (fields["pack"] | fields["claimed"]) == 0
    latest: NDArray[Any] = rows[are_traces][np.argsort(fields["checked"][are_traces])[-count:]]
    return latest


def _by_bucket(rows: NDArray[Any], buckets: int) -> Iterator[tuple[int, bytes]]:
    """Yield each bucket that gets any of the rows, with the first that fit in it."""
    bucket = rows.view(_FIELDS)["hash"].astype(np.int64) * buckets >> 32  # a key's top bits
    data = rows[np.argsort(bucket, kind="stable")].tobytes()
    numbers, counts = np.unique(bucket, return_counts=True)
    start = 0
    for number, count in zip(numbers.tolist(), counts.tolist()):
        yield number, data[start : start + min(count, _ROWS) * ROW_SIZE]
        start += count * ROW_SIZE
