"""Mounted file systems, with bare system calls: each one may be a round trip."""

import errno
import os
import re
import stat as modes
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ssdcache._base import mounts
from ssdcache._base.location import parent
from ssdcache._source.base import (
    ChangedError,
    Listing,
    Stat,
    Wanted,
    mounted_version,
    require_unchanged,
    same_but_for_ctime,
    version_of,
    version_of_status,
)
from ssdcache._source.direct import go_direct, read_directly
from ssdcache._source.folders import (
    MOST_LOOKUP_THREADS,
    SOURCE_TICK,
    has_changed_since,
    is_unsettled,
    list_folder,
)
from ssdcache._source.kept import OpenArchive, OpenArchives
from ssdcache._source.revalidate import Revalidator
from ssdcache._source.statx import cached_attributes, fetch_attributes

SIMULATED_LATENCY = "_simulated_latency"  #: the storage option that selects `Delayed`
_ONE_REQUEST = 128 << 10
_CLOSE_RENEWS_ATIME = tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) >= (5, 14)
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # so that a FIFO is an error, not a hang
_BY_SIZE, _AFTER_CLOSE, _FROM_SERVER = range(3)


def _read_whole(descriptor: int, size: int) -> bytes:
    data = os.pread(descriptor, size, 0)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), len(data))):
        data += more
    return data


def _fstat(descriptor: int) -> Stat:
    status = os.fstat(descriptor)
    return Stat(status.st_size, version_of_status(status))


def fetched_stat(descriptor: int) -> Stat:
    """Return the server's word on an open file, which `fstat` may answer from a cache."""
    found = fetch_attributes(descriptor=descriptor)
    return found.stat if found else _fstat(descriptor)


def _after_close(location: bytes) -> Stat:
    """Return attributes no older than the last read of an NFSv4 file, as a rule for no request.

    A READ brings none, and marks the cached atime invalid. The CLOSE brings them, atime included,
    unless the file is open elsewhere on this node or we hold a delegation. So if the atime is
    still invalid we open the file again, which a delegation makes free.
    """
    if (found := cached_attributes(location)) and found.atime_is_valid:
        return found.stat
    descriptor = os.open(location, _FLAGS)
    try:
        found = cached_attributes(descriptor=descriptor)
        return found.stat if found else _fstat(descriptor)
    finally:
        os.close(descriptor)


class NativePlan(NamedTuple):
    """What the C extension must know to do as `Posix.read` does."""

    allows: Callable[[bytes], bool]  #: the way to this file needs no revalidating
    ways: dict[int, tuple[int, bool]]  #: by device: its recheck and whether reads are direct
    follows_links: bool


