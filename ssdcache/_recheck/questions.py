"""Asking the source for versions, once for all the ranks of a node that ask together."""

import contextlib
import time
from collections.abc import Iterable, Sequence

from ssdcache._base.launcher import ranks_or_alone
from ssdcache._base.notices import Notice, Warn
from ssdcache._fetch.demand import DemandFetcher
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.request import Kind, Request
from ssdcache._run.counters import UNCHECKED
from ssdcache._source.source import is_silence, is_transient
from ssdcache._store.entry import NOTHING, Entry
from ssdcache._transfer.asks import Reply, VersionAsk
from ssdcache._transfer.channel import Channel

_PROMPTLY = 1.0  # seconds between replies
_LONGEST_POLL = 0.05  # seconds. Beyond that it was we who were held up, not the source


class UnsureError(Exception):
    """The source is up, but keeps failing a question."""


def answers(
    context: FetchContext, warn: Warn, requests: Iterable[Request]
) -> dict[bytes, Entry | None]:
    """Return by location what the source has had since each request's `since`.

    That is None for what is gone or forbidden. What lies on a server that is down is left out.
    """
    found: dict[bytes, Entry | None] = {}
    fetcher = _Questions(context, warn)
    fetcher.todo.extend(requests)
    try:
        while fetcher:
            for request in fetcher.step():
                if request.error and is_transient(request.error):
                    raise UnsureError
                if request.error or request.entry.checked:
                    found[request.ref.location] = None if request.error else request.entry
    finally:
        fetcher.close()
    return found


def prompt_answers(context: FetchContext, files: Sequence[bytes]) -> dict[bytes, Entry]:
    """Like `answers`, at half the CPU, for a job with no other rank to share them with.

    It writes no rows. Whatever fails or is late is left out, for `answers` to deal with.
    """
    transfers, found = context.transfers, dict[bytes, Entry]()
    if ranks_or_alone().world_size > 1 or transfers.peers or transfers.health.is_in_doubt:
        return found
    began, quiet = time.monotonic(), 0.0
    with contextlib.closing(Channel(transfers, False)) as channel:
        left = len(channel.send(list(map(VersionAsk, files))))
        while left and quiet < _PROMPTLY:
            polled = time.monotonic()
            left -= len(replies := channel.take(True))
            quiet = 0 if replies else quiet + min(time.monotonic() - polled, _LONGEST_POLL)
            channel.send(())
            for ticket, error, asked, _, size, version, checksum, *_ in replies:
                if not error:
                    found[files[ticket]] = Entry(0, size, checksum, version, asked)
    context.counters.this_thread.waited += int((time.monotonic() - began) * 1e9)
    return found


class _Questions(DemandFetcher):
    """An answer is a row without bytes, which other ranks find as they would a file's."""

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        if request.kind is Kind.VERSION and request.since <= entry.checked <= time.time_ns():
            self._finish(request, entry)
            return False
        return True

    def _note_late(self, count: int) -> None:
        """No reader is waiting for a file."""

    def _conclude(self, request: Request, reply: Reply, entry: Entry) -> None:
        error = reply.error
        if error and is_silence(error) and self._health.is_still_down(request.ref.location):
            self._go_without(request)
            self._finish(request, NOTHING)
        else:
            super()._conclude(request, reply, entry)

    def _serve_without_the_source(self) -> None:
        for request in [*self.asked.values(), *self._awaited, *self.todo]:
            if not request.done and self._health.is_down(request.ref.location):
                self._go_without(request)
                self._give_up(request)
        self._drop_the_done()

    def _go_without(self, request: Request) -> None:
        self._counters.row[UNCHECKED] += 1
        self._warn(
            Notice.UNREACHABLE,
            f"Cannot reach the source to check {request}. "
            "Serving cached copies, which may be out of date, until it answers again.",
        )
