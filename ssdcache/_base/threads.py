"""Starting a thread at once. `threading.Thread.start` would wait until it has had the GIL.

CPython can crash if it exits before a new thread has had its first turn, so the exit waits instead.
"""

import _thread
import atexit
import os
import time
from collections.abc import Callable
from typing import Any

_LONGEST_WAIT, _POLL = 10.0, 0.001  # seconds

_awaited: set[object] = set()
os.register_at_fork(after_in_child=_awaited.clear)


def start(function: Callable[..., Any], *arguments: Any, to_its_end: bool = False) -> None:
    """With `to_its_end`, the exit waits for the whole call. RuntimeError means no more threads."""

    def run() -> None:
        if not to_its_end:
            _awaited.discard(token)
        try:
            function(*arguments)
        finally:
            _awaited.discard(token)

    _awaited.add(token := object())
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        _awaited.discard(token)
        raise


@atexit.register
def _wait() -> None:
    give_up = time.monotonic() + _LONGEST_WAIT
    while _awaited and time.monotonic() < give_up:
        time.sleep(_POLL)
