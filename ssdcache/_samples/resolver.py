"""Turning locations into Refs, so that a file has one key however it is named."""

import functools
import weakref
from collections.abc import Sequence

from ssdcache._base.location import as_folder, is_url, parent
from ssdcache._fetch.ref import Ref, whole_files
from ssdcache._fetch.request import Kind
from ssdcache._read.reader import Reader
from ssdcache._run.state import RunState
from ssdcache._samples.archives import Archives
from ssdcache._source.archives.paths import may_enter_archive
from ssdcache._source.source import Backends
from ssdcache._store.store import Store

_MOST_FOLDERS = 100_000  # remembered in a process; the cache has the rest


class Resolver:
    def __init__(self, reader: Reader, store: Store, state: RunState, backends: Backends) -> None:
        self._reader, self._store, self._state, self._backends = reader, store, state, backends
        self._folders: dict[bytes, bytes] = {}
        self._archives: Archives | None = None
        self._since: int | None = None

    def follow_run(self) -> int:
        """Return the time from which checks count. If that has moved, forget what was learned.

        Every way to a Ref passes through here, in every process.
        """
        if (since := self._state.since) != self._since:
            self._backends.begin_run(since)
            self._folders, self._archives, self._since = {}, None, since
        return since

    def trust_listing(self, since: int) -> None:
        """Say that copies count as fresh by the versions in a listing, so passes check them too."""
        self._state.listed = since

    @property
    def is_refreshed(self) -> bool:
        return self._state.since > self._state.started

    @property
    def archives(self) -> Archives:
        self.follow_run()
        if (archives := self._archives) is None:
            resolve = functools.partial(Resolver.resolve, weakref.proxy(self))  # no cycle
            archives = self._archives = Archives(self._reader, self._store, self._backends, resolve)
        return archives

    def refs(self, locations: Sequence[bytes]) -> list[Ref]:
        if not may_enter_archive(b"\0".join(locations)):
            return self._files(locations)
        places = (archives := self.archives).locate(locations)
        files = iter(self._files([one for one, place in zip(locations, places) if not place]))
        members = iter(archives.refs(list(filter(None, places))))
        return [next(members if place else files) for place in places]

    def _files(self, locations: Sequence[bytes]) -> list[Ref]:
        return whole_files(self.resolve(locations))

    def resolve(self, locations: Sequence[bytes]) -> list[bytes]:
        """Resolve the links in each location's folder."""
        self.follow_run()
        if len(self._folders) > _MOST_FOLDERS:
            self._folders = {}
        known = self._folders
        folders = [b"" if is_url(location) else parent(location) for location in locations]
        if new := {folder for folder in folders if folder not in known}:
            known.update(self._real_folders(new))
        return [known[f] + location[len(f) :] for f, location in zip(folders, locations)]

    def _real_folders(self, folders: set[bytes]) -> dict[bytes, bytes]:
        real = {folder: folder for folder in folders}  # if that fails, reading will tell why
        requests = []
        for folder in filter(None, folders):
            if not self._since and (saved := self._saved_folder(folder)):
                real[folder] = saved
            else:
                requests.append(self._reader.about(Kind.FOLDER, folder))
        for request in self._reader.fetcher().run(requests):
            if request.data is not None:
                real[request.ref.location] = as_folder(bytes(request.data))
        return real

    def _saved_folder(self, folder: bytes) -> bytes | None:
        """Resolve an immutable folder by the nearest one above it that was resolved before."""
        above = folder
        while above and b"/." not in folder[len(above) - 1 :] and b"//" not in folder:
            entry = self._store.index.get(self._reader.about(Kind.FOLDER, above).key)
            if entry.is_stored and (data := self._store.packs.read(entry)) is not None:
                return as_folder(bytes(data)) + folder[len(above) :]
            above = parent(above[:-1])
        return None
