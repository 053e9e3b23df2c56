"""How long an ask may take before it counts as hung, and is made a second time.

On a slow link a reply is late only because it shares the link, and repeating it would make that
worse. So one that is known to bring many bytes gets the time that all those on their way need.
"""

from collections.abc import Iterable

from ssdcache._transfer.asks import Attempt, ListingAsk, RangeAsk, TableAsk

_BY_TYPE: dict[type, float] = {ListingAsk: 600.0, TableAsk: 600.0, RangeAsk: 12.0}  # seconds
_USUAL = 3.0
_IN_LATENCIES, _IN_TRANSFERS = 6, 4
_MANY_BYTES = 64 << 10
_SLOWEST_LINK = 256 << 10  # bytes a second, which is assumed until a transfer has been timed
_MEMORY = 7 / 8  # of a slow transfer, after each batch of quicker ones


def usual(sort: type, latency: float) -> float:
    """Return the seconds that an ask of some type may take, whatever its size."""
    return max(_BY_TYPE.get(sort, _USUAL), _IN_LATENCIES * latency)


class Link:
    """What one process has seen of the source's bandwidth."""

    def __init__(self) -> None:
        self._seconds_per_byte = 0.0

    def learn(self, transfers: Iterable[tuple[float, int, int]]) -> None:
        """Take the seconds and size of each, and how many asks were open with it."""
        paces = [taken / (size * crowd) for taken, size, crowd in transfers if size >= _MANY_BYTES]
        if paces:
            self._seconds_per_byte = max(_MEMORY * self._seconds_per_byte, *paces)

    def transfer_time(self, attempt: Attempt) -> float:
        """Return the most seconds that a reply's bytes should need."""
        if (size := attempt.size) < _MANY_BYTES:
            return 0
        return size * attempt.crowd * (_IN_TRANSFERS * self._seconds_per_byte or 1 / _SLOWEST_LINK)
