"""The threads that wait on the source. They come with the work and go when idle."""

import _thread
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from ssdcache._base import limits
from ssdcache._fetch.throttle import Throttle

_MOST_THREADS = 128  # more lose time over the GIL
_IDLE_SECONDS = 2.0
_IDLE_SECONDS_IF_SCARCE = 0.02
_FEW_TASKS = 4096  # below this many, idle threads could add up to the job's limit
_STACK = 8 << 20

_RENEW_EVERY, _RENEW_EVERY_IF_SHUT_OUT = 0.05, 0.005  # seconds; a lease costs a lock and a write

Task = tuple[Callable[..., Any], tuple[Any, ...], "SimpleQueue[Any]"]


class Pool:
    def __init__(self, throttle: Throttle) -> None:
        self._throttle = throttle
        self._most_threads = max(1, min(_MOST_THREADS, limits.address_space() // _STACK))
        self._idle = _IDLE_SECONDS if limits.tasks() >= _FEW_TASKS else _IDLE_SECONDS_IF_SCARCE
        self._tasks: deque[Task] = deque()
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._mutex = threading.Lock()
        self._awake = self._parked = self._busy = 0
        self._renew_at, self._is_rationed = 0.0, False
        self.width = 0  #: how many requests the throttle allows now

    def submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], to: "SimpleQueue[Any]"
    ) -> None:
        """Queue a call, which must not raise, and whose result goes to `to`. Call `adjust` next."""
        self._tasks.append((function, arguments, to))

    def adjust(self, settle: bool = False) -> None:
        """Keep the lease alive and as many threads at work as it allows."""
        with self._mutex:
            queued = len(self._tasks)
            wanted = min(queued + self._busy, self._most_threads)
            due = (wanted or self.width) and (settle or time.monotonic() > self._renew_at)
            if due or (wanted > self.width and not self._is_rationed):
                self.width = min(self.width, wanted)
                self.width = self._throttle.renew(wanted, self._awake if queued else self._busy)
                self._is_rationed = self.width < wanted
                pause = _RENEW_EVERY if self.width or not wanted else _RENEW_EVERY_IF_SHUT_OUT
                self._renew_at = time.monotonic() + pause
            for _ in range(min(self.width - self._awake, queued)):
                if self._parked:
                    self._parked -= 1
                    self._calls.put(None)
                elif not self._start():
                    break
                self._awake += 1

    def _start(self) -> bool:
        try:
            # Not threading.Thread, whose start() waits for the new thread to get the GIL.
            _thread.start_new_thread(self._work, ())
        except RuntimeError:  # the process is at its limit; the threads that it has will do
            if not self._awake:
                self._run_one()
            return False
        return True

    def _work(self) -> None:
        core = None
        while True:
            while self._awake <= self.width:
                if core != self._throttle.core:
                    _settle_on(core := self._throttle.core)
                if not self._run_one():
                    break
            with self._mutex:
                self._awake -= 1
                self._parked += 1
            if not self._is_called():
                return

    def _run_one(self) -> bool:
        try:
            function, arguments, results = self._tasks.popleft()
        except IndexError:
            return False
        self._busy += 1
        result = function(*arguments)
        self._busy -= 1
        results.put(result)
        return True

    def _is_called(self) -> bool:
        while True:
            try:
                self._calls.get(timeout=self._idle)
                return True
            except Empty:
                with self._mutex:
                    if self._parked:  # otherwise a call is on its way to us
                        self._parked -= 1
                        return False


def _settle_on(core: int) -> None:
    """Keep the calling thread on one core, and from preempting others when it wakes.

    Only one of these threads runs Python at a time anyway. Passing the GIL between cores costs a
    wake-up and two switches at every system call, which is more than the work on a small file.
    """
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {core})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
