"""Never wait in silence."""

import contextlib
import functools
import importlib
import logging
import time
from collections.abc import Callable
from typing import Any

from ssdcache._base.launcher import ranks_or_alone
from ssdcache._base.settings import Settings

log = logging.getLogger("ssdcache")

# Seconds. After more than this between checks, it was the waiter that was stopped or held up,
# which says nothing about what it waits for.
LONGEST_GAP = 0.5


class Stall:
    """Times one wait. The waiter calls `check` often, and `progress` when it gets on."""

    def __init__(self, settings: Settings, awaited: Callable[[], str]) -> None:
        self._settings = settings
        self._awaited = awaited
        self.progress()

    def progress(self) -> None:
        self.seconds, self._checked = 0.0, time.monotonic()
        self._next_warning = self._settings.stall_warning

    def check(self) -> None:
        now = time.monotonic()
        self.seconds = waited = self.seconds + min(now - self._checked, LONGEST_GAP)
        self._checked = now
        if 0 < self._settings.stall_timeout <= waited:
            raise TimeoutError(f"{self._message()}; SSDCACHE_STALL_TIMEOUT allows no more.")
        if 0 < self._next_warning <= waited:
            self._next_warning = 2 * waited
            log.warning("%s.", self._message())

    def _message(self) -> str:
        rank, waited = ranks_or_alone().rank, f"{self.seconds:.1f} s"
        return f"ssdcache stall: rank {rank} has waited {waited} for {self._awaited()}"


@functools.cache
def _nvtx() -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module("nvtx")


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """Mark a wait on Nsight's timeline, where nvtx is installed."""
    return _nvtx().annotate(name, domain="ssdcache") if _nvtx() else contextlib.nullcontext()
