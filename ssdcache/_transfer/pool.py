"""The threads that wait on the source. They come with the work and go when idle.

Python's threads run any call. The C extension has its own, the crew, for files on a mount.
The two share one width.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from ssdcache import _native
from ssdcache._base import limits, threads
from ssdcache._transfer.limit import Limit, Sample
from ssdcache._transfer.throttle import Throttle

_MOST_THREADS = 128  # in Python; more lose time over the GIL
_IDLE_SECONDS = 2.0
_IDLE_SECONDS_IF_SCARCE = 0.02
_FEW_TASKS = 4096  # below this many, idle threads could add up to the job's limit
_STACK = 8 << 20

_RENEW_EVERY, _RENEW_EVERY_IF_SHUT_OUT = 0.05, 0.005  # seconds; a lease costs a lock and a write

Deliver = Callable[[Any], None]
Task = tuple[Callable[..., Any], tuple[Any, ...], Deliver]


class Pool:
    def __init__(self, throttle: Throttle) -> None:
        self._throttle, self._limit = throttle, Limit(throttle.ceiling)
        self._most_stacks = max(1, limits.address_space() // _STACK)
        self._idle = _IDLE_SECONDS if limits.tasks() >= _FEW_TASKS else _IDLE_SECONDS_IF_SCARCE
        self._tasks: deque[Task] = deque()
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._mutex = threading.Lock()
        self._awake = self._parked = self._busy = self._python_width = 0
        self._renew_at, self._is_rationed = 0.0, False
        self.width = 0  #: how many requests the limit and the throttle allow now
        self.crew = _native.loops.Crew(self._idle) if _native.IS_USED else None

    def submit(self, function: Callable[..., Any], arguments: tuple[Any, ...], to: Deliver) -> None:
        """Queue a call, which must not raise, and whose result goes to `to`. Call `adjust` next."""
        self._tasks.append((function, arguments, to))

    def learn(self, samples: Iterable[Sample]) -> None:
        with self._mutex:
            self._limit.learn(samples, time.time())

    def adjust(self, settle: bool = False) -> None:
        """Keep the lease alive and as many threads at work as it allows."""
        with self._mutex:
            queued = len(self._tasks)
            for_crew, in_crew = self.crew.load() if self.crew else (0, 0)
            for_python = min(queued + self._busy, _MOST_THREADS)
            wanted = min(for_python + for_crew + in_crew, self._most_stacks)
            if (allowed := self._limit.allow(wanted, time.time())) < wanted:
                wanted, self.width = allowed, min(self.width, allowed)
            self._lease(wanted, in_crew + (self._awake if queued else self._busy), settle)
            share = -(-self.width * for_python // max(1, for_python + for_crew + in_crew))
            self._python_width = min(max(share, self.width - for_crew), self.width - in_crew)
            self._wake(min(self._python_width, _MOST_THREADS) - self._awake, queued)
            if self.crew:
                self.crew.set_width(max(0, self.width - max(share, self._awake)))

    def _lease(self, wanted: int, open_now: int, settle: bool) -> None:
        due = (wanted or self.width) and (settle or time.monotonic() > self._renew_at)
        if due or (wanted > self.width and not self._is_rationed):
            self.width = min(self.width, wanted)
            self.width = self._throttle.renew(wanted, open_now)
            self._is_rationed = self.width < wanted
            pause = _RENEW_EVERY if self.width or not wanted else _RENEW_EVERY_IF_SHUT_OUT
            self._renew_at = time.monotonic() + pause

    def _wake(self, room: int, queued: int) -> None:
        for _ in range(min(room, queued)):
            if self._parked:
                self._parked -= 1
                self._calls.put(None)
            elif not self._start():
                break
            self._awake += 1

    def _start(self) -> bool:
        try:
            threads.start(self._work)
        except RuntimeError:  # the process is at its limit; the threads that it has will do
            if not self._awake:
                self._run_one()
            return False
        return True

    def _work(self) -> None:
        core = None
        while True:
            while self._awake <= self._python_width:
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
            function, arguments, deliver = self._tasks.popleft()
        except IndexError:
            return False
        self._busy += 1
        result = function(*arguments)
        self._busy -= 1
        deliver(result)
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
