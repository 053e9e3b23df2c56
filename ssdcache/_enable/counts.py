"""The figures for a node's last line."""

import numpy as np
from numpy.typing import NDArray

from ssdcache._cache import Cache, handle_of
from ssdcache._run.counters import BYTES_MISSED, BYTES_READ, MISSED_FROM_PEERS, SOURCE_WAIT


class Counts:
    """What a cache counts from now on, though it may be closed and so begin another run at zero."""

    def __init__(self, cache: Cache) -> None:
        self._handle = handle_of(cache)
        self._runtime = self._handle.latest
        self._earlier = -self._of_the_run()

    def so_far(self) -> list[int]:
        """Return the bytes that were read and missed, the wait in ns, and the bytes from peers."""
        if (latest := self._handle.latest).run.id != self._runtime.run.id:
            self._earlier += self._of_the_run()
            self._runtime = latest
        return list(map(int, self._earlier + self._of_the_run()))

    def why_alone(self) -> str | None:
        """Return None on a node that is not meant to share, and "" on one that does."""
        peers = self._runtime.peers
        return peers.client.why_alone if peers else None

    def _of_the_run(self) -> NDArray[np.int64]:
        total = self._runtime.counters.total
        return np.array(
            [total(one) for one in (BYTES_READ, BYTES_MISSED, SOURCE_WAIT, MISSED_FROM_PEERS)]
        )
