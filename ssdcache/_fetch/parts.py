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

from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Kind, Request
from ssdcache._source.base import ChangedError
from ssdcache._store.entry import ABSENT, PART_SIZE, part_key
from ssdcache._store.packs import Bytes

_MOST_RESTARTS = 4


@dataclass(slots=True)
class _Progress:
    unfinished: set[Request]
    first: int  #: the number of the part with which `data` starts
    data: Bytes | None
    can_restart: bool
    is_stored: bool = True


class Parts:
    def __init__(
        self, todo: deque[Request], give_up: Callable[[Request], None], pin: Callable[[int], None]
    ) -> None:
        self._todo, self._give_up, self._pin = todo, give_up, pin
        self._files: dict[Request, _Progress] = {}
        self._restarts: dict[Request, int] = {}

    def advance(self, request: Request) -> Request | None:
        """Take a request that has its outcome. Return the one that this finishes, if any."""
        if request.file:
            return self._add_part(request, request.file)
        if request.goal is Goal.READ:
            has_parts = request.data is None and request.kind is Kind.FILE
        else:
            has_parts = request.goal is not Goal.OPEN and request.entry.is_standalone
        return self.split(request) if has_parts and not request.error else request

    def split(self, file: Request, numbers: range | None = None) -> Request | None:
        """Queue a file's parts. With `numbers`, queue only those, and never start again."""
        whole, ref, can_restart = file.entry, file.ref, numbers is None and file.ref.is_whole
        numbers = range(whole.part_count) if numbers is None else numbers
        self._pin(whole.pack)
        size, parts = whole.length if ref.is_whole else ref.size, []
        for number in numbers:
            length = min(PART_SIZE, whole.length - number * PART_SIZE)
            part = Ref(ref.location, ref.offset + number * PART_SIZE, length, whole.version, size)
            key = part_key(file.key, whole, number)
            parts.append(Request(part, key, Kind.PART, file=file, number=number))
            parts[-1].screened, parts[-1].wanted_at = file.screened, file.wanted_at
        total = sum(part.ref.length for part in parts)
        data = np.empty(total, np.uint8) if file.goal is Goal.READ else None
        self._files[file] = _Progress(set(parts), numbers.start, data, can_restart)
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
            start = (part.number - progress.first) * PART_SIZE
            progress.data[start : start + len(part.data)] = np.frombuffer(part.data, np.uint8)
        part.data = None
        return None if progress.unfinished else self._complete(file)

    def _complete(self, file: Request) -> Request:
        progress = self._files.pop(file)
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
        if isinstance(error, ChangedError) and progress.can_restart and restarts <= _MOST_RESTARTS:
            file.ref, file.outdated = file.ref._replace(version=0), file.entry
            file.since, file.missed, file.done = time.time_ns(), True, False
            self._todo.appendleft(file)
            return None
        file.error = error
        return file
