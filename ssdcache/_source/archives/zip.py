"""The table of a zip's members, from its central directory."""

import contextlib
import dataclasses
import stat
import struct
import zipfile
from array import array
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from ssdcache._source.archives import tar
from ssdcache._source.archives.extract import (
    LOCAL_HEADER,
    data_start,
    extract,
    misnamed,
    name_in_header,
)
from ssdcache._source.archives.headers import cut_off
from ssdcache._source.archives.members import (
    LARGEST_WHOLE,
    LONGEST_NAME,
    MOST_EXPANDED,
    ArchiveError,
    ArchiveFile,
    Builder,
    MemberKind,
    Members,
    Rows,
    hashes_of,
    name_check,
    nest,
    outside_the_heap,
)
from ssdcache._source.archives.zip_directory import Directory, Entry, MalformedError
from ssdcache._source.archives.zip_names import Names, ambiguous

_LONGEST_LOCAL_HEADER = LOCAL_HEADER.size + 2 * 0xFFFF
_USUAL_LOCAL_HEADER = 512
_CHECKED_AT_ONCE = 16384
_ENCRYPTED = 0x1  # among an entry's flags
_FOLDER = 0x10  # among its DOS attributes
_KINDS = {zipfile.ZIP_STORED: MemberKind.STORED, zipfile.ZIP_DEFLATED: MemberKind.DEFLATED}
_OTHER_METHOD = MemberKind.OTHER_METHOD

#: Picks the rows whose headers a scan is to check.
Doubted = Callable[[Members], Iterable[int]]


def scan(file: ArchiveFile, head: bytes, doubted: Doubted | None = None) -> Members:
    """Return the members of a file that starts with `head`."""
    directory = _Entries(file, head)
    outer = directory.members.build()
    outer = dataclasses.replace(outer, joined=directory.names.settled(outer.joined))
    rows = outer.rows
    if head.startswith(b"PK\3\4") and rows["offset"].min(initial=1) > 0:
        raise cut_off()  # and what was found is the directory of a zip among its members
    _bound(rows, directory.start)
    inner_tars = tar.inner_tars(
        outer, [MemberKind.STORED, MemberKind.DEFLATED, MemberKind.TOO_LARGE]
    )
    early = [*directory.odd, *inner_tars, *_repeated(outer), *(doubted(outer) if doubted else ())]
    _check_names(file, outer, np.frombuffer(directory.name_checks, np.uint32), early)

    def target(row: int) -> bytes:
        member = outer[row]
        with contextlib.suppress(ArchiveError):
            if member.size <= LONGEST_NAME and member.length <= 2 * _LONGEST_LOCAL_HEADER:
                data = file.read(member.offset, member.length)
                return bytes(extract(member, b"", data)).partition(b"\0")[0]
        return b"/"  # which leads nowhere

    def inner(row: int) -> Members:
        member = outer[row]
        if member.kind != MemberKind.STORED:
            return tar.unlistable(outer.name(row))
        start = member.offset + data_start(file.read(member.offset, LOCAL_HEADER.size))
        end = min(start + member.size, member.offset + member.length)
        return tar.inside(outer.name(row), file, start, end)

    outer = dataclasses.replace(outer, targets=file.each(target, directory.links))
    rows["kind"][directory.links] = MemberKind.SYMLINK
    tars = [row for row in inner_tars if outer[row].kind != MemberKind.SYMLINK]
    return nest(outer, file.each(inner, tars))


def _bound(rows: Rows, directory_start: int) -> None:
    """Make each row's length cover its local header too.

    That header's length is not in the directory, but a member ends where the next one starts.
    """
    starts = outside_the_heap(len(rows) + 1, np.int64)
    starts[:-1], starts[-1] = rows["offset"], directory_start
    starts[:-1].sort()
    if starts[0] < 0 or (starts[1:] <= starts[:-1]).any():
        raise _overlapping()
    for first in range(0, len(rows), _CHECKED_AT_ONCE):
        some = rows[first : first + _CHECKED_AT_ONCE]
        room = starts[starts.searchsorted(some["offset"], "right")] - some["offset"]
        if (some["length"] > room - LOCAL_HEADER.size).any():
            raise _overlapping()
        some["length"] = np.minimum(room, some["length"] + _LONGEST_LOCAL_HEADER)


