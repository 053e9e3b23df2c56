"""Getting an archive's table of members by the cheapest way that it offers."""

import errno
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ssdcache._base.location import show
from ssdcache._source.archives import indexes
from ssdcache._source.archives.extract import LOCAL_HEADER, StaleIndexError, data_start
from ssdcache._source.archives.members import ArchiveError, File, Kind, Members
from ssdcache._source.archives.scan import scan
from ssdcache._source.base import Stat

LARGEST_INDEX = 8 << 30
_STAT = struct.Struct("<QQ")
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ENAMETOOLONG)


class Table(NamedTuple):
    """The members of one version of an archive."""

    stat: Stat
    members: Members

    def encode(self) -> bytes:
        return self.members.encode(_STAT.pack(*self.stat))

    @classmethod
    def decode(cls, data: memoryview) -> "Table":
        return cls(Stat(*_STAT.unpack_from(data)), Members.decode(data[_STAT.size :]))

    @staticmethod
    def stat_in(data: memoryview) -> Stat:
        return Stat(*_STAT.unpack_from(data))


class Indexes(NamedTuple):
    """Where an archive's index may be."""

    candidates: Sequence[bytes] = ()
    is_required: bool = False  #: the user named it, so it must be there and fit


def find_members(
    file: File,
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


def end_large_members_exactly(members: Members, file: File, larger_than: int) -> None:
    """Make the range of each large stored member of a zip end with its data, as in a tar.

    Such a member is read in parts, for which the start of its data must be known.
    """
    rows = members.rows
    large = np.flatnonzero((rows["kind"] == Kind.STORED) & (rows["size"] > larger_than)).tolist()

    def length(row: int) -> int:
        member = members[row]
        exact = data_start(file.read(member.offset, LOCAL_HEADER.size)) + member.size
        if exact > member.length:
            raise ArchiveError("The zip's members overlap, so it is damaged or a zip bomb")
        return exact

    if large:
        rows["length"][large] = file.each(length, large)
