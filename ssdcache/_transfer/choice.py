"""Whether a process asks other nodes at all, or a source that has proved quicker.

Sparing the source is the point, so the peers are passed over only if that would help: readers are
waiting, the source has answered much sooner, and the node has idle cores. Without those, the peers
are late for lack of CPU, which a quick reply from the source would take from them as well.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from ssdcache._run.counters import SOURCE_WAIT, Counters

_PERIOD, _HOLD = 1.0, 10.0  # seconds: between decisions, and before the peers get another try
_MUCH_SOONER, _WAITING_SHARE, _IDLE_SHARE = 2, 0.25, 0.25
_FEWEST_REPLIES = 8
_SLOW_CALL = 0.1  # seconds; a quicker one is never worth a second copy from the source
#: Periods in a row. Replies that were held up at once, by a late or a stopped node or by the check
#: of a pass, fall into one or two, and say nothing of the peers' speed.
_STRIKES = 3
#: A server that is quick only while it is spared has cost a copy to find out. So after each such
#: trial, it takes this many times the strikes.
_WARIER = 10


class Clocks(NamedTuple):
    """Each only grows, and counts seconds."""

    now: float
    waited: float  #: by the run's readers
    idle: float  #: by the node's cores
    on_all_cores: float


def read_clocks(counters: Counters) -> Clocks:
    cpu = psutil.cpu_times()
    return Clocks(time.monotonic(), counters.total(SOURCE_WAIT) / 1e9, cpu.idle, sum(cpu))


class _Mean:
    """Of the latest period that had enough replies."""

    def __init__(self) -> None:
        self.value, self._total, self._count = 0.0, 0.0, 0

    def add(self, seconds: Sequence[float]) -> None:
        self._total, self._count = self._total + sum(seconds), self._count + len(seconds)

    def settle(self) -> bool:
        if is_new := self._count >= _FEWEST_REPLIES:
            self.value, self._total, self._count = self._total / self._count, 0.0, 0
        return is_new


class PeerChoice:
    def __init__(self, look: Callable[[], Clocks]) -> None:
        self._look, self._peers, self._source = look, _Mean(), _Mean()
        self.learn_from_peers, self.learn_from_source = self._peers.add, self._source.add
        self._passed_over_until, self._strikes, self._strikes_needed = 0.0, 0, _STRIKES
        self._before = look()

    def prefers_peers(self, now: float) -> bool:
        if now > self._before.now + _PERIOD:
            before, self._before = self._before, self._look()
            spent = Clocks(*(new - old for new, old in zip(self._before, before)))
            has_news, _ = self._peers.settle(), self._source.settle()
            peers, source = self._peers.value, self._source.value
            is_held_up = spent.waited > _WAITING_SHARE * spent.now
            is_held_up &= spent.idle > _IDLE_SHARE * spent.on_all_cores
            if source > peers:
                self._strikes_needed *= _WARIER if now < self._passed_over_until else 1
                self._passed_over_until = self._strikes = 0
            elif has_news:
                is_bad = is_held_up and 0 < source * _MUCH_SOONER < peers > _SLOW_CALL
                self._strikes = self._strikes + 1 if is_bad else 0
                if self._strikes >= self._strikes_needed:
                    self._passed_over_until = now + _HOLD
        return now >= self._passed_over_until
