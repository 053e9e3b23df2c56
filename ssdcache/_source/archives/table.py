"""Getting an archive's table of members by the cheapest way that it offers."""

import errno
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ssdcache._base.location import show
from ssdcache._source.archives import indexes
from ssdcache._source.archives.extract import StaleIndexError
from ssdcache._source.archives.members import (
    ArchiveError,
    ArchiveFile,
    Header,
    Members,
    Piece,
    Rows,
)
from ssdcache._source.archives.scan import scan
from ssdcache._source.base import Stat

LARGEST_INDEX = 8 << 30
_STAT = struct.Struct("<QQ")
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ENAMETOOLONG)


class Table(NamedTuple):
    """The members of one version of an archive.

    The cache has the size and the version, 8 bytes each, and then the encoded members. For a path
    that is a real folder it has no bytes.
    """

    stat: Stat
    members: Members

    def pieces(self) -> list[Piece]:
        """Return its encoding, for `glued`."""
        return self.members.pieces(_STAT.pack(*self.stat))

    @classmethod
    def decode(cls, data: memoryview) -> "Table":
        return cls(Stat(*_STAT.unpack_from(data)), Members.decode(data[_STAT.size :]))

    @staticmethod
    def stat_in(data: memoryview) -> Stat:
        return Stat(*_STAT.unpack_from(data))

    @staticmethod
    def rows_in(data: memoryview) -> Rows:
        return Members.rows_in(data[_STAT.size :])

    @staticmethod
    def header_in(data: memoryview) -> Header:
        return Header.of(data[_STAT.size :])


class Indexes(NamedTuple):
    """Where an archive's index may be."""

    candidates: Sequence[bytes] = ()
    is_required: bool = False  #: the user named it, so it must be there and fit


def find_members(
    file: ArchiveFile,
    origin: indexes.Origin,
    where: Indexes,
    read: Callable[[bytes], bytes],
    warn: Callable[[str], None],
) -> Members:
    """Take the first index that fits, or else scan."""
    for location in where.candidates:
        try:
            return indexes.load(read(location), file, origin)
        except StaleIndexError as error:
            text = f"The index {show(location)} cannot be used: {error.strerror}"
            if where.is_required:
                raise ArchiveError(f"{text}. Make it again, or leave out index_paths") from None
            warn(f"{text}. Delete it, or make it again with `ssdcache index`.")
        except indexes.UnusableIndexError as error:
            warn(
                f"The index {show(location)} cannot be used: {error.strerror}. "
                "Make another with `ssdcache index`."
            )
        except OSError as error:
            if error.errno not in _NO_SUCH_FILE:
                raise
            if where.is_required:
                text = f"The index {show(location)} cannot be read ({error.strerror})"
                raise ArchiveError(text) from None
    return scan(file)
