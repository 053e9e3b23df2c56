"""The figures for a node's last line."""

import numpy as np
from numpy.typing import NDArray

from ssdcache._cache import Cache, handle_of

_KEYS = ("hits", "misses", "source_wait_s")


class Counts:
    """What a cache counts from now on, though it may be closed and so begin another run at zero."""

    def __init__(self, cache: Cache) -> None:
        self._handle = handle_of(cache)
        self._runtime = self._handle.latest
        self._earlier = -self._of_the_run()

    def so_far(self) -> list[float]:
        if (latest := self._handle.latest).run.id != self._runtime.run.id:
            self._earlier += self._of_the_run()
            self._runtime = latest
        return list(self._earlier + self._of_the_run())

    def _of_the_run(self) -> NDArray[np.float64]:
        stats = self._runtime.stats()
        return np.array([stats[key] for key in _KEYS], float)
