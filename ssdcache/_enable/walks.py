"""Listing a tree ahead of a thread that walks it.

What was listed ahead is used only while the thread has not slept, waited or written since that was
asked for. So it cannot have heard of a later change, and gets what a quicker walk would have got.
"""

import contextlib
import itertools
import os
import resource
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ssdcache._base import mounts
from ssdcache._native import loops

_FIRST_WIDTH, _WIDEST = 8, 64  # listings that are open or waiting to be used
_LISTINGS_BEFORE = 2  # a thread lists so many folders by itself
# Unused listings may be so many, one for each that was used, and one for every few of the script's.
_WASTE, _FORGIVEN_EVERY = 32, 10
_LARGEST = 2 << 20  # bytes of entries. A larger folder is left to the script, which may only peek
_NEW_WALK_AFTER, _LONGEST_GAP, _OLDEST = 2 * 10**9, 10**8, 10**9  # ns
_MOST_FOLDERS, _MOST_SKIPPED = 100_000, 256
_ENTRY = struct.Struct("16xHB")  # a linux_dirent64 up to its name: its length and its type
_DT_DIR, _DT_REG = 4, 8


class Listed(NamedTuple):
    version: int
    status: bytes  #: the folder's `struct stat`
    entries: bytes  #: as getdents64 gives them
    is_link: bool
    at: int  #: by `time.monotonic_ns`


def list_now(folder: str) -> Listed | None:
    return _outcome(loops.look_start(os.fsencode(folder), _LARGEST))


def _outcome(look: object) -> Listed | None:
    return (found := loops.look_outcome(look)) and Listed(*found)


def _possible_folders(entries: bytes) -> dict[str, int]:
    """Return the names of all but plain files, each with its type."""
    found, at = {}, 0
    while at < len(entries):
        length, kind = _ENTRY.unpack_from(entries, at)
        if kind != _DT_REG:
            start = at + _ENTRY.size
            found[os.fsdecode(entries[start : entries.index(0, start)])] = kind
        at += length
    return {name: kind for name, kind in found.items() if name not in (".", "..")}


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class _Forecast:
    """The folders that a depth-first walk will come to next."""

    def __init__(self, first: str) -> None:
        self.top, self._deepest = first, 0
        self._is_sorted = True  # else it goes by the order of the listings
        self._latest: dict[str, str] = {}  # by folder: the last of its children to be listed
        self.children: dict[str, dict[str, int]] = {}
        self._orders: dict[tuple[str, bool], tuple[list[str], dict[str, int]]] = {}

    def visit(self, folder: str) -> None:
        above, _, name = folder.rpartition("/")
        if (before := self._latest.get(above)) and above in self.children:
            self._choose_the_order(above, before, name)
        self._latest[above], self._deepest = name, max(self._deepest, folder.count("/"))
        if not f"{folder}/".startswith(f"{self.top}/"):
            self.top = os.path.commonpath([self.top, folder])

    def is_above_the_leaves(self, folder: str) -> bool:
        return folder.count("/") < self._deepest

    def ancestors(self, folder: str) -> Iterator[str]:
        while len(folder := folder.rpartition("/")[0]) >= len(self.top):
            yield folder

    def after(self, folder: str) -> Iterator[str]:
        yield from self._below(folder)
        for above in self.ancestors(folder):
            kinds, name = self.children.get(above, {}), folder[len(above) + 1 :]
            if name not in kinds:
                return
            names, places = self._order(above, self._is_sorted)
            for at in range(places[name] + 1, len(names)):
                if kinds[names[at]] == kinds[name]:
                    yield (sibling := f"{above}/{names[at]}")
                    yield from self._below(sibling)
            folder = above

    def _below(self, folder: str) -> Iterator[str]:
        if (kinds := self.children.get(folder)) and self.is_above_the_leaves(folder):
            for name in self._order(folder, self._is_sorted)[0]:
                if kinds[name] == _DT_DIR:
                    yield (child := f"{folder}/{name}")
                    yield from self._below(child)

    def _choose_the_order(self, folder: str, before: str, name: str) -> None:
        """Take the one in which the walk has just made the shorter step forward."""
        steps = {}
        for is_sorted in (self._is_sorted, not self._is_sorted):
            places = self._order(folder, is_sorted)[1]
            if (step := places.get(name, 0) - places.get(before, len(places))) > 0:
                steps[is_sorted] = step
        self._is_sorted = min(steps, key=steps.__getitem__, default=self._is_sorted)

    def _order(self, folder: str, is_sorted: bool) -> tuple[list[str], dict[str, int]]:
        if (folder, is_sorted) not in self._orders:
            names = (sorted if is_sorted else list)(self.children[folder])
            self._orders[folder, is_sorted] = names, dict(zip(names, itertools.count()))
        return self._orders[folder, is_sorted]


