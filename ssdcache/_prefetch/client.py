"""Telling the helper what will be needed, and starting it if there is none.

The helper listens on an abstract Unix socket named after the run. Binding that name elects the
process that hands the run to a helper, and the name goes when the helper or the run does. Messages
are only hints: a reader gets its bytes whether or not they arrive.
"""

import contextlib
import errno
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

from ssdcache._base.launcher import ranks_or_alone, spare_cores
from ssdcache._base.notices import Notice, Warn
from ssdcache._base.processes import JOB_SIGNALS, is_alive
from ssdcache._base.spawn import own_user_at, starting
from ssdcache._prefetch.process import Briefing, hand_over
from ssdcache._run.state import Run, RunState

_MOST_UNSENT = 65536
_MOST_LANES, _CORES_FOR_A_LANE = 4, 4
# Seconds between attempts to reach the helper. They double, unless it had run for a good while.
_FIRST_PAUSE, _PAUSE_TO_WARN_OF, _LONGEST_PAUSE, _GOOD_WHILE = 0.01, 1.0, 30.0, 10.0
_TIME_TO_END = 2.0  # before the helper of a run that has ended is killed


# A pickled Samples or Plan, or b""; then an Announcement, a Progress or a step of the plan.
Message = tuple[bytes, Any]


class HelperClient:
    def __init__(self, run: Run, state: RunState, memory: int, warn: Warn) -> None:
        """`memory` is this process's descriptor of the run's memory."""
        self._run, self._state, self._memory, self._warn = run, state, memory, warn
        self._address = f"\0ssdcache-{run.id:x}"
        self._unsent: deque[Message] = deque(maxlen=_MOST_UNSENT)
        self._ready = threading.Event()
        self._mutex = threading.Lock()
        self._sender: threading.Thread | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self) -> None:
        """Have the helper start now, for a reader that is sure to need it."""
        self.send((b"", []))

    def send(self, message: Message) -> None:
        """Return at once, even if the helper is starting or stuck."""
        self._state.reads_by_home()  # which tells the helper, if this process knows
        self._unsent.append(message)
        self._ready.set()
        if self._sender is None:
            with self._mutex:
                if self._sender is None:
                    sender = threading.Thread(None, self._deliver, "ssdcache-client", daemon=True)
                    with contextlib.suppress(RuntimeError):  # out of threads, for now
                        sender.start()
                        self._sender = sender

    def close(self) -> None:
        """Stop sending. Once the run has ended, also wait until the helper has left it."""
        self._closed = True
        self._ready.set()
        if self._sender:
            self._sender.join(0.5)
        state = self._state
        if state.closed and (helper := state.helper) and self._is_listening():
            deadline = time.monotonic() + _TIME_TO_END
            while state.helper and is_alive(helper) and time.monotonic() < deadline:
                time.sleep(0.002)
            if state.helper and self._is_listening():  # its other runs will start another
                with contextlib.suppress(ProcessLookupError):
                    os.kill(helper, signal.SIGKILL)
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1 if state.helper else 0)

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as trial:
            trial.setblocking(False)
            return trial.connect_ex(self._address) != errno.ECONNREFUSED

    def _deliver(self) -> None:
        # The helper inherits this: signals are for the trainer, whose end is the helper's. Its own
        # session would make it another job to the throttle, and to the kernel's scheduler.
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        pause = _FIRST_PAUSE
        while not self._closed:
            began = time.monotonic()
            try:
                with self._connect() as connection:
                    while (self._unsent or self._ready.wait()) and not self._closed:
                        self._ready.clear()
                        while self._unsent:
                            connection.send(self._unsent[0])  # kept for the next helper if it fails
                            self._unsent.popleft()
            except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
                had_worked = time.monotonic() - began > _GOOD_WHILE
                pause = _FIRST_PAUSE if had_worked else min(2 * pause, _LONGEST_PAUSE)
                if pause > _PAUSE_TO_WARN_OF:
                    self._warn(
                        Notice.HELPER,
                        f"The process that fetches ahead keeps failing ({error}). "
                        "Samples are being fetched only when they are needed.",
                    )
                time.sleep(pause)

    def _connect(self) -> Connection:
        if self._state.closed:
            self._closed = True
            raise ConnectionAbortedError
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(self._address):
                self._start_helper()
                client.connect(self._address)
            own_user_at(client)  # since messages are pickles
            client.setblocking(True)
            return Connection(client.detach())

    def _start_helper(self) -> None:
        run = self._run if is_alive(self._run.trainer) else self._run._replace(trainer=os.getpid())
        lanes = max(1, min(spare_cores() // _CORES_FOR_A_LANE, _MOST_LANES))
        own = ranks_or_alone()
        nodes = max(1, own.world_size // own.local_size)
        with starting, socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._address)
            except OSError:  # another process is starting it
                return
            listener.listen(1024)
            if self._child:
                self._child.poll()
            self._child = hand_over(Briefing(run, nodes), listener, self._memory, lanes)
            self._state.helper = self._child.pid
