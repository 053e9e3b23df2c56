"""Asking the source for versions, once for all the ranks of a node that ask together."""

import time
from collections.abc import Iterable

from ssdcache._base.notices import Notice, Warn
from ssdcache._fetch.demand import DemandFetcher
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._run.counters import UNCHECKED
from ssdcache._source.source import is_silence, is_transient
from ssdcache._store.entry import NOTHING, Entry


class UnsureError(Exception):
    """The source is up, but keeps failing a question."""


def answers(
    context: FetchContext, health: SourceHealth, warn: Warn, requests: Iterable[Request]
) -> dict[bytes, Entry | None]:
    """Return by location what the source has had since each request's `since`.

    That is None for what is gone or forbidden. What lies on a server that is down is left out.
    """
    found: dict[bytes, Entry | None] = {}
    fetcher = _Questions(context, health, warn)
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


class _Questions(DemandFetcher):
    """An answer is a row without bytes, which other ranks find as they would a file's."""

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        if request.kind is Kind.VERSION and request.since <= entry.checked <= time.time_ns():
            self._finish(request, entry)
            return False
        return True

    def _on_asking(self, request: Request, is_claimed: bool) -> bool:
        return True

    def _conclude(self, reply: Reply, entry: Entry) -> None:
        request, error = reply.request, reply.error
        if error and is_silence(error) and self._health.is_still_down(request.ref.location):
            self._go_without(request)
            self._finish(request, NOTHING)
        else:
            super()._conclude(reply, entry)

    def _serve_without_the_source(self) -> None:
        for request in [*self.asked, *self._awaited, *self.todo]:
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
