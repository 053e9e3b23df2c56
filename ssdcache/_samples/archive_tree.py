"""An archive's members as the folders and files that unpacking it would give."""

import errno
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ssdcache._samples.trees import Rules, Subpath
from ssdcache._source.archives.extract import refusal
from ssdcache._source.archives.members import (
    ArchiveError,
    MemberKind,
    Members,
    clean,
    hashes_of,
    in_batches,
    join,
    starts_of,
)
from ssdcache._source.archives.tar import inner_tars
from ssdcache._source.base import Listing

MOST_LINKED_FOLDERS = 100_000  #: a few links can lead to the same folders in countless ways
MISSING = -1
_MOST_HOPS = 40  # as in Linux
_CLUTTER = b"__MACOSX"
_UNTIDY = (b"\0.", b"\0/", b"/.", b"//", b"/\0")
_COMPRESSED = (MemberKind.DEFLATED, MemberKind.TOO_LARGE)

Rows = NDArray[np.int32]
_NO_ROWS = np.empty(0, np.int32)


class Tree:
    """Paths start at the archive's top. Of two members with one path, the later counts."""

    def __init__(self, members: Members) -> None:
        self.members = members
        self._joined = _cleaned(members.joined)
        self._starts = starts_of(self._joined)
        self._hashes: NDArray[np.uint64] | None = None
        self._by_hash = np.empty(0, np.uint32)
        rows = np.flatnonzero(members.rows["kind"] == MemberKind.SYMLINK).tolist()
        self._links = {
            self._path(row): target
            for row, target in zip(rows, members.targets)
            if self._exact([self._path(row)]) == [row]
        }
        inner = members.rows["kind"][members.own :]
        tops = (
            np.flatnonzero((inner == MemberKind.FOLDER) | (inner == MemberKind.UNLISTABLE))
            + members.own
        )
        folders = set(map(self._path, tops.tolist()))
        tars = {
            self._path(row): row
            for row in inner_tars(members, list(MemberKind))
            if row < members.own
        }
        self._tars = {path for path in tars if path[:-4] in folders}
        # A tar that the zip has compressed is a file, as if unpacked. But among tars that are
        # folders it stays one, to be refused, or a class would silently go missing.
        compressed = {path for path in self._tars if members[tars[path]].kind in _COMPRESSED}
        beside_folders = set(map(_parent, self._tars - compressed))
        self._closed = {path for path in compressed if _parent(path) not in beside_folders}
        self._tars -= self._closed
        stems = {path[:-4] for path in self._closed}
        unlistable = np.flatnonzero(members.rows["kind"] == MemberKind.UNLISTABLE).tolist()
        self._refused = {row: path for row in unlistable if (path := self._path(row)) not in stems}

    def find(self, paths: Sequence[bytes]) -> list[int]:
        """Return the row of each path, or MISSING. A link that leads nowhere gives its own."""
        rows = self._exact(paths)
        for place, (path, row) in enumerate(zip(paths, rows)):
            if (row == MISSING or path in self._links) and (real := self._real(path)) is not None:
                (found,) = self._exact([real])
                rows[place] = row if found == MISSING else found
        return rows

    def walk(self, top: bytes, rules: Rules) -> Iterator[tuple[Subpath, Listing]]:
        """Yield each folder that the rules enter. In place of versions, a listing has rows."""
        files, folders = self._folders()
        real = self._real(top + b"/")
        if real is not None and real not in folders and {real, real + b".tar"} & self._closed:
            raise _unlistable(real.removesuffix(b".tar"))
        if real not in folders:
            code = errno.ENOENT if self.find([top]) == [MISSING] else errno.ENOTDIR
            raise OSError(code, f"The archive has no folder {os.fsdecode(top)!r}")
        refused = set(self._refused.values())
        met: list[bytes] = []  # tars that are files
        has_other_files = False
        todo: list[tuple[Subpath, tuple[bytes, ...], bool]] = [((), (real,), False)]
        linked = 0
        while todo:
            folder, above, is_linked = todo.pop()
            if above[-1] in refused:
                raise _unlistable(above[-1])
            if (linked := linked + is_linked) > MOST_LINKED_FOLDERS:
                raise ArchiveError(
                    f"The archive's links lead to more than {MOST_LINKED_FOLDERS:,} folders"
                )
            rows, below = self._entries(above[-1], files, folders)
            for name, path in below.items():
                is_link = path != _under(above[-1], name)
                loops = is_link and any(_holds(path, one) for one in above)
                if rules.enters((*folder, name)) and not (loops and rules.depth is None):
                    todo.append(((*folder, name), (*above, path), is_linked or is_link))
            names = sorted(rows)
            if self._closed:
                paths = {_under(above[-1], name) for name in names}
                met += paths & self._closed
                has_other_files |= bool(paths - self._closed)
            yield folder, Listing(names, list(map(rows.__getitem__, names)), [], [])
        if met and not has_other_files:  # so it is what they hold that was asked for
            raise _unlistable(min(met)[:-4])

    def _entries(
        self, folder: bytes, files: dict[bytes, Rows], folders: dict[bytes, set[bytes]]
    ) -> tuple[dict[bytes, int], dict[bytes, bytes]]:
        """Return the row of each file in a folder, and the real path of each subfolder."""
        own = files.get(folder, _NO_ROWS)
        starts = (self._starts[own] + len(_under(folder, b""))).tolist()
        names = map(
            self._joined.__getitem__, map(slice, starts, (self._starts[own + 1] - 1).tolist())
        )
        rows = dict(zip(names, own.tolist()))
        below = {name: _under(folder, name) for name in folders[folder] if name != _CLUTTER}
        for name in rows.keys() & below.keys():
            (later,) = self._exact([path := below[name]])
            if later < self.members.own and self.members[later].kind == MemberKind.FOLDER:
                del rows[name]
            elif later == rows[name] and not (len(files.get(path, ())) or folders[path]):
                del below[name]
        for name in list(rows) if self._links or self._tars else ():
            if (path := _under(folder, name)) in self._tars:
                del rows[name]
            elif path in self._links:
                real = self._real(path)
                if real in self._tars and name[-4:].lower() == b".tar":
                    del rows[name]
                    below[name[:-4]] = real[:-4]
                elif real in folders:
                    del rows[name]
                    below[name] = real
                else:
                    (rows[name],) = self.find([path])
        return rows, below

    def _folders(self) -> tuple[dict[bytes, Rows], dict[bytes, set[bytes]]]:
        """Return the rows of each folder's files, and the names of each folder's subfolders."""
        kinds = self.members.rows["kind"]
        is_folder = (kinds == MemberKind.FOLDER) | (kinds == MemberKind.UNLISTABLE)
        numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
        paths = itertools.chain.from_iterable(in_batches(self._joined))
        parents = map(operator.itemgetter(0), map(bytes.rpartition, paths, itertools.repeat(b"/")))
        parent_of = np.fromiter(map(numbers.__getitem__, parents), np.int32, len(kinds))
        parent_of[is_folder | (np.diff(self._starts) <= 1)] = len(numbers)  # which sorts last
        ends = np.bincount(parent_of, minlength=len(numbers))[: len(numbers)].cumsum()
        by_parent = np.argsort(parent_of, kind="stable").astype(np.int32)
        files = dict(zip(numbers, np.split(by_parent, ends)))
        for row in (*np.flatnonzero(kinds == MemberKind.FOLDER).tolist(), *self._refused):
            files.setdefault(self._path(row), _NO_ROWS)
        folders: dict[bytes, set[bytes]] = {b"": set()}
        for path in files:
            folders.setdefault(path, set())
            while path:
                path, _, name = path.rpartition(b"/")
                if name in folders.setdefault(path, set()):
                    break
                folders[path].add(name)
        return files, folders

    def _path(self, row: int) -> bytes:
        return self._joined[self._starts.item(row) : self._starts.item(row + 1) - 1]

    def _exact(self, paths: Sequence[bytes]) -> list[int]:
        if self._hashes is None:  # a dictionary would take ten times the memory, in each process
            hashes = hashes_of(self._joined)
            self._by_hash = np.argsort(hashes, kind="stable").astype(np.uint32)
            self._hashes = hashes[self._by_hash]
        wanted = np.fromiter(map(xxh3_64_intdigest, paths), np.uint64, len(paths))
        firsts, ends = (self._hashes.searchsorted(wanted, side).tolist() for side in _SIDES)
        rows = []
        for path, first, end in zip(paths, firsts, ends):
            while end > first and self._path(self._by_hash.item(end - 1)) != path:
                end -= 1
            rows.append(self._by_hash.item(end - 1) if end > first else MISSING)
        return rows

    def _real(self, path: bytes) -> bytes | None:
        """Resolve a path's links. None if it leaves the archive, or goes round in circles."""
        real, todo, hops = b"", path.split(b"/")[::-1], 0
        while todo:
            name = todo.pop()
            if name == b"..":
                if not real:
                    return None
                real = real.rpartition(b"/")[0]
            elif name not in (b"", b"."):
                if (target := self._links.get(below := _under(real, name))) is None:
                    real = below[:-4] if todo and below in self._tars else below
                elif target.startswith(b"/") or (hops := hops + 1) > _MOST_HOPS:
                    return None
                else:
                    todo += target.split(b"/")[::-1]
        return real


_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def _unlistable(stem: bytes) -> Exception:
    return refusal(stem + b".tar", MemberKind.UNLISTABLE) or AssertionError()


def _parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def _under(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def _holds(folder: bytes, path: bytes) -> bool:
    return (path + b"/").startswith(_under(folder, b""))


def _cleaned(joined: bytes) -> bytes:
    """Clean every name. Most archives need no more than a `./` and a final slash taken off."""
    if not (joined.startswith((b".", b"/")) or any(mark in joined for mark in _UNTIDY)):
        return joined  # with no copy of the names
    tidy = (b"\0" + joined).replace(b"\0./", b"\0").replace(b"/\0", b"\0")
    odd = (b"\0/", b"//", b"/\0", b"./", b"/.\0", b"..\0", b"\0.\0")
    if any(mark in tidy for mark in odd):
        return b"".join(join(list(map(clean, names))) for names in in_batches(joined))
    return joined if len(tidy) == len(joined) + 1 else tidy[1:]
