"""What the index knows about one file, and the row that holds it.

    Offset  Bytes  Field
         0     16  Key
        16      8  Pack id
        24      8  Length
        32      8  64-bit checksum of the bytes
        40      8  Version; 0 if unknown
        48      8  The time of checking: when the source last had this version, in ns since 1970.
                   For a file that was not kept, when it was fetched
        56      4  Offset in the pack, or the number of a 4 MiB part
        60   4, 4  The pid that claims it, and since when in seconds; or 0
        68      1  Kind: 0 absent, 1 packed, 2 in an overflow pack, 3 standalone,
                   4 part of a standalone file, 5 sparse
        69      1  1 if the row is in use
        72      4  CRC-32 of bytes 0 to 71. It covers key and checksum, so a misdirected row fails
                   without a seed for each checksum
        76      1  0, unless prefetched and not yet read: then 1, or 2 to 255 if from another node

The rest of the 80 bytes are zero. A standalone file's row has its whole length and no checksum;
each of its parts has a row with the part's length and checksum. A part's time of checking is when
its checksum last matched, or 0.

A sparse file's row has its whole length too. Its pack holds its name and none of its bytes. Its
checksum field is 0, or random if it has no version. Its parts and smaller blocks are stored as
files are, under its name plus `/..`, and the last of them may fall short of its size.
"""

import struct
import zlib
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from ssdcache._store import layout

# Where the bytes are.
ABSENT = 0  #: nowhere: the row is a claim, or says when the file was last read from the source
PACKED = 1  #: in a pack, at `offset`
OVERFLOWED = 2  #: in an overflow pack, at `offset`
STANDALONE = 3  #: in a file of their own, whose parts each have a row
PART = 4  #: part number `offset` of such a file
SPARSE = 5  #: in blocks, as far as they were read. `pack` only lists its name, to evict it by

LARGEST_PACKED = 8 << 20  #: a larger file is fetched in parts
PART_SIZE = 4 << 20

#: A row's fields in their order, each with its code in `struct`. The CRC covers those before it.
_LAYOUT = {
    **{"key": "16s", "pack": "Q", "length": "Q", "checksum": "Q", "version": "Q", "checked": "Q"},
    **{"offset": "I", "claimant": "I", "claimed": "I", "kind": "B", "used": "B", "gap": "2x"},
    **{"crc": "I", "unread": "B", "end": "3x"},
}
_SIZES = [struct.calcsize(code) for code in _LAYOUT.values()]
OFFSETS = dict(zip(_LAYOUT, accumulate(_SIZES, initial=0)))
ROW_SIZE, CHECKED_SIZE, UNREAD_AT = sum(_SIZES), OFFSETS["crc"], OFFSETS["unread"]
USED_AT = OFFSETS["used"]  #: 1 in every row that was ever written


def _struct(start: int, stop: int, skipped: tuple[str, ...] = ()) -> struct.Struct:
    codes = [
        f"{size}x" if name in skipped else code
        for (name, code), size in zip(_LAYOUT.items(), _SIZES)
        if start <= OFFSETS[name] < stop
    ]
    return struct.Struct("<" + "".join(codes))


def row_dtype(size: int = ROW_SIZE, **more: tuple[str, int]) -> np.dtype[np.void]:
    """Return the type of an array of rows, with `more` fields by their formats and offsets."""
    signed = ("length", "checked")
    fields = {
        name: ("<i8" if name in signed else "<" + code, OFFSETS[name])
        for name, code in _LAYOUT.items()
        if name in Entry._fields
    } | more
    formats, offsets = map(list, zip(*fields.values()))
    return np.dtype({"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": size})