class Posix:
    endpoint = b""

    def __init__(self, connections: int = MOST_LOOKUP_THREADS) -> None:
        self._revalidator, self._checker = Revalidator(), Revalidator()
        self._lookup_threads = threading.Semaphore(min(connections - 1, MOST_LOOKUP_THREADS))
        self._planned_for: object = None
        self._ways: dict[int, tuple[int, bool]] = {}
        self.archives = OpenArchives()
        #: Only for a process that does not fork meanwhile, which could spoil a direct read.
        self.may_read_directly = False

    def forget(self) -> None:
        """Revalidate each folder and open each archive again, at its next use."""
        self._revalidator = Revalidator()
        self.archives.clear()

    def native_plan(self) -> NativePlan:
        table, on_nfs4 = mounts.table(), _AFTER_CLOSE if _CLOSE_RENEWS_ATIME else _FROM_SERVER
        if self._planned_for is not table or len(self._ways) != len(table.mounts):
            # Through FUSE's page cache, a file costs a copy more, and memory that the packs need.
            self._ways = {
                at: (
                    on_nfs4 if one.kind == "nfs4" else _BY_SIZE,
                    self.may_read_directly and one.kind.startswith("fuse"),
                )
                for at, one in list(table.mounts.items())
            }
            self._planned_for = table
        allows = self._revalidator.has_folder_of if table.has_nfs else bool
        return NativePlan(allows, self._ways, not table.has_nfs)

    def _open(self, location: bytes) -> int:
        self._revalidator.folder(parent(location))
        try:
            return os.open(location, _FLAGS | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        self._revalidator.link(location)
        return os.open(location, _FLAGS)

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        opened = time.time_ns()
        descriptor = self._open(location)  # NFS answers stat from its cache, but not open
        try:
            before = os.fstat(descriptor)
            if not modes.S_ISREG(before.st_mode):
                code = errno.EISDIR if modes.S_ISDIR(before.st_mode) else errno.EINVAL
                raise OSError(code, "Not a regular file")
            stat = Stat(before.st_size, version_of_status(before))
            if not wanted(stat):
                return stat, None
            if has_changed_since(before, opened):
                raise ChangedError
            data = _read_whole(descriptor, stat.size)
            if mounts.mount_of(before).kind == "nfs4":
                after = None if _CLOSE_RENEWS_ATIME else fetched_stat(descriptor)
            elif stat.size > _ONE_REQUEST:  # several may straddle a write, which a cache would hide
                after = fetched_stat(descriptor)
            else:
                after = _fstat(descriptor)
        finally:
            os.close(descriptor)
        require_unchanged(stat, after or _after_close(location), len(data) < stat.size)
        return Stat(stat.size, 0 if is_unsettled(before) else stat.version), data

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        return self.read_part(location, stat, start, length, is_exact=False)

    def read_part(
        self, location: bytes, stat: Stat, start: int, length: int, is_exact: bool = True
    ) -> bytes:
        """Bypass the page cache, which one range's open may empty while another is being read."""
        descriptor = self._open(location)
        try:
            go_direct(descriptor)
            data, now = read_directly(descriptor, start, length), fetched_stat(descriptor)
        finally:
            os.close(descriptor)
        require_unchanged(stat, now, len(data) < length, is_exact)
        return data

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        try:
            data = self._held_open(location, stat).read(start, length)
            require_unchanged(stat, stat, len(data) < length)  # `confirm` does the rest
        except OSError:  # a descriptor may have gone stale with its mount
            self.archives.drop(location, stat)
            raise
        return data

    def confirm(self, location: bytes, stat: Stat) -> None:
        """Raise ChangedError if an archive has been written to."""
        try:
            archive = self._held_open(location, stat)
            require_unchanged(stat, fetched_stat(archive.descriptor), is_exact=False)
        except OSError:
            self.archives.drop(location, stat)
            raise

    def _held_open(self, location: bytes, stat: Stat) -> OpenArchive:
        def open_it() -> OpenArchive:
            archive = OpenArchive(self._open(location))
            require_unchanged(stat, _fstat(archive.descriptor), is_exact=False)
            return archive

        return self.archives.get(location, stat, open_it)

    def folder_version(self, folder: bytes, from_the_server: bool = True) -> int:
        self._revalidator.folder(folder)
        if from_the_server:
            fetch_attributes(folder)
        return version_of_folder(os.stat(folder))

    def begin_check(self) -> None:
        """Have `look_again` revalidate the way to each folder anew."""
        self._checker = Revalidator()

    def look_again(self, location: bytes) -> tuple[Stat, int]:
        """Return the server's stat, as a rule for one request. Ask for a folder before its files.

        A folder's location ends in a slash, and its size tells whether its times are kept. A file's
        stat comes with the version that it had before versions held the ctime, or 0.
        """
        if not location.endswith(b"/"):
            if found := fetch_attributes(location):
                return found.stat, version_of(found.stat.size, found.mtime_ns)
            return self.read(location, lambda _: False, True)[0], 0
        self._checker.folder(parent(location[:-1]))
        fetch_attributes(location)
        status = os.stat(location)
        return Stat(int(mounts.mount_of(status).keeps_folder_times), version_of_folder(status)), 0

    def list(self, folder: bytes) -> Listing:
        self._revalidator.folder(folder)
        return list_folder(folder, self._revalidator, self._lookup_threads)


class Delayed(Posix):
    """For the demo: a file costs the three round trips that it would on a network mount."""

    def __init__(self, latency: float) -> None:
        super().__init__()
        self._latency = latency

    def native_plan(self) -> NativePlan:
        return NativePlan(lambda _: False, {}, False)

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        time.sleep(3 * self._latency)
        return super().read(location, wanted, cached)


def is_upgrade(location: bytes, stat: Stat, version: int, checked: int) -> bool:
    """Tell whether a copy whose version lacks the ctime is of the file that has this stat."""
    if not same_but_for_ctime(version, stat.version):
        return False
    status = os.stat(location)
    return (
        version == version_of(status.st_size, status.st_mtime_ns)
        and stat.version == version_of_status(status)
        and status.st_ctime_ns <= checked
    )


def version_of_folder(status: os.stat_result) -> int:
    """Return a number that changes with a folder's entries, or 0 if none can be relied on."""
    is_new = is_unsettled(status) or abs(time.time_ns() - status.st_ctime_ns) < SOURCE_TICK
    if is_new or not mounts.mount_of(status).keeps_folder_times:
        return 0
    return mounted_version(status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def real_folder(folder: bytes) -> bytes:
    Revalidator().folder(folder)
    return os.path.realpath(folder, strict=True)
