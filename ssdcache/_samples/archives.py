"""The archives that one process has met in a run: their tables, and the Refs of their members."""

import errno
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ssdcache._base.location import is_url, public_name, show
from ssdcache._fetch.ref import COMPLETED, Ref, member_ref, table_key
from ssdcache._fetch.request import Inquiry, Kind
from ssdcache._read.reader import Reader
from ssdcache._samples.archive_tree import MISSING, Tree
from ssdcache._samples.manifest import Manifest, Version
from ssdcache._source.archives import members
from ssdcache._source.archives.members import ArchiveError, Member, Rows
from ssdcache._source.archives.paths import index_candidates, splits
from ssdcache._source.archives.table import Indexes, Table
from ssdcache._source.archives.upgrade import looks_sound
from ssdcache._source.base import BusyError, ChangedError, Listing, same_but_for_ctime
from ssdcache._source.source import Backends
from ssdcache._store import upkeep
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.packs import Packs
from ssdcache._store.store import Store
from ssdcache._transfer.archives import A_FOLDER, NOT_THERE, ArchiveChangedError
from ssdcache._transfer.asks import Ask, TableAsk

log = logging.getLogger("ssdcache")

_MOST_SCAN_THREADS = 64
_NEVER_FRESH = 1 << 63  # as a request's `since`
_MOST_MEMBERS_HELD = 20_000_000  # in the tables that a process keeps for looking up paths
_MOST_WARNINGS = 3  # at a time; a thousand shards often share one fault


class TableRequest(Inquiry):
    """For the table of an archive. The fields are those of a TableAsk."""

    listed: Table | None = None
    upgrades: int | None = None

    def __init__(self, archive: bytes, key: bytes, indexes: Indexes, threads: int) -> None:
        super().__init__(archive + b"/", key, Kind.LISTING)
        self.indexes, self.threads, self.warnings = indexes, threads, list[str]()

    def ask(self) -> Ask:
        how = (self.indexes, self.threads, self.listed, self.upgrades, self.warnings.append)
        return TableAsk(self.ref.location, *how, self.copy)

    def upgrading(self, old: "Archive") -> "TableRequest":
        again = TableRequest(self.ref.location[:-1], self.key, Indexes(), self.threads)
        again.since, again.listed, again.upgrades = _NEVER_FRESH, old.table, old.checksum
        return again


class Archive:
    def __init__(self, location: bytes, data: memoryview, entry: Entry) -> None:
        """`data` is the encoded table, and `entry` says where the cache has it."""
        self.version, self._data, self._entry = Version(location, Table.stat_in(data)), data, entry

    @functools.cached_property
    def table(self) -> Table:
        return Table.decode(self._data)

    @property
    def rows(self) -> Rows:
        """Those of its table, without the copy of the names that decoding takes."""
        return Table.rows_in(self._data)

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree(self.table.members)

    def move_to_the_page_cache(self, packs: Packs) -> None:
        """Map the cache's copy of the table in place of ours, for the short time of a listing."""
        if self._entry.kind == PACKED:
            self.shrink()
            if (view := packs.view(self._entry)) is not None:
                self._data = view.data

    def shrink(self) -> None:
        """Forget what can be worked out again."""
        for name in ("table", "tree"):
            vars(self).pop(name, None)

    @property
    def checksum(self) -> int:
        return xxh3_64_intdigest(self._data)

    @property
    def is_complete(self) -> bool:
        return Table.header_in(self._data).is_complete

    @property
    def is_outdated(self) -> bool:
        """It was made by a scan that checked less than today's."""
        return Table.header_in(self._data).revision < members.REVISION

    def member(self, path: bytes, row: int) -> Member:
        """Return what is at a row that `tree.find` gave. Reading it tells if that is no file."""
        if row == MISSING:
            return Member(0, 0, 0, 0, NOT_THERE if path.strip(b"/.") else A_FOLDER)
        member = self.table.members[row]
        return (
            member._replace(kind=A_FOLDER) if member.kind == members.MemberKind.FOLDER else member
        )


class ArchivePath(NamedTuple):
    archive: Archive
    path: bytes


