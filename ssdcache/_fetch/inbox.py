"""How one fetcher's requests reach the threads that ask the source, and its replies come back."""

import itertools
import os
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from xxhash import xxh3_64_intdigest

from ssdcache._fetch.ask import Asker
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.members import neighbours
from ssdcache._fetch.pool import Pool
from ssdcache._fetch.ref import WHOLE
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._source.base import ChangedError, Stat
from ssdcache._source.posix import Posix, settled_version
from ssdcache._store.entry import NOTHING, Entry

Asking = tuple[Request, Entry]  #: a request, with the copy that the cache has

_CHANGED, _UNUSUAL = -1, -2  # as in file.h
_LOOK_ONLY, _ALL, _SLASH = -1, -1, ord("/")
_new = tuple.__new__


class Inbox:
    def __init__(self, asker: Asker, pool: Pool) -> None:
        self._ask, self._ask_together, self._pool = asker.ask, asker.ask_together, pool
        self._replies: SimpleQueue[Reply] = SimpleQueue()

    def start(self, requests: Sequence[Asking]) -> None:
        """Queue some requests. Call `pool.adjust` next."""
        runs, others = neighbours(requests)
        for asking in others:
            self._pool.submit(self._ask, asking, self._put)
        for run in runs:
            self._pool.submit(self._ask_together, (run,), self._put_all)

    def take(self, timeout: float) -> list[Reply]:
        """Return the replies that have come, waiting this long for the first."""
        replies: list[Reply] = []
        try:
            while True:
                replies.append(self._replies.get(bool(timeout) and not replies, timeout))
        except Empty:
            return replies

    def review(self) -> None:
        """Bring each request's `began` up to date, and drop those that were given up."""

    def close(self) -> None:
        """Drop what has not been sent. Every request must be done."""

    def _put(self, reply: Reply) -> None:
        self._replies.put(reply)

    def _put_all(self, replies: list[Reply]) -> None:
        for reply in replies[:-1]:
            self._replies.put(reply)
        self._put(replies[-1])


class NativeInbox(Inbox):
    """Whole files on a mount are read in C. Whatever is out of the ordinary goes to the Asker."""

    def __init__(self, asker: Asker, pool: Pool, posix: Posix, health: SourceHealth) -> None:
        super().__init__(asker, pool)
        assert pool.crew
        self._port, self._posix, self._health = pool.crew.port(), posix, health
        self._sent: dict[int, Asking] = {}
        self._tickets = itertools.count()

    def start(self, requests: Sequence[Asking]) -> None:
        files, others, sent, plan = [], [], self._sent, self._posix.native_plan()
        file, allows = Kind.FILE, plan.allows
        for asking, ticket in zip(requests, self._tickets):
            request, known = asking
            path, _, length, _, _, _ = request.ref
            is_plain = request.kind is file and length == WHOLE and not request.screened
            is_new = known is NOTHING
            if is_plain and path[0] == _SLASH and (is_new or known.version) and allows(path):
                files.append((ticket, path, request.whole_up_to if is_new else _LOOK_ONLY))
                sent[ticket] = asking
            else:
                others.append(asking)
        self._port.submit(files, plan.rechecks, plan.follows_links)
        super().start(others)

    def take(self, timeout: float) -> list[Reply]:
        results = self._port.take(timeout if self._replies.empty() else 0)
        replies, in_doubt = super().take(0), self._health.is_in_doubt
        for ticket, outcome, asked, seconds, size, mtime, data in results:
            request, known = self._sent.pop(ticket)
            if outcome:
                self._pool.submit(self._ask, (request, known, _error(outcome)), self._put)
                continue
            if in_doubt:
                self._health.answered(request.ref.location)
            version = settled_version(size, mtime, is_read=data is not None)
            if known is not NOTHING and version != known.version:
                request.outdated = known
                self._pool.submit(self._ask, (request, NOTHING), self._put)
                continue
            checksum = 0 if data is None else xxh3_64_intdigest(data)
            stat = _new(Stat, (size, version))
            replies.append(
                _new(Reply, (request, known, asked, seconds, stat, data, checksum, None))
            )
        return replies

    def review(self) -> None:
        for ticket, (request, _) in list(self._sent.items()):
            if request.done:
                self._port.cancel(ticket)
                del self._sent[ticket]
        for ticket, began, size in self._port.running():
            request = self._sent[ticket][0]
            request.began, request.size = began, size

    def close(self) -> None:
        self._port.cancel(_ALL)
        self._sent.clear()

    def _put(self, reply: Reply) -> None:
        super()._put(reply)
        self._port.wake()


def _error(outcome: int) -> OSError | None:
    if outcome == _CHANGED:
        return ChangedError()
    return None if outcome == _UNUSUAL else OSError(outcome, os.strerror(outcome))
