"""Real local files, for libraries that need a path."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ssdcache._base.location import is_url, show
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Request
from ssdcache._read.reader import Reader
from ssdcache._run.counters import REPLACED, Counters, Tally
from ssdcache._run.state import RunState
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile

_MEMORY = 128 << 20


class _LocalFile(NamedTuple):
    path: Path
    since: int
    size: int
    mtime: int

    @classmethod
    def now(cls, path: Path, since: int) -> "_LocalFile":
        status = path.stat()
        return cls(path, since, status.st_size, status.st_mtime_ns)


class LocalFiles:
    def __init__(self, reader: Reader, store: Store, state: RunState, counters: Counters) -> None:
        self._reader, self._store, self._state, self._counters = reader, store, state, counters
        self._copies: dict[Ref, _LocalFile] = {}

    def paths(self, refs: Sequence[Ref]) -> list[Path]:
        """Return a whole, checked local file for each ref, fetching them all in parallel."""
        reader, since = self._reader, max(self._state.since, self._state.changed)
        requests = [
            reader.request(ref, Goal.LOCAL)
            for ref in dict.fromkeys(refs)
            if not self._is_intact(ref, since)
        ]
        with reader.timed(Tally()):
            for request in reader.fetched(requests, reader.fetcher(_MEMORY)) if requests else ():
                if request.data is not None and not request.entry.is_standalone:
                    self._set_apart(request, NewFile(request.key, request.name, request.data))
                request.data = None
        for request in requests:
            self._copies[request.ref] = _LocalFile.now(self._path(request), since)
        reader.count(requests, len(refs) - len(requests))
        return [self._copies[ref].path for ref in refs]

    def _is_intact(self, ref: Ref, since: int) -> bool:
        """Tell whether a file that was checked in this run has been left alone since."""
        try:
            return ref in self._copies and self._copies[ref] == _LocalFile.now(
                self._copies[ref].path, since
            )
        except OSError:
            return False

    def _set_apart(self, request: Request, file: NewFile) -> None:
        """Copy a packed file to a file of its own."""
        store = self._store
        with store.locks.exclusive("adopt", store.settings):
            entry = store.index.get(file.key)
            if entry.is_standalone and entry.version == request.entry.version:
                request.entry = entry  # another rank just did
            elif whole := store.write_standalone(file, request.entry):
                request.entry = whole
                self._counters.row[REPLACED] += 1
                with store.index.writing():
                    store.index.put(file.key, whole)

    def _path(self, request: Request) -> Path:
        entry, ref = request.entry, request.ref
        if entry.is_standalone:
            path = Path(self._store.folder.path, entry.file_name(request.name))
            if path.stat().st_size > entry.length:  # junk past the end, which no checksum covers
                os.truncate(path, entry.length)
            return path
        if is_url(ref.location) or not ref.is_whole:
            raise OSError(
                errno.ENOSPC,
                "The cache has no room for a local copy; raise SSDCACHE_MAX_SIZE or use cache.open",
                show(ref.location),
            )
        return Path(os.fsdecode(ref.location))