class Walk:
    """One thread's. Its folders are absolute, and end in no slash."""

    def __init__(self, root: str, first: str) -> None:
        self._root, self._pid, self._forecast = root, os.getpid(), _Forecast(first)
        self._looks: dict[str, object] = {}  # which may be used
        self._scouts: dict[str, object] = {}  # which only tell the forecast of children
        self._just_used: tuple[str, Listed | None] = ("", None)
        self._count = self._spare = 0
        self._width, self._left_at, self._waits = _FIRST_WIDTH, time.monotonic_ns(), -1
        self._is_worth_it: bool | None = None

    def is_over(self, root: str) -> bool:
        is_old = time.monotonic_ns() > self._left_at + _NEW_WALK_AFTER or root != self._root
        return is_old or self._pid != os.getpid() or len(self._forecast.children) > _MOST_FOLDERS

    @property
    def is_ahead(self) -> bool:
        return bool(self._looks) and time.monotonic_ns() < self._left_at + _LONGEST_GAP

    def interrupt(self) -> None:
        self._waits = -1

    def leave(self) -> None:
        """Call it as the script gets its answer."""
        self._left_at, self._waits = time.monotonic_ns(), _waits() if self._looks else -1

    def peek(self, folder: str) -> Listed | None:
        """Return a folder's listing if it has been asked for. If so, call `leave`."""
        if folder not in self._looks or self._pid != os.getpid() or not self._is_unbroken():
            return None
        return _if_recent(_outcome(self._looks[folder]))

    def visit(self, folder: str) -> Listed | None:
        """Return a folder's listing, or None if the script is to list it. Then call `leave`."""
        (before, listed), self._just_used = self._just_used, ("", None)
        if self._is_unbroken() and folder == before:  # as pathlib does
            return _if_recent(listed)
        self._count += folder != before
        self._learn()
        self._forecast.visit(folder)
        self._spare += self._count % _FORGIVEN_EVERY == 0
        if self._count <= _LISTINGS_BEFORE or self._is_wasteful() or not self._is_remote(folder):
            return None
        if look := self._looks.pop(folder, None):
            self._spare, self._width = self._spare + 2, min(self._width + 1, _WIDEST)
        if self._go_ahead(folder) and not look:  # or the script's wait would spoil the others
            look = loops.look_start(os.fsencode(folder), _LARGEST)
        listed = _if_recent(_outcome(look)) if look else None
        if listed and self._note_children(folder, listed):
            self._go_ahead(folder)
        self._spare -= _WASTE * bool(look and not listed)
        self._just_used = folder, listed
        return listed

    def _is_unbroken(self) -> bool:
        if not self._looks:
            return False
        if self._waits == _waits() and time.monotonic_ns() < self._left_at + _LONGEST_GAP:
            return True
        self._looks, self._width = {}, max(_FIRST_WIDTH, self._width // 2)
        return False

    def _is_wasteful(self) -> bool:
        return self._spare + min(len(self._looks), self._width) < -_WASTE

    def _is_remote(self, folder: str) -> bool:
        if self._is_worth_it is None:
            points = mounts.table().points
            while folder and os.fsencode(folder) not in points:
                folder = folder.rpartition("/")[0]
            point = points.get(os.fsencode(folder or "/"))
            self._is_worth_it = bool(point and not point.is_local)
        return self._is_worth_it

    def _learn(self) -> None:
        forecast = self._forecast
        for folder, look in (*self._scouts.items(), *self._looks.items()):
            is_news = folder not in forecast.children and forecast.is_above_the_leaves(folder)
            if is_news and loops.look_is_done(look):
                self._note_children(folder, _outcome(look))
                self._scouts.pop(folder, None)

    def _note_children(self, folder: str, listed: Listed | None) -> bool:
        forecast = self._forecast
        if is_news := folder not in forecast.children and forecast.is_above_the_leaves(folder):
            forecast.children[folder] = _possible_folders(listed.entries) if listed else {}
        return is_news

    def _go_ahead(self, folder: str) -> bool:
        """Ask for the next listings, and tell whether any are open."""
        forecast, looks = self._forecast, self._looks
        for above in forecast.ancestors(folder):
            if above not in forecast.children and above not in self._scouts:
                self._scouts[above] = loops.look_start(os.fsencode(above), _LARGEST)
        for coming in itertools.islice(forecast.after(folder), self._width):
            if coming not in looks:
                looks[coming] = loops.look_start(os.fsencode(coming), _LARGEST)
                self._spare -= 1
        while len(looks) > _MOST_SKIPPED:
            del looks[next(iter(looks))]
        return bool(looks)


def _if_recent(listed: Listed | None) -> Listed | None:
    return listed if listed and time.monotonic_ns() < listed.at + _OLDEST else None


def can_replay(list_folder: Callable[[str], list[str]]) -> bool:
    """Tell whether the hook has reached all three of the interpreter's calls."""
    entry = struct.pack("=QqHB5s", 1, 1, 24, _DT_REG, b"seen")
    with contextlib.suppress(OSError):
        before = loops.hook_replay(b"/", entry)
        names = list_folder("/")
        return loops.hook_replay() == before and names == ["seen"]
    loops.hook_replay()
    return False
