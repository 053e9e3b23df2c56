"""The memory that a run's trainer, workers and helper share.

It is an anonymous file, so a full or wiped disk cannot harm it and a kill cannot leak it. Forked
processes inherit it; others open it through the trainer's /proc entry.
"""

import contextlib
import fcntl
import logging
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc

log = logging.getLogger("ssdcache")

# Words of the header. A file counts as fresh if it was checked at SINCE or later. LATE is
# roughly how many files were not ready when a reader needed them.
STARTED, SINCE, CLOSED, HELPER, LATE, _NOTICED, _SOURCE_UNTIL, _SSD_UNTIL = range(8)

COUNTERS = (
    *("hits", "misses", "bytes_read", "fetches", "bytes_fetched", "checks"),
    *("retries", "repairs", "unchecked", "replaced", "source_wait", "ssd_wait"),
)
(HITS, MISSES, BYTES_READ, FETCHES, BYTES_FETCHED, CHECKS) = range(6)
(RETRIES, REPAIRS, UNCHECKED, REPLACED, SOURCE_WAIT, SSD_WAIT) = range(6, 12)
_BINS, _BINS_PER_DOUBLING, _FASTEST = 100, 4, 1e-5  # a latency histogram follows the counters
_ROWS, _ROW = 256, len(COUNTERS) + _BINS

_NOTICE_BYTES = 1024
_NOTICES_AT, _EPOCHS_AT, _ROWS_AT = 1024, 16384, 32768
_SIZE = _ROWS_AT + 8 * _ROWS * _ROW
_RAISED, _SHOWN = 1, 2


class Notice(IntEnum):
    """The kinds of warning. Each is logged once in a run, whichever process meets it."""

    DAMAGE = 0
    UNWRITABLE = 1
    FULL = 2
    UNREACHABLE = 3
    SHARED_MEMORY = 4
    HELPER = 5


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = mmap.mmap(descriptor, _SIZE)
        self.header = memoryview(self._memory)[:_NOTICES_AT].cast("q")
        self.epochs = memoryview(self._memory)[_EPOCHS_AT:_ROWS_AT].cast("q")
        self.join()

    @classmethod
    def create(cls, run: int, since: int) -> "Board":
        descriptor = libc.anonymous_file(f"ssdcache-{run:x}")
        os.ftruncate(descriptor, _SIZE)
        board = cls(descriptor)
        board._quiet = False
        board.header[STARTED], board.header[SINCE] = time.time_ns(), since
        return board

    @classmethod
    def find(cls, run: int, pid: int, descriptor: int) -> "Board | None":
        path = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(f"/memfd:ssdcache-{run:x} "):
                return cls(os.open(path, os.O_RDWR))
        return None

    def join(self) -> None:
        """Take a row of counters for this process. It adds to what an ended one left there."""
        self._mutex = threading.Lock()
        self._quiet = True  # warnings are logged by the trainer, which has the user's handlers
        free = (row for row in range(_ROWS) if libc.set_lock(self.descriptor, 1 + row))
        start = _ROWS_AT + 8 * _ROW * next(free, 0)
        self.row = memoryview(self._memory)[start : start + 8 * _ROW].cast("q")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes, unless one is stuck: only statistics are at stake."""
        with self._mutex:
            for _ in range(100):
                if libc.set_lock(self.descriptor, 0):
                    break
                time.sleep(0.0002)
            try:
                yield
            finally:
                libc.set_lock(self.descriptor, 0, fcntl.F_UNLCK)

    def add_latency(self, seconds: float) -> None:
        place = int(_BINS_PER_DOUBLING * math.log2(max(seconds / _FASTEST, 1)))
        self.row[len(COUNTERS) + min(place, _BINS - 1)] += 1

    def add_wait(self, counter: int, nanoseconds: int) -> int:
        """Count a wait that ends now, less what overlaps other readers' waits; return that."""
        until = _SOURCE_UNTIL if counter == SOURCE_WAIT else _SSD_UNTIL
        now = time.monotonic_ns()
        nanoseconds = max(0, min(nanoseconds, now - self.header[until]))
        self.header[until] = now
        self.row[counter] += nanoseconds
        return nanoseconds

    def total(self, counter: int) -> int:
        return int(self._rows()[:, counter].sum())

    def _rows(self) -> NDArray[np.int64]:
        return np.frombuffer(self._memory, np.int64, offset=_ROWS_AT).reshape(-1, _ROW)

    def stats(self) -> dict[str, float]:
        totals = self._rows().sum(0)
        stats: dict[str, float] = dict(zip(COUNTERS, totals.tolist()))
        for wait in ("source_wait", "ssd_wait"):
            stats[f"{wait}_s"] = stats.pop(wait) / 1e9
        stats["hit_rate"] = stats["hits"] / max(1, stats["hits"] + stats["misses"])
        below = totals[len(COUNTERS) :].cumsum()
        for percent in (50, 90, 99):
            place = int(np.searchsorted(below, below[-1] * percent / 100)) + 0.5
            seconds = _FASTEST * 2 ** (place / _BINS_PER_DOUBLING) if below[-1] else 0
            stats[f"source_latency_p{percent}_ms"] = round(1000.0 * seconds, 3)
        return stats

    def warn(self, kind: Notice, text: str, urgent: bool = False) -> None:
        """Have the trainer log a warning, or log it here if the job may die before it does."""
        start = _NOTICES_AT + kind * _NOTICE_BYTES
        if not self._memory[start]:
            with self.locked():
                if not self._memory[start]:
                    encoded = text.encode(errors="backslashreplace")[: _NOTICE_BYTES - 1]
                    self._memory[start : start + 1 + len(encoded)] = bytes([_RAISED]) + encoded
                    self.header[_NOTICED] = 1
        self.show_warnings(urgent)

    def show_warnings(self, urgent: bool = False) -> None:
        if (self._quiet and not urgent) or not self.header[_NOTICED]:
            return
        texts = []
        with self.locked():
            self.header[_NOTICED] = 0
            for kind in Notice:
                start = _NOTICES_AT + kind * _NOTICE_BYTES
                if self._memory[start] == _RAISED:
                    self._memory[start] = _SHOWN
                    texts.append(self._memory[start + 1 : start + _NOTICE_BYTES].rstrip(b"\0"))
        for text in texts:
            log.warning("%s", text.decode(errors="replace"))
