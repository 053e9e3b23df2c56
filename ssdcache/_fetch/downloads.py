"""One process's requests in flight, and what it has learned from their replies."""

from collections.abc import Collection, Sequence
from itertools import repeat

from ssdcache._fetch.ask import Asker
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.inbox import Inbox, NativeInbox
from ssdcache._fetch.limit import Sample
from ssdcache._fetch.patience import Link
from ssdcache._fetch.pool import Pool
from ssdcache._fetch.request import Kind, Reply
from ssdcache._source.posix import Posix
from ssdcache._store.entry import PART_SIZE

_LATENCY_MEMORY, _SIZE_MEMORY = 8, 16  # replies, over which each mean moves
_SMALLEST_SIZE = 1024  # a request itself takes memory
_ONE_TRIP = 128 << 10  # a longer reply's latency is taken for each this many bytes


class Downloads:
    def __init__(self, asker: Asker, pool: Pool, posix: Posix, health: SourceHealth) -> None:
        self._asker, self.pool, self._posix, self._health = asker, pool, posix, health
        self.latency, self.link = 0.0, Link()
        self.typical_size = PART_SIZE  # cautious until some replies are in
        self._is_sized = False

    def inbox(self) -> Inbox:
        if self.pool.crew:
            return NativeInbox(self._asker, self.pool, self._posix, self._health)
        return Inbox(self._asker, self.pool)

    def promise_not_to_fork(self) -> None:
        """Say that this process will not fork while it fetches. Call it before the first fetch."""
        self._posix.may_read_directly = True

    def learn(self, replies: Collection[Reply], crowd: int) -> None:
        """`crowd` is how many requests were under way with them."""
        if not replies:
            return
        latencies, sizes, samples, transfers, file = [], [], [], [], Kind.FILE
        for request, _, asked, seconds, _, data, _, error in replies:
            if not error:
                size, kind = len(data) if data else 0, request.kind
                latencies.append(seconds)
                if kind is file:
                    sizes.append(size)
                is_long = size > _ONE_TRIP
                sort = (id(kind), request.ref.location[0], data is None, is_long)
                samples.append(
                    (asked / 1e9, seconds * _ONE_TRIP / size if is_long else seconds, sort)
                )
                transfers.append((seconds, size, max(crowd, request.crowd)))
        self.link.learn(transfers)
        self._learn(samples, latencies, sizes)

    def learn_files(
        self, asked: Sequence[int], latencies: Sequence[float], sizes: Sequence[int], crowd: int
    ) -> None:
        """Like `learn`, from whole files that were read from a mount."""
        short, long = ((id(Kind.FILE), ord("/"), False, is_long) for is_long in (False, True))
        samples: list[Sample] = [
            (at / 1e9, seconds * _ONE_TRIP / size, long)
            if size > _ONE_TRIP
            else (at / 1e9, seconds, short)
            for at, seconds, size in zip(asked, latencies, sizes)
        ]
        self.link.learn(zip(latencies, sizes, repeat(crowd)))
        self._learn(samples, latencies, sizes)

    def _learn(
        self, samples: Sequence[Sample], latencies: Sequence[float], sizes: Sequence[int]
    ) -> None:
        self.pool.learn(samples)
        self.latency = _moved(self.latency, latencies, _LATENCY_MEMORY)
        size = int(_moved(self.typical_size, sizes, _SIZE_MEMORY if self._is_sized else 1))
        self.typical_size = max(size, _SMALLEST_SIZE)
        self._is_sized |= bool(sizes)


def _moved(mean: float, values: Collection[float], memory: int) -> float:
    """Return a moving mean after a batch of values."""
    if not values:
        return mean
    return mean + (sum(values) / len(values) - mean) * (1 - (1 - 1 / memory) ** len(values))
