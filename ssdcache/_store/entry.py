"""What the index knows about one file, and the row that holds it."""

import struct
import zlib
from typing import NamedTuple

# Where the bytes are.
ABSENT = 0  #: nowhere: the row is a claim, or says when the file was last read from the source
PACKED = 1  #: in a pack, at `offset`
STREAMED = 2  #: in a temporary pack, at `offset`
ALONE = 3  #: in a file of their own, whose parts each have a row
PART = 4  #: part number `offset` of such a file

PART_SIZE = 4 << 20
ROW_SIZE = 80
CHECKED_SIZE = 72  #: a row's CRC covers this much and follows it
USED_AT = 69  #: 1 in every row that was ever written
UNREAD_AT = 76

_BODY = struct.Struct("<16sQQQQQIIIBB2x")
_TAIL = struct.Struct("<IB3x")
ROW = struct.Struct("<16xQQQQQIIIB3xIB3x")


class Entry(NamedTuple):
    pack: int = 0
    length: int = 0
    checksum: int = 0
    version: int = 0  #: a hash of the source's size and mtime or ETag; 0 if it tells none
    checked: int = 0  #: when the source was last seen to have this version, in ns since 1970
    offset: int = 0
    claimant: int = 0  #: the pid that is asking the source for it now
    claimed: int = 0  #: since when, in seconds since 1970
    kind: int = ABSENT
    crc: int = 0
    unread: int = 0  #: fetched ahead and not yet used. Readers clear it, so the CRC leaves it out


NOTHING = Entry()


def encode(key: bytes, entry: Entry) -> bytes:
    body = _BODY.pack(key, *entry[:9], 1)
    return body + _TAIL.pack(zlib.crc32(body), entry.unread)
