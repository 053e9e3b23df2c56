"""One line for each epoch: how fast, how much from the SSD, and what was waited for."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ssdcache._base.settings import Settings
from ssdcache._run.counters import Tally
from ssdcache._run.memory import RunMemory

_SLOTS = 128
# The words of a slot. The last four are a Tally.
_READER, _NUMBER, _STEPS_LEFT, _BEGAN, _ENDED, _TALLY, _WORDS = 0, 1, 2, 3, 4, 5, 9
_WAITING = 0.2  # the share of an epoch from which storage is to blame


class Epoch(NamedTuple):
    """One rank's epoch of one dataset."""

    dataset: str
    number: int
    samples: int
    hits: int
    seconds: float
    source_wait: float
    ssd_wait: float


class OpenEpochs:
    """The epochs that a run's workers are reading, a batch here and a batch there."""

    def __init__(self, memory: RunMemory) -> None:
        self._memory, self._words = memory, memory.regions["epochs"].cast("q")

    def add_batch(self, reader: int, epoch: int, steps: int, began: int, tally: Tally) -> None:
        at = (reader + epoch) % _SLOTS * _WORDS
        amounts = (tally.samples, tally.hits, tally.source_wait, tally.ssd_wait)
        with self._memory.locked():
            slot = self._words[at : at + _WORDS]
            if (slot[_READER], slot[_NUMBER]) != (reader, epoch):
                for word, value in enumerate((reader, epoch, steps, began, 0, 0, 0, 0, 0)):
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
        for reader, number, _, began, ended, samples, hits, *waits in sorted(found):
            times = (nanoseconds / 1e9 for nanoseconds in (ended - began, *waits))
            yield Epoch(readers[reader], number, samples, hits, *times)


def verdict(source_share: float, ssd_share: float) -> str:
    if max(source_share, ssd_share) < _WAITING:
        return "neither"
    return "source" if source_share >= ssd_share else "SSD"


def describe(ranks: Sequence[Epoch], settings: Settings) -> str:
    """Sum up one epoch over a node's ranks."""
    samples = sum(rank.samples for rank in ranks)
    seconds = max(1e-9, *(rank.seconds for rank in ranks))
    source = min(1, max(rank.source_wait for rank in ranks) / seconds)
    ssd = min(1, max(rank.ssd_wait for rank in ranks) / seconds)
    from_ssd = sum(rank.hits for rank in ranks) / max(1, samples)
    more = f"try SSDCACHE_MAX_IN_FLIGHT={2 * settings.max_in_flight} or `ssdcache warm`"
    advice = {
        "neither": "storage keeps up",
        "source": more if from_ssd < 0.99 else "try SSDCACHE_IMMUTABLE=1 to skip the checks",
        "SSD": "try SSDCACHE_DIR on a faster disk",
    }
    cause = verdict(source, ssd)
    return (
        f"epoch {ranks[0].number} of {ranks[0].dataset}: {samples / seconds:,.0f} samples/s, "
        f"{from_ssd:.0%} from the SSD, {min(1, source + ssd):.0%} of the time waiting; "
        f"bottleneck: {cause} ({advice[cause]})"
    )
