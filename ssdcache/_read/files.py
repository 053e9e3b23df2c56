"""File objects on cached files."""

import errno
import io
import os
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from ssdcache._base.location import show
from ssdcache._fetch.member_crc import MemberCrc
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, PartRequest, Request
from ssdcache._read.reader import Reader
from ssdcache._run.counters import Tally
from ssdcache._store.blocks import BLOCK_SIZES, PAGE, Blocks, Piece, gaps
from ssdcache._store.entry import LARGEST_PACKED, OVERFLOWED, PART_SIZE, SPARSE, Entry
from ssdcache._store.packs import Bytes

ALWAYS_WHOLE = 128 << 10  #: as much as a mount reads ahead by itself
_MOST_AT_ONCE = 16 * PART_SIZE
# Reading ahead may be in vain, so it takes a share of what has been read in a row: one that is
# within a tenth if nothing can be kept. With room it starts by doubling, for longer at a file's
# start, where every pass reads the same.
_AHEAD_SHARE, _AHEAD_SHARE_IF_FULL = 8, 16
_DOUBLE_UP_TO, _DOUBLE_AT_START_UP_TO = 128 << 10, PART_SIZE
# What is held of earlier reads, for formats that jump between an index and their data.
_PIECES_HELD, _BYTES_HELD = 32, 2 * PART_SIZE


def in_memory(data: bytes | Bytes) -> BinaryIO:
    return io.BufferedReader(io.BytesIO(bytes(data)))  # type: ignore[type-var,unused-ignore]


def small_file(reader: Reader, ref: Ref, data: bytes | Bytes) -> BinaryIO:
    """Return a file on all of its bytes. If they were streamed, note how many go unread."""
    if len(data) <= ALWAYS_WHOLE or reader.entry(ref).kind != OVERFLOWED:
        return in_memory(data)
    return io.BufferedReader(_Streamed(bytes(data), reader.count_unread))  # type: ignore[type-var,unused-ignore]


class _Streamed(io.BytesIO):
    def __init__(self, data: bytes, report: Callable[[int], None]) -> None:
        super().__init__(data)
        self._unread, self._report = len(data), report

    def read(self, size: int | None = -1) -> bytes:
        self._unread -= len(data := super().read(size))
        return data

    def readinto(self, buffer: Any) -> int:
        self._unread -= (count := super().readinto(buffer))
        return count

    def close(self) -> None:
        if not self.closed:
            self._report(max(0, self._unread))
        super().close()


def fetch_opened(reader: Reader, ref: Ref, entry: Entry, most: int = LARGEST_PACKED) -> Request:
    """Open a file, given its row. One of at `most` some bytes comes whole, if it can be kept."""
    request, kept = reader.request(ref, Goal.OPEN), reader.store.kept
    if not (entry.is_kept or entry.has_parts):  # the row may have its length from an earlier read
        is_tight = entry.kind == SPARSE or kept.is_full
        if is_tight or not kept.has_room_for(max(entry.length, ALWAYS_WHOLE)):
            request.whole_up_to = ALWAYS_WHOLE if reader.sends_ranges(ref) else LARGEST_PACKED
    request.whole_up_to = min(request.whole_up_to, most)
    with reader.timed(Tally()):
        reader.fetch([request])
    return request


def hand_out(opened: Request, reader: Callable[[], Reader]) -> BinaryIO:
    """Like `file_of`, for a file that counts as read, and stays cached while the run lasts."""
    reader().count([opened])
    reader().store.runs.pin(opened.entry.pack)
    return file_of(opened, reader)


def file_of(opened: Request, reader: Callable[[], Reader]) -> BinaryIO:
    """Return a file on a request whose goal was OPEN. It may be read after a fork."""
    if opened.data is None:
        return _Buffered(LargeFile(opened, reader))
    return small_file(reader(), opened.ref, opened.data)


