"""How long a request may take before it counts as hung, and is made a second time.

On a slow link a request is late only because it shares the link, and repeating it would make that
worse. So one that is known to bring many bytes gets the time that all those on their way need.
"""

from collections.abc import Iterable

from ssdcache._fetch.request import Kind, Request

_BY_KIND, _USUAL = {Kind.LISTING: 600.0, Kind.PART: 12.0}, 3.0  # seconds
_IN_LATENCIES, _IN_TRANSFERS = 6, 4
_MANY_BYTES = 64 << 10
_SLOWEST_LINK = 256 << 10  # bytes a second, which is assumed until a transfer has been timed
_MEMORY = 7 / 8  # of a slow transfer, after each batch of quicker ones


def usual(request: Request, latency: float) -> float:
    """Return the seconds that a request may take, whatever its size. A claim lasts this long."""
    return max(_BY_KIND.get(request.kind, _USUAL), _IN_LATENCIES * latency)


class Link:
    """What one process has seen of the source's bandwidth."""

    def __init__(self) -> None:
        self._seconds_per_byte = 0.0

    def learn(self, transfers: Iterable[tuple[float, int, int]]) -> None:
        """Take the seconds and size of each, and how many requests were under way with it."""
        paces = [taken / (size * crowd) for taken, size, crowd in transfers if size >= _MANY_BYTES]
        if paces:
            self._seconds_per_byte = max(_MEMORY * self._seconds_per_byte, *paces)

    def transfer_time(self, request: Request) -> float:
        """Return the most seconds that a request's bytes should need."""
        size = request.ref.length if request.kind is Kind.PART else request.size
        if size < _MANY_BYTES:
            return 0
        return size * request.crowd * (_IN_TRANSFERS * self._seconds_per_byte or 1 / _SLOWEST_LINK)
