"""Mounted file systems, with bare system calls: each one may be a round trip."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import stat as modes
import time

from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, version_of

SIMULATED_LATENCY = "_simulated_latency"  #: the storage option that selects `Delayed`
_ONE_REQUEST = 128 << 10
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = 0x1000, 0x2000, 0x7FF
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # so that a FIFO is an error, not a hang


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, version_of(status.st_size, status.st_mtime_ns))


def _read(descriptor: int, start: int, length: int) -> bytes:
    data = os.pread(descriptor, length, start)
    while len(data) < length:
        if not (more := os.pread(descriptor, length - len(data), start + len(data))):
            break
        data += more
    return data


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
    return _read(descriptor, start, length)


def _status_after(descriptor: int, size: int) -> os.stat_result:
    if size > _ONE_REQUEST and hasattr(_libc(), "statx"):
        # Several requests may straddle a write, which cached attributes would hide.
        flags = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC
        _libc().statx(descriptor, b"", flags, _STATX_BASIC_STATS, ctypes.create_string_buffer(256))
    return os.fstat(descriptor)


class Posix:
    endpoint = b""

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        descriptor = os.open(location, _FLAGS)  # NFS answers stat from its cache, but not open
        try:
            before = os.fstat(descriptor)
            if not modes.S_ISREG(before.st_mode):
                code = errno.EISDIR if modes.S_ISDIR(before.st_mode) else errno.EINVAL
                raise OSError(code, "Not a regular file")
            stat = _stat(before)
            if not wanted(stat):
                return stat, None
            data = _read(descriptor, 0, stat.size)
            after = _status_after(descriptor, stat.size)
        finally:
            os.close(descriptor)
        if (after.st_mtime_ns, after.st_size, len(data)) != (before.st_mtime_ns, *[stat.size] * 2):
            raise ChangedError
        if before.st_mtime_ns % 10**9 == 0 and abs(time.time() - before.st_mtime) < 2:
            # Where mtime is in whole seconds, a second write in this one would go unseen.
            return Stat(stat.size, 0), data
        return stat, data

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        descriptor = os.open(location, _FLAGS)
        try:
            data = _read_uncached(descriptor, start, length)
            after = _status_after(descriptor, stat.size)
        finally:
            os.close(descriptor)
        if _stat(after) != stat or len(data) != length:
            raise ChangedError
        return data

    def list(self, folder: bytes) -> Listing:
        files, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    files.append(entry.name)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append((entry.name, b""))
                elif entry.is_symlink():
                    kind = _target_kind(entry.path)
                    if kind == modes.S_IFDIR:
                        folders.append((entry.name, os.path.realpath(entry.path)))
                    elif kind == modes.S_IFREG:
                        files.append(entry.name)
        folders.sort()
        return Listing(sorted(files), [], [f[0] for f in folders], [f[1] for f in folders])


class Delayed(Posix):
    """For the demo: a file costs the three round trips that it would on a network mount."""

    def __init__(self, latency: float) -> None:
        self._latency = latency

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        time.sleep(3 * self._latency)
        return super().read(location, wanted, cached)


def _target_kind(link: bytes) -> int:
    try:
        return modes.S_IFMT(os.stat(link).st_mode)
    except FileNotFoundError:
        return modes.S_IFREG  # a lost sample must be an error when read, not a shorter dataset
    except OSError as error:
        if error.errno == errno.ELOOP:
            return 0
        raise


def real_folder(folder: bytes) -> bytes:
    return os.path.realpath(folder, strict=True)
