"""Turning the one range that holds a member into its contents."""

import errno
import os
import struct
import zlib

from ssdcache._source.archives.headers import BLOCK, Parser
from ssdcache._source.archives.members import (
    ArchiveError,
    ArchiveFile,
    Member,
    MemberKind,
    name_check,
)

Data = bytes | memoryview
_TAR = int(MemberKind.TAR)
LOCAL_HEADER = struct.Struct("<4s10xI8xHH")  # a zip's: the signature, a CRC, and two lengths

_REFUSALS: dict[int, str] = {
    MemberKind.SPARSE: "is a sparse file. Pack the tar again without --sparse",
    MemberKind.ENCRYPTED: "is encrypted. Unpack the zip, and pack it again without a password",
    MemberKind.OTHER_METHOD: (
        "is neither stored nor deflated. Unpack the zip, and pack it with zip -0"
    ),
    MemberKind.TOO_LARGE: (
        "would expand past the limit of 1 GiB. Store it uncompressed, with zip -0"
    ),
    MemberKind.UNLISTABLE: (
        "is a tar that is compressed, damaged or cut off. Store it as a plain tar"
    ),
}


class StaleIndexError(ArchiveError):
    """The archive does not hold what its index says."""


def refusal(name: bytes, kind: int) -> OSError | None:
    """Return why a member of this kind cannot be read, unless it can."""
    if kind <= MemberKind.DEFLATED:
        return None
    if kind in _REFUSALS:
        return ArchiveError(f"The member {os.fsdecode(name)!r} {_REFUSALS[kind]}")
    return OSError(errno.ENOENT, f"The link {os.fsdecode(name)!r} leads to no file in the archive")


def extract(member: Member, name: bytes, data: Data) -> Data:
    """Return a member's contents, given its range. The name is for messages."""
    if member.kind == _TAR:
        start = member.length - member.size
        check_headers(member, name, bytes(data[:start]))
        return data[start:]
    start = data_start(data)
    try:
        if member.kind == MemberKind.STORED:
            contents = data[start : start + member.size]
        else:  # never beyond the size in the directory, which was checked against the limit
            inflate = zlib.decompressobj(-zlib.MAX_WBITS).decompress
            contents = inflate(memoryview(data)[start:], member.size + 1)
    except zlib.error:
        raise fails_its_crc(name) from None
    crc, stored = zlib.crc32(contents), name_in_header(data)
    if len(contents) != member.size:
        raise fails_its_crc(name)
    if member.check not in (crc ^ name_check(stored), crc):
        _, crc_in_header, _, _ = LOCAL_HEADER.unpack_from(data)
        raise misnamed(name, stored) if crc == crc_in_header else fails_its_crc(name)
    return contents


def fails_its_crc(name: bytes) -> ArchiveError:
    return ArchiveError(
        f"The member {os.fsdecode(name)!r} is damaged: it fails its CRC. Copy or download the "
        "archive again"
    )


def misnamed(name: bytes, in_header: bytes) -> ArchiveError:
    return ArchiveError(
        f"The zip is damaged: its directory's entry for {os.fsdecode(name)!r} does not match the "
        f"header of that member, which names {os.fsdecode(in_header)!r}. Copy or download it again"
    )


def name_in_header(data: Data) -> bytes:
    _, _, name_length, _ = LOCAL_HEADER.unpack_from(data)
    return bytes(data[LOCAL_HEADER.size : LOCAL_HEADER.size + name_length])


def data_start(data: Data) -> int:
    """Return the length of the local header that a zip's member starts with."""
    signature, _, name, extra = LOCAL_HEADER.unpack_from(data)
    if signature != b"PK\3\4":
        raise ArchiveError("The zip is damaged: a header is missing. Copy or download it again")
    return int(LOCAL_HEADER.size + name + extra)


def check_headers(member: Member, name: bytes, headers: bytes) -> None:
    """Make sure that a tar has this member here, so that no index can lead to another's bytes."""
    last = headers[-BLOCK:]
    if (
        last[124:135] == b"%011o" % member.size
        and (last[156], last[345]) == (48, 0)  # a regular file, with no prefix to its name
        and zlib.crc32(last[:100].partition(b"\0")[0]) == member.check
    ):
        return  # as nearly always, and in a thirtieth of tarfile's time
    file = ArchiveFile(lambda start, length: headers[start : start + length], member.length + BLOCK)
    try:
        entry = Parser(file).entry(0)
    except ArchiveError:
        entry = None
    if (
        entry is None
        or entry.member._replace(offset=member.offset, is_link=member.is_link) != member
    ):
        raise StaleIndexError(
            f"The member {os.fsdecode(name)!r} is not where the archive's index says. Delete the "
            "index, or make it again with `ssdcache index`"
        )
