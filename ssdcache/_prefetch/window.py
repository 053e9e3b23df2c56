"""What the helper fetches next: the readers' wishes, in their order of use."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ssdcache._fetch.ref import Ref
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule
from ssdcache._run.counters import CHECKS, FETCHES, Counters
from ssdcache._samples.resolver import Resolver
from ssdcache._samples.samples import Samples

SAMPLES_AHEAD = 4096
_STEPS_AHEAD = 8  # at least, however large a batch is
_STRAGGLER_STEPS = 32  # a worker may report this far behind the others
_AT_ONCE = 256


def steps_ahead(batch_size: int) -> int:
    return max(_STEPS_AHEAD, SAMPLES_AHEAD // batch_size)


class Plan(NamedTuple):
    """A schedule to keep ahead of. A position counts steps from the start of epoch 0."""

    samples: Samples
    schedule: Schedule


class Wish(NamedTuple):
    refs: list[Ref]
    wanted_at: int


class Wishes:
    """Calls of `prefetch`, on one dataset or with paths."""

    def __init__(self, samples: Samples | None, resolver: Resolver) -> None:
        self._samples, self._resolver = samples, resolver
        self._queue: deque[Iterator[Wish]] = deque()

    def add(self, wanted: Indices | list[bytes]) -> None:
        self._queue.append(self._pieces(wanted, time.time_ns()))

    def take(self) -> Wish | None:
        while self._queue:
            if wish := next(self._queue[0], None):
                return wish
            self._queue.popleft()
        return None

    def _pieces(self, wanted: Indices | list[bytes], wanted_at: int) -> Iterator[Wish]:
        for start in range(0, len(wanted), _AT_ONCE):
            piece = wanted[start : start + _AT_ONCE]
            if isinstance(piece, list):
                yield Wish(self._resolver.refs(piece), wanted_at)
            elif self._samples:
                yield Wish(self._samples.refs(piece, self._resolver), wanted_at)


class Window:
    """The steps of a plan that lie just ahead of its readers, across the ends of epochs.

    After a whole epoch that needed neither the source nor the disk, looking ahead only takes CPU
    from the trainer, so it rests until a reader needs either.
    """

    def __init__(self, plan: Plan, resolver: Resolver, counters: Counters) -> None:
        self._plan, self._resolver, self._counters = plan, resolver, counters
        self._reach = min(steps_ahead(plan.schedule.batch_size), 2 * len(plan.schedule))
        self._position = self._next = self._quiet_steps = 0
        self._requests = (0, 0)

    def add(self, news: tuple[int, bool]) -> None:
        position, read_the_disk = news
        if position < self._position - max(self._reach, _STRAGGLER_STEPS):  # a restart
            self._position = self._next = position
        self._position = max(self._position, position)
        self._next = max(self._next, position + 1)
        requests = (self._counters.total(FETCHES), self._counters.total(CHECKS))
        is_quiet = requests == self._requests and not read_the_disk
        self._requests, self._quiet_steps = requests, (self._quiet_steps + 1) * is_quiet

    def take(self) -> Wish | None:
        samples, schedule = self._plan
        is_resting = self._quiet_steps > max(len(schedule), self._reach)
        if is_resting or self._next > self._position + self._reach:
            return None
        self._next += 1
        indices = schedule.batch(*divmod(self._next - 1, len(schedule)))
        return Wish(samples.refs(indices, self._resolver), time.time_ns())
