"""The names of a zip's members.

The format has UTF-8 where a flag or a Unicode Path field says so, and else code page 437. Writers
on Unix and macOS store a file's own bytes without the flag, and those on Windows their local code
page, at times with backslashes between the folders.
"""

import itertools
import struct
import zlib
from array import array
from collections.abc import Iterator

from ssdcache._source.archives.members import ArchiveError, in_batches, join
from ssdcache._source.archives.zip_directory import UTF8, Entry, decoded, fields_in

_UNICODE_PATH = 0x7075
_WINDOWS = {0, 6, 10, 11, 14}  # the systems FAT, HPFS, NTFS under both its numbers, and VFAT
_TWO_BYTE_PAGES = ("cp932", "gbk", "cp950")  # in which a letter may end with a backslash's byte
_OTHER_PAGES = (*_TWO_BYTE_PAGES, "cp949", "cp850", "cp852", "cp857", "cp866", "cp737", "utf-8")


def ambiguous(name: bytes, cause: str) -> ArchiveError:
    return ArchiveError(
        f"The zip does not say which code page its names are in, and {name!r} {cause}. Unpack it "
        "where it was made, or with unzip -O PAGE, and pack it again with UTF-8 names"
    )


class Names:
    """Takes the entries in order. Some of their names can be settled only with all in view."""

    def __init__(self) -> None:
        self._count = 0
        self._unmarked = array("q")  # the rows with a name from Windows in an unknown encoding
        self._are_utf8 = True  # all of those
        self._has_slashes = self._has_backslashes = False
        self._unicode_folders: set[bytes] = set()

    def take(self, entry: Entry) -> bytes:
        """Return an entry's name, as far as it is known yet."""
        self._count += 1
        name, is_marked = entry.name, entry.flags & UTF8
        if not is_marked and b"up" in entry.extra and (found := _unicode_path(entry.extra, name)):
            name, is_marked = found, True
        if entry.system in _WINDOWS:
            self._has_slashes |= b"/" in name
            if not is_marked and b"??" in name.replace(b"\\", b"/").rpartition(b"/")[0]:
                raise ambiguous(name, "has lost the letters of its folder")
            if not (is_marked or name.isascii()):
                self._unmarked.append(self._count - 1)
                self._are_utf8 = self._are_utf8 and decoded(name, "utf-8") is not None
                self._has_backslashes |= b"\\" in name and not _may_hide_a_backslash(name)
                return name
            if b"\\" in name:
                name, self._has_backslashes = name.replace(b"\\", b"/"), True
        if not name.isascii():
            self._unicode_folders.add(name.rpartition(b"/")[0])
        return name

    def settled(self, joined: bytes) -> bytes:
        """Return the final names, given all that `take` returned, each ended by a NUL."""
        if not self._unmarked:
            return joined
        is_unmarked, folders = bytearray(self._count), set[bytes]()
        for row in self._unmarked:
            is_unmarked[row] = True
        marks, batches = iter(is_unmarked), []
        for names in in_batches(joined):
            for place in itertools.compress(range(len(names)), marks):
                names[place] = self._settle(names[place], folders)
            batches.append(join(names))
        self._refuse_split_folders(folders)
        return b"".join(batches)

    def _settle(self, name: bytes, folders: set[bytes]) -> bytes:
        if self._are_utf8:
            return name.replace(b"\\", b"/")
        if b"\\" in name and not _may_hide_a_backslash(name):
            name = name.replace(b"\\", b"/")
        elif b"\\" in name and (self._has_backslashes or not self._has_slashes):
            raise ambiguous(name, "has a byte that may be a backslash or half of a letter")
        folders.add(name.rpartition(b"/")[0])
        return name.decode("cp437").encode()

    def _refuse_split_folders(self, unmarked: set[bytes]) -> None:
        """Some writers use UTF-8 only for the names that their code page cannot spell."""
        known = {path for folder in self._unicode_folders for path in _with_parents(folder)}
        for path in {path for folder in unmarked if known for path in _with_parents(folder)}:
            if path.isascii() or path.decode("cp437").encode() in known:
                continue
            for page in _OTHER_PAGES:
                if (text := decoded(path, page)) and text.encode() in known:
                    raise ambiguous(path, f"may be the same folder as {text!r}")


def _with_parents(folder: bytes) -> Iterator[bytes]:
    while folder:
        yield folder
        folder = folder.rpartition(b"/")[0]


def _may_hide_a_backslash(name: bytes) -> bool:
    texts = filter(None, (decoded(name, page) for page in _TWO_BYTE_PAGES))
    return any(text.count("\\") < name.count(b"\\") for text in texts)


def _unicode_path(extra: bytes, stored: bytes) -> bytes | None:
    """Return the name in the Unicode Path field, unless the member has been renamed since."""
    for kind, body in fields_in(extra):
        if kind == _UNICODE_PATH and body[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            name = body[5:] or stored  # an empty field says that the stored name is UTF-8
            if b"\0" in name or decoded(name, "utf-8") is None:
                raise ArchiveError(
                    f"The zip is damaged: the Unicode name of {stored!r} is not UTF-8. Copy or "
                    "download it again"
                )
            return name
    return None
