"""One line for each epoch: how fast, how much from the SSD, and what was waited for."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ssdcache._base.settings import Settings
from ssdcache._watch.board import Board

_SLOTS, _WORDS = 128, 10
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


def add_batch(
    board: Board, reader: int, epoch: int, steps: int, began: int, amounts: Sequence[int]
) -> None:
    """Add a batch's samples, hits and two waits to its epoch, from whichever worker read it."""
    at = (reader + epoch) % _SLOTS * _WORDS
    with board.locked():
        slot = board.epochs[at : at + _WORDS]
        if (slot[0], slot[1]) != (reader, epoch):
            for word, value in enumerate((reader, epoch, steps, began, 0, 0, 0, 0, 0)):
                slot[word] = value
        slot[2] -= 1
        slot[3], slot[4] = min(slot[3], began), time.monotonic_ns()
        for word, amount in enumerate(amounts, 5):
            slot[word] += amount


def finished(board: Board, readers: dict[int, str]) -> Iterator[Epoch]:
    """Yield, once, each epoch whose last batch has been read."""
    found = []
    with board.locked():
        for at in range(0, _SLOTS * _WORDS, _WORDS):
            if board.epochs[at] in readers and board.epochs[at + 2] <= 0:
                found.append(board.epochs[at : at + 9].tolist())
                board.epochs[at] = 0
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
