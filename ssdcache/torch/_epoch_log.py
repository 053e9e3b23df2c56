"""A torch loader's epochs, for the log, `status` and `report`."""

import time

from ssdcache._run.epochs import Epoch
from ssdcache._runtime import trainers


class EpochLog:
    """Credits an epoch with what each open cache counted while it lasted."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._before = {runtime: runtime.stats() for runtime in trainers()}

    def has_reads(self) -> bool:
        return any(
            runtime.stats()[name] > self._before.get(runtime, {}).get(name, 0)
            for runtime in trainers()
            for name in ("hits", "misses")
        )

    def finish(self, number: int) -> None:
        seconds = time.monotonic() - self._began
        for runtime, before in self._before.items():
            change = {name: value - before[name] for name, value in runtime.stats().items()}
            hits, samples = int(change["hits"]), int(change["hits"] + change["misses"])
            if samples and runtime.monitor:
                name = ", ".join(runtime.monitor.datasets) or "the data"
                waits = change["source_wait_s"], change["ssd_wait_s"]
                runtime.monitor.tick(Epoch(name, number, samples, hits, seconds, *waits))
        self._before = {}
