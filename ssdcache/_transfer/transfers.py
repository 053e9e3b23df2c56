"""What one process's channels share: its threads, and what it has learned from their replies."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ssdcache._source.posix import Posix
from ssdcache._transfer import patience
from ssdcache._transfer.asks import Ask, FileAsk, MemberAsk, Reply
from ssdcache._transfer.health import SourceHealth
from ssdcache._transfer.limit import Sample
from ssdcache._transfer.pool import Pool
from ssdcache._transfer.source import SourceAsker

if TYPE_CHECKING:  # a job on one node never imports it
    from ssdcache._transfer.peers import Peers

_LATENCY_MEMORY, _SIZE_MEMORY = 8, 16  # replies, over which each mean moves
_FIRST_SIZE = 4 << 20  # cautious, until some replies are in
_SMALLEST_SIZE = 1024  # an ask itself takes memory
_ONE_TRIP = 128 << 10  # a longer reply's latency is taken for each this many bytes


class Transfers:
    def __init__(
        self,
        source: SourceAsker,
        pool: Pool,
        posix: Posix,
        health: SourceHealth,
        peers: "Peers | None",
    ) -> None:
        self.peers = peers
        self.source, self.pool, self.posix, self.health = source, pool, posix, health
        self.link, self.typical_size = patience.Link(), _FIRST_SIZE
        self._latency, self._is_sized = 0.0, False

    def promise_not_to_fork(self) -> None:
        """Say that this process will not fork while it fetches. Call it before the first fetch."""
        self.posix.may_read_directly = True

    def rest(self) -> None:
        """Give back the share of `max_in_flight` that is no longer needed."""
        self.pool.adjust(settle=True)

    def patience(self, sort: type) -> float:
        """Return the seconds after which an ask of this type counts as hung."""
        return patience.usual(sort, self._latency)

    def learn(self, asks: Sequence[Ask], replies: Sequence[Reply], crowds: Sequence[int]) -> None:
        """Take the source's replies, each with the most asks that were open beside it."""
        samples: list[Sample] = []
        latencies, sizes, transfers = [], [], []
        for ask, reply, crowd in zip(asks, replies, crowds):
            if not reply.error:
                seconds, sort, has_data = reply.seconds, type(ask), reply.data is not None
                size = reply.size if has_data else 0
                latencies.append(seconds)
                if sort is FileAsk or sort is MemberAsk:
                    sizes.append(size)
                transfers.append((seconds, size, crowd))
                if is_long := size > _ONE_TRIP:
                    seconds *= _ONE_TRIP / size
                alike = (id(sort), ask.location[0], has_data, is_long)
                samples.append((reply.asked / 1e9, seconds, alike))
        self.link.learn(transfers)
        self.pool.learn(samples)
        self._latency = _moved(self._latency, latencies, _LATENCY_MEMORY)
        self.learn_sizes(sizes)

    def learn_sizes(self, sizes: Sequence[int]) -> None:
        size = int(_moved(self.typical_size, sizes, _SIZE_MEMORY if self._is_sized else 1))
        self.typical_size = max(size, _SMALLEST_SIZE)
        self._is_sized |= bool(sizes)


def _moved(mean: float, values: Collection[float], memory: int) -> float:
    """Return a moving mean after a batch of values."""
    if not values:
        return mean
    return mean + (sum(values) / len(values) - mean) * (1 - (1 - 1 / memory) ** len(values))
