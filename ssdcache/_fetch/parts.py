"""The one machine for a file that comes in parts.

A large file's own request finds only its size and version. It is then split into a request for
each part, and finishes with the last of them. All parts are of that one version: if the file
changes on the way, they are dropped and it starts again.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ssdcache._fetch.member_crc import MemberCrc
from ssdcache._fetch.request import Goal, Kind, PartRequest, Request
from ssdcache._source.base import ChangedError
from ssdcache._store.entry import ABSENT, OVERFLOWED, PACKED, PART_SIZE, SPARSE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._store.store import Store

_MOST_RESTARTS = 4
_MOST_GAPS = 16  # in a part, each of which costs a round trip; with more, all of it is fetched


@dataclass(slots=True)
class _Assembly:
    unfinished: set[PartRequest]
    data: Bytes | None
    crc: MemberCrc | None
    is_stored: bool = True


class Parts:
    def __init__(
        self, todo: deque[Request], give_up: Callable[[Request], None], store: Store
    ) -> None:
        self._todo, self._give_up, self._store = todo, give_up, store
        self._files: dict[Request, _Assembly] = {}
        self._restarts: dict[Request, int] = {}

    def advance(self, request: Request) -> Request | None:
        """Take a request that has its outcome. Return the one that this finishes, if any."""
        if isinstance(request, PartRequest) and request.file:
            return self._add_part(request, request.file)
        if request.error or request.kind is not Kind.FILE or request.goal is Goal.OPEN:
            return request
        entry = request.entry
        if request.goal is Goal.READ:
            has_parts = request.data is None
        else:  # Without a version, nobody could find parts that are not in a standalone file.
            is_large = entry.has_parts and entry.kind not in (PACKED, OVERFLOWED)
            is_streamed = request.goal is Goal.AHEAD and is_large and entry.version != 0
            has_parts = entry.is_standalone or is_streamed
            if entry.kind == SPARSE and not has_parts:
                request.entry = entry._replace(kind=ABSENT)
        return self._split(request) if has_parts else request

    def recall(self, part: PartRequest) -> bool:
        """Give a part what was kept of it when its file was open. Tell whether that will do."""
        if not (part.file and (whole := part.blocks.whole).version):
            return False
        blocks = part.blocks._replace(whole=Entry(length=whole.length, version=whole.version))
        if part.file.goal is Goal.AHEAD and not whole.is_standalone:
            return blocks.is_marked(self._store, part.start)  # its readers pick what they need
        part.pieces = list(blocks.find(self._store, part.start, part.stop))
        if len(missing := part.missing()) > _MOST_GAPS:
            part.pieces = ()
        if missing or whole.is_standalone:
            return False
        part.data = part.completed(b"")
        return True

    def _split(self, file: Request) -> Request | None:
        length = file.entry.length
        self._store.runs.pin(file.entry.pack)
        room = length
        if file.entry.is_standalone and file.goal is not Goal.READ:  # an open file's may be short
            room = self._store.extend(file.entry, file.name, length)
        parts = [
            PartRequest(file, start, min(start + PART_SIZE, length), is_exact=True)
            for start in range(0, min(room, length), PART_SIZE)
        ]
        for part in parts:
            part.file = file
        data = np.empty(length, np.uint8) if file.goal is Goal.READ else None
        self._files[file] = _Assembly(
            set(parts), data, MemberCrc.of(file, self._store), room >= length
        )
        self._todo.extendleft(reversed(parts))
        return None if parts else self._complete(file)

    def _add_part(self, part: PartRequest, file: Request) -> Request | None:
        progress = self._files.get(file)
        if progress is None or part not in progress.unfinished:
            return None
        progress.unfinished.remove(part)
        if part.error:
            return self._fail(file, part.error)
        file.missed |= part.missed
        file.from_peers += part.from_peers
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
            file.from_peers = 0
            self._todo.appendleft(file)
            return None
        file.error = error
        return file
