"""Whether a run's misses call for guesses, and how many of those may be open at once."""

import statistics
from collections import defaultdict

from ssdcache._guess.neighbours import kind_of
from ssdcache._run.misses import Miss

_LARGE = 1 << 20  #: a sample reads a larger file from the source's own descriptor
_ENOUGH_MISSES, _MISSES_FOR_A_LARGE_FILE = 8, 4
FEWEST_MISSES = _ENOUGH_MISSES // _MISSES_FOR_A_LARGE_FILE
#: A pass that is announced has misses too, until its dry run is under way. So it takes more.
_ENOUGH_IF_FORESEEN, _SECONDS_IF_FORESEEN = 64, 8.0
_LASTS_FOR = 2.0  # seconds after the last miss, or the last first use of a guess
_READ_SHARE = 4  # of the missed files' bytes. A job that reads less only skims them
_MOST_REMEMBERED = 1 << 16

_FIRST_WIDTH, _LEAST_WIDTH, WIDEST = 4, 2, 512
_FEWEST_REPLIES, _SLOWER_BY, _NARROWER = 4, 1.5, 0.7


class Evidence:
    """What the misses of one pass show. Times are by `time.monotonic`."""

    def __init__(self) -> None:
        self.missed: set[bytes] = set()  #: lately
        self._count = self._weight = self._size = 0
        self._first_at = self._last_at = float("-inf")
        self._is_shown = False
        self._sizes: defaultdict[bytes, list[int]] = defaultdict(lambda: [0, 0])

    def add(self, miss: Miss, now: float) -> None:
        if miss.path in self.missed:
            return
        if len(self.missed) > _MOST_REMEMBERED:
            self.missed.clear()
        self.missed.add(miss.path)
        if now > self._last_at + _LASTS_FOR:
            self._first_at, self._count = now, 0
        self._count, self._size, self._last_at = self._count + 1, self._size + miss.size, now
        self._weight += _MISSES_FOR_A_LARGE_FILE if miss.size > _LARGE else 1
        self.note_size(miss.path, miss.size)

    def note_use(self, now: float) -> None:
        """Hear that the job is reading, in case that is of guesses or of a file that it missed."""
        self._last_at = now

    def note_size(self, path: bytes, size: int) -> None:
        sums = self._sizes[kind_of(path)]
        sums[0] += size
        sums[1] += 1

    @property
    def kinds(self) -> set[bytes]:
        return set(self._sizes)

    def mean_size(self, kind: bytes) -> int:
        total, count = self._sizes.get(kind, (0, 0))
        return total // max(1, count)

    def calls_for_guesses(self, now: float, is_foreseen: bool, read: int) -> bool:
        """`read` is the bytes that the run has read in this pass."""
        if is_foreseen:
            has_lasted = self._last_at > self._first_at + _SECONDS_IF_FORESEEN
            self._is_shown |= has_lasted and self._count >= _ENOUGH_IF_FORESEEN
        else:
            self._is_shown |= self._weight >= _ENOUGH_MISSES
        is_recent = now < self._last_at + _LASTS_FOR
        return self._is_shown and is_recent and read * _READ_SHARE >= self._size


class Width:
    """Until guesses pay, they may take only what the source has to spare.

    So their number doubles while replies are nearly as quick as they have ever been.
    """

    def __init__(self) -> None:
        self.value = _FIRST_WIDTH
        self._rounds: defaultdict[object, list[float]] = defaultdict(list)
        self._quickest: dict[object, float] = {}

    def learn(self, sort: object, seconds: float) -> None:
        """Replies are compared with those of the same `sort`."""
        (taken := self._rounds[sort]).append(seconds)
        if len(taken) >= max(self.value, _FEWEST_REPLIES):
            usual = statistics.median(self._rounds.pop(sort))
            quickest = self._quickest[sort] = min(self._quickest.get(sort, usual), usual)
            factor = 2 if usual <= quickest * _SLOWER_BY else _NARROWER
            self.value = max(_LEAST_WIDTH, min(int(self.value * factor), WIDEST))
