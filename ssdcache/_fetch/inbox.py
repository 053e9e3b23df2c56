"""How one fetcher's requests reach the threads that ask the source, and its replies come back."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from ssdcache._fetch.ask import Asker
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.members import neighbours
from ssdcache._fetch.pool import Pool
from ssdcache._fetch.ref import WHOLE, Ref
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._source.base import ChangedError, Stat, same_but_for_ctime
from ssdcache._source.posix import Posix
from ssdcache._store.entry import LARGEST_PACKED, NOTHING, Entry

Asking = tuple[Request, Entry]  #: a request, with the copy that the cache has
#: What C made of a file: its ticket, outcome, time of asking, seconds, size, version, checksum and
#: its data, if that was read.
Result = tuple[int, int, int, float, int, int, int, memoryview | None]
#: It takes some results for itself, and returns the rest.
Sieve = Callable[[list[Result]], list[Result]]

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

    def gather(self, count: int, timeout: float) -> None:
        """Let replies pile up for this long, or until there are known to be this many."""
        time.sleep(timeout)

    def take(self, timeout: float, sieve: Sieve = list) -> list[Reply]:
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
        self._port.submit(files, plan.ways, plan.follows_links)
        super().start(others)

    def plain_files(self, refs: Sequence[Ref], numbers: range) -> list[int]:
        """Return the numbers of those that `start_plain` can take."""
        allows = self._posix.native_plan().allows
        return [
            number
            for number, ref in zip(numbers, refs[numbers.start : numbers.stop])
            if ref[2] == WHOLE and ref[0][0] == _SLASH and allows(ref[0])
        ]

    def start_plain(self, paths: list[bytes]) -> list[int]:
        """Queue files without requests. Their results must be sieved out, or they be adopted."""
        plan, tickets = self._posix.native_plan(), [*itertools.islice(self._tickets, len(paths))]
        files = list(zip(tickets, paths, itertools.repeat(LARGEST_PACKED)))
        self._port.submit(files, plan.ways, plan.follows_links)
        return tickets

    def adopt(self, ticket: int, request: Request) -> None:
        self._sent[ticket] = (request, NOTHING)

    @property
    def is_in_doubt(self) -> bool:
        """Each answer of the source has to be noted, which `take` does."""
        return self._health.is_in_doubt

    def gather(self, count: int, timeout: float) -> None:
        self._port.gather(count, timeout)

    def take(self, timeout: float, sieve: Sieve = list) -> list[Reply]:
        results = sieve(self._port.take(timeout if self._replies.empty() else 0))
        replies, in_doubt = super().take(0), self.is_in_doubt
        for ticket, outcome, asked, seconds, size, version, checksum, data in results:
            request, known = self._sent.pop(ticket)
            if outcome:
                self._pool.submit(self._ask, (request, known, _error(outcome)), self._put)
                continue
            if in_doubt:
                self._health.answered(request.ref.location)
            if known is not NOTHING and version != known.version:
                if not same_but_for_ctime(version, known.version):  # else it may be an upgrade
                    request.outdated, known = known, NOTHING
                self._pool.submit(self._ask, (request, known), self._put)
                continue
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
            if asking := self._sent.get(ticket):
                asking[0].began, asking[0].size = began, size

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
