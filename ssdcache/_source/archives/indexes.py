"""Index files, which spare a tar its scan: ours, and those of DALI's `wds2idx`.

An index is a hint. It is tried against the archive before it is used, and each member's header is
checked again when that member is fetched.

Ours has the bytes `ssdindex`, and then 8 bytes each for its format and the fields of its `Origin`.
The encoded `Members` follow, and lastly the 64-bit hash of all that, in canonical byte order. In a
chosen folder it is called `NAME.HASH.ssdindex`, with the `place` in 16 hex digits.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from ssdcache._source.archives.ending import USUAL_ENDING, check_the_end
from ssdcache._source.archives.extract import StaleIndexError, check_headers
from ssdcache._source.archives.headers import BLOCK, LONGEST_HEADERS, Parser
from ssdcache._source.archives.members import (
    MOST_MEMBERS,
    REVISION,
    ROW,
    ArchiveError,
    ArchiveFile,
    MemberKind,
    Members,
    join,
)
from ssdcache._source.archives.upgrade import upgraded_tar
from ssdcache._source.base import same_but_for_ctime

SUFFIX = b".ssdindex"
FORMAT = 1
_MAGIC = b"ssdindex"
_HEADER = struct.Struct("<8sQQQQ")
_LONGEST_PLAIN_NAME = 100  #: a longer one is not in the header that wds2idx points behind


class Origin(NamedTuple):
    """Which file an index was made from."""

    size: int
    version: int
    place: int  #: a hash of its location


class UnusableIndexError(ArchiveError):
    """The index may be true, but does not say enough."""


def encode(members: Members, origin: Origin) -> bytes:
    data = members.encode(_HEADER.pack(_MAGIC, FORMAT, *origin))
    return data + xxh3_64_digest(data)


def load(data: bytes, file: ArchiveFile, origin: Origin) -> Members:
    """Return the members in an index file of either kind, if it fits the archive."""
    if data.startswith(_MAGIC):
        members, made_from = _decode(data)
        if made_from == origin and origin.version:
            return _up_to_date(members, file)
        # Elsewhere, it may be a copy. In the same place, it was rewritten.
        has_its_mtime = same_but_for_ctime(made_from.version, origin.version)  # as after a chmod
        if made_from.size != origin.size or (made_from.place == origin.place and not has_its_mtime):
            raise StaleIndexError("it was made for another version of the archive")
    else:
        members = _parse_wds2idx(data)
    try:
        _try(members, file)
    except ArchiveError:
        raise StaleIndexError("the archive does not hold the members that it lists") from None
    return _up_to_date(members, file)


def _up_to_date(members: Members, file: ArchiveFile) -> Members:
    found = members if members.revision >= REVISION else upgraded_tar(members, file)
    if found is None:
        raise StaleIndexError("it leaves out members where the archive is damaged")
    return found


def _decode(data: bytes) -> tuple[Members, Origin]:
    _, number, *origin = _HEADER.unpack_from(data.ljust(_HEADER.size))
    if number != FORMAT:
        raise UnusableIndexError(f"it has format {number}, and this ssdcache reads format {FORMAT}")
    body = memoryview(data)[:-8]
    try:
        if xxh3_64_digest(body) == data[-8:] and _is_sound(
            members := Members.decode(body[_HEADER.size :]), origin[0]
        ):
            return members, Origin(*origin)
    except (ValueError, OverflowError, struct.error):
        pass
    raise StaleIndexError("it is damaged")


def _is_sound(members: Members, size: int) -> bool:
    rows = members.rows
    files = rows[rows["kind"] == MemberKind.TAR]
    headers = files["length"] - files["size"]
    return bool(
        members.own <= len(rows) == members.joined.count(b"\0") <= MOST_MEMBERS
        and len(members.targets) == (rows["kind"] == MemberKind.SYMLINK).sum()
        and (rows["kind"] <= max(MemberKind)).all()
        and ((headers >= BLOCK) & (headers <= LONGEST_HEADERS) & (files["size"] >= 0)).all()
        and ((files["offset"] >= 0) & (files["length"] <= size - files["offset"])).all()
    )


def _parse_wds2idx(data: bytes) -> Members:
    first, _, rest = data.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")
    if not first.startswith(b"v1."):
        raise StaleIndexError("it was made neither by `ssdcache index` nor by wds2idx")
    if first.split()[0] != b"v1.2":
        raise UnusableIndexError("only version 1.2 of wds2idx's format has the members' names")
    words = rest.split()
    names, numbers = words[3::4], b" ".join(words[1::4] + words[2::4])
    # wds2idx splits a name at a space, escapes other odd letters, and misplaces a long name's data.
    if (
        not names
        or len(words) % 4
        or numbers.translate(None, b"0123456789 ")
        or not rest.isascii()
        or b"\\" in rest
        or b"\0" in rest
        or max(map(len, names)) > _LONGEST_PLAIN_NAME
    ):
        raise UnusableIndexError("wds2idx cannot list names that are long, spaced or not ASCII")
    starts, sizes = np.fromstring(numbers, np.int64, sep=" ").reshape(2, -1)
    if (np.diff(starts, prepend=0) - BLOCK < np.append(0, sizes[:-1])).any():
        raise UnusableIndexError("its members are not in the archive's order")
    rows = np.zeros(len(names), ROW)
    rows["offset"], rows["length"], rows["size"] = starts - BLOCK, sizes + BLOCK, sizes
    rows["check"] = np.fromiter(map(zlib.crc32, names), np.uint32, len(names))
    return Members(rows, join(names), [], len(rows), is_complete=False)


def _try(members: Members, file: ArchiveFile) -> None:
    """Check the first and last files, and that no file follows those that are listed."""
    own, parser, position = members.rows[: members.own], Parser(file), 0
    files = np.flatnonzero((own["kind"] == MemberKind.TAR) & ~own["is_link"])
    for row in sorted({*files[:1].tolist(), *files[-1:].tolist()}):
        member = members[row]
        if member.length < BLOCK:  # a size so large that it wrapped around
            raise StaleIndexError("a size is impossible")
        check_headers(member, b"", parser.peek(member.offset, member.length - member.size))
        position = member.offset + member.length
    position += -position % BLOCK
    parser.peek(position, min(USUAL_ENDING, file.size - position))  # one read for all that follows
    while entry := parser.entry(position):
        if entry.member.kind == MemberKind.TAR and not entry.name.rpartition(b"/")[2].startswith(
            b"."
        ):
            raise StaleIndexError("the archive has grown")
        position = entry.end
    check_the_end(parser, 0, position, file.size)
