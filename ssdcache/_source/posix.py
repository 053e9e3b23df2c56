"""Mounted file systems, with bare system calls: each one may be a round trip."""

import errno
import fcntl
import mmap
import os
import re
import stat as modes
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ssdcache._base import mounts
from ssdcache._base.location import parent
from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, version_of
from ssdcache._source.folders import MOST_LOOKUP_THREADS, is_unsettled, list_folder
from ssdcache._source.kept import OpenArchive, OpenArchives, read_fully
from ssdcache._source.revalidate import Revalidator
from ssdcache._source.statx import Attributes, cached_attributes, fetch_attributes

SIMULATED_LATENCY = "_simulated_latency"  #: the storage option that selects `Delayed`
_CLOCK_TICK = 50_000_000  # ns; two changes this close together may get one mtime
_OBJECT_STORE = re.compile(r"^fuse.*(s3|gcs|blob|rclone|goofys|geese)")  # folders have no mtime
_ONE_REQUEST = 128 << 10
_CLOSE_RENEWS_ATIME = tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) >= (5, 14)
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # so that a FIFO is an error, not a hang
_BY_SIZE, _AFTER_CLOSE, _FROM_SERVER = range(3)


def _read_uncached(descriptor: int, start: int, length: int) -> bytes:
    """Bypass the page cache, which one range's open may empty while another is being read."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        with mmap.mmap(-1, length + -length % mmap.PAGESIZE, mmap.MAP_PRIVATE) as aligned:
            if os.preadv(descriptor, [aligned], start) >= length:
                return aligned[:length]
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that the file system has no direct I/O
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return read_fully(descriptor, start, length)


def _fstat(descriptor: int) -> Attributes:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, True


def _fetched(descriptor: int) -> Attributes:
    return fetch_attributes(descriptor=descriptor) or _fstat(descriptor)


def _require(stat: Stat, attributes: Attributes) -> None:
    size, mtime_ns, _ = attributes
    if (size, version_of(size, mtime_ns)) != stat:
        raise ChangedError


def _after_close(location: bytes) -> Attributes:
    """Return attributes no older than the last read of an NFSv4 file, as a rule for no request.

    A READ brings none, and marks the cached atime invalid. The CLOSE brings them, atime included,
    unless the file is open elsewhere on this node or we hold a delegation. So if the atime is
    still invalid we open the file again, which a delegation makes free.
    """
    size, mtime_ns, atime_is_valid = cached_attributes(location) or (0, 0, False)
    if atime_is_valid:
        return size, mtime_ns, True
    descriptor = os.open(location, _FLAGS)
    try:
        return cached_attributes(descriptor=descriptor) or _fstat(descriptor)
    finally:
        os.close(descriptor)


def _settled_version(size: int, mtime_ns: int) -> int:
    """Return the version of bytes that were read, or none if they could still change under it."""
    return 0 if is_unsettled(mtime_ns) else version_of(size, mtime_ns)


class NativePlan(NamedTuple):
    """What the C extension must know to do as `Posix.read` does."""

    allows: Callable[[bytes], bool]  #: the way to this file needs no revalidating
    ways: dict[int, tuple[int, bool]]  #: by device: its recheck and whether reads are direct
    follows_links: bool


class Posix:
    endpoint = b""

    def __init__(self, connections: int = MOST_LOOKUP_THREADS) -> None:
        self._revalidator = Revalidator()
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
        descriptor = self._open(location)  # NFS answers stat from its cache, but not open
        try:
            before = os.fstat(descriptor)
            if not modes.S_ISREG(before.st_mode):
                code = errno.EISDIR if modes.S_ISDIR(before.st_mode) else errno.EINVAL
                raise OSError(code, "Not a regular file")
            stat = Stat(before.st_size, version_of(before.st_size, before.st_mtime_ns))
            if not wanted(stat):
                return stat, None
            data = read_fully(descriptor, 0, stat.size)
            if mounts.mount_of(before).kind == "nfs4":
                after = None if _CLOSE_RENEWS_ATIME else _fetched(descriptor)
            elif stat.size > _ONE_REQUEST:  # several may straddle a write, which a cache would hide
                after = _fetched(descriptor)
            else:
                after = _fstat(descriptor)
        finally:
            os.close(descriptor)
        size, mtime_ns, _ = after or _after_close(location)
        if (size, mtime_ns, len(data)) != (stat.size, before.st_mtime_ns, stat.size):
            raise ChangedError
        return Stat(size, _settled_version(size, mtime_ns)), data

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        descriptor = self._open(location)
        try:
            data = _read_uncached(descriptor, start, length)
            size, mtime_ns, _ = _fetched(descriptor)
        finally:
            os.close(descriptor)
        if Stat(size, version_of(size, mtime_ns)) != stat or len(data) != length:
            raise ChangedError
        return data

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        try:
            data = self._held_open(location, stat).read(start, length)
            if len(data) != length:
                raise ChangedError
        except OSError:  # a descriptor may have gone stale with its mount
            self.archives.drop(location, stat)
            raise
        return data

    def confirm(self, location: bytes, stat: Stat) -> None:
        """Raise ChangedError if an archive has been written to."""
        try:
            archive = self._held_open(location, stat)
            _require(stat, _fetched(archive.descriptor))
        except OSError:
            self.archives.drop(location, stat)
            raise

    def _held_open(self, location: bytes, stat: Stat) -> OpenArchive:
        def open_it() -> OpenArchive:
            archive = OpenArchive(self._open(location))
            _require(stat, _fstat(archive.descriptor))
            return archive

        return self.archives.get(location, stat, open_it)

    def folder_version(self, folder: bytes) -> int:
        """Return a number that changes with a folder's entries, or 0 if none can be relied on."""
        self._revalidator.folder(folder)
        fetch_attributes(folder)
        status = os.stat(folder)
        mtime, mount = status.st_mtime_ns, mounts.mount_of(status)
        is_new = is_unsettled(mtime) or abs(time.time_ns() - mtime) < _CLOCK_TICK
        if is_new or _OBJECT_STORE.search(f"{mount.kind} {mount.device}"):
            return 0
        return version_of(status.st_ino, (mtime, status.st_ctime_ns))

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


def real_folder(folder: bytes) -> bytes:
    Revalidator().folder(folder)
    return os.path.realpath(folder, strict=True)
