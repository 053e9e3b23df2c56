"""What a node's job may read, which is all that the node serves."""

import os
import time

from ssdcache._base.location import as_folder
from ssdcache._store.runs import Runs

_LOOK_AGAIN = 0.2  # seconds


class Readable:
    """Under `run` or `enable` that is their roots, and those of the datasets that are in use.

    A program that uses `Cache` by itself names no roots, and may read whatever its user may.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs, self._looked_at = runs, 0.0
        self._roots: tuple[bytes, ...] = ()
        self._datasets: tuple[bytes, ...] = ()

    def widen(self, roots: list[bytes]) -> None:
        folders = [as_folder(os.path.realpath(root)) for root in roots] or [b""]
        self._roots = tuple({*self._roots, *folders})

    def includes(self, location: bytes) -> bool:
        if location.startswith(self._roots):
            return True
        if (now := time.monotonic()) > self._looked_at + _LOOK_AGAIN:
            self._looked_at = now
            self._datasets = tuple(
                one for run in self._runs.live() for one in self._runs.roots(run)
            )
        return location.startswith(self._datasets)
