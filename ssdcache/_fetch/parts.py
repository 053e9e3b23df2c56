"""The one machine for a file that comes in parts.

A large file's own request finds only its size and version. It is then split into a request for
each part, and finishes with the last of them. All parts are of that one version: if the file
changes on the way, they are dropped and it starts again.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ssdcache._fetch.member_crc import MemberCrc
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Kind, Request
from ssdcache._source.base import ChangedError
from ssdcache._store.blocks import Blocks, Piece
from ssdcache._store.entry import ABSENT, PART_SIZE, SPARSE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._store.store import Store

_MOST_RESTARTS = 4
_MOST_GAPS = 16  # in a part, each of which costs a round trip; with more, all of it is fetched


def blocks_of(file: Request) -> Blocks:
    return Blocks(file.key, file.name, file.entry)


def range_request(file: Request, start: int, stop: int) -> Request:
    """Return a request for whole pages within one part. It goes by its first block's key."""
    ref, blocks = file.ref, blocks_of(file)
    size = file.entry.length if ref.is_whole else ref.size
    span = Ref(ref.location, ref.offset + start, stop - start, file.entry.version, size)
    request = Request(span, blocks.key_at(start, blocks.size_at(start, stop)), Kind.PART)
    request.blocks, request.start, request.screened = blocks, start, file.screened
    request.is_in_member = bool(ref.member)
    return request


def gaps(pieces: Iterable[Piece], start: int, stop: int) -> list[tuple[int, int]]:
    """Return the ranges that some pieces, in order, leave open. None goes beyond its part."""
    found = []
    for piece in (*pieces, Piece(stop, b"")):
        while start < min(piece.start, stop):
            found.append((start, min(piece.start, stop, start - start % PART_SIZE + PART_SIZE)))
            start = found[-1][1]
        start = max(start, piece.stop)
    return found


def completed(part: Request, read: Callable[[int, int], bytes]) -> bytes:
    """Return a part's bytes. `read` gets, by offset and length, what its `pieces` lack."""
    shift, pieces = part.ref.offset - part.start, list(part.pieces)
    for start, stop in gaps(part.pieces, part.start, part.start + part.ref.length):
        pieces.append(Piece(start, read(shift + start, stop - start)))
    pieces.sort(key=lambda piece: piece.start)
    return b"".join([piece.data for piece in pieces])  # type: ignore[misc,unused-ignore]


@dataclass(slots=True)
class _Progress:
    unfinished: set[Request]
    data: Bytes | None
    crc: MemberCrc | None
    is_stored: bool = True


class Parts:
    def __init__(
        self, todo: deque[Request], give_up: Callable[[Request], None], store: Store
    ) -> None:
        self._todo, self._give_up, self._store = todo, give_up, store
        self._files: dict[Request, _Progress] = {}
        self._restarts: dict[Request, int] = {}

    def advance(self, request: Request) -> Request | None:
        """Take a request that has its outcome. Return the one that this finishes, if any."""
        if request.file:
            return self._add_part(request, request.file)
        if request.error or request.kind is not Kind.FILE or request.goal is Goal.OPEN:
            return request
        entry = request.entry
        if request.goal is Goal.READ:
            has_parts = request.data is None
        else:  # Without a version, nobody could find parts that are not in a standalone file.
            is_streamed = request.goal is Goal.AHEAD and entry.has_parts and entry.version != 0
            has_parts = entry.is_standalone or is_streamed
            if entry.kind == SPARSE and not has_parts:
                request.entry = entry._replace(kind=ABSENT)
        return self._split(request) if has_parts else request

    def recall(self, part: Request) -> bool:
        """Give a part what was kept of it when its file was open. Tell whether that will do."""
        if not (part.file and part.blocks and (whole := part.blocks.whole).version):
            return False
        blocks = part.blocks._replace(whole=Entry(length=whole.length, version=whole.version))
        if part.file.goal is Goal.AHEAD and not whole.is_standalone:
            return blocks.is_marked(self._store, part.start)  # its readers pick what they need
        stop = part.start + part.ref.length
        pieces = list(blocks.find(self._store, part.start, stop))
        missing = gaps(pieces, part.start, stop)
        part.pieces = pieces if len(missing) <= _MOST_GAPS else []
        if missing or whole.is_standalone:
            return False
        part.data = completed(part, lambda *_: b"")
        return True

    def _split(self, file: Request) -> Request | None:
        length, parts = file.entry.length, []
        self._store.runs.pin(file.entry.pack)
        room = length
        if file.entry.is_standalone and file.goal is not Goal.READ:  # an open file's may be short
            room = self._store.extend(file.entry, file.name, length)
        for start in range(0, min(room, length), PART_SIZE):
            parts.append(part := range_request(file, start, min(start + PART_SIZE, length)))
            part.file, part.wanted_at = file, file.wanted_at
        data = np.empty(length, np.uint8) if file.goal is Goal.READ else None
        self._files[file] = _Progress(
            set(parts), data, MemberCrc.of(file, self._store), room >= length
        )
        self._todo.extendleft(reversed(parts))
        return None if parts else self._complete(file)

    def _add_part(self, part: Request, file: Request) -> Request | None:
        progress = self._files.get(file)
        if progress is None or part not in progress.unfinished:
            return None
        progress.unfinished.remove(part)
        if part.error:
            return self._fail(file, part.error)
        file.missed |= part.missed
        progress.is_stored &= part.entry.is_stored
        if progress.data is not None and part.data is not None:
            progress.data[part.start :][: len(part.data)] = np.frombuffer(part.data, np.uint8)
        if progress.crc and part.data is not None:
            progress.crc.add_part(part.start, part.data)
        part.data, part.pieces = None, ()
        return None if progress.unfinished else self._complete(file)

    def _complete(self, file: Request) -> Request:
        progress = self._files.pop(file)
        if progress.crc and progress.crc.is_complete:
            file.error = progress.crc.conclude(self._store)
        if progress.data is not None:
            progress.data.flags.writeable = False
        file.data = progress.data
        if not progress.is_stored:
            file.entry = file.entry._replace(kind=ABSENT)
        return file

    def _fail(self, file: Request, error: OSError) -> Request | None:
        progress = self._files.pop(file)
        for part in progress.unfinished:
            self._give_up(part)
        restarts = self._restarts[file] = self._restarts.get(file, 0) + 1
        if isinstance(error, ChangedError) and file.ref.is_whole and restarts <= _MOST_RESTARTS:
            file.ref, file.outdated = file.ref._replace(version=0), file.entry
            file.since, file.missed, file.done = time.time_ns(), True, False
            self._todo.appendleft(file)
            return None
        file.error = error
        return file
