"""The copies that a run takes for fresh, found from the names that the packs list.

Hits leave no record, and may be read in any process or in C. But a pack is pinned by whoever reads
from it, and lists its files. Each list is parsed once in a process.
"""

import contextlib
from binascii import hexlify
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ssdcache import _native
from ssdcache._base.location import is_url
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Kind
from ssdcache._read.reader import Reader
from ssdcache._recheck.scope import Scope, name_in
from ssdcache._run.state import RunState
from ssdcache._source.source import mounted_key
from ssdcache._store import layout
from ssdcache._store.blocks import BLOCK_ENDING
from ssdcache._store.entry import LARGEST_PACKED
from ssdcache._store.store import Store
from ssdcache._store.writer import LONGEST_RECORD, read_names, records_at

Numbers = NDArray[np.intp]

_AHEAD = 0  # in place of a pack: the run's memory, which names what went into overflow packs
_LOOKED_UP_AT_ONCE = 1 << 16


class Sort(IntEnum):
    FILE = 0
    ARCHIVE = 1  #: by its table
    LINKED_FOLDER = 2  #: its `version` is the checksum of where it leads


class Trust(IntEnum):
    NOT_YET = 0
    CHECKED = 1  #: in this run, or by its prolog
    LISTED = 2  #: if it has the version that the run's listing gave
    NEVER_AGAIN = 3  #: a folder with no link on the way to it


_COPY = np.dtype(
    [
        *(("key", "V16"), ("pack", "u8"), ("at", "u4"), ("folder", "u4"), ("sort", "u1")),
        *(("trust", "u1"), ("is_large", "?"), ("version", "u8"), ("as_of", "i8")),
    ]
)
_NAMED = np.dtype([("key", "V16"), ("at", "u4"), ("folder", "u4")])  # as in _native/packs.c


def _unsorted(names: bytes, folders: dict[bytes, int]) -> tuple[bytes, list[tuple[int, bytes]]]:
    records = names.split(b"\0")
    return b"", list(zip(accumulate((len(one) + 1 for one in records), initial=0), records))


