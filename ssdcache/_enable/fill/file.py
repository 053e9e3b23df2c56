"""One version of a file that the job has open, as the filler knows it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from ssdcache._enable.notes import Note
from ssdcache._source.base import ChangedError, Stat, require_unchanged, version_of_status
from ssdcache._source.folders import SOURCE_TICK, has_changed_since, is_unsettled
from ssdcache._source.posix import fetched_stat
from ssdcache._source.source import mounted_key
from ssdcache._store.entry import LARGEST_PACKED, PART_SIZE


class OpenFile:
    def __init__(self, note: Note) -> None:
        self.path, self.size, self.version = note.path, note.size, note.version
        self.key, self.opened_at = mounted_key(note.path), note.opened_at
        self.needs_a_file = False
        self.is_dropped = False  #: it has changed, or cannot be read

        # The schedule's.
        self.taken = bytearray(-(-note.size // PART_SIZE))  #: the parts that were set out for
        self.cursor = 0  #: where guessing goes on
        self.fitting = len(self.taken)  #: the parts from this one on had no room

        # In a job of several nodes.
        self.with_owners: set[int] = set()  #: the parts of which their owners have fetched some
        self.held_for: set[int] = set()  #: the parts that a mapping has waited for
        self.is_immovable = False  #: a mapping that stays on the source is reading it

        # The keeper's.
        self.keeping = threading.RLock()
        self.local_mtime = 0  #: of its standalone file, when that was last looked at or written
        self.checks_count_from = 0
        self.sound: set[int] = set()  #: the parts that it wrote, and of which nobody has complained

        self._confirmed_for = -1  # an `opened_at`
        self._descriptor, self._readers, self.used_at = -1, 0, 0.0
        self._changed, self._is_closing = threading.Condition(), False

    @property
    def belongs_in_a_pack(self) -> bool:
        return self.size <= LARGEST_PACKED and not self.needs_a_file

    def parts_of(self, start: int, stop: int) -> range:
        if self.belongs_in_a_pack:
            return range(1)
        return range(start // PART_SIZE, min(-(-stop // PART_SIZE), len(self.taken)))

    def borrow(self, descriptor: int) -> None:
        with self._changed:
            if self._descriptor < 0:
                self._descriptor, self.used_at = descriptor, time.monotonic()
            else:
                os.close(descriptor)

    def close(self, patience: float = 0) -> bool:
        """Close the descriptor, unless it is still being read after some seconds."""
        with self._changed:
            self._is_closing = True
            is_unused = self._changed.wait_for(lambda: not self._readers, patience)
            if is_unused and self._descriptor >= 0:
                with contextlib.suppress(OSError):
                    os.close(self._descriptor)
                self._descriptor = -1
            self._is_closing = False
            self._changed.notify_all()
        return is_unused

    def read(self, start: int, length: int) -> bytes:
        """Read through the page cache, so that the source sends the job and us one copy."""
        with self._opened() as descriptor:
            before = os.fstat(descriptor)
            if version_of_status(before) != self.version or is_unsettled(before):
                raise ChangedError
            if has_changed_since(before, self.opened_at):
                raise ChangedError
            if 0 <= (age := time.time_ns() - before.st_ctime_ns) < SOURCE_TICK:
                time.sleep((SOURCE_TICK - age) / 1e9)
            data = os.pread(descriptor, length, start)
            require_unchanged(self.stat, fetched_stat(descriptor), len(data) < length)
        return data

    def confirm(self) -> None:
        """Raise ChangedError unless the source has had this version since the job's last open."""
        if self._confirmed_for != (opened_at := self.opened_at):
            self.read(0, 0)
            self._confirmed_for = opened_at

    @property
    def stat(self) -> Stat:
        return Stat(self.size, self.version)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closing)
            if self.is_dropped:
                raise ChangedError
            self._readers += 1
        try:
            if self._descriptor < 0:
                self.borrow(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
            yield self._descriptor
        finally:
            with self._changed:
                self._readers, self.used_at = self._readers - 1, time.monotonic()
                self._changed.notify_all()
