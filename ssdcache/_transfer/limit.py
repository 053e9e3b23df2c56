"""Finding how many requests a server can take, from how long its replies take.

As in TCP Vegas: a reply that takes longer than the *baseline* has waited in a queue, where the
server's other users wait too. After each round of replies the limit moves toward the number that
keeps this wait short. A baseline that was measured behind other nodes' requests is too high, so
those who have met a queue *pause* now and then to measure it anew, all at once by the wall clock.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable

_FIRST_LIMIT, _LARGEST_STEP = 6, 4
_WAIT, _WAIT_AS_SHARE = 0.025, 0.25  # allowed in queues: seconds, or this much of the baseline
_FEWEST_SAMPLES = 3  # in a round
_EVENING = 0.4  # added in each round, which brings the nodes' limits together
_CLEARLY_LESS = 0.75
_PERIOD = 2.0  # seconds, between pauses
_CHEAP_PAUSE = 0.05  # seconds. Longer ones become rarer, while they confirm the baseline
_GENERAL_EVERY = 4  # periods. Nobody skips such a pause, so only it may raise a baseline
_WARY_FOR = 16  # periods, after the limit was cut
_MAY_HIDE_A_QUEUE = 0.1  # seconds. A longer latency gets one pause, even without a cut
_SHARE_IN_A_PAUSE, _MOST_IN_A_PAUSE = 1 / 32, 4
_DRAINING = 2  # latencies, for which a pause lasts at least
# If a server that took all we had slows down, and stays slow at this share, it is not our queue.
_SHARE_THAT_MUST_HELP = 1 / 3

#: When a request was sent, its seconds, and its sort: only latencies of one sort are compared.
Sample = tuple[float, float, Hashable]


class Limit:
    """One process's limit. Times are seconds since 1970. The caller keeps threads apart."""

    def __init__(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._limit = float(min(_FIRST_LIMIT, ceiling))
        self._baselines: dict[Hashable, float] = {}
        self._heard = self._usual = 0.0  # when a reply last came, and the last round's latency
        # The round.
        self._samples: defaultdict[Hashable, list[float]] = defaultdict(list)
        self._round_began, self._most_wanted = 0.0, 0
        # Since all that we wanted was last served without a queue: that many, and the worst wait.
        self._was_served, self._worst = 0, 0.0
        # Pauses.
        self._period = self._last_cut = self._paused_in = 0
        self._periods_apart, self._resume_at, self._quickest = 1, 0.0, math.inf

    def allow(self, wanted: int, now: float) -> int:
        """Return how many of the wanted requests may be open."""
        if now < self._heard:  # the clock was set back
            self._round_began = self._heard = self._resume_at = now
        if (period := int(now / _PERIOD)) != self._period:
            self._period, is_wary = period, period - self._last_cut <= _WARY_FOR
            is_wary |= not self._resume_at and self._usual > _MAY_HIDE_A_QUEUE
            is_long = self._usual * (_DRAINING + _FEWEST_SAMPLES) > _PERIOD  # it could miss one
            apart = _GENERAL_EVERY if is_long else self._periods_apart
            if is_wary and not self._paused_in and period % apart == 0:
                self._quickest = math.inf
                self._paused_in, self._resume_at = period, now + _DRAINING * self._usual
                self._begin_round(now + self._usual)
        wanted, allowed = min(wanted, self._ceiling), round(self._limit)
        self._most_wanted = max(self._most_wanted, wanted)
        if self._paused_in:
            allowed = max(1, min(int(self._limit * _SHARE_IN_A_PAUSE), _MOST_IN_A_PAUSE))
        if wanted <= allowed:
            self._heard = now
        return min(wanted, allowed + int(now - self._heard))  # or hung requests would block all

    def learn(self, samples: Iterable[Sample], now: float) -> None:
        for sent, seconds, sort in samples:
            self._heard = now
            if self._paused_in:
                self._quickest = min(self._quickest, seconds)
            if sent >= self._round_began:
                self._samples[sort].append(seconds)
        enough = 0 if self._paused_in else min(self._limit, self._most_wanted)
        if sum(map(len, self._samples.values())) >= max(enough, _FEWEST_SAMPLES):
            sort, latencies = max(self._samples.items(), key=lambda item: len(item[1]))
            self._usual = statistics.median(latencies)
            if not self._paused_in:
                # The lower quartile: a queue delays the quick replies too, unlike a long tail.
                self._adapt(sort, sorted(latencies)[len(latencies) // 4])
            elif now >= self._resume_at:
                self._resume(sort)
            self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._samples.clear()
        self._round_began, self._most_wanted = now, 0

    def _adapt(self, sort: Hashable, latency: float) -> None:
        baseline = self._baselines[sort] = min(self._usual, self._baselines.get(sort, self._usual))
        allowed_wait = max(_WAIT, baseline * _WAIT_AS_SHARE)
        load = latency / (baseline + allowed_wait)
        in_use, self._worst = min(self._limit, self._most_wanted), max(self._worst, latency)
        if load <= 1:
            is_served = self._most_wanted <= self._limit
            self._was_served, self._worst = self._most_wanted * is_served, 0
            if not is_served:
                is_open = not self._last_cut and latency < baseline + allowed_wait / 2
                step = _LARGEST_STEP if is_open else 1 / max(load, 1 / 2)
                self._limit = min(self._limit * step + _EVENING, self._ceiling)
        elif 0 < in_use <= self._was_served * _SHARE_THAT_MUST_HELP and (
            latency > self._worst * _CLEARLY_LESS
        ):
            self._baselines, self._limit, self._was_served = {}, self._was_served, 0
        else:
            self._limit = max(1.0, in_use / min(load, _LARGEST_STEP) + _EVENING)
            self._last_cut = self._period

    def _resume(self, sort: Hashable) -> None:
        measured = self._usual
        before = self._baselines.get(sort, measured)
        if self._paused_in % _GENERAL_EVERY == 0 and self._quickest > before + _WAIT / 2:
            self._baselines.clear()
        self._baselines[sort] = min(measured, self._baselines.get(sort, measured))
        self._paused_in = 0
        if measured < before * _CLEARLY_LESS:  # much of it was a queue, and more may be
            self._limit, self._periods_apart = max(1.0, self._limit * measured / before), 1
            self._last_cut = self._period
        elif measured * _FEWEST_SAMPLES > _CHEAP_PAUSE:
            self._periods_apart = min(2 * self._periods_apart, _GENERAL_EVERY)
