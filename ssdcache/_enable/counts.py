"""The figures for a node's last line."""

import numpy as np
from numpy.typing import NDArray

from ssdcache._cache import Cache, handle_of
from ssdcache._run.counters import BYTES_MISSED, BYTES_READ, SOURCE_WAIT


class Counts:
    """What a cache counts from now on, though it may be closed and so begin another run at zero."""

    def __init__(self, cache: Cache) -> None:
        self._handle = handle_of(cache)
        self._runtime = self._handle.latest
        self._earlier = -self._of_the_run()

    def so_far(self) -> list[int]:
        """Return the bytes that were read, those of them that were missed, and the wait in ns."""
        if (latest := self._handle.latest).run.id != self._runtime.run.id:
            self._earlier += self._of_the_run()
            self._runtime = latest
        return list(map(int, self._earlier + self._of_the_run()))

    def _of_the_run(self) -> NDArray[np.int64]:
        total = self._runtime.counters.total
        return np.array([total(one) for one in (BYTES_READ, BYTES_MISSED, SOURCE_WAIT)])
