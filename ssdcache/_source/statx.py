"""statx(2), which unlike stat lets us choose when a network file system asks its server."""

import ctypes
import struct
from typing import NamedTuple

from ssdcache._source.base import Stat, mounted_version

_AT_FDCWD, _AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC = -100, 0x1000, 0x2000
_ATIME, _MTIME, _CTIME, _SIZE, _BASIC_STATS = 0x20, 0x40, 0x80, 0x200, 0x7FF
_STATX = struct.Struct("=I36xQ48xqI4xqI132x")  # the mask of valid fields, size, ctime and mtime

_statx = getattr(ctypes.CDLL(None), "statx", None)


class Attributes(NamedTuple):
    stat: Stat
    atime_is_valid: bool
    mtime_ns: int


def _call(descriptor: int, path: bytes, flags: int, mask: int) -> Attributes | None:
    buffer = ctypes.create_string_buffer(_STATX.size)
    if _statx is None or _statx(descriptor, path, flags | _AT_EMPTY_PATH, mask, buffer):
        return None
    valid, size, ctime, ctime_ns, mtime, mtime_ns = _STATX.unpack(buffer)
    version = mounted_version(size, mtime * 10**9 + mtime_ns, ctime * 10**9 + ctime_ns)
    return Attributes(Stat(size, version), bool(valid & _ATIME), mtime * 10**9 + mtime_ns)


def fetch_attributes(path: bytes = b"", descriptor: int = _AT_FDCWD) -> Attributes | None:
    """Replace a file's cached attributes with the server's. Return None if that fails."""
    return _call(descriptor, path, _AT_STATX_FORCE_SYNC, _BASIC_STATS)


def cached_attributes(path: bytes = b"", descriptor: int = _AT_FDCWD) -> Attributes | None:
    """Like stat, but an atime that a read has outdated is no reason to ask the server."""
    return _call(descriptor, path, 0, _MTIME | _CTIME | _SIZE)
