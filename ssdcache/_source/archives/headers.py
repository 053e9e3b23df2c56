"""Parsing the tar headers at any one position."""

import io
import os
import tarfile
import zlib
from typing import NamedTuple

from ssdcache._source.archives.members import ArchiveError, ArchiveFile, Member, MemberKind

BLOCK = tarfile.BLOCKSIZE
LONGEST_HEADERS = 1 << 20  #: of one member, with its long name and extended attributes
HARD_LINK, IGNORED = 254, 255  #: kinds that never reach a table
_ZEROS = bytes(BLOCK)
_LEAST_READ, _MOST_READ = 4 << 10, 1 << 20
_WORTH_SKIPPING = 8 << 10
_LAYOUT_KEYWORDS = ("path", "linkpath", "size", "GNU.sparse")


class TarEntry(NamedTuple):
    name: bytes
    member: Member
    target: bytes
    end: int  #: where the next entry starts


def cut_off() -> ArchiveError:
    return ArchiveError("The archive is cut off. Copy or download it again")


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def first_header(data: bytes) -> int | None:
    """Return where the first block lies that looks like a header."""
    for place, letter in enumerate(data[257::BLOCK]):  # where "ustar" would be
        if letter == 117 and is_header(data[place * BLOCK : (place + 1) * BLOCK]):
            return place * BLOCK
    return None


class Parser:
    """For one thread. What it finds at a position does not depend on what it has read before."""

    def __init__(self, file: ArchiveFile) -> None:
        self._window = _BufferedArchive(file)
        self._tar = tarfile.TarFile(fileobj=io.BytesIO(_ZEROS), encoding="utf-8")
        self._tar.fileobj = self._window  # type: ignore[assignment]

    def entry(self, position: int) -> TarEntry | None:
        """Return the entry whose headers start here, or None at the archive's end marker."""
        window, tar = self._window, self._tar
        if self.peek(position, BLOCK) == _ZEROS:
            return None
        window.begin(position)
        tar.pax_headers = {}
        try:
            info = tarfile.TarInfo.fromtarfile(tar)
        except ArchiveError:
            raise
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            raise _damaged(position) from None
        if any(keyword.startswith(_LAYOUT_KEYWORDS) for keyword in tar.pax_headers):
            raise ArchiveError("A global PAX header sets every name or size. Pack the tar again")
        if info.size < 0 or tar.offset < info.offset_data:
            raise _damaged(position)
        if tar.offset > window.size:
            raise cut_off()
        kind, name = _kind(info), _bytes(info.name)
        if kind == MemberKind.TAR and not name:  # the block with its long name has been wiped
            raise _damaged(position)
        size = info.size if kind == MemberKind.TAR else 0
        member = Member(position, info.offset_data - position + size, size, zlib.crc32(name), kind)
        return TarEntry(name, member, _bytes(info.linkname), tar.offset)

    def peek(self, position: int, length: int) -> bytes:
        self._window.begin(position)
        return self._window.read(length)


def _damaged(position: int) -> ArchiveError:
    return ArchiveError(f"The tar is damaged at byte {position:,}. Copy or download it again")


def _bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape").partition(b"\0")[0]


def _kind(info: tarfile.TarInfo) -> int:
    if info.type == b"D":  # in these, tarfile takes the times for a part of each name
        raise ArchiveError("An incremental tar cannot be read. Pack it again without -g or -G")
    if info.issparse():
        return MemberKind.SPARSE
    if info.isreg():
        return MemberKind.TAR
    if info.isdir():
        return MemberKind.FOLDER
    return MemberKind.SYMLINK if info.issym() else HARD_LINK if info.islnk() else IGNORED


class _BufferedArchive:
    """The file that tarfile reads. Requests grow while the headers lie close together."""

    def __init__(self, file: ArchiveFile) -> None:
        self._read, self.size = file.read, file.size
        self._data, self._start = b"", 0
        self._position = self._began = 0

    def begin(self, position: int) -> None:
        self._position = self._began = position

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        self._position = position

    def read(self, length: int) -> bytes:
        start, end = self._position, self._position + length
        if length < 0 or end - self._began > LONGEST_HEADERS:
            raise ArchiveError(
                f"A member's headers are past the limit of {LONGEST_HEADERS:,} bytes"
            )
        if end > self.size:
            raise cut_off()
        held = self._start + len(self._data)
        if start < self._start or end > held:
            is_close = self._start <= start < held + _WORTH_SKIPPING
            wanted = min(2 * len(self._data), _MOST_READ) if is_close else 0
            wanted = min(max(wanted, length, _LEAST_READ), self.size - start)
            self._data, self._start = self._read(start, wanted), start
        self._position = end
        return self._data[start - self._start : end - self._start]
