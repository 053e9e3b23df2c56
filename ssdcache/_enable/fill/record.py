"""What `status` and `report` show of a job that has opened no cache, as one without a loader."""

from ssdcache._enable.board import PEER_BYTES, READ_BYTES, SOURCE_BYTES, WAITED
from ssdcache._enable.job import Job, JobPlan
from ssdcache._run.counters import (
    BYTES_FETCHED,
    BYTES_FROM_PEERS,
    BYTES_MISSED,
    BYTES_READ,
    MISSED_FROM_PEERS,
    SOURCE_WAIT,
    Counters,
)
from ssdcache._run.epochs import OpenEpochs
from ssdcache._run.memory import RunMemory
from ssdcache._run.monitor import Monitor
from ssdcache._run.notices import Notices
from ssdcache._store.store import Store

_COUNTERS = {
    BYTES_READ: READ_BYTES,
    BYTES_FROM_PEERS: PEER_BYTES,
    MISSED_FROM_PEERS: PEER_BYTES,
    BYTES_MISSED: SOURCE_BYTES,
    SOURCE_WAIT: WAITED,
}


class Record:
    def __init__(self, job: Job, plan: JobPlan, store: Store, words: "memoryview[int]") -> None:
        self._job, self._plan, self._store, self._words = job, plan, store, words
        self._counters = Counters(memory := RunMemory.create(0))
        self._watched = self._counters, Notices(memory, False), OpenEpochs(memory)
        self._monitor: Monitor | None = None
        self._is_needless = False

    def update(self) -> None:
        for counter, word in _COUNTERS.items():
            self._counters.row[counter] = self._words[word]
        self._counters.row[BYTES_FETCHED] = self._words[SOURCE_BYTES] - self._words[PEER_BYTES]
        if not (self._monitor or self._is_needless) and self._words[READ_BYTES]:
            self._is_needless = bool(self._job.all("cache-"))
            if not self._is_needless:
                self._monitor = Monitor(self._store, *self._watched, self._plan.began)
                self._monitor.datasets += self._plan.roots

    def close(self) -> None:
        if self._monitor:
            self.update()
            self._monitor.close()
