"""Deciding when a dry run is worth its fork."""

import contextlib
import operator
import time
import weakref
from typing import Any

from ssdcache._prefetch.window import SAMPLES_AHEAD
from ssdcache._run.counters import CHECKS, FETCHES, MISSES, SOURCE_WAIT, Counters

_QUIET_SAMPLES = 2 * SAMPLES_AHEAD
_WAIT_WORTH_A_FORK = 250_000_000  # nanoseconds
_LOOK_EVERY = 0.002  # seconds between two looks at the counters

#: For each interceptor's scope, by the types and lengths of a dataset's parts.
_pasts: "weakref.WeakKeyDictionary[object, dict[Any, _Past]]" = weakref.WeakKeyDictionary()


class _Past:
    """What the passes over datasets of one type and length have shown."""

    def __init__(self) -> None:
        self.has_fetched_again = False  #: the latest pass was no first one, and yet fetched
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._needed_before_newest: int | None = None

    def begin(self, parts: list[Any], needed: int) -> bool:
        """Return whether this is likely to be the first pass over the dataset's files.

        Many scripts make their dataset anew for each pass. So a new object is taken for new files
        only if the source was `needed`, by a fetch or a miss, since the last new one came.
        """
        if all(id(part) in self._seen for part in parts):
            return False
        for part in parts:
            with contextlib.suppress(TypeError):  # a list, say, cannot be referred to weakly
                self._seen[id(part)] = part
        before, self._needed_before_newest = self._needed_before_newest, needed
        return needed != before


class Need:
    """Whether a pass is worth a fork, which holds on to each page that training rewrites.

    The first pass over a dataset is. It should leave all cached, so a later one waits for a miss,
    unless the one before has shown otherwise. The need ends after a run of quiet samples, which
    doubles each time, so that rare misses cause few forks.
    """

    def __init__(self, counters: Counters, scope: object, parts: list[Any]) -> None:
        kind = tuple((type(part), operator.length_hint(part)) for part in parts)
        past = _pasts.setdefault(scope, {}).setdefault(kind, _Past())
        self._counters, self._past = counters, past
        self._quiet_since, self._longest_quiet, self._look_at = 0, _QUIET_SAMPLES, 0.0
        self._fetches, self._checks = counters.total(FETCHES), counters.total(CHECKS)
        self._misses, self._waited = counters.total(MISSES), counters.total(SOURCE_WAIT)
        self._is_first = past.begin(parts, self._fetches + self._misses)
        self.is_felt, past.has_fetched_again = self._is_first or past.has_fetched_again, False

    def update(self, drawn: int) -> None:
        if (now := time.monotonic()) < self._look_at:
            return
        self._look_at, total = now + _LOOK_EVERY, self._counters.total
        fetches, checks, misses, waited = map(total, (FETCHES, CHECKS, MISSES, SOURCE_WAIT))
        if fetches != self._fetches and not self._is_first:
            self._past.has_fetched_again = True
        if not self.is_felt:  # Checks that hold up no reader are no reason to start.
            self.is_felt = misses != self._misses or waited > self._waited + _WAIT_WORTH_A_FORK
            self._quiet_since = drawn
        elif (fetches, checks) != (self._fetches, self._checks):
            self._quiet_since = drawn
        elif drawn > self._quiet_since + self._longest_quiet:
            self.is_felt, self._misses, self._waited = False, misses, waited
            self._longest_quiet *= 2
        self._fetches, self._checks = fetches, checks
