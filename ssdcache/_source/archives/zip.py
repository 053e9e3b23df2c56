"""Reading a zip's central directory."""

import contextlib
import dataclasses
import io
import itertools
import operator
import os
import stat
import struct
import sys
import threading
import zipfile
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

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
    in_batches,
    name_check,
    nest,
)
from ssdcache._source.archives.zip_names import Names, ambiguous, stored_name

LARGEST_DIRECTORY = 2 << 30
_PIECE, _PIECES_AT_ONCE = 1 << 20, 16
_LONGEST_LOCAL_HEADER = LOCAL_HEADER.size + 2 * 0xFFFF
_USUAL_LOCAL_HEADER = 512
_LONGEST_END_RECORD = 65 << 10
_CHECKED_AT_ONCE = 16384
_MOST_COUNTED = 0xFFFF  # without Zip64. Past that, some writers stop counting and some start over
_ENCRYPTED = 0x1  # among an entry's flags
_FOLDER = 0x10  # among its DOS attributes
_KINDS = {zipfile.ZIP_STORED: MemberKind.STORED, zipfile.ZIP_DEFLATED: MemberKind.DEFLATED}
_OTHER_METHOD = MemberKind.OTHER_METHOD
# How zipfile decodes a name that is not marked as UTF-8. Both keep its bytes; Latin-1 is quicker.
_LEGACY = "latin-1" if sys.version_info >= (3, 11) else "cp437"
_OPTIONS: dict[str, Any] = {} if _LEGACY == "cp437" else {"metadata_encoding": _LEGACY}

#: Picks the rows whose headers a scan is to check.
Doubted = Callable[[Members], Iterable[int]]


def scan(file: ArchiveFile, head: bytes, doubted: Doubted | None = None) -> Members:
    """Return the members of a file that starts with `head`."""
    directory = _Directory(_Stream(file), head)
    outer = directory.members.build()
    outer = dataclasses.replace(outer, joined=directory.names.settled(outer.joined))
    rows = outer.rows
    if head.startswith(b"PK\3\4") and rows["offset"].min(initial=1) > 0:
        raise cut_off()  # and what zipfile found is the directory of a zip among its members
    # A local header's length is not in the directory, but a member ends where the next one starts.
    order = np.argsort(rows["offset"], kind="stable")
    room = np.empty(len(rows), np.int64)
    room[order] = np.diff(rows["offset"][order], append=directory.start_dir)
    if (rows["length"] > room - LOCAL_HEADER.size).any() or (rows["offset"] < 0).any():
        raise _overlapping()
    rows["length"] = np.minimum(room, rows["length"] + _LONGEST_LOCAL_HEADER)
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
    rows["check"] ^= name_checks * ~is_early


def _repeated(members: Members) -> list[int]:
    """Return the rows that a later one hides, which a damaged name may be the cause of."""
    names = itertools.chain.from_iterable(in_batches(members.joined))
    hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(members))
    order = np.argsort(hashes, kind="stable")
    hidden: list[int] = order[:-1][np.diff(hashes[order]) == 0].tolist()
    for name in map(members.name, hidden):
        if b"?" in name:  # which Windows writes for a letter that its code page lacks
            raise ambiguous(name, "stands for several members")
    return hidden


def _overlapping() -> ArchiveError:
    return ArchiveError("The zip's members overlap, so it is damaged or a zip bomb")


class _Directory(zipfile.ZipFile):
    """Takes each entry as zipfile parses it. Kept as objects, a million would take 600 MB."""

    def __init__(self, stream: "_Stream", head: bytes) -> None:
        self.members, self.names, self.name_checks = Builder(), Names(), array("I")
        self.links: list[int] = []
        self.odd: list[int] = []  #: the rows whose names look damaged
        self._sink = _Sink(self._take)
        try:
            super().__init__(stream, **_OPTIONS)
            # zipfile reads the count of entries, but neither checks nor keeps it.
            count = vars(zipfile)["_EndRecData"](stream)[vars(zipfile)["_ECD_ENTRIES_TOTAL"]]
        except ArchiveError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            if stream.error:  # zipfile takes any failure to read for "not a zip file"
                raise stream.error from None
            if not head.startswith(b"PK"):
                raise NotAnArchiveError("This is neither a tar nor a zip archive") from None
            raise ArchiveError(
                f"The zip is cut off, damaged or split into parts ({error}). Copy or download it "
                "again, or join the parts with zip -s 0"
            ) from None
        finally:
            del self._sink.append  # a cycle, which would keep all this until a collection
        if stream.error:
            raise stream.error
        found = len(self.members)
        if count not in (found, found & _MOST_COUNTED, min(found, _MOST_COUNTED)):
            raise ArchiveError(
                f"The zip is damaged: its directory has {found:,} entries, but should have "
                f"{count:,}. Copy or download it again"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._sink if name in ("filelist", "NameToInfo") else value)

    def _take(self, info: zipfile.ZipInfo) -> None:
        stored, flags, size = stored_name(info, _LEGACY), info.flag_bits, info.file_size
        name = self.names.take(info, stored)
        self.name_checks.append(name_check(stored))
        kind = _KINDS.get(info.compress_type, _OTHER_METHOD)
        if name[-1:] == b"/" or (name[-1:] == b"\\" and not size and info.external_attr & _FOLDER):
            kind = MemberKind.FOLDER
        elif flags & _ENCRYPTED:
            kind = MemberKind.ENCRYPTED
        elif size >= MOST_EXPANDED and kind == MemberKind.DEFLATED:
            kind = MemberKind.TOO_LARGE
        elif stat.S_ISLNK(info.external_attr >> 16):
            self.links.append(len(self.members))
        if 0 in name or (size and kind == MemberKind.FOLDER):
            self.odd.append(len(self.members))
            name = name.partition(b"\0")[0]
        row = (info.header_offset, info.compress_size, size, info.CRC, kind, False)
        self.members.add(name, row)


class NotAnArchiveError(ArchiveError):
    pass


class _Sink(list[Any]):
    """Stands in for zipfile's list and dictionary of entries, and stays empty."""

    def __init__(self, take: Any) -> None:
        self.append = take  # type: ignore[method-assign]

    __setitem__ = operator.is_  # type: ignore[assignment]  # takes two things, and does nothing


class _Stream(io.RawIOBase):
    def __init__(self, file: ArchiveFile) -> None:
        self._file, self._position = file, 0
        self.error: OSError | None = None
        self._short_reads: dict[tuple[int, int], bytes] = {}  # the end records are read twice

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("before the start")  # as a real file does, and zipfile expects
        self._position = position
        return position

    def read(self, length: int = -1) -> bytes:
        file, start = self._file, self._position
        end = file.size if length < 0 else min(start + length, file.size)
        if end - start > LARGEST_DIRECTORY:
            raise ArchiveError("The zip's directory is past the limit of 2 GiB. Split the archive")
        if (data := self._short_reads.get((start, end))) is None:
            data = self._fetch(start, end)
            if len(data) <= _LONGEST_END_RECORD:
                self._short_reads[start, end] = data
        self._position = max(start, end)
        return data

    def _fetch(self, start: int, end: int) -> bytes:
        file = self._file
        whole, writing = io.BytesIO(), threading.Lock()  # joining pieces would take twice as much

        def fetch(at: int) -> None:
            piece = file.read(at, min(_PIECE, end - at))
            with writing:
                whole.seek(at - start)
                whole.write(piece)

        try:
            file._replace(threads=min(file.threads, _PIECES_AT_ONCE)).each(
                fetch, range(start, end, _PIECE)
            )
        except OSError as error:
            self.error = error
            raise
        return whole.getvalue()
