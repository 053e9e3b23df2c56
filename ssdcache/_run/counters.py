"""A run's counters. Each process adds to a row of its own, so none needs a lock."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssdcache._base.shares import Shares
from ssdcache._run.memory import RunMemory, offset_of

COUNTERS = (
    *("hits", "misses", "bytes_read", "fetches", "bytes_fetched", "checks"),
    *("retries", "repairs", "unchecked", "replaced", "source_wait", "ssd_wait"),
    *("peer_hits", "bytes_from_peers"),
)
(HITS, MISSES, BYTES_READ, FETCHES, BYTES_FETCHED, CHECKS) = range(6)
(RETRIES, REPAIRS, UNCHECKED, REPLACED, SOURCE_WAIT, SSD_WAIT) = range(6, 12)
PEER_HITS, BYTES_FROM_PEERS = range(12, 14)
BYTES_MISSED = len(COUNTERS)  #: of those read, the ones that were fetched for that read
MISSED_FROM_PEERS = BYTES_MISSED + 1  #: of those, the ones that came from other nodes
SENT_TO_PEERS, FETCHED_FOR_PEERS = BYTES_MISSED + 2, BYTES_MISSED + 3  #: by a node server, in bytes
_HISTOGRAM = BYTES_MISSED + 4
_BINS, _BINS_PER_DOUBLING, _FASTEST = 100, 4, 1e-5  # a latency histogram follows the counters
_BIN_STARTS = _FASTEST * 2 ** (np.arange(1, _BINS) / _BINS_PER_DOUBLING)  # from the second on
_ROWS, _ROW = 256, _HISTOGRAM + _BINS
_SHARED_ROW = _ROWS - 1  # the C hook of every process adds to it, atomically


def shared_offset(counter: int) -> int:
    """Return where in a run's memory the C hook keeps a counter."""
    return offset_of("counters") + 8 * (_SHARED_ROW * _ROW + counter)


@dataclass(slots=True)
class Tally:
    """What some reads came to. `size` and the next two are in bytes, and waits in nanoseconds."""

    samples: int = 0
    size: int = 0
    missed: int = 0
    from_peers: int = 0
    source_wait: int = 0
    ssd_wait: int = 0


class _ThreadWaits(threading.local):
    waited = 0  #: the nanoseconds for which it has had requests to wait for


class Counters:
    def __init__(self, memory: RunMemory) -> None:
        words = memory.regions["counters"].cast("q")
        self._rows = np.frombuffer(words, np.int64, _ROWS * _ROW).reshape(_ROWS, _ROW)
        self._waits_until = words[_ROWS * _ROW :]  # by counter: when the latest wait ended
        start = _ROW * memory.take_number(_SHARED_ROW)  # it adds to what an ended process left
        self.row = words[start : start + _ROW]
        self._histogram = self._rows[start // _ROW, _HISTOGRAM:]
        self.this_thread = _ThreadWaits()

    def add_reads(
        self, reads: int, misses: int, size: int, missed_size: int, from_peers: int = 0
    ) -> None:
        row = self.row
        row[HITS] += reads - misses
        row[MISSES] += misses
        row[BYTES_READ] += size
        row[BYTES_MISSED] += missed_size
        row[MISSED_FROM_PEERS] += from_peers

    def add_fetches(self, seconds: Sequence[float], size: int, checks: int = 0) -> None:
        """Count replies, of which some were only `checks`."""
        row = self.row
        row[CHECKS] += checks
        row[FETCHES] += len(seconds) - checks
        row[BYTES_FETCHED] += size
        numbers = _BIN_STARTS.searchsorted(seconds, "right")
        self._histogram += np.bincount(numbers, minlength=_BINS)

    def add_wait(self, counter: int, nanoseconds: int) -> int:
        """Count a wait that ends now, less what overlaps other readers' waits; return that."""
        now = time.monotonic_ns()
        nanoseconds = max(0, min(nanoseconds, now - self._waits_until[counter]))
        self._waits_until[counter] = now
        self.row[counter] += nanoseconds
        return nanoseconds

    def total(self, counter: int) -> int:
        return int(self._rows[:, counter].sum())

    def shares(self) -> Shares:
        return Shares(*map(self.total, (BYTES_READ, BYTES_MISSED, MISSED_FROM_PEERS)))

    def stats(self) -> dict[str, float]:
        totals = self._rows.sum(0)
        stats: dict[str, float] = dict(zip(COUNTERS, totals.tolist()))
        for wait in ("source_wait", "ssd_wait"):
            stats[f"{wait}_s"] = stats.pop(wait) / 1e9
        stats["hit_rate"] = stats["hits"] / max(1, stats["hits"] + stats["misses"])
        below = totals[_HISTOGRAM:].cumsum()
        for percent in (50, 90, 99):
            middle = int(np.searchsorted(below, below[-1] * percent / 100)) + 0.5
            seconds = _FASTEST * 2 ** (middle / _BINS_PER_DOUBLING) if below[-1] else 0
            stats[f"source_latency_p{percent}_ms"] = round(1000.0 * seconds, 3)
        return stats
