"""A reference to some bytes of the source. A sample is a list of them."""

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ssdcache._base.location import public_name
from ssdcache._source.source import Backends

WHOLE = -1


class Ref(NamedTuple):
    """A whole file, or a range of one version of it."""

    location: bytes
    offset: int = 0
    length: int = WHOLE
    version: int = 0  #: the file's, as a listing of this run gave it. A range must have one
    size: int = 0  #: the file's, for a range

    @property
    def is_whole(self) -> bool:
        return self.length == WHOLE

    @property
    def name(self) -> bytes:
        """What it is called in the cache folder."""
        return public_name(self.location)

    def key(self, backends: Backends) -> bytes:
        """Return what the index knows it by."""
        key = backends.key(self.location)
        if self.length == WHOLE:
            return key
        return xxh3_128_digest(b"%s %d+%d %d" % (key, self.offset, self.length, self.version))


def whole_files(locations: Iterable[bytes], versions: Iterable[int] | None = None) -> list[Ref]:
    new = tuple.__new__  # a third of the time that Ref() takes
    if versions is None:
        return [new(Ref, (location, 0, WHOLE, 0, 0)) for location in locations]
    return [new(Ref, (one, 0, WHOLE, version, 0)) for one, version in zip(locations, versions)]
