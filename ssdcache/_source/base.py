"""What every kind of source answers.

A URL's version is the 64-bit hash of `SIZE STAMP`, where the stamp is its ETag or date. A mounted
file's is the top 24 bits of that hash, with the mtime in ns for the stamp, and then bits 57 to 18
of its ctime in ns. So versions tell which files changed last, and whether only a `chmod` happened,
which must not stop a reader of ranges or spoil an index. The version of a listing or resolved
folder is 0, or that of its folder, with the inode number for the size.

A mounted file's row may instead have the whole hash. Its copy is kept if that hash still matches
and the ctime is no later than the row's time of checking. The row then gets the full version. A
table of members that is kept in this way retains the old version in its bytes and members' keys.
"""

import errno
import os
import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_TICK_BITS, _CTIME_MASK = 18, (1 << 40) - 1  # finer than a kernel's tick, and wraps in 9 years

Version = TypeVar("Version", int, NDArray[np.int64])


class Stat(NamedTuple):
    size: int
    version: int  #: changes whenever the contents do; 0 if the source cannot tell


def version_of(size: int, stamp: object) -> int:
    return xxh3_64_intdigest(f"{size} {stamp}".encode()) or 1 if stamp is not None else 0


def mounted_version(size: int, mtime_ns: int, ctime_ns: int) -> int:
    """Return the top of the hash of the size and mtime, followed by the ctime.

    So versions alone tell which file changed last, and whether only the ctime has moved.
    """
    ticks = (ctime_ns or mtime_ns) >> _TICK_BITS & _CTIME_MASK
    return version_of(size, mtime_ns) & ~_CTIME_MASK | ticks or 1


def version_of_status(status: os.stat_result) -> int:
    """Return the version under which a mounted file is stored."""
    return mounted_version(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def same_but_for_ctime(version: int, other: int) -> bool:
    """Tell whether two versions of a mounted file have one size and mtime, as after a chmod."""
    return version ^ other <= _CTIME_MASK


def ctime_in(version: Version, now: int) -> Version:
    """Return, to 0.3 ms, the ctime of a mounted version. It is taken to lie in the last 8 years."""
    latest = (now >> _TICK_BITS) + (_CTIME_MASK >> 4)  # the server's clock may be ahead
    return latest - (latest - version & _CTIME_MASK) << _TICK_BITS


def holds_status(version: int, status: os.stat_result) -> bool:
    """Tell whether a stored version is that of a mounted file.

    A row from before versions held the ctime is not, until a read has checked and upgraded it.
    """
    return version == version_of_status(status)


class ChangedError(OSError):
    """The file is not the version that the read began with."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(arguments or (errno.ESTALE, "The file changed while it was being read")))


def require_unchanged(stat: Stat, now: Stat, is_short: bool = False, is_exact: bool = True) -> None:
    """Raise ChangedError unless a read was of this version, given the file's stat after it.

    A reader that cannot start again is not `is_exact`, so a chmod or a new link does not stop it.
    """
    is_alike = now.size == stat.size and same_but_for_ctime(now.version, stat.version)
    if is_short or not (now == stat if is_exact else is_alike):
        raise ChangedError


class BusyError(OSError):
    """The server answered, but could not serve the request now: it is slow, not down."""


def plain_name(name: bytes) -> bytes:
    """Return a listed name without the `/` or `./` that it may start with in an object store."""
    return name.rpartition(b"/")[2]


_WITH_ALL_KEYS = b"\0/"  # a last field, which no name in a URL's listing could be


class Listing(NamedTuple):
    """One folder's entries, sorted by their bytes: for files, those of their `plain_name`.

    What follows `//` or `/./` in an object store's key is listed in the folder before that, with
    the extra `/` or `./` at the start of its name.

    Encoded, it has the numbers of files, versions and folders, and then the versions, 8 bytes
    each. The files, the folders, their targets and `/` follow, joined by NULs. A URL's listing
    without that `/` is made again if the source answers, even with `immutable`.
    """

    files: list[bytes]
    versions: list[int]  #: for each file, 0 where unknown; or empty if listing reveals none
    folders: list[bytes]
    targets: list[bytes]  #: for each folder, its real path if it is a link

    def encode(self) -> bytes:
        counts = struct.pack("<QQQ", len(self.files), len(self.versions), len(self.folders))
        names = b"\0".join((*self.files, *self.folders, *self.targets))
        return counts + np.array(self.versions, "<u8").tobytes() + names + _WITH_ALL_KEYS

    @staticmethod
    def may_lack_keys(encoded: bytes) -> bool:
        """Tell whether a URL's listing is of the kind that left out keys with `//` or `/./`."""
        return not encoded.endswith(_WITH_ALL_KEYS)

    @staticmethod
    def has_versions(encoded: bytes) -> bool:
        return bool(struct.unpack_from("<QQQ", encoded)[1])

    @classmethod
    def decode(cls, data: bytes) -> "Listing":
        files, versions, folders = struct.unpack_from("<QQQ", data)
        names = data[24 + 8 * versions :].split(b"\0")
        return cls(
            names[:files],
            np.frombuffer(data, "<u8", versions, 24).tolist(),
            names[files : files + folders],
            names[files + folders : files + 2 * folders],
        )


Wanted = Callable[[Stat], bool]


class Backend(Protocol):
    endpoint: bytes  #: tells apart servers whose URLs look alike

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        """Return a file's stat, and its bytes if `wanted`, which is unlikely when `cached`."""

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        """Return part of the given version of a file, or raise ChangedError."""

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        """Like `read_range`, for one of very many small ranges."""

    def list(self, folder: bytes) -> Listing: ...