class Watched:
    """It serves a run until its `since` moves."""

    def __init__(self, reader: Reader, store: Store, state: RunState, run: int) -> None:
        self._reader, self._store, self._state = reader, store, state
        self.scope = Scope(store, state, run)
        #: `at` is the place in the pack's names. The source had `version` at the time `as_of`.
        self.copies = np.zeros(0, _COPY)
        self.folders: dict[bytes, int] = {}  #: with their numbers, which count from 0
        self.checked = 0  #: when this process last began to check them
        self.has_lost_names = False  #: some copies may be trusted that are not among these
        self._since = state.since
        self._parsed: dict[int, int] = {}  # by pack: how many bytes of its names
        self._sealed: set[int] = set()
        self._ahead = b""

    def update(self) -> None:
        """Take in what has been stored or checked since the last time."""
        if self._since != self._state.since:
            self._since = self._state.since
            self.copies["trust"] = Trust.NOT_YET
        self._store.refresh(now=True)
        (scope := self.scope).update()
        self._ahead, self.has_lost_names = self._state.names_ahead(), False
        ahead = self._parse(_AHEAD, self._ahead, 0)
        found = [ahead[np.unique(ahead["key"], return_index=True)[1]]]
        growing = scope.packs.keys() - self._sealed
        own = {pack for pack in growing if pack in scope.pinned or pack in self._parsed}
        found += self._read(own)
        found += self._read(list(scope.others(growing - own, self.folders)))
        is_there = np.isin(self.copies["pack"], np.array(list(scope.packs), np.uint64))
        self.copies = np.concatenate([self.copies[is_there], *found])
        self._look_up(scope.roots)

    def trusted(self) -> NDArray[np.bool_]:
        return np.isin(self.copies["trust"], (Trust.CHECKED, Trust.LISTED))

    def overflow_packs(self) -> list[int]:
        return [*filter(None, map(layout.id_of, self._store.folder.names(layout.OVERFLOW)))]

    def keys_ahead(self) -> set[bytes]:
        return set(self.copies["key"][self.copies["pack"] == _AHEAD].tolist())

    def locations(self, numbers: Numbers) -> Iterator[tuple[int, bytes]]:
        """Yield the numbers with the locations of their copies, as far as those are still named."""
        copies = self.copies[numbers := numbers[np.argsort(self.copies["pack"][numbers])]]
        records = (
            record
            for pack in np.unique(copies["pack"]).tolist()
            for record in self._records(pack, copies["at"][copies["pack"] == pack].tolist())
        )
        fields = copies[["key", "pack", "sort"]].tolist()
        for number, (key, pack, sort), record in zip(numbers.tolist(), fields, records):
            if record[:32] == hexlify(key) and (name := name_in(record)):
                yield number, name if sort == Sort.FILE else name[:-1]
            elif self._store.index.get(key).is_stored:  # not evicted: moved, or its name is damaged
                self.has_lost_names = True
                self._sealed.discard(pack)

    def _records(self, pack: int, starts: list[int]) -> list[bytes]:
        if pack == _AHEAD:
            return [self._ahead[at : at + LONGEST_RECORD].partition(b"\0")[0] for at in starts]
        return records_at(self._store.folder, pack, starts)

    def _read(self, packs: Iterable[int]) -> Iterator[NDArray[np.void]]:
        scope = self.scope
        for pack in packs:
            start = self._parsed.get(pack, 0)
            yield self._parse(pack, read_names(self._store.folder, pack, start), start)
            if scope.has_lost_names(pack):
                self.has_lost_names = True
            elif pack in scope.sealed and self._parsed[pack]:
                self._sealed.add(pack)

    def _parse(self, pack: int, names: bytes, at: int) -> NDArray[np.void]:
        packed, others = (_native.loops.sort_names if _native.IS_USED else _unsorted)(
            names, folders := self.folders
        )
        named, found = np.frombuffer(packed, _NAMED), []
        files = np.zeros(len(named), _COPY)
        files["key"], files["pack"], files["folder"] = named["key"], pack, named["folder"]
        files["at"] = named["at"] + at
        self._parsed[pack] = at + len(names) + 1
        for start, record in others:
            if hexlify(key := mounted_key(name := name_in(record))) == record[:32]:
                sort: Sort | None = Sort.FILE
            else:
                key, sort = self._identify(record[:32], name)
            if sort is not None:
                end = name.rfind(b"/", 0, len(name) - (sort is Sort.ARCHIVE)) + 1
                folder = folders.setdefault(name[:end], len(folders))
                found.append((key, pack, at + start, folder, sort, 0, False, 0, 0))
            elif start + len(record) == len(names):  # the last may be half written
                self._parsed[pack] = at + start
        return np.concatenate([files, np.array(found, _COPY)])

    def _identify(self, digits: bytes, name: bytes) -> tuple[bytes, Sort | None]:
        """Sort a record that is not of a mounted file. Members and blocks go by their file."""
        is_part = name.endswith(BLOCK_ENDING) or (name[:1] == b"/" and name[-1:] not in b"/.")
        if not is_part and name:
            with contextlib.suppress(OSError, ValueError, ImportError):  # as for another job's URL
                key, about = bytes.fromhex(digits.decode()), self._reader.about
                if name.endswith(b"/"):
                    return key, None if key == about(Kind.LISTING, name).key else Sort.ARCHIVE
                if name.endswith(b"/.") and key == about(Kind.FOLDER, name[:-1]).key:
                    return key, Sort.LINKED_FOLDER
                if is_url(name) and key == self._reader.key_of(Ref(name)):
                    return key, Sort.FILE
        return b"", None

    def _look_up(self, roots: tuple[bytes, ...]) -> None:
        """Find the copies that have come to be trusted."""
        copies, (since, _, prolog) = self.copies, self._state.freshness()
        oldest = np.full(len(self.folders), since)
        if prolog:
            oldest[self._under(prolog[1])] = prolog[0]
        is_listed = self._under(roots if self._state.listed == since else ())
        overflow = np.array(self.overflow_packs(), np.uint64)
        waiting = np.flatnonzero(copies["trust"] == Trust.NOT_YET)
        waiting = waiting[copies["key"][waiting].view(">u4")[::4].argsort()]  # by bucket
        for start in range(0, len(waiting), _LOOKED_UP_AT_ONCE):
            some = copies[numbers := waiting[start : start + _LOOKED_UP_AT_ONCE]]
            rows = self._store.index.rows(some["key"].tolist())
            is_file, is_ahead = some["sort"] == Sort.FILE, some["pack"] == _AHEAD
            is_it = np.where(
                is_ahead, np.isin(rows["pack"], overflow), rows["pack"] == some["pack"]
            )
            is_it &= (some["sort"] != Sort.ARCHIVE) | (rows["version"] != 0)  # else a real folder
            is_checked = rows["checked"] >= np.where(is_file, oldest[some["folder"]], since)
            by_listing = np.where(is_file & is_listed[some["folder"]], Trust.LISTED, Trust.NOT_YET)
            some["trust"] = is_it * np.where(is_checked, Trust.CHECKED, by_listing)
            some["as_of"] = np.where(is_checked, rows["checked"], since)
            is_link = some["sort"] == Sort.LINKED_FOLDER
            some["version"] = np.where(is_link, rows["checksum"], rows["version"])
            some["is_large"] = rows["length"] > LARGEST_PACKED
            copies[numbers] = some

    def _under(self, roots: tuple[bytes, ...]) -> NDArray[np.bool_]:
        return np.array([folder.startswith(roots) for folder in self.folders], bool)
