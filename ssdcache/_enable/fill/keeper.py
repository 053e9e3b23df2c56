"""Writing open files to the store, and vouching for the parts that may be mapped.

Nothing checks a mapping's reads. So a part's row says when its checksum last matched, and the hook
maps it only if nobody but its own filler has written to the standalone file since.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ssdcache._base.location import parent, show
from ssdcache._base.processes import is_working
from ssdcache._enable.board import (
    CLOCK_TICK,
    FETCHED,
    FILLED,
    FROM_PEERS,
    MET,
    PEERS,
    WRITING_UNTIL,
    booted,
)
from ssdcache._enable.fill.file import OpenFile
from ssdcache._enable.fill.schedule import Task, TaskKind
from ssdcache._enable.notes import Note
from ssdcache._source.base import ChangedError
from ssdcache._source.posix import is_upgrade
from ssdcache._store import facts, upgrade
from ssdcache._store.entry import NOTHING, PACKED, PART, PART_SIZE, STANDALONE, Entry, part_key
from ssdcache._store.packs import checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile

if TYPE_CHECKING:
    from ssdcache._enable.fill.link import NodeLink

_LONGEST_WRITE = 60 * 10**9
_SLICED_ABOVE = 1 << 20  # the hook works out a smaller file's slices for itself
_ALWAYS_READ_WHOLE = 128 << 10  # by the kernel, at the script's first read
_MOST_PROTECTED = 64  # folders
_LONGEST_CLAIM, _LOOK_AT_CLAIM_EVERY = 30, 0.01  # seconds; an older claim's pid may be another's


class NoRoom(Exception):
    pass


class Keeper:
    def __init__(self, store: Store, words: "memoryview[int]") -> None:
        self._store, self._words = store, words
        self._booted = booted()
        self._mutex, self._writers = threading.Lock(), 0
        self._protected: set[bytes] = set()
        self._written: set[OpenFile] = set()  # since they were last vouched for
        self.has_replaced = False
        self.link: NodeLink | None = None  #: in a job of several nodes

    def pin(self, file: OpenFile) -> None:
        self._store.runs.pin(self._store.index.get(file.key).pack)

    def keep(self, task: Task) -> int:
        """Cache a part, or all of a small file. Return the bytes that were read for it."""
        file, number, is_owed = task.file, task.number, task.kind is not TaskKind.GUESS
        self._protect(file)
        if self._unclaimed(file.key).is_kept and is_owed and number not in file.sound:
            self.repair(file, number)  # a reader has passed over the copy, if there is one
        with file.keeping:
            whole = self._row(file)
            if file.belongs_in_a_pack and not whole.is_standalone:
                return 0 if whole.is_kept else self._pack(task)
            if not whole.is_standalone:
                whole = self._standalone(file, whole, number)
        return self._part(task, whole) if whole.is_standalone else 0

    def missing(self, file: OpenFile, numbers: range) -> list[int]:
        if not (whole := self._row(file)).is_standalone:
            return [] if whole.is_kept and file.belongs_in_a_pack else list(numbers)
        rows, _ = self._store.index.find_all([part_key(file.key, whole, one) for one in numbers])
        return [number for number, row in zip(numbers, rows) if not row.is_stored]

    def make_room(self, file: OpenFile, number: int) -> bool:
        """Tell whether the cache can take a file as far as a part."""
        if file.belongs_in_a_pack:
            return self._store.kept.has_room_for(file.size)
        self._protect(file)
        with contextlib.suppress(NoRoom), file.keeping:
            if not (whole := self._row(file)).is_standalone:
                whole = self._standalone(file, whole, number)
            if whole.is_standalone:
                with self._changing(file, whole):
                    return self._store.extend(whole, file.path, end := _end(file, number)) >= end
        return False

    def keep_statuses(self, notes: list[Note]) -> None:
        """Each note's version has the mounts in it already."""
        facts.save(self._store, [facts.status(n.path, n.version, 0, n.status) for n in notes])

    def check(self, file: OpenFile) -> None:
        """Make a cached file ready to be mapped, and to be read a little at a time."""
        if (whole := self._row(file)).is_standalone:
            self._vouch(file, whole, verifies=True)
        elif whole.is_kept:
            self._store.slices.prepare(whole, file.path)

    def repair(self, file: OpenFile, number: int) -> None:
        """Forget a part or a packed file that a reader could not use, if it is indeed damaged."""
        if (whole := self._row(file)).is_kept:
            key = part_key(file.key, whole, number) if whole.is_standalone else file.key
            self._forget_if_damaged(file, key)

    def vouch_for_written(self) -> None:
        """Let later jobs map what was written, without checking it again."""
        while self._written:
            with contextlib.suppress(KeyError, OSError):
                if (whole := self._row(file := self._written.pop())).is_standalone:
                    self._vouch(file, whole, verifies=False)

    def _row(self, file: OpenFile) -> Entry:
        """Return the file's row if that is of its version."""
        store = self._store
        store.index.refresh()
        row = store.index.get(file.key)
        if not (row.is_kept and store.packs.exists(row, file.path)):
            return NOTHING
        if row.version != file.version:
            if not is_upgrade(file.path, file.stat, row.version, row.checked):
                return NOTHING
            if row.is_standalone:
                upgrade.move_parts(store, file.key, row, file.version)
            self._put(file.key, row := row.confirmed(file.version, file.opened_at))
        store.runs.pin(row.pack)
        return row

    def _protect(self, file: OpenFile) -> None:
        """Else a job whose shards do not all fit would evict each of them before it reads it."""
        is_new = (folder := parent(file.path)) not in self._protected
        if is_new and len(self._protected) < _MOST_PROTECTED and not file.belongs_in_a_pack:
            self._protected.add(folder)
            self._store.runs.protect(folder)

    def _unclaimed(self, key: bytes) -> Entry:
        """Wait for a row's claimant, who may fetch the bytes, or only ask for their version."""
        index = self._store.index
        index.refresh()
        while _is_claimed(row := index.get(key)):
            time.sleep(_LOOK_AT_CLAIM_EVERY)
            index.refresh()
        return row

    def _pack(self, task: Task) -> int:
        store, file = self._store, task.file
        if _is_newer(store.index.get(file.key), file):
            return 0
        if not store.kept.has_room_for(file.size):
            raise NoRoom
        data, is_borrowed = self._fetch(task, None)
        if self.link and self._row(file).is_kept:  # by the node server, as its owner
            return file.size
        packs = store.borrowed if is_borrowed else store.kept
        if not (address := packs.append([NewFile(file.key, file.path, data)])[0]):
            raise NoRoom
        entry = Entry(0, file.size, checksum(data), file.version, file.opened_at)
        self._replace(file, entry.stored_at(*address, PACKED, False))
        packs.indexed()
        self._save_slices(file, entry, data)
        file.sound.add(0)
        return file.size

    def _standalone(self, file: OpenFile, packed: Entry, number: int) -> Entry:
        """Start a standalone file, with a packed copy's bytes or with room as far as a part."""
        store = self._store
        with store.locks.exclusive("adopt", store.settings), self._writing():
            if (row := self._row(file)).is_standalone:  # another job just did
                return row
            whole: Entry | None = None
            if packed.is_kept and (data := store.packs.read(packed)) is not None:
                whole = store.write_standalone(NewFile(file.key, file.path, data), packed)
            elif _is_newer(store.index.get(file.key), file):
                return NOTHING
            elif pack := store.create_standalone(
                file.key, file.path, file.size, _end(file, number), self._words[PEERS] == MET
            ):
                whole = Entry(pack, file.size, 0, file.version, file.opened_at, kind=STANDALONE)
            if not whole:
                raise NoRoom
            self._replace(file, whole)
            file.local_mtime, file.checks_count_from = self._mtime(file, whole), self._booted
        if packed.is_kept:
            self._vouch(file, whole, verifies=True)
        return whole

    def _part(self, task: Task, whole: Entry) -> int:
        _, file, number = task
        store, key, end = self._store, part_key(file.key, whole, number), _end(file, number)
        if self._unclaimed(key).is_stored:
            return 0
        with self._changing(file, whole):
            if store.extend(whole, file.path, end) < end:
                raise NoRoom
        data, _ = self._fetch(task, range(number * PART_SIZE, end))
        entry = Entry(whole.pack, len(data), checksum(data), offset=number, kind=PART)
        with self._changing(file, whole):
            if not store.write_part(whole, file.path, number, data):
                raise NoRoom
        self._save_slices(file, entry, data)
        self._put(key, entry._replace(checked=time.time_ns()))
        self._written.add(file)
        file.sound.add(number)
        return len(data)

    def _fetch(self, task: Task, span: range | None) -> tuple[bytes, bool]:
        """Return a part, or else the whole file, and whether another node has sent it."""
        file, found = task.file, None
        is_in_page_cache = task.kind is TaskKind.OWED and file.size <= _ALWAYS_READ_WHOLE
        if self.link and not is_in_page_cache:
            file.confirm()
            found = self.link.fetch(file, span, from_a_holder=not task.is_for_its_owner)
        span = span or range(file.size)
        data = bytes(found.data) if found else file.read(span.start, len(span))
        is_from_peer = bool(found and found.is_from_peer)
        with self._mutex:
            self._words[FROM_PEERS] += len(data) * is_from_peer
            self._words[FETCHED] += len(data)
        return data, is_from_peer

    def _vouch(self, file: OpenFile, whole: Entry, verifies: bool) -> None:
        """Renew the checks that still count, and perhaps make those that are lacking."""
        store = self._store
        with file.keeping:
            self._look(file, whole)
            since, counts_for_all = file.checks_count_from, file.local_mtime + CLOCK_TICK
            time.sleep(min(CLOCK_TICK, max(0, counts_for_all - time.time_ns())) / 1e9)
            keys = [part_key(file.key, whole, number) for number in range(whole.part_count)]
            found, _ = store.index.find_all(keys)
            rows = [(key, row) for key, row in zip(keys, found) if row.is_stored]
            with store.index.writing():
                now = time.time_ns()
                for key, row in rows:
                    if since <= row.checked <= now:
                        store.index.put(key, row._replace(checked=now))
        for key, row in rows if verifies else ():
            now = time.time_ns()
            if not since <= row.checked <= now:
                if store.packs.read(row, file.path) is None:
                    self._forget_if_damaged(file, key)
                    continue
                self._put(key, row._replace(checked=now))
            if row.length > _SLICED_ABOVE:
                store.slices.prepare(row, file.path)
        self._words[FILLED] += 1

    def _look(self, file: OpenFile, whole: Entry) -> None:
        """Void the checks from before anyone else last wrote to the standalone file."""
        if (mtime := self._mtime(file, whole)) != file.local_mtime:
            file.local_mtime, file.checks_count_from = mtime, max(self._booted, mtime + CLOCK_TICK)

    @contextlib.contextmanager
    def _changing(self, file: OpenFile, whole: Entry) -> Iterator[None]:
        with file.keeping:
            if not file.local_mtime:  # checks from before this job would no longer count
                self._vouch(file, whole, verifies=False)
            self._look(file, whole)
            with self._writing():
                yield
            file.local_mtime = self._mtime(file, whole)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._mutex:
            self._writers += 1
            self._words[WRITING_UNTIL] = time.time_ns() + _LONGEST_WRITE
        try:
            yield
        finally:
            with self._mutex:
                self._writers -= 1
                if not self._writers:
                    self._words[WRITING_UNTIL] = time.time_ns()

    def _mtime(self, file: OpenFile, whole: Entry) -> int:
        return os.stat(self._store.folder.at(whole.file_name(file.path))).st_mtime_ns

    def _save_slices(self, file: OpenFile, entry: Entry, data: bytes) -> None:
        if len(data) > _SLICED_ABOVE:
            self._store.slices.save(entry, file.path, np.frombuffer(data, np.uint8))

    def _replace(self, file: OpenFile, entry: Entry) -> None:
        """Set the file's row while nobody claims it, since a claimant's reply would undo that."""
        index = self._store.index
        while True:
            with index.writing():
                row, slot = index.reserve(file.key)
                if _is_newer(row, file):
                    raise ChangedError
                if not _is_claimed(row):
                    index.put(file.key, entry, slot)
                    break
            self._unclaimed(file.key)
        self.has_replaced |= row.is_kept
        self._words[FILLED] += 1

    def _put(self, key: bytes, entry: Entry) -> None:
        with self._store.index.writing():
            self._store.index.put(key, entry)
        self._words[FILLED] += 1

    def _forget_if_damaged(self, file: OpenFile, key: bytes) -> None:
        store = self._store
        with file.keeping:  # or another thread could mend it between the check and the forgetting
            entry = store.index.get(key)
            if not entry.is_stored or store.packs.read(entry, file.path) is not None:
                return
            store.index.refresh()
            if store.index.get(key).same_copy(entry) and store.packs.exists(entry, file.path):
                store.folder.damaged(f"its copy of {show(file.path)} fails its checksum")
                store.reclaimer.forget([key])


def _is_claimed(row: Entry) -> bool:
    is_recent = 0 <= time.time() - row.claimed < _LONGEST_CLAIM
    return bool(row.claimant) and is_recent and is_working(row.claimant)


def _is_newer(row: Entry, file: OpenFile) -> bool:
    return row.is_kept and row.version != file.version and row.checked > file.opened_at


def _end(file: OpenFile, number: int) -> int:
    return min(file.size, (number + 1) * PART_SIZE)