def _check_names(
    file: ArchiveFile, members: Members, name_checks: NDArray[np.uint32], early: list[int]
) -> None:
    """See to it that each member's header must name it as the directory does, which has no CRC.

    That would take a request for each, so it is left to the fetch, through the member's `check`.
    The `early` rows, which no fetch may ever see whole, are checked now. So are those that are
    read in parts, and their ranges are made to end with their data, as in a tar.
    """
    rows = members.rows
    is_large = (rows["kind"] == MemberKind.STORED) & (rows["size"] > LARGEST_WHOLE)
    is_early = is_large.copy()
    is_early[early] = True

    def check(row: int) -> None:
        member = members[row]
        header = file.read(member.offset, min(member.length, _USUAL_LOCAL_HEADER))
        if (start := data_start(header)) + member.size * is_large[row] > member.length:
            raise _overlapping()
        stored = name_in_header(header if start <= len(header) else file.read(member.offset, start))
        if name_check(stored) != name_checks[row]:
            raise misnamed(members.name(row), stored)
        if is_large[row]:
            rows["length"][row] = start + member.size

    numbers = np.flatnonzero(is_early)
    for first in range(0, len(numbers), _CHECKED_AT_ONCE):
        file.each(check, numbers[first : first + _CHECKED_AT_ONCE].tolist())
    np.bitwise_xor(rows["check"], name_checks, rows["check"], where=~is_early)


def _repeated(members: Members) -> list[int]:
    """Return the rows that a later one hides, which a damaged name may be the cause of."""
    (hashes := hashes_of(members.joined)).sort()
    if (hashes[1:] != hashes[:-1]).all():
        return []
    order = np.argsort(hashes := hashes_of(members.joined), kind="stable")
    hidden: list[int] = order[:-1][np.diff(hashes[order]) == 0].tolist()
    for name in map(members.name, hidden):
        if b"?" in name:  # which Windows writes for a letter that its code page lacks
            raise ambiguous(name, "stands for several members")
    return hidden


def _overlapping() -> ArchiveError:
    return ArchiveError("The zip's members overlap, so it is damaged or a zip bomb")


class _Entries:
    """What a directory says, without an object for each member."""

    def __init__(self, file: ArchiveFile, head: bytes) -> None:
        self.members, self.names, self.name_checks = Builder(), Names(), array("I")
        self.links: list[int] = []
        self.odd: list[int] = []  #: the rows whose names look damaged
        try:
            self.start = (directory := Directory(file)).start
            for entry in directory:
                self._take(entry)
        except (MalformedError, struct.error) as error:  # the second, for a number past 63 bits
            if not head.startswith(b"PK"):
                raise NotAnArchiveError("This is neither a tar nor a zip archive") from None
            raise ArchiveError(
                f"The zip is cut off, damaged or split into parts ({error}). Copy or download it "
                "again, or join the parts with zip -s 0"
            ) from None

    def _take(self, entry: Entry) -> None:
        stored, _, _, flags, method, crc, attributes, size, length, offset = entry
        name = self.names.take(entry)
        self.name_checks.append(name_check(stored))
        kind = _KINDS.get(method, _OTHER_METHOD)
        if name[-1:] == b"/" or (name[-1:] == b"\\" and not size and attributes & _FOLDER):
            kind = MemberKind.FOLDER
        elif flags & _ENCRYPTED:
            kind = MemberKind.ENCRYPTED
        elif size >= MOST_EXPANDED and kind == MemberKind.DEFLATED:
            kind = MemberKind.TOO_LARGE
        elif stat.S_ISLNK(attributes >> 16):
            self.links.append(len(self.members))
        if 0 in name or (size and kind == MemberKind.FOLDER):
            self.odd.append(len(self.members))
            name = name.partition(b"\0")[0]
        self.members.add(name, (offset, length, size, crc, kind, False))


class NotAnArchiveError(ArchiveError):
    pass
