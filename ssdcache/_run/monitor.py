"""The trainer's thread that logs for the run, and keeps its record for `status` and `report`.

The record is JSON with `pid`, `job`, `rank`, `started`, `datasets`, `stats`, `epochs` (the fields
of each `Epoch`) and `timeline`. A node server's also has `for_peers`. A point of the timeline has
seconds, hits, misses, the waits for the source and the SSD, and the bytes that were read, missed,
and missed from other nodes. Version 0.1 lacks an epoch's last number and a point's last three.
"""

import logging
import os
import threading
import time
from typing import Any

from ssdcache._base.launcher import job_name, ranks_or_alone
from ssdcache._run.counters import FETCHED_FOR_PEERS, SENT_TO_PEERS, Counters
from ssdcache._run.epochs import Epoch, OpenEpochs, describe
from ssdcache._run.notices import Notices
from ssdcache._store.store import Store

log = logging.getLogger("ssdcache")

_TICK = 0.5
_MOST_POINTS = 160  # when the timeline is full, every other point goes
_EPOCHS_KEPT = 12
_DATASETS_KEPT = 8
_SAVE_EVERY = 5.0  # seconds, even if nothing has changed
_WAIT_FOR_RANKS, _WAIT_FOR_RANKS_AT_THE_END = 5.0, 1.0
_RANKS_START_WITHIN = 600.0  # seconds; an earlier record of the same job is of an earlier step


class Monitor:
    def __init__(
        self,
        store: Store,
        counters: Counters,
        notices: Notices,
        epochs: OpenEpochs,
        started: int,
        is_node_server: bool = False,
    ) -> None:
        self._is_node_server = is_node_server
        self._store, self._counters, self._notices = store, counters, notices
        self._open_epochs, self._started = epochs, started / 1e9
        self.datasets: list[str] = []
        self.readers: dict[int, str] = {}
        self._epochs: list[Epoch] = []
        self._unlogged: list[tuple[float, Epoch]] = []
        self._timeline: list[list[float]] = [[0] * 8]
        self._spacing = _TICK / 2
        self._saved: object = None
        self._mutex = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ssdcache-monitor", daemon=True)
        self.tick()
        self._thread.start()

    def add_dataset(self, root: str) -> None:
        if root not in self.datasets:
            self.datasets.append(root)

    def tick(self, *ended: Epoch, last: bool = False) -> None:
        with self._mutex:
            self._notices.show()
            new = [*ended, *self._open_epochs.finished(self.readers)]
            self._epochs = (self._epochs + new)[-_EPOCHS_KEPT:]
            self._save(changed=bool(new) or last)
            if new and ranks_or_alone().local_rank == 0:
                self._unlogged += [(time.monotonic(), epoch) for epoch in new]
            self._log_epochs(last)

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(2)
        self.tick(last=True)

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK):
            self._store.refresh()
            self.tick()

    def _save(self, changed: bool) -> None:
        stats, started = self._counters.stats(), self._started
        elapsed = time.time() - started
        waited = stats["source_wait_s"], stats["ssd_wait_s"]
        point = [round(x, 2) for x in (elapsed, stats["hits"], stats["misses"], *waited)]
        point += self._counters.shares()
        if elapsed >= self._timeline[-1][0] + self._spacing:
            self._timeline.append(point)
        if len(self._timeline) > _MOST_POINTS:
            self._timeline = self._timeline[::2]
            self._spacing = elapsed / len(self._timeline)
        sent, fetched = map(self._counters.total, (SENT_TO_PEERS, FETCHED_FOR_PEERS))
        state = (stats, sent, len(self.datasets), elapsed // _SAVE_EVERY)
        if (changed or state != self._saved) and self._store.space.has_room_for_notes():
            self._saved = state
            rank = ranks_or_alone().rank
            record: dict[str, Any] = {"pid": os.getpid(), "job": job_name(), "rank": rank}
            record |= {"started": started, "datasets": self.datasets[:_DATASETS_KEPT]}
            record |= {"stats": stats, "epochs": self._epochs, "timeline": [*self._timeline, point]}
            if self._is_node_server:
                record["for_peers"] = {"bytes_sent": sent, "bytes_fetched": fetched}
            self._store.runs.save(record)

    def _log_epochs(self, last: bool) -> None:
        """Log each epoch once the node's other ranks have saved theirs, or have had time to."""
        while self._unlogged:
            since, epoch = self._unlogged[0]
            node = [epoch, *self._of_other_ranks(epoch)]
            patience = _WAIT_FOR_RANKS_AT_THE_END if last else _WAIT_FOR_RANKS
            if len(node) >= ranks_or_alone().local_size or time.monotonic() > since + patience:
                log.info("%s", describe(node, self._store.settings))
                del self._unlogged[0]
            elif last:
                time.sleep(_TICK / 10)
            else:
                return

    def _of_other_ranks(self, epoch: Epoch) -> list[Epoch]:
        own, earliest = ranks_or_alone(), self._started - _RANKS_START_WITHIN
        by_rank = {
            record["rank"]: Epoch(*theirs)
            for record in (self._store.runs.records() if own.local_size > 1 else ())
            if record["job"] == job_name() and record["rank"] != own.rank
            for theirs in record["epochs"]
            if tuple(theirs[:2]) == epoch[:2] and record["started"] > earliest
        }
        return list(by_rank.values())
