"""Which files to guess, and in what order.

First come the files of a missed one's *kind*, which is its suffix, in its folder and from its name
onward. Once a kind has been missed in two folders, all under the folder that holds both follow.
"""

import bisect
import os
from collections import deque
from collections.abc import Callable, Container, Iterator

from ssdcache._base.location import as_folder, parent
from ssdcache._source.base import Listing

_IN_A_ROW = 16  # files of one folder, before the next has its turn
_LISTED_AHEAD = 32  # folders
_MOST_TURNS = 256  # in a call, since most may be waiting for their listings

#: It gives a folder's listing, or None while that is on its way. The first call asks for it.
ListFolder = Callable[[bytes], Listing | None]
#: It gives None where it has to wait.
_Walk = Iterator[bytes | None]


def kind_of(path: bytes) -> bytes:
    return os.path.splitext(path)[1].lower()


class Neighbours:
    def __init__(self, roots: tuple[bytes, ...], list_folder: ListFolder) -> None:
        self._roots, self._list = roots, list_folder
        self._near: deque[tuple[bytes, _Walk]] = deque()  # each with its kind
        self._far: deque[tuple[bytes, _Walk]] = deque()
        self._folders: set[tuple[bytes, bytes]] = set()  # that have been taken up, with the kind
        self._trees: set[tuple[bytes, bytes]] = set()
        self._latest: dict[bytes, bytes] = {}  # by kind: the folder of its last miss

    def note_miss(self, path: bytes) -> None:
        folder, kind = parent(path), kind_of(path)
        if (folder, kind) not in self._folders:
            self._folders.add((folder, kind))
            self._near.appendleft((kind, self._files(folder, kind, path[len(folder) :])))
        before, self._latest[kind] = self._latest.get(kind, folder), folder
        top = as_folder(os.path.commonpath([before, folder]))
        if before != folder and top.startswith(self._roots) and (top, kind) not in self._trees:
            self._far.append((kind, self._tree(top, kind, folder[len(top) :].partition(b"/")[0])))
            self._trees.add((top, kind))

    def take(self, most: int, but: Container[bytes]) -> list[bytes]:
        """Return the next files, if any are known yet, leaving out some kinds."""
        found: list[bytes] = []
        for walks in (self._near, self._far):
            for _ in range(min(len(walks), _MOST_TURNS)):
                if len(found) >= most:
                    break
                kind, walk = walks[0]
                walks.rotate(-1)
                share = max(_IN_A_ROW, most // len(walks)) if kind not in but else 0
                for _ in range(min(share, most - len(found))):
                    if (path := next(walk, b"")) == b"":
                        walks.pop()
                    if not path:
                        break
                    found.append(path)
            if found:
                break
        return found

    def _files(self, folder: bytes, kind: bytes, after: bytes = b"") -> _Walk:
        while (listing := self._list(folder)) is None:
            yield None
        for name in _onward(listing.files, after):
            if kind_of(name) == kind:
                yield folder + name

    def _tree(self, top: bytes, kind: bytes, after: bytes) -> _Walk:
        folders = deque([top])
        while folders:
            for ahead in range(min(len(folders), _LISTED_AHEAD)):
                self._list(folders[ahead])
            while (listing := self._list(folders[0])) is None:
                yield None
            folder = folders.popleft()
            plain = [name for name, link in zip(listing.folders, listing.targets) if not link]
            below = [folder + name + b"/" for name in _onward(plain, after * (folder == top))]
            new = [one for one in below if (one, kind) not in self._trees]
            self._trees.update((one, kind) for one in new)
            folders.extendleft(reversed(new))
            if (folder, kind) not in self._folders:
                self._folders.add((folder, kind))
                yield from self._files(folder, kind)


def _onward(names: list[bytes], after: bytes) -> list[bytes]:
    start = bisect.bisect(names, after)
    return names[start:] + names[:start]
