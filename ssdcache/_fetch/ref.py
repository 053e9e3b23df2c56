"""A reference to some bytes of the source. A sample is a list of them."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from ssdcache._base.location import public_name
from ssdcache._source.archives.members import LONGEST_RUN, Member, MemberKind
from ssdcache._source.base import Stat
from ssdcache._source.source import Backends, mounted_key
from ssdcache._store.entry import LARGEST_PACKED, ranges_key

WHOLE = -1
COMPLETED = b"completed"  #: the variant of a table that wds2idx's file left incomplete
_MEMBER_FIELDS, _KIND = len(Member._fields), Member._fields.index("kind")
_SLASH, _RANGE = ord("/"), b"%s %d+%d %d"
_STORED, _DEFLATED = int(MemberKind.STORED), int(MemberKind.DEFLATED)


class Ref(NamedTuple):
    """A whole file, or the range of a member in one version of an archive."""

    location: bytes
    offset: int = 0
    length: int = WHOLE
    version: int = 0  #: the file's, as a listing of this run gave it. A range must have one
    #: The file's, for a range. A whole file that has it is *pinned*: a copy of `version` needs no
    #: check, and any other is outdated. The source may still send a newer one: see the entry.
    size: int = 0
    #: If the range is a member of an archive: its own location, and a row that starts with the
    #: fields of a `Member`. Only a miss looks at these.
    member: tuple[bytes, tuple[int, ...]] | None = None

    @property
    def is_whole(self) -> bool:
        return self.length == WHOLE

    @property
    def listed(self) -> Member:
        """What the archive's table says of a member."""
        assert self.member
        _, row = self.member
        return tuple.__new__(Member, row[:_MEMBER_FIELDS])

    @property
    def path(self) -> bytes:
        """The location that the user knows it by."""
        if not self.member:
            return self.location
        path, _ = self.member
        return path

    @property
    def name(self) -> bytes:
        """What it is called in the cache folder."""
        return public_name(self.path)

    def is_just_before(self, other: "Ref") -> bool:
        """Tell whether a small member comes next to this one in its archive."""
        if not (self.member and other.member and self.location == other.location):
            return False
        own = self.listed
        return other.listed.comes_next(own.offset + own.length) and other.length <= LONGEST_RUN

    def key(self, backends: Backends) -> bytes:
        """Return what the index knows it by."""
        return self.key_within(backends.key(self.location))

    def key_within(self, key: bytes) -> bytes:
        """Return its key, given that of its whole file."""
        if not self.member:
            return key
        _, row = self.member
        kind = row[_KIND]
        had_its_crc_checked = kind == _DEFLATED or (
            kind == _STORED and self.length <= LARGEST_PACKED
        )
        key = key if had_its_crc_checked else ranges_key(key, self.location)
        return xxh3_128_digest(_RANGE % (key, self.offset, self.length, self.version))


class LazyRefs(Sequence[Ref]):
    """Refs that are made on first need, which a warm batch never has."""

    def __init__(
        self, count: int, make: Callable[[], list[Ref]], versions: Sequence[int] | None
    ) -> None:
        self._count, self._make, self.versions = count, make, versions

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        return self._refs[place]

    @abstractmethod
    def keys(self, backends: Backends) -> list[bytes]: ...

    @functools.cached_property
    def _refs(self) -> list[Ref]:
        return self._make()


class MountedFiles(LazyRefs):
    """Whole files on a mount."""

    def __init__(self, locations: list[bytes], versions: list[int] | None) -> None:
        make = functools.partial(whole_files, locations, versions)
        super().__init__(len(locations), make, versions)
        self._locations = locations

    def keys(self, backends: Backends) -> list[bytes]:
        return list(map(mounted_key, self._locations))


class TarMembers(LazyRefs):
    """Members of tars, each given by its archive, and by the start and size of its data."""

    def __init__(
        self,
        archives: list[tuple[bytes, Stat]],
        starts: list[int],
        sizes: list[int],
        make: Callable[[], list[Ref]],
    ) -> None:
        super().__init__(len(archives), make, [version for _, (_, version) in archives])
        self._archives, self._starts, self._sizes = archives, starts, sizes

    def keys(self, backends: Backends) -> list[bytes]:
        locations = {location for location, _ in self._archives}
        bases = {one: ranges_key(backends.key(one), one) for one in locations}
        return [
            xxh3_128_digest(_RANGE % (bases[location], start, size, version))
            for (location, (_, version)), start, size in zip(
                self._archives, self._starts, self._sizes
            )
        ]


def keys_of(refs: Iterable[Ref], backends: Backends) -> list[bytes]:
    """Return each one's key, without a call for a whole file on a mount."""
    if isinstance(refs, LazyRefs):
        return refs.keys(backends)
    return [
        ref.key(backends) if ref.member or ref.location[0] != _SLASH else mounted_key(ref.location)
        for ref in refs
    ]


def table_key(backends: Backends, archive: bytes, variant: bytes = b"") -> bytes:
    return xxh3_128_digest(b"TABLE" + backends.key(archive) + variant)


def whole_files(locations: Iterable[bytes], versions: Iterable[int] | None = None) -> list[Ref]:
    new = tuple.__new__  # a third of the time that Ref() takes
    if versions is None:
        return [new(Ref, (location, 0, WHOLE, 0, 0, None)) for location in locations]
    pairs = zip(locations, versions)
    return [new(Ref, (one, 0, WHOLE, version, 0, None)) for one, version in pairs]


def member_ref(archive: tuple[bytes, Stat], path: bytes, row: tuple[int, ...]) -> Ref:
    """A member is the range of its data. A deflated one starts at its header, and has its size."""
    (location, (total, version)), (offset, length, size, _, kind) = archive, row[:5]
    if kind < _DEFLATED:
        offset += length - size
    elif kind > _DEFLATED:  # it cannot be read, and no stored range may answer for it
        offset = -1 - offset
    return tuple.__new__(Ref, (location, offset, size, version, total, (path, row)))
