"""A dataset inside the core: an index gives its Refs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ssdcache._base.location import is_absolute, is_url, join, location_of, show
from ssdcache._fetch.ref import Ref, whole_files
from ssdcache._order.permutation import Indices
from ssdcache._samples.manifest import Manifest
from ssdcache._samples.resolver import Resolver


class Samples(NamedTuple):
    """Pickles hold these fields, in this order."""

    root: bytes
    manifest: Manifest
    listed: int  #: the manifest's versions were current at this time or later
    loose: bool = False  #: resolve each name's own folder, rather than just the root

    def refs(self, indices: Indices | Sequence[int], resolver: Resolver) -> list[Ref]:
        """Return the Refs of some samples, one sample after another. A plain file has one."""
        manifest, versions = self.manifest, None
        if len(manifest.versions) and self.listed >= resolver.since:
            versions = manifest.versions[indices].tolist()
        return whole_files(self._locations(manifest.names(indices), resolver), versions)

    def location(self, name: bytes) -> bytes:
        if self.manifest.is_plain or not is_absolute(name):
            return join(self.root, name)
        return location_of(name)

    def name(self, index: int) -> str:
        return os.fsdecode(self.manifest.name(index))

    def path(self, index: int) -> str:
        """Return where a sample is, for a message."""
        return show(self.location(self.manifest.name(index)))

    def _locations(self, names: list[bytes], resolver: Resolver) -> list[bytes]:
        root = self.root
        if self.loose:
            return resolver.resolve(list(map(self.location, names)))
        if self.manifest.is_plain and not is_url(root):
            return [root + name for name in names]
        locations = list(map(self.location, names))
        outside = [i for i, name in enumerate(names) if name[:1] == b"/" or b"../" in name]
        for number, real in zip(outside, resolver.resolve([locations[i] for i in outside])):
            locations[number] = real
        return locations
