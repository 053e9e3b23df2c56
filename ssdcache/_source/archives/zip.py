"""Reading a zip's central directory."""

import contextlib
import dataclasses
import io
import operator
import os
import stat
import struct
import sys
import threading
import zipfile
from typing import Any

import numpy as np

from ssdcache._source.archives import tar
from ssdcache._source.archives.extract import LOCAL_HEADER, data_start, extract
from ssdcache._source.archives.headers import cut_off
from ssdcache._source.archives.members import (
    LONGEST_NAME,
    MOST_EXPANDED,
    ArchiveError,
    Builder,
    File,
    Kind,
    Members,
    nest,
)

LARGEST_DIRECTORY = 2 << 30
_PIECE, _PIECES_AT_ONCE = 1 << 20, 16
_LONGEST_LOCAL_HEADER = LOCAL_HEADER.size + 2 * 0xFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800
_KINDS = {zipfile.ZIP_STORED: Kind.STORED, zipfile.ZIP_DEFLATED: Kind.DEFLATED}
_OTHER_METHOD = Kind.OTHER_METHOD
# How zipfile decodes a name that is not marked as UTF-8. Both keep its bytes; Latin-1 is quicker.
_LEGACY = "latin-1" if sys.version_info >= (3, 11) else "cp437"
_OPTIONS: dict[str, Any] = {} if _LEGACY == "cp437" else {"metadata_encoding": _LEGACY}


def scan(file: File, head: bytes) -> Members:
    """Return the members of a file that starts with `head`."""
    directory = _Directory(_Stream(file), head)
    outer = directory.members.build()
    rows = outer.rows
    if len(rows) and head.startswith(b"PK\3\4") and rows["offset"].min() > 0:
        raise cut_off()  # and what zipfile found is the directory of a zip among its members
    # A local header's length is not in the directory, but a member ends where the next one starts.
    order = np.argsort(rows["offset"], kind="stable")
    room = np.empty(len(rows), np.int64)
    room[order] = np.diff(rows["offset"][order], append=directory.start_dir)
    if (rows["length"] > room - LOCAL_HEADER.size).any() or (rows["offset"] < 0).any():
        raise ArchiveError("The zip's members overlap, so it is damaged or a zip bomb")
    rows["length"] = np.minimum(room, rows["length"] + _LONGEST_LOCAL_HEADER)

    def target(row: int) -> bytes:
        member = outer[row]
        with contextlib.suppress(ArchiveError):
            if member.size <= LONGEST_NAME and member.length <= 2 * _LONGEST_LOCAL_HEADER:
                data = file.read(member.offset, member.length)
                return bytes(extract(member, b"", data)).partition(b"\0")[0]
        return b"/"  # which leads nowhere

    def inner(row: int) -> Members:
        member = outer[row]
        if member.kind != Kind.STORED:
            return tar.unlistable(outer.name(row))
        start = member.offset + data_start(file.read(member.offset, LOCAL_HEADER.size))
        end = min(start + member.size, member.offset + member.length)
        return tar.inside(outer.name(row), file, start, end)

    outer = dataclasses.replace(outer, targets=file.each(target, directory.links))
    rows["kind"][directory.links] = Kind.SYMLINK
    inner_tars = tar.inner_tars(outer, [Kind.STORED, Kind.DEFLATED, Kind.TOO_LARGE])
    return nest(outer, file.each(inner, inner_tars))


class _Directory(zipfile.ZipFile):
    """Takes each entry as zipfile parses it. Kept as objects, a million would take 600 MB."""

    def __init__(self, stream: "_Stream", head: bytes) -> None:
        self.members = Builder()
        self.links: list[int] = []
        self._sink = _Sink(self._take)
        try:
            super().__init__(stream, **_OPTIONS)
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
        if stream.error:
            raise stream.error

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._sink if name in ("filelist", "NameToInfo") else value)

    def _take(self, info: zipfile.ZipInfo) -> None:
        name, flags, size = info.orig_filename, info.flag_bits, info.file_size
        if info.create_system == 0:  # some Windows tools write their own separator
            name = name.replace("\\", "/")
        kind = _KINDS.get(info.compress_type, _OTHER_METHOD)
        if name[-1:] == "/":
            kind = Kind.FOLDER
        elif flags & _ENCRYPTED:
            kind = Kind.ENCRYPTED
        elif size >= MOST_EXPANDED and kind == Kind.DEFLATED:
            kind = Kind.TOO_LARGE
        elif stat.S_ISLNK(info.external_attr >> 16):
            self.links.append(len(self.members))
        # Without the flag, names are in whatever the writer's system used: keep their bytes.
        stored = name.encode() if name.isascii() or flags & _UTF8 else name.encode(_LEGACY)
        row = (info.header_offset, info.compress_size, size, info.CRC, kind, False)
        self.members.add(stored.partition(b"\0")[0] if 0 in stored else stored, row)


class NotAnArchiveError(ArchiveError):
    pass


class _Sink(list[Any]):
    """Stands in for zipfile's list and dictionary of entries, and stays empty."""

    def __init__(self, take: Any) -> None:
        self.append = take  # type: ignore[method-assign]

    __setitem__ = operator.is_  # type: ignore[assignment]  # takes two things, and does nothing


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.error: OSError | None = None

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
        self._position = max(start, end)
        return whole.getvalue()
