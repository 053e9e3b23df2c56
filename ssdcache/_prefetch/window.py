"""Looking ahead in a schedule, whose order the helper can work out for itself."""

import time
from typing import NamedTuple

from ssdcache._order.schedule import Schedule
from ssdcache._prefetch.feeds import STRAGGLER_STEPS, LaneContext, Paced
from ssdcache._prefetch.rest import Rest
from ssdcache._samples.samples import Samples

SAMPLES_AHEAD = 4096
_STEPS_AHEAD = 8  # at least, however large a batch is


def reach_of(schedule: Schedule) -> int:
    """Return how many steps to look ahead."""
    return min(max(_STEPS_AHEAD, SAMPLES_AHEAD // schedule.batch_size), 2 * len(schedule))


def rest_for(schedule: Schedule, later_by: int = 0) -> Rest:
    return Rest(reach_of(schedule) + later_by, len(schedule) + later_by)


class Plan(NamedTuple):
    """A schedule to keep ahead of. A position counts steps from the start of epoch 0."""

    samples: Samples
    schedule: Schedule


class Window(Paced):
    """The steps of a plan that lie just ahead of its readers, across the ends of epochs."""

    def __init__(self, plan: Plan, lane_context: LaneContext) -> None:
        super().__init__(lane_context)
        self.plan = plan
        self._next, self._reach, self._rest = 0, reach_of(plan.schedule), rest_for(plan.schedule)

    def is_restart(self, step: int) -> bool:
        return step < self.position - 1 - max(self._reach, STRAGGLER_STEPS)

    def add(self, step: int, read_the_disk: bool) -> None:
        """Hear of a step that a reader has taken up, and fetches for itself."""
        self._move(step + 1)
        self._next = max(self._next, step + 1)
        self._rest.add_step(self._lane.counters, read_the_disk)

    def _find_more(self) -> None:
        samples, schedule = self.plan
        is_resting = self._rest.has_begun
        while not (self._coming or is_resting) and self._next < self.position + self._reach:
            step, self._next = self._next, self._next + 1
            indices = schedule.batch(*divmod(step, len(schedule)))
            self._expect(self._own(samples, indices, step), step, step + 1, time.time_ns())
