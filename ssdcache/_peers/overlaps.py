"""Taking turns at ranges that overlap, so that their owner fetches each byte once.

Claims cannot, since one is on the first block that a range lacks. That differs even between equal
ranges, if a neighbour has meanwhile stored the page that it shares with them.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from ssdcache._transfer.wire import Want

_LONGEST_WAIT = 5.0  # seconds


class Overlaps:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._under_way: dict[int, list[Want]] = {}  # by thread

    @contextlib.contextmanager
    def turn(self, ranges: list[Want]) -> Iterator[int]:
        """Yield the ns that it took for the turn to come."""
        began = time.monotonic_ns()
        with self._changed:
            self._changed.wait_for(lambda: not any(map(self._clashes, ranges)), _LONGEST_WAIT)
            self._under_way[threading.get_ident()] = ranges
        try:
            yield time.monotonic_ns() - began
        finally:
            with self._changed:
                del self._under_way[threading.get_ident()]
                self._changed.notify_all()

    def _clashes(self, want: Want) -> bool:
        return any(
            -want.length < want.start - other.start < other.length
            and other.location == want.location
            for others in self._under_way.values()
            for other in others
        )
