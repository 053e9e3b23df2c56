"""A dataset as the helper knows it: where its files are, and when they will be needed."""

import os
from typing import NamedTuple

from ssdcache._base.location import is_absolute, is_url, join, location_of
from ssdcache._fetch.session import Session
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule
from ssdcache._store.manifest import Manifest
from ssdcache._watch.board import SINCE


class Samples(NamedTuple):
    root: bytes
    manifest: Manifest
    listed: int  #: the manifest's versions were current at this time or later
    loose: bool = False  #: resolve each name's own folder, rather than just the root

    def location(self, name: bytes) -> bytes:
        if self.manifest.is_plain or not is_absolute(name):
            return join(self.root, name)
        return location_of(name)

    def locations(self, session: Session, names: list[bytes]) -> list[bytes]:
        root = self.root
        if self.loose:
            return session.resolve(list(map(self.location, names)))
        if self.manifest.is_plain and not is_url(root):
            return [root + name for name in names]
        locations = list(map(self.location, names))
        outside = [i for i, name in enumerate(names) if name[:1] == b"/" or b"../" in name]
        for place, real in zip(outside, session.resolve([locations[i] for i in outside])):
            locations[place] = real
        return locations

    def versions(self, session: Session, indices: Indices | list[int]) -> list[int]:
        if len(self.manifest.versions) and self.listed >= session.board.header[SINCE]:
            return self.manifest.versions[indices].tolist()  # type: ignore[no-any-return]
        return []

    def name(self, index: int) -> str:
        return os.fsdecode(self.manifest.name(index))


class Plan(NamedTuple):
    """A schedule to keep ahead of. A position counts steps from the start of epoch 0."""

    samples: Samples
    schedule: Schedule
