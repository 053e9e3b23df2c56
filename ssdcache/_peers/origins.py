"""Telling whether one location is the same file on two nodes.

It is if it lies at the same place in the same file system, no link leads out of that, and a file
of that file system has shown one version to both.
"""

import functools
import os
import re
import stat
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from xxhash import xxh3_64_intdigest

from ssdcache._base import mounts
from ssdcache._base.location import is_url, parent
from ssdcache._source.source import Backends

_ON_A_SERVER = re.compile(rb"(s3a?|gc?s|az|abfss?|adl|oss|r2|hf|https?)://[^\x1f]*")
_THIS_MACHINE = re.compile(rb"localhost|127\.|::1")
_MOST_REMEMBERED, _MOST_PLAIN = 100_000, 2_000_000  # folders, and files


class SourceId(NamedTuple):
    name: int  #: a hash of the file system and of where its mount begins, or of a URL's server
    device: int  #: which only counts between nodes that are one machine


UNSHARED = SourceId(0, 0)


@functools.cache
def machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


class Origins:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._second = -1
        self._points: dict[bytes, mounts.MountPoint] = {}
        self._by_folder: dict[bytes, SourceId] = {}
        self._plain: set[int] = set()  # hashes of the files and versions that stay on their mounts

    def of(self, location: bytes) -> SourceId:
        if (second := int(time.monotonic())) != self._second:
            self._second, points = second, mounts.table().points
            if points != self._points or len(self._by_folder) > _MOST_REMEMBERED:
                self._points, self._by_folder = points, {}
        place = location if location in self._points else parent(location)
        if (origin := self._by_folder.get(place)) is None:
            origin = self._of_url(place) if is_url(place) else self._of_path(place)
            self._by_folder[place] = origin
        return origin

    def is_same(self, location: bytes, theirs: tuple[int, int], their_machine: str) -> bool:
        ours, (name, device) = self.of(location), theirs
        is_alike = ours.name == name and (their_machine != machine() or ours.device == device)
        return is_alike and ours is not UNSHARED

    def is_known_to_stay(self, location: bytes, version: int) -> bool:
        return is_url(location) or hash((location, version)) in self._plain

    def stays_on_its_mount(self, path: bytes, version: int) -> bool:
        """Tell whether a file is no link to elsewhere. That may take a request to the source."""
        try:
            is_link = stat.S_ISLNK(os.lstat(path).st_mode)
        except OSError:
            return False
        if is_link and self.of(os.path.realpath(path)) != self.of(path):
            return False
        if len(self._plain) > _MOST_PLAIN:
            self._plain.clear()
        self._plain.add(hash((path, version)))
        return True

    def _of_path(self, path: bytes) -> SourceId:
        point = path.rstrip(b"/")
        while point and point not in self._points:
            point = parent(point)[:-1]
        if not (mount := self._points.get(point or b"/")):
            return UNSHARED
        where = (mount.kind, mount.source, mount.root, point, machine() * mount.is_local)
        return SourceId(xxh3_64_intdigest(ascii(where).encode()), mount.device)

    def _of_url(self, folder: bytes) -> SourceId:
        if not _ON_A_SERVER.fullmatch(folder):
            return UNSHARED
        try:
            endpoint = self._backends.backend(folder).endpoint
            server = urlsplit(folder).netloc.rpartition(b"@")[2]
        except (OSError, ValueError, ImportError):
            return UNSHARED
        is_here = _THIS_MACHINE.search(b"%s %s" % (server, endpoint))
        here = machine() + os.readlink("/proc/self/ns/net") if is_here else ""
        return SourceId(xxh3_64_intdigest(ascii((endpoint, server, here)).encode()), 0)