class LargeFile(io.RawIOBase):
    """One version of a file, of which only what is read is fetched."""

    def __init__(self, opened: Request, reader: Callable[[], Reader]) -> None:
        self._opened, self._reader, self._size = opened, reader, opened.entry.length
        self._blocks = Blocks(opened.key, opened.name, opened.entry)
        self._crc = MemberCrc.of(opened, reader().store)
        self.name = show(opened.ref.location)
        self.needed_until = 0  #: where the caller's read ends, if it comes through a buffer
        self._position = 0
        self._fetched = 0  # the bytes that have been sent, and that no read has counted yet
        self._from_peers = 0  # those of them that peers sent
        self._held: deque[tuple[int, int, memoryview]] = deque(maxlen=_PIECES_HELD)  # newest first
        self._run_start = self._run_stop = 0  # of the latest reads that followed each other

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
        start = position = self._position
        end = min(start + len(target), self._size)
        needed = min(self._need(start, len(target)), self._size)
        if start != self._run_stop:
            self._run_start = start
        while position < end:
            if (data := self._held_from(position)) is not None:
                data = data[: end - position]
                target[position - start :][: len(data)] = data
                position += len(data)
            elif position < needed:
                self._load(position, needed)
            else:  # the rest would only fill the buffer
                break
        if self._crc and self._crc.add_read(start, target[: position - start]):
            if error := self._crc.conclude(self._reader().store):
                raise error
            self._crc = None
        if not self._opened.screened:
            missed = min(position - start, self._fetched)
            from_peers = min(missed, self._from_peers)
            self._fetched -= missed
            self._from_peers -= from_peers
            self._reader().count_bytes(position - start, missed, from_peers)
        self._position = self._run_stop = position
        return position - start

    def close(self) -> None:
        self._held.clear()
        super().close()

    def _need(self, start: int, length: int) -> int:
        """Return where the caller's read ends."""
        return self.needed_until if self.needed_until > start else start + length

    def _held_from(self, position: int) -> memoryview | None:
        for start, stop, data in self._held:
            if start <= position < stop:
                return data[position - start :]
        return None

    def _load(self, position: int, needed: int) -> None:
        """Hold the bytes from a position on. All that are missing are asked for at once."""
        reader, blocks, opened = self._reader(), self._blocks, self._opened
        store = reader.store
        start = position - position % PAGE
        is_full = store.kept.is_full or opened.whole_up_to == ALWAYS_WHOLE
        stop = self._with_read_ahead(position, needed, is_full)
        stop = min(stop, start - start % PART_SIZE + _MOST_AT_ONCE, self._size)
        store.refresh()
        pieces = list(blocks.find(store, start, stop))
        missing = gaps(pieces, start, stop)
        if missing and missing[0][0] < needed:
            # In a screened file, a cut could hide credentials.
            in_parts = blocks.whole.is_standalone or opened.screened
            unit = PART_SIZE if in_parts or not reader.sends_ranges(opened.ref) else PAGE
            requests = {}
            for first, last in missing:
                first, last = first - first % unit, min(last + -last % unit, self._size)
                requests[first] = PartRequest(opened, first, last)
            with reader.timed(Tally()):
                reader.fetch(requests.values())
            if not (opened.missed or opened.screened):  # the second is a list, which is not counted
                reader.count_miss_after_all(opened)
            self._fetched += sum(one.ref.length for one in requests.values())
            self._from_peers += sum(one.from_peers for one in requests.values())
            pieces += [Piece(at, one.data) for at, one in requests.items() if one.data is not None]
        self._hold(sorted(pieces, key=lambda piece: piece.start))

    def _with_read_ahead(self, position: int, needed: int, is_full: bool) -> int:
        run = position - self._run_start
        if is_full:
            ahead = run // _AHEAD_SHARE_IF_FULL
        else:
            doubled = min(run, _DOUBLE_UP_TO if self._run_start else _DOUBLE_AT_START_UP_TO)
            ahead = max(run // _AHEAD_SHARE, doubled)
        unit = next((size for size in BLOCK_SIZES if size <= ahead), PAGE)  # for few, large blocks
        return max(needed + -needed % PAGE, (needed + ahead) // unit * unit)

    def _hold(self, pieces: list[Piece]) -> None:
        """Hold as many as follow each other. One falls short if another process was storing it."""
        count = 1
        while count < len(pieces) and pieces[count].start == pieces[count - 1].stop:
            count += 1
        views = [memoryview(piece.data) for piece in pieces[:count]]  # type: ignore[arg-type]
        data = memoryview(b"".join(views)) if count > 1 else views[0]
        while sum(len(held) for _, _, held in self._held) > _BYTES_HELD:
            self._held.pop()
        self._held.appendleft((pieces[0].start, pieces[0].start + len(data), data))


class _Buffered(io.BufferedReader):
    """Tells its file how much a read needs, which the buffer would round and split."""

    raw: LargeFile

    def read(self, size: int | None = -1) -> bytes:
        self.raw.needed_until = self.tell() + size if size and size > 0 else 0
        try:
            return super().read(size)
        finally:
            self.raw.needed_until = 0

    def readinto(self, buffer: Any) -> int:
        self.raw.needed_until = self.tell() + memoryview(buffer).nbytes
        try:
            return super().readinto(buffer)
        finally:
            self.raw.needed_until = 0