class Archives:
    """It serves one run: each archive is checked against the source once."""

    def __init__(
        self,
        reader: Reader,
        store: Store,
        backends: Backends,
        resolve: Callable[[Sequence[bytes]], list[bytes]],
    ) -> None:
        """`resolve` follows the links in the folder of each location."""
        self._reader, self._store, self._backends, self._resolve = reader, store, backends, resolve
        self._by_spelling: dict[bytes, Archive | None] = {}
        self._members_held = 0
        self._current: set[Version] = set()
        self._by_manifest: dict[int, list[Version]] = {}

    def locate(self, locations: Sequence[bytes]) -> list[ArchivePath | None]:
        """Return where in an archive each location leads, if it does."""
        if self._members_held > _MOST_MEMBERS_HELD:
            self._by_spelling, self._members_held = {}, 0
        known, places = self._by_spelling, list[ArchivePath | None]([None] * len(locations))
        todo = dict(enumerate(map(splits, locations)))
        while ways := {number: way for number, one in todo.items() if (way := next(one, None))}:
            new = {name: locations[n] for n, (name, _) in ways.items() if name not in known}
            found = self._try(new)
            for number, (name, path) in ways.items():
                if archive := found.get(name) or known.get(name):
                    places[number] = ArchivePath(archive, path)
            todo = {number: todo[number] for number in ways if not places[number]}
        return places

    def release(self) -> None:
        """Let go of the tables, which a manifest has replaced. The cache still has them."""
        self._by_spelling = {name: None for name, one in self._by_spelling.items() if not one}
        self._members_held = 0

    def members(self, places: Sequence[ArchivePath]) -> list[Member]:
        by_archive: dict[Archive, list[int]] = {}
        for number, place in enumerate(places):
            by_archive.setdefault(place.archive, []).append(number)
        found: dict[int, Member] = {}
        for archive, numbers in by_archive.items():
            paths = [places[number].path for number in numbers]
            found.update(zip(numbers, map(archive.member, paths, archive.tree.find(paths))))
        return [found[number] for number in range(len(places))]

    def refs(self, places: Sequence[ArchivePath]) -> list[Ref]:
        return [
            member_ref(archive.version, archive.version.location + b"/" + path, member)
            for (archive, path), member in zip(places, self.members(places))
        ]

    def shards(
        self, locations: Sequence[bytes], indexes: Sequence[Indexes], whole: bool = False
    ) -> list[Archive]:
        """Unless `whole`, the tables may lack the links, folders and hidden files."""
        found = []
        for location, request in zip(locations, self._fetch(locations, indexes)):
            if request.error:
                raise request.error
            if not (archive := self._archive(request)):
                raise IsADirectoryError(errno.EISDIR, "A shard must be a file", show(location))
            found.append(archive)
        if whole and (partial := [one for one in found if not one.is_complete]):
            completed = dict(zip(partial, self._completed(partial)))
            found = [completed.get(one) or one for one in found]
        return found

    def changed(self, versions: Sequence[Version]) -> Version | None:
        """Return one of the archives that the source no longer has in that version, if any."""
        return next((old for old, now in zip(versions, self._now(versions)) if old != now), None)

    def require(self, manifest: Manifest) -> list[Version]:
        """Return a manifest's archives as they are now. Raise if more than a ctime has changed."""
        if (found := self._by_manifest.get(manifest.checksum)) is None:
            found = []
            for (location, old), now in zip(manifest.archives, self._now(manifest.archives)):
                if not (now and same_but_for_ctime(now.stat.version, old.version)):
                    raise ArchiveChangedError(*ArchiveChangedError().args, show(location))
                found.append(now)
            self._by_manifest[manifest.checksum] = found
        return found

    def _now(self, versions: Sequence[Version]) -> list[Version | None]:
        """Return the version that the source has of each archive, or None if it has none."""
        unsure = [version for version in versions if version not in self._current]
        found: dict[Version, Version | None] = {}
        for version, request in zip(unsure, self._fetch([one.location for one in unsure])):
            if request.error and request.error.errno not in (errno.ENOENT, errno.EINVAL):
                raise request.error
            found[version] = archive.version if (archive := self._archive(request)) else None
        return [found.get(version, version) for version in versions]

    def _try(self, names: dict[bytes, bytes]) -> dict[bytes, Archive | None]:
        """Find out which of some names, each with a location under it, are archives.

        In doubt it is none, and reading a file will tell why.
        """
        found: dict[bytes, Archive | None] = {}
        for name, request in zip(names, self._fetch(self._resolve(list(names))) if names else ()):
            error = request.error
            if isinstance(error, ArchiveError) and is_url(name) and self._exists(names[name]):
                found[name] = None  # a server may have both `x.tgz` and `x.tgz/a`
            if isinstance(error, ArchiveError | BusyError) and name not in found:
                raise error
            if isinstance(error, PermissionError) and not is_url(name):
                raise error
            if not error or isinstance(error, FileNotFoundError | PermissionError):
                found[name] = self._archive(request)
        partial = [n for n, one in found.items() if one and not one.is_complete]
        found.update(zip(partial, self._completed([one for n in partial if (one := found[n])])))
        self._members_held += sum(len(one.rows) for one in found.values() if one)
        self._by_spelling.update(found)
        return found

    def _exists(self, location: bytes) -> bool:
        is_folder = location.endswith(b"/")
        request = self._reader.about(Kind.LISTING if is_folder else Kind.SIZE, location)
        try:
            self._reader.fetch([request])
        except OSError:
            return False
        return request.data is None or any(Listing.decode(bytes(request.data)))

    def _completed(self, archives: list[Archive]) -> Iterator[Archive | None]:
        requests = [
            self._request(one.version.location, COMPLETED, Indexes(), len(archives))
            for one in archives
        ]
        for request, archive in zip(requests, archives):
            request.listed = archive.table
        self._run(requests)
        for request in requests:
            if request.error:
                raise request.error
        return map(self._archive, requests)

    def _fetch(
        self, locations: Sequence[bytes], indexes: Sequence[Indexes] = ()
    ) -> list[TableRequest]:
        """Return a finished request for each location's table."""
        if not locations:
            return []
        pairs = [
            (location, indexes[number] if indexes else Indexes(index_candidates(location)))
            for number, location in enumerate(locations)
        ]
        requests = {}
        for location, where in pairs:
            variant = public_name(where.candidates[0]) if where.is_required else b""
            requests[location] = self._request(location, variant, where, len(pairs))
        self._run(list(requests.values()))
        # Nobody will ask for an old version's members again, but this run's root would keep them.
        if old := [one.ref.name for one in requests.values() if one.outdated.version]:
            upkeep.evict(self._store, old, 0)
        warnings = [text for request in requests.values() for text in request.warnings]
        for text in list(dict.fromkeys(warnings))[:_MOST_WARNINGS]:
            log.warning("%s", text)
        return [requests[location] for location in locations]

    def _run(self, requests: list[TableRequest]) -> None:
        """Give each request its outcome. A cached table that is outdated is checked first."""
        deque(self._reader.fetcher().run(requests), 0)
        upgrades = {
            one: one.upgrading(old)
            for one in requests
            if (old := _archive_in(one)) and old.is_outdated
        }
        if upgrades:
            deque(self._reader.fetcher().run(upgrades.values()), 0)
        for request, again in upgrades.items():
            assert again.listed
            if isinstance(again.error, ArchiveError | BusyError | ChangedError):
                request.error = again.error
            elif (new := _archive_in(again)) and not new.is_outdated:
                request.data, request.entry = again.data, again.entry
            elif not looks_sound(again.listed.members, again.listed.stat.size):
                request.error = ArchiveError(
                    errno.EINVAL,
                    "The cached list of the archive's members seems to lack or misname some, and "
                    "the archive cannot be reached to check. Try again when it can",
                    show(request.ref.location[:-1]),
                )

    def _request(self, location: bytes, variant: bytes, where: Indexes, among: int) -> TableRequest:
        threads = max(1, min(self._store.settings.max_in_flight, _MOST_SCAN_THREADS) // among)
        key = table_key(self._backends, location, variant)
        return TableRequest(location, key, where, threads)

    def _archive(self, request: TableRequest) -> Archive | None:
        if archive := _archive_in(request):
            self._current.add(archive.version)
        return archive


def _archive_in(request: TableRequest) -> Archive | None:
    if request.error or request.data is None or not len(request.data):
        return None
    return Archive(request.ref.location[:-1], memoryview(request.data), request.entry)  # type: ignore[arg-type,unused-ignore]
