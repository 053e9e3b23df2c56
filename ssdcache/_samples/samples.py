"""A dataset inside the core: an index gives its Refs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssdcache._base.location import is_absolute, is_url, join, location_of, show
from ssdcache._fetch.ref import MountedFiles, Ref, member_ref, whole_files
from ssdcache._order.permutation import Indices
from ssdcache._samples.manifest import NO_ARCHIVE, Manifest, Version
from ssdcache._samples.resolver import Resolver


class Samples(NamedTuple):
    """Pickles hold these fields, in this order."""

    root: bytes
    manifest: Manifest
    listed: int  #: the manifest's versions were current at this time or later
    loose: bool = False  #: resolve each name's own folder, rather than just the root

    def refs(self, indices: Indices | Sequence[int], resolver: Resolver) -> list[Ref]:
        """Return the Refs of some samples, one sample after another. A plain file has one."""
        if (manifest := self.manifest).archives:
            refs = self.stored_refs(np.asarray(indices, np.int64), self.archives(resolver))
            outside = [number for number, ref in enumerate(refs) if not ref.member]
            if outside:
                for number, ref in zip(outside, resolver.refs([refs[n].location for n in outside])):
                    refs[number] = ref
            return refs
        locations = self._locations(manifest.names(indices), resolver)
        return whole_files(locations, self._versions(indices, resolver))

    def archives(self, resolver: Resolver) -> Sequence[Version]:
        """Return the manifest's archives, as this run has found them."""
        is_listed = self.listed >= resolver.follow_run()
        return self.manifest.archives if is_listed else resolver.archives.require(self.manifest)

    def named_refs(self, indices: Indices, resolver: Resolver) -> tuple[list[bytes], Sequence[Ref]]:
        """Return some samples' names, and their `refs`."""
        manifest, names = self.manifest, self.manifest.names(indices)
        if manifest.archives or not manifest.is_plain or is_url(self.root):
            return names, self.refs(indices, resolver)
        versions = self._versions(indices, resolver)
        return names, MountedFiles(self._locations(names, resolver), versions)

    def stored_refs(self, indices: Indices, archives: Sequence[Version] | None = None) -> list[Ref]:
        """Return Refs by the manifest alone, with no link resolved and no archive checked."""
        manifest, names = self.manifest, self.manifest.names(indices)
        if not (archives := archives or manifest.archives):
            return whole_files(map(self.location, names))
        members = manifest.members.take(manifest.member_rows(indices))
        rows, numbers = members.tolist(), members["archive"].tolist()
        if manifest.firsts is None:
            return [
                Ref(path) if number == NO_ARCHIVE else member_ref(archives[number], path, row)
                for path, row, number in zip(map(self.location, names), rows, numbers)
            ]
        counts, extensions, refs = manifest.member_counts(indices).tolist(), manifest.extensions, []
        keys = (key for key, count in zip(names, counts) for _ in range(count))
        for key, row, number, extension in zip(keys, rows, numbers, members["extension"].tolist()):
            archive = archives[number]
            path = b"%s/%s.%s" % (archive.location, key, extensions[extension])
            refs.append(member_ref(archive, path, row))
        return refs

    def location(self, name: bytes) -> bytes:
        if self.manifest.is_plain or not is_absolute(name):
            return join(self.root, name)
        return location_of(name)

    def name(self, index: int) -> str:
        return os.fsdecode(self.manifest.name(index))

    def path(self, index: int) -> str:
        """Return where a sample is, for a message."""
        if self.manifest.firsts is not None:  # by its first member
            refs = self.stored_refs(np.array([index]))
            return show(refs[0].path) if refs else self.name(index)
        return show(self.location(self.manifest.name(index)))

    def _versions(self, indices: Indices | Sequence[int], resolver: Resolver) -> list[int] | None:
        is_listed = self.listed >= resolver.follow_run() and len(self.manifest.versions)
        return self.manifest.versions[indices].tolist() if is_listed else None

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
