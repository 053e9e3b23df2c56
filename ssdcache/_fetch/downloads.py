"""One process's requests in flight, and what it has learned from their replies."""

from collections.abc import Iterable
from queue import SimpleQueue

from ssdcache._fetch.ask import Asker
from ssdcache._fetch.pool import Pool
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._store.entry import PART_SIZE, Entry

_LATENCY_MEMORY, _SIZE_MEMORY = 8, 16  # replies, over which each mean moves
_SMALLEST_SIZE = 1024  # a request itself takes memory


class Downloads:
    def __init__(self, asker: Asker, pool: Pool) -> None:
        self._ask, self.pool = asker.ask, pool
        self.latency = 0.0
        self.typical_size = PART_SIZE  # cautious until some replies are in
        self._is_sized = False

    def start(self, request: Request, known: Entry, to: SimpleQueue[Reply]) -> None:
        """Queue a request, whose reply goes to `to`. Call `pool.adjust` next."""
        self.pool.submit(self._ask, (request, known), to)

    def learn(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if not reply.error:
                self.latency += (reply.seconds - self.latency) / _LATENCY_MEMORY
                if reply.request.kind is Kind.FILE:
                    change = max(len(reply.data or b""), _SMALLEST_SIZE) - self.typical_size
                    self.typical_size += change // _SIZE_MEMORY if self._is_sized else change
                    self._is_sized = True
