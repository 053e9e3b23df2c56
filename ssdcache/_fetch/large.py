"""Files that stand alone: large ones, and any that is needed as a real local file."""

import errno
import io
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ssdcache._base.location import is_url, show
from ssdcache._fetch.item import Item, Kind
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.session import Session
from ssdcache._source.base import ChangedError
from ssdcache._store.entry import ALONE, PART_SIZE
from ssdcache._store.packs import Bytes, file_name
from ssdcache._store.store import part_count
from ssdcache._store.writer import File
from ssdcache._watch.board import REPLACED

_MEMORY = 128 << 20
_MOST_READ_AHEAD = 16  # parts
_RESTARTS = 4


def _parts(session: Session, item: Item, numbers: range | None = None) -> Iterator[Item]:
    outcomes = Pump(session, memory=_MEMORY).run(session.parts(item, numbers))
    try:
        for part in outcomes:
            if part.error:
                raise part.error
            item.missed |= part.missed
            yield part
            part.data = None
    finally:
        outcomes.close()


def renew(session: Session, item: Item) -> None:
    """Start again with the current version of a file that changed between two of its parts."""
    again = Item(item.location, item.key, alone=item.alone, outdated=item.entry)
    session.fetch([again], since=time.time_ns())
    item.entry, item.data, item.missed = again.entry, again.data, True


def read_whole(session: Session, item: Item) -> None:
    """Fill in the bytes of an item that was fetched as far as its size and version."""
    for restarts_left in reversed(range(_RESTARTS)):
        try:
            if item.data is None:
                whole = np.empty(item.entry.length, np.uint8)
                for part in _parts(session, item):
                    assert part.data is not None
                    data = np.frombuffer(part.data, np.uint8)
                    whole[part.number * PART_SIZE :][: len(data)] = data
                whole.flags.writeable = False
                item.data = whole
            return
        except ChangedError:
            if not restarts_left:
                raise
            renew(session, item)


def stage(session: Session, items: Sequence[Item]) -> list[Path]:
    """Return a whole, checked local file for each item, fetching them all in parallel."""
    pump = Pump(session, memory=_MEMORY)
    restarts = dict.fromkeys(items, _RESTARTS)
    incomplete = set()

    def add_parts(item: Item) -> None:
        if item.entry.kind != ALONE and item.data is not None:
            _set_apart(session, item, item.data)
        item.data = None
        if item.entry.kind == ALONE:
            pump.todo.extend(session.parts(item, tag=item))

    outcomes = pump.run(items)
    try:
        for done in outcomes:
            item = done.tag if done.kind is Kind.PART else done
            if done.kind is Kind.PART and done.whole != item.entry:
                continue  # of a version that has been given up
            if isinstance(done.error, ChangedError) and restarts[item]:
                restarts[item] -= 1
                renew(session, item)
                add_parts(item)
            elif done.error:
                raise done.error
            elif done.kind is Kind.PART:
                item.missed |= done.missed
                done.data = None
                if not done.entry.kind:
                    incomplete.add((item, done.whole.pack))
            else:
                add_parts(item)
    finally:
        outcomes.close()
    return [_path(session, item, (item, item.entry.pack) not in incomplete) for item in items]


def _set_apart(session: Session, item: Item, data: bytes | Bytes) -> None:
    """Copy a packed file to a file of its own."""
    store = session.store
    with store.locks.exclusive("adopt", session.settings):
        entry = store.index.get(item.key)
        if entry.kind == ALONE and entry.version == item.entry.version:  # another rank just did
            item.entry = entry
        elif whole := store.write_alone(File(item.key, item.name, data), item.entry):
            item.entry = whole
            session.board.row[REPLACED] += 1
            with store.index.writing():
                store.index.put(item.key, whole)


def _path(session: Session, item: Item, complete: bool) -> Path:
    if item.entry.kind == ALONE and complete:
        path = Path(session.store.folder.path, file_name(item.entry, item.name))
        if path.stat().st_size > item.entry.length:  # junk past the end, which no checksum covers
            os.truncate(path, item.entry.length)
        return path
    if is_url(item.location):
        raise OSError(
            errno.ENOSPC,
            "The cache has no room for a local copy; raise SSDCACHE_MAX_SIZE or use cache.open",
            show(item.location),
        )
    return Path(os.fsdecode(item.location))


class LargeFile(io.RawIOBase):
    """One version of a file, fetched a part at a time as it is read."""

    def __init__(self, cache: Any, item: Item) -> None:
        self._cache, self._item = cache, item
        self.name = show(item.location)
        self._position = 0
        self._held: dict[int, memoryview] = {}
        self._next_part, self._read_ahead = -1, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._item.entry.length)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", self.name)
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._item.entry.length - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self._position
        end = max(start, min(start + len(target), self._item.entry.length))
        while self._position < end:
            number, skip = divmod(self._position, PART_SIZE)
            if number not in self._held:
                self._load(number, (end - 1) // PART_SIZE + 1)
            piece = self._held[number][skip : skip + end - self._position]
            target[self._position - start :][: len(piece)] = piece
            self._position += len(piece)
        return end - start

    def _load(self, first: int, stop: int) -> None:
        self._read_ahead = 2 * self._read_ahead + 1 if first == self._next_part else 0
        stop = max(stop, first + 1 + self._read_ahead)
        stop = min(stop, first + _MOST_READ_AHEAD, part_count(self._item.entry))
        self._held = dict(list(self._held.items())[-2:])
        for part in _parts(self._cache._session, self._item, range(first, stop)):
            assert part.data is not None
            self._held[part.number] = memoryview(part.data)  # type: ignore[arg-type,unused-ignore]
        self._next_part, self._read_ahead = stop, min(self._read_ahead, _MOST_READ_AHEAD)
