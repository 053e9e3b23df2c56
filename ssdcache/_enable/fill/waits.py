"""Serving the readers who wait for bytes from other nodes, as _native/hook/peers.c asks."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from ssdcache._enable.board import MAPPED_READ
from ssdcache._enable.budget import GUESS_BUDGET
from ssdcache._enable.fill.file import OpenFile
from ssdcache._enable.fill.keeper import Keeper
from ssdcache._enable.fill.link import NodeLink
from ssdcache._enable.fill.schedule import Task, TaskKind, TaskQueue
from ssdcache._enable.notes import Note, ReadSpan, Trait, Verdict, What
from ssdcache._store.entry import PART_SIZE

_PARTS_AT_ONCE = 16
_LONGEST_MESSAGE = 64 << 10
_PACE_KNOWN_AFTER = 2.0  # seconds from a mapping's first part


class Hold(NamedTuple):
    """How far a script is held at `mmap`, for bytes that it may never touch."""

    unread: int  #: the most that the job may have been held for, and not yet have read
    seconds: float  #: for one mapping


#: torch and safetensors map a checkpoint privately, and then read all of it. Token files, Arrow
#: and LMDB are shared, and may be read a little at a time.
PRIVATE_HOLD, SHARED_HOLD = Hold(16 << 30, 30.0), Hold(1 << 30, 10.0)


class Waits:
    """Each reader is served by a thread of its own."""

    def __init__(
        self,
        link: NodeLink,
        keeper: Keeper,
        schedule: TaskQueue,
        keep: Callable[[Task], bool],
        words: "memoryview[int]",
    ) -> None:
        """`keep` does a task, and tells whether that worked."""
        self._link, self._keeper, self._schedule, self._keep = link, keeper, schedule, keep
        self._words, self._mutex = words, threading.Lock()
        self._unread = self._read_before = 0

    def serve(self, line: socket.socket, file: OpenFile, note: Note) -> None:
        with line, contextlib.suppress(OSError):
            if note.what == What.RELAY:
                return self._relay(line, file, note.span)
            is_there = (self._bring if note.what == What.BRING else self._map)(file, note.span)
            _send(line, bytes([Verdict.GRANTED if is_there else Verdict.REFUSED]))

    def _bring(self, file: OpenFile, read: ReadSpan) -> bool:
        """Its detail is how far the reads before it have gone onward."""
        first, *rest = numbers = file.parts_of(read.start, read.stop)
        if first >= file.fitting:
            return False
        ahead = min(_PARTS_AT_ONCE, 2 + 2 * read.detail // PART_SIZE) if read.detail else 0
        file.taken[first] = True
        self._schedule.hurry(file, rest, range(numbers.stop, numbers.stop + ahead))
        return self._keep(Task(TaskKind.AWAITED, file, first))

    def _relay(self, line: socket.socket, file: OpenFile, read: ReadSpan) -> None:
        """Its detail says that the read is large enough for its owner to fetch it."""
        number = read.start // PART_SIZE
        is_whole = read.stop - read.start == file.size  # which its owner keeps, if we cannot
        may_fetch = is_whole or (bool(read.detail) and number < file.fitting)
        span = None if is_whole else range(read.start, read.stop)
        if found := self._link.fetch(file, span, from_a_holder=not may_fetch):
            if may_fetch:
                file.with_owners.add(0 if file.belongs_in_a_pack else number)
            _send(line, bytes([Verdict.SENT_BY_A_PEER if found.is_from_peer else Verdict.GRANTED]))
            for at in range(0, len(found.data), _LONGEST_MESSAGE):
                _send(line, found.data[at : at + _LONGEST_MESSAGE])

    def _map(self, file: OpenFile, mapped: ReadSpan) -> bool:
        """Return whether the hook is to look again, since some parts may have come."""
        hold = PRIVATE_HOLD if mapped.detail & Trait.PRIVATE else SHARED_HOLD
        numbers, size = file.parts_of(mapped.start, mapped.stop), mapped.stop - mapped.start
        is_a_window = 2 * size < min(file.size, len(numbers) * PART_SIZE)
        may_hold = not is_a_window and size <= hold.unread and numbers[-1] < file.fitting
        if is_held := may_hold and self._charge(file, numbers, hold):
            missing = self._keeper.missing(file, numbers)
            may_hold = self._keeper.make_room(file, numbers[-1]) and self._hold(file, missing, hold)
        file.is_immovable = bool(mapped.detail & Trait.WRITABLE) and not (is_held and may_hold)
        return is_held

    def _charge(self, file: OpenFile, numbers: range, hold: Hold) -> bool:
        """Count a mapping as unread if the limit allows, once for all of a node's ranks."""
        with self._mutex:
            read, self._read_before = self._read_before, self._words[MAPPED_READ]
            self._unread = max(0, self._unread - (self._read_before - read))
            new = set(self._keeper.missing(file, numbers)) - file.held_for
            size = min(file.size, len(new) * PART_SIZE)
            if is_allowed := not size or self._unread + size <= hold.unread:
                self._unread += size
                file.held_for |= new
            return is_allowed

    def _hold(self, file: OpenFile, numbers: list[int], hold: Hold) -> bool:
        """Bring some parts. Stop as soon as their pace shows that they would take too long."""
        is_small = len(numbers) * PART_SIZE <= GUESS_BUDGET  # and would all be guessed anyway
        seconds = PRIVATE_HOLD.seconds if is_small else hold.seconds
        deadline, first_at = time.monotonic() + seconds, 0.0

        def keep(number: int) -> bool:
            file.taken[number] = True
            return self._keep(Task(TaskKind.AWAITED, file, number))

        threads = futures.ThreadPoolExecutor(_PARTS_AT_ONCE)
        try:
            for done, is_kept in enumerate(threads.map(keep, numbers, timeout=seconds), 1):
                now = time.monotonic()
                first_at = first_at or now
                is_pace_known = now > first_at + _PACE_KNOWN_AFTER and not is_small
                ends_at = now + (now - first_at) / done * (len(numbers) - done)
                if not is_kept or (is_pace_known and ends_at > deadline):
                    return False
            return True
        except futures.TimeoutError:
            return False
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _send(line: socket.socket, data: bytes | memoryview) -> None:
    line.send(data, socket.MSG_NOSIGNAL)
