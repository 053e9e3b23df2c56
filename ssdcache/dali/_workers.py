"""DALI's workers live exactly as long as their trainer, as a native reader's thread does."""

import contextlib
import functools
import gc
import multiprocessing.connection
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ssdcache._base.processes import JOB_SIGNALS, exit_with

_forking_for = 0


@contextlib.contextmanager
def tied_to_trainer(start_method: str) -> Iterator[None]:
    """Make the workers that start inside ignore the trainer's signals, and end when it does."""
    from nvidia.dali._multiproc import pool

    global _forking_for
    if start_method != "fork":
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks signals
    observer = pool.Observer

    def observe(context: Any, processes: list[Any], task_queues: list[Any], results: Any) -> Any:
        for process in processes:  # DALI would send SIGTERM, and wait for ever
            process.terminate = functools.partial(os.kill, process.pid, signal.SIGKILL)
        for queue in task_queues:
            queue.lock = _UnlessDead(queue.lock, processes)
            waking = queue.cv_not_empty
            waking._woken_count = _UnlessDead(waking._woken_count, processes)
        return observer(context, processes, task_queues, results)

    # A mask is inherited, also by a spawned worker, so it holds from the first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    _forking_for, pool.Observer = os.getpid() if start_method == "fork" else 0, observe
    try:
        yield
    finally:
        _forking_for, pool.Observer = 0, observer
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _UnlessDead:
    """A semaphore that the trainer stops waiting for once a worker has died.

    Handing out a task wakes a sleeping worker and waits for it to confirm. One that was killed in
    its sleep, as for want of memory, never does, and the rank would hang instead of failing.
    """

    def __init__(self, semaphore: Any, workers: list[Any]) -> None:
        self._semaphore, self._workers = semaphore, workers

    def acquire(self, block: bool = True) -> bool:
        while not self._semaphore.acquire(block, 0.5):
            sentinels = [worker.sentinel for worker in self._workers]
            if not block or multiprocessing.connection.wait(sentinels, 0):
                return False
        return True

    def __enter__(self) -> None:
        if not self.acquire():
            raise RuntimeError("One of DALI's workers has died. Look for a lack of memory.")

    def __exit__(self, *_: object) -> None:
        self._semaphore.release()


def close_before_exit(pipeline: Any, pool: Any) -> None:
    """Stop the workers before multiprocessing waits for them.

    DALI leaves that to `weakref.finalize`, whose exit hook runs too late if anything used it before
    multiprocessing was imported, and never if the trainer is itself a multiprocessing child.
    """
    multiprocessing.util.Finalize(pipeline, pool.close, exitpriority=0)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold back one Ctrl-C until a step is whole, as waiting in DALI's C++ code does.

    In the middle of a step, one reader may have given its batch and its partner not. A second
    Ctrl-C goes through, so that a source that hangs cannot trap the user.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []

    def hold(number: int, frame: Any) -> None:
        held.append(frame)
        if len(held) > 1:
            held.clear()
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())


def _after_fork() -> None:
    """Make even a worker that never gets a batch end with its trainer."""
    global _forking_for
    if _forking_for:
        gc.freeze()  # Collecting a pipeline that the trainer dropped would wait for its threads.
        exit_with(_forking_for)
        _forking_for = 0


os.register_at_fork(after_in_child=_after_fork)