class Entry(NamedTuple):
    pack: int = 0
    length: int = 0
    checksum: int = 0
    version: int = 0  #: from the source's size and its times or ETag; 0 if it tells none
    checked: int = 0  #: when the source was last seen to have this version, in ns since 1970
    offset: int = 0
    claimant: int = 0  #: the pid that is asking the source for it now
    claimed: int = 0  #: since when, in seconds since 1970
    kind: int = ABSENT
    crc: int = 0
    #: Prefetched and not yet used: 1, or more if from a peer. Readers clear it, outside the CRC.
    unread: int = 0

    @property
    def is_stored(self) -> bool:
        return self.kind != ABSENT

    @property
    def is_from_a_peer(self) -> bool:
        """This is known only while it is unread."""
        return self.unread > 1

    @property
    def is_standalone(self) -> bool:
        return self.kind == STANDALONE

    @property
    def is_kept(self) -> bool:
        """It is a whole file, and stays until it is evicted."""
        return self.kind in (PACKED, STANDALONE)

    @property
    def has_parts(self) -> bool:
        return self.length > LARGEST_PACKED

    @property
    def part_count(self) -> int:
        return -(-self.length // PART_SIZE)

    def same_contents(self, other: "Entry") -> bool:
        """Tell whether both hold the same bytes of the same version, wherever they lie."""
        return (
            self.version == other.version
            and self.length == other.length
            and self.checksum == other.checksum
        )

    def same_copy(self, other: "Entry") -> bool:
        """Tell whether both point at one copy, whoever has claimed or read it since."""
        return self.pack == other.pack and self.offset == other.offset and self.same_contents(other)

    def claimed_by(self, pid: int, now: int) -> "Entry":
        pack, length, checksum, version, checked, offset, _, _, kind, _, _ = self
        return Entry(pack, length, checksum, version, checked, offset, pid, now, kind)

    def unclaimed(self) -> "Entry":
        return self._replace(claimant=0, claimed=0)

    def stored_at(self, pack: int, offset: int, kind: int, unread: bool) -> "Entry":
        contents = self.length, self.checksum, self.version, self.checked
        return new_entry((pack, offset), kind, *contents, unread)

    def confirmed(self, version: int, checked: int) -> "Entry":
        """Return this copy, unclaimed, as the source has just vouched for it."""
        address = self.pack, self.offset
        return new_entry(address, self.kind, self.length, self.checksum, version, checked, False)

    def file_name(self, source_name: bytes = b"") -> str:
        if self.kind in (STANDALONE, PART):
            return layout.standalone(self.pack, source_name)
        return (layout.overflow_pack if self.kind == OVERFLOWED else layout.pack)(self.pack)


NOTHING = Entry()
ROW = _struct(0, ROW_SIZE, ("key", "used"))  #: it gives the fields of an Entry
_BODY, _TAIL = _struct(0, CHECKED_SIZE), _struct(CHECKED_SIZE, ROW_SIZE)
#: Rows as C finds them for a batch, each with its slot. One that is not there is all zeros.
FOUND = row_dtype(96, slot=("<i8", ROW_SIZE))
Rows = NDArray[np.void]  #: of FOUND


def new_entry(
    address: tuple[int, int],
    kind: int,
    length: int,
    checksum: int,
    version: int,
    checked: int,
    unread: int,
) -> Entry:
    """Return an unclaimed entry at a pack and offset, in a third of the time that Entry() takes."""
    pack, offset = address
    fields = (pack, length, checksum, version, checked, offset, 0, 0, kind, 0, unread)
    return tuple.__new__(Entry, fields)


def ranges_key(key: bytes, location: bytes) -> bytes:
    """Return what stands for a file in the keys of its blocks and unchecked members.

    On a mount that is not its own key, under which may lie reads that a fork has spoiled.
    """
    return key + b"2" if location.startswith(b"/") else key


def part_key(key: bytes, whole: Entry, number: int) -> bytes:
    """A part's key names its file's copy and version, so its row can never be out of date."""
    copy = whole.pack if whole.is_standalone else whole.checksum
    return xxh3_128_digest(b"%s %d %d %d" % (key, copy, whole.version, number))


def encode(key: bytes, entry: Entry) -> bytes:
    *covered, _, unread = entry
    body = _BODY.pack(key, *covered, 1)
    return body + _TAIL.pack(zlib.crc32(body), unread)
