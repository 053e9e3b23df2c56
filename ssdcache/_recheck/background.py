"""A pass's check in a thread, so that its round trips pass while a loader forks its workers."""

import mmap
import os
import threading
import time
from collections.abc import Callable

from ssdcache._base.stall import profiled
from ssdcache._recheck.questions import OnWaiting
from ssdcache._run.counters import SOURCE_WAIT, Counters

_POLL = 0.004  # seconds


class BackgroundCheck:
    """Nothing of the pass may be read before `wait` has returned, here or in a forked child."""

    def __init__(self, check: Callable[[OnWaiting], None], counters: Counters) -> None:
        """Return once the check only waits. Until then, a fork would keep the GIL from it."""
        self._counters, self._pid = counters, os.getpid()
        self._errors: list[BaseException] = []
        self._is_waiting, self._is_over = threading.Event(), threading.Event()
        self._tells_children = mmap.mmap(-1, 1)
        try:
            threading.Thread(
                target=self._run, args=[check], name="ssdcache-check", daemon=True
            ).start()
        except RuntimeError:  # the process is at its limit of threads
            self._run(check)
        self._is_waiting.wait()

    def wait(self) -> None:
        """Raise the check's error, if this is the process that began it."""
        if os.getpid() != self._pid:
            while not self._tells_children[0] and os.getppid() == self._pid:
                time.sleep(_POLL)
            return
        if not self._is_over.is_set():
            began = time.monotonic_ns()
            with profiled("wait for the source"):
                self._is_over.wait()
            self._counters.add_wait(SOURCE_WAIT, time.monotonic_ns() - began)
        if self._errors:
            raise self._errors.pop()  # in a cycle, it would keep the workers alive

    def _run(self, check: Callable[[OnWaiting], None]) -> None:
        try:
            check(self._is_waiting.set)
        except BaseException as error:
            self._errors.append(error)
        self._tells_children[0] = 1
        self._is_over.set()
        self._is_waiting.set()
