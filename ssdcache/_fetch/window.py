"""What the helper fetches next: the readers' requests, in their order of use."""

import time
from collections import deque
from collections.abc import Iterator

from ssdcache._fetch.item import Item
from ssdcache._fetch.samples import Plan, Samples
from ssdcache._fetch.session import Session
from ssdcache._order.permutation import Indices
from ssdcache._watch.board import CHECKS, FETCHES

SAMPLES_AHEAD = 4096
_STEPS_AHEAD = 8
_AT_ONCE = 256


def steps_ahead(batch_size: int) -> int:
    return max(_STEPS_AHEAD, SAMPLES_AHEAD // batch_size)


def _items(session: Session, locations: list[bytes], versions: list[int], asked: int) -> list[Item]:
    key = session.source.key
    return [
        Item(location, key(location), version=version, tag=asked)
        for location, version in zip(locations, versions or [0] * len(locations))
    ]


def _samples(session: Session, samples: Samples, indices: Indices, asked: int) -> list[Item]:
    locations = samples.locations(session, samples.manifest.names(indices))
    return _items(session, locations, samples.versions(session, indices), asked)


class Requests:
    """Calls of `prefetch`, on one dataset or with paths."""

    def __init__(self, session: Session, samples: Samples | None) -> None:
        self._session, self._samples = session, samples
        self._queue: deque[Iterator[list[Item]]] = deque()

    def add(self, wanted: Indices | list[bytes]) -> None:
        self._queue.append(self._pieces(wanted, time.time_ns()))

    def take(self) -> list[Item] | None:
        while self._queue:
            if items := next(self._queue[0], None):
                return items
            self._queue.popleft()
        return None

    def _pieces(self, wanted: Indices | list[bytes], asked: int) -> Iterator[list[Item]]:
        for start in range(0, len(wanted), _AT_ONCE):
            piece = wanted[start : start + _AT_ONCE]
            if isinstance(piece, list):
                yield _items(self._session, self._session.resolve(piece), [], asked)
            elif self._samples:
                yield _samples(self._session, self._samples, piece, asked)


class Window:
    """The steps of a plan that lie just ahead of its readers, across the ends of epochs.

    After a whole epoch that needed neither the source nor the disk, looking ahead only takes CPU
    from the trainer, so it rests until a reader needs either.
    """

    def __init__(self, session: Session, plan: Plan) -> None:
        self._session, self._plan = session, plan
        self._reach = min(steps_ahead(plan.schedule.batch_size), 2 * len(plan.schedule))
        self._position = self._next = self._quiet_steps = 0
        self._requests = (0, 0)

    def add(self, news: tuple[int, bool]) -> None:
        position, read_the_disk = news
        if position < self._position - max(self._reach, 32):  # a restart, not just a slow worker
            self._position = self._next = position
        self._position = max(self._position, position)
        self._next = max(self._next, position + 1)
        requests = (self._session.board.total(FETCHES), self._session.board.total(CHECKS))
        is_quiet = requests == self._requests and not read_the_disk
        self._requests, self._quiet_steps = requests, (self._quiet_steps + 1) * is_quiet

    def take(self) -> list[Item] | None:
        samples, schedule = self._plan
        is_resting = self._quiet_steps > max(len(schedule), self._reach)
        if is_resting or self._next > self._position + self._reach:
            return None
        self._next += 1
        indices = schedule.batch(*divmod(self._next - 1, len(schedule)))
        return _samples(self._session, samples, indices, time.time_ns())
