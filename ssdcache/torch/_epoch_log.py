"""A torch loader's epochs, for the log, `status` and `report`."""

import time

from ssdcache._base.shares import Shares
from ssdcache._run.epochs import Epoch
from ssdcache._runtime import Runtime, trainers


class EpochLog:
    """Credits an epoch with what each open cache counted while it lasted."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._before = {runtime: _totals(runtime) for runtime in trainers()}

    def has_reads(self) -> bool:
        return any(
            runtime.stats()[name] > self._before.get(runtime, {}).get(name, 0)
            for runtime in trainers()
            for name in ("hits", "misses")
        )

    def finish(self, number: int, samples: int | None = None) -> None:
        """A sample is a file, unless `samples` counts them."""
        seconds = time.monotonic() - self._began
        for runtime, before in self._before.items():
            totals = _totals(runtime)
            change = {name: value - before[name] for name, value in totals.items()}
            count = int(change["hits"] + change["misses"])
            if samples is not None and totals["bytes_read"]:
                count = samples
            if count and runtime.monitor:
                name = ", ".join(runtime.monitor.datasets) or "the data"
                waits = change["source_wait_s"], change["ssd_wait_s"]
                shares = Shares(*(int(change[field]) for field in Shares._fields))
                runtime.monitor.tick(Epoch.of(name, number, count, shares, seconds, *waits))
        self._before = {}


def _totals(runtime: Runtime) -> dict[str, float]:
    return runtime.stats() | runtime.counters.shares()._asdict()
