"""One line for each epoch: how fast, how much from the SSD, and what was waited for."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ssdcache._base.settings import Settings
from ssdcache._base.shares import Shares
from ssdcache._run.counters import Tally
from ssdcache._run.memory import RunMemory

_SLOTS = 128
# The words of a slot. The last six are a Tally.
_READER, _NUMBER, _STEPS_LEFT, _BEGAN, _ENDED, _TALLY, _WORDS = 0, 1, 2, 3, 4, 5, 11
_NEXT_TO_NOTHING = 0.005
_WAITING = 0.2  # the share of an epoch from which storage is to blame


class Epoch(NamedTuple):
    """One rank's epoch of one dataset."""

    dataset: str
    number: int
    samples: int
    hits: int  #: the samples, times the share of their bytes that came from the SSD
    seconds: float
    source_wait: float
    ssd_wait: float
    from_peers: int = 0  #: likewise, from other nodes

    @classmethod
    def of(cls, dataset: str, number: int, samples: int, shares: Shares, *times: float) -> "Epoch":
        hits, from_peers, _ = (round(samples * share) for share in shares.fractions())
        seconds, source_wait, ssd_wait = times
        return cls(dataset, number, samples, hits, seconds, source_wait, ssd_wait, from_peers)


class OpenEpochs:
    """The epochs that a run's workers are reading, a batch here and a batch there."""

    def __init__(self, memory: RunMemory) -> None:
        self._memory, self._words = memory, memory.regions["epochs"].cast("q")

    def add_batch(self, reader: int, epoch: int, steps: int, began: int, tally: Tally) -> None:
        at = (reader + epoch) % _SLOTS * _WORDS
        sizes = tally.size, tally.missed, tally.from_peers
        amounts = (tally.samples, *sizes, tally.source_wait, tally.ssd_wait)
        with self._memory.locked():
            slot = self._words[at : at + _WORDS]
            if (slot[_READER], slot[_NUMBER]) != (reader, epoch):
                for word, value in enumerate((reader, epoch, steps, began, 0, *[0] * len(amounts))):
                    slot[word] = value
            slot[_STEPS_LEFT] -= 1
            slot[_BEGAN], slot[_ENDED] = min(slot[_BEGAN], began), time.monotonic_ns()
            for word, amount in enumerate(amounts, _TALLY):
                slot[word] += amount

    def finished(self, readers: dict[int, str]) -> Iterator[Epoch]:
        """Yield, once, each epoch whose last batch has been read."""
        found, words = [], self._words
        with self._memory.locked():
            for at in range(0, _SLOTS * _WORDS, _WORDS):
                if words[at + _READER] in readers and words[at + _STEPS_LEFT] <= 0:
                    found.append(words[at : at + _WORDS].tolist())
                    words[at + _READER] = 0
        for reader, number, _, began, ended, samples, *sizes, source, ssd in sorted(found):
            times = (nanoseconds / 1e9 for nanoseconds in (ended - began, source, ssd))
            yield Epoch.of(readers[reader], number, samples, Shares(*sizes), *times)


def verdict(fetch_wait: float, ssd_wait: float, from_peers: float, from_source: float) -> str:
    """The waits are shares of the time, and the rest of the bytes.

    In a first epoch peers wait for the source, of which a node then reads only its own small part.
    So they are to blame only when that part is next to nothing.
    """
    if max(fetch_wait, ssd_wait) < _WAITING:
        return "neither"
    if ssd_wait > fetch_wait:
        return "SSD"
    return "other nodes" if from_source < _NEXT_TO_NOTHING * from_peers else "source"


def describe(ranks: Sequence[Epoch], settings: Settings) -> str:
    """Sum up one epoch over a node's ranks."""
    samples = sum(rank.samples for rank in ranks)
    seconds = max(1e-9, *(rank.seconds for rank in ranks))
    source = min(1, max(rank.source_wait for rank in ranks) / seconds)
    ssd = min(1, max(rank.ssd_wait for rank in ranks) / seconds)
    from_ssd = sum(rank.hits for rank in ranks) / max(1, samples)
    from_peers = sum(rank.from_peers for rank in ranks) / max(1, samples)
    peers = f"{from_peers:.0%} from other nodes, " * bool(from_peers)
    more = f"try SSDCACHE_MAX_IN_FLIGHT={2 * settings.max_in_flight} or `ssdcache warm`"
    advice = {
        "neither": "storage keeps up",
        "source": more if from_ssd < 0.99 else "try SSDCACHE_IMMUTABLE=1 to skip the checks",
        "other nodes": "try `ssdcache doctor` on all nodes, or placement='nearby'",
        "SSD": "try SSDCACHE_DIR on a faster disk",
    }
    cause = verdict(source, ssd, from_peers, 1 - from_ssd - from_peers)
    return (
        f"epoch {ranks[0].number} of {ranks[0].dataset}: {samples / seconds:,.0f} samples/s, "
        f"{from_ssd:.0%} from the SSD, {peers}{min(1, source + ssd):.0%} of the time waiting; "
        f"bottleneck: {cause} ({advice[cause]})"
    )
