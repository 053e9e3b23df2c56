"""Telling the helper how far a loader has come with the samples that it announced.

A loader announces samples through its dataset's `prefetch`, which may be the user's own. Whatever
that sends while a `Span` is entered belongs to the pass. The helper keeps such samples a bounded
way ahead of the loader, and drops them if the pass is abandoned. Any other prefetch is done whole.
"""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple

from ssdcache._base import threads

_REPORT_EVERY = 0.005  # seconds
_STEPS_ALWAYS_REPORTED = 64  # a loader draws the first ones for its workers in one burst

Send = Callable[[tuple[bytes, Any]], None]


class PassState(Enum):
    RUNNING = "it will draw more"
    FINISHED = "it has drawn its last batch"
    ABANDONED = "nothing more of it will be read"


class Progress(NamedTuple):
    """A message: a pass has drawn so many steps."""

    owner: int
    position: int
    state: PassState = PassState.RUNNING


class Announcement(NamedTuple):
    """A message: indices or paths, which are spread evenly over some steps of a pass."""

    wanted: Any
    at: int  #: in ns since 1970
    progress: Progress | None = None  #: None outside a pass
    first: float = 0
    stop: float = 0


class Pass:
    """One pass of a loader over its data."""

    _is_python_ending = staticmethod(sys.is_finalizing)  # by then, modules may have been emptied

    def __init__(self, position: int = 0) -> None:
        self.progress = Progress(secrets.randbits(60), position)
        self.listeners: set[Send] = set()
        self._pid, self._report_at = os.getpid(), 0.0

    def advance(self, steps: int = 1) -> None:
        """Say that batches are being handed to their readers."""
        self.progress = progress = Progress(self.progress.owner, self.progress.position + steps)
        if progress.position <= _STEPS_ALWAYS_REPORTED or time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + _REPORT_EVERY
            self._report()

    def end(self, is_finished: bool) -> None:
        """A finalizer may call this, in any process and while any lock is held."""
        if self._is_python_ending():
            return
        state = PassState.FINISHED if is_finished else PassState.ABANDONED
        self.progress = self.progress._replace(state=state)
        if self.listeners and os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # out of threads, or Python is exiting
                threads.start(self._report)

    def _report(self) -> None:
        for send in list(self.listeners):
            send((b"", self.progress))


class Span(NamedTuple):
    """Some steps of a pass.

    A loader calls `prefetch` inside one, so the helper knows when each file is due even through a
    method that the user wrote.
    """

    owner: Pass
    first: float
    stop: float

    def cut(self, start: int, stop: int, count: int) -> "Span":
        """Return the steps in which some of its `count` samples lie."""
        each = (self.stop - self.first) / count
        return Span(self.owner, self.first + start * each, self.first + min(stop, count) * each)


current_span: ContextVar[Span | None] = ContextVar("ssdcache_span", default=None)


@contextlib.contextmanager
def entered(span: Span | None) -> Iterator[None]:
    token = current_span.set(span)
    try:
        yield
    finally:
        current_span.reset(token)


def announce(send: Send, subject: bytes, wanted: Any) -> None:
    """Have samples fetched ahead. `subject` is their pickled Samples, or empty for paths."""
    if (span := current_span.get()) is None:
        send((subject, Announcement(wanted, time.time_ns())))
    elif (progress := span.owner.progress).state is not PassState.ABANDONED:
        span.owner.listeners.add(send)
        send((subject, Announcement(wanted, time.time_ns(), progress, span.first, span.stop)))
