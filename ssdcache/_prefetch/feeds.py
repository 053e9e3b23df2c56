"""The helper's queues of files to fetch, each for one reader and in its order of use."""

import bisect
import heapq
import itertools
import math
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Request
from ssdcache._prefetch.passes import Announcement, PassState, Progress
from ssdcache._read.reader import Reader
from ssdcache._run.counters import BYTES_FETCHED, Counters
from ssdcache._samples.resolver import Resolver
from ssdcache._samples.samples import Samples

AT_ONCE = 256
#: A worker may be this far behind the position, since a loader queues some steps for each core.
STRAGGLER_STEPS = 32 + 4 * len(os.sched_getaffinity(0))
_EARLY_STEPS = 8  # or this far ahead of the last that we heard
# A reader may stop at any time, so it earns its look-ahead: a start, and half of what it has read.
_FIRST_BYTES_AHEAD, _EARNED_SHARE, _MOST_BYTES_AHEAD = 96 << 20, 2, 4 << 30
_FILES_AHEAD_PER_REPLY = 4  # their sizes are guesses until some are known
_PAUSED_AFTER, _PAUSED_AFTER_GAPS = 8, 3  # ticks
_WASTE_SHARE = 32  # of what the run fetches
_AHEAD = Goal.AHEAD


class Clock:
    """It ticks whenever any reader moves, which tells a paused reader from a slow job."""

    now = 0


class LaneContext(NamedTuple):
    """What the feeds of one lane work with."""

    resolver: Resolver
    reader: Reader
    counters: Counters
    clock: Clock
    lane: int
    lanes: int


class FeedBatch(NamedTuple):
    """Some files of a feed that are wanted for one step, in order."""

    refs: list[Ref]
    keys: list[bytes]
    feed: "Feed"
    step: int
    wanted_at: int  #: when a reader asked for them to be prefetched


class AheadRequest(Request):
    def __init__(self, batch: FeedBatch, number: int, turn: int) -> None:
        """`turn` is its place among all that the helper has taken."""
        self.ref, self.key, self.goal = batch.refs[number], batch.keys[number], _AHEAD
        self.feed, self.step, self.wanted_at = batch.feed, batch.step, batch.wanted_at
        self.turn = turn


class Feed(ABC):
    has_steps = False  #: we are told where its reader is

    def __init__(self, lane_context: LaneContext) -> None:
        self._lane = lane_context
        self._replies = self._sized = self._bytes = 0
        self._given_up = 0
        self._fetched_before = lane_context.counters.total(BYTES_FETCHED)  # by the run
        self._must_take_again = self._is_abandoned = False
        self.heard_at = lane_context.clock.now

    @abstractmethod
    def take(self) -> list[FeedBatch] | None:
        """Return the next few files, or None if none should be fetched yet."""

    def is_paused(self) -> bool:
        return False

    def is_spent(self) -> bool:
        """Tell whether it may be forgotten when it has nothing to give."""
        return True

    def has_passed(self, step: int) -> bool:
        """Tell whether a file will never be read for this step, if it has not been."""
        return self._is_abandoned

    @property
    def is_abandoned(self) -> bool:
        return self._is_abandoned

    def abandon(self) -> None:
        """Hear that its reader has left. Prefetches outside a pass have none, and still count."""
        self._is_abandoned = self.has_steps

    def take_again(self) -> None:
        """Hear that some of what it took was dropped, to be fetched when its reader moves."""
        self._must_take_again = True

    def give_up(self, size: int) -> None:
        """Hear of bytes in overflow packs that nobody seemed to be coming for."""
        self._given_up += size

    def is_wasteful(self, excused: int, unread: int) -> bool:
        """Tell whether so much has been streamed and not read that readers must fetch their own.

        It may give up `excused` bytes. `unread` counts those that the run's readers have passed.
        """
        given_up = self._given_up - excused
        if not unread and given_up <= 0:
            return False
        fetched = self._lane.counters.total(BYTES_FETCHED)
        is_blocking = given_up * _WASTE_SHARE > fetched - self._fetched_before
        return is_blocking or unread * _WASTE_SHARE > fetched

    def note(self, entry_length: int) -> None:
        """Learn from a file that has been dealt with. Its length is 0 if that is not known."""
        self._replies += 1
        self._sized += entry_length > 0
        self._bytes += entry_length

    @property
    def mean_size(self) -> int:
        return self._bytes // max(1, self._sized)

    def _batch(self, refs: list[Ref], wanted_at: int, step: int = 0) -> FeedBatch:
        keys = self._lane.reader.keys_of(refs)
        return FeedBatch(refs, keys, self, step, wanted_at)

    def _own(self, samples: Samples | None, wanted: Any, shift: int = 0) -> list[Ref]:
        """Return this lane's part of the files, but for members of archives that are cached."""
        resolver, reader, _, _, lane, lanes = self._lane
        some = wanted[(lane + shift) % lanes :: lanes]  # a sample's members share one read
        own = resolver.refs(some) if samples is None else samples.refs(some, resolver)
        return [ref for ref in own if not (ref.member and reader.staged.holds(ref))]


class Prefetches(Feed):
    """Calls of `prefetch` outside a pass, on one dataset or with paths."""

    def __init__(self, lane_context: LaneContext) -> None:
        super().__init__(lane_context)
        self._queue: deque[Iterator[list[FeedBatch]]] = deque()

    def add(self, samples: Samples | None, news: Announcement) -> None:
        self._queue.append(self._pieces(samples, news))

    def take(self) -> list[FeedBatch] | None:
        while self._queue:
            if (batches := next(self._queue[0], None)) is not None:
                return batches
            self._queue.popleft()
        return None

    def _pieces(self, samples: Samples | None, news: Announcement) -> Iterator[list[FeedBatch]]:
        for start in range(0, len(news.wanted), AT_ONCE):
            yield [self._batch(self._own(samples, news.wanted[start : start + AT_ONCE]), news.at)]


class Coming(NamedTuple):
    """Some files of one step."""

    step: int
    serial: int
    skipped: int  #: how many of its serial's files come before these
    refs: list[Ref]
    wanted_at: int


class Paced(Feed):
    """A feed that keeps a bounded number of bytes ahead of its reader."""

    has_steps = True

    def __init__(self, lane_context: LaneContext) -> None:
        super().__init__(lane_context)
        self.position = 0  #: the steps before this one are being read, or have been
        self._coming: list[Coming] = []  # a heap
        self._ahead: deque[Coming] = deque()  # taken, and not yet reached
        self._files_ahead = self._reached = 0
        self._serials = itertools.count()
        self._gap = 0  # the ticks between its last two moves

    def take(self) -> list[FeedBatch] | None:
        """Give a step at a time, so that readers who move together take turns."""
        self._find_more()
        coming, batches, now = self._coming, [], time.time_ns()
        room, step = self._most_ahead() - self._files_ahead, coming[0].step if coming else 0
        while coming and coming[0].step == step and (room > 0 or step < self.position):
            one = heapq.heappop(coming)
            if step < self.position:
                self._reached += len(one.refs)
            else:
                if rest := one.refs[room:]:
                    heapq.heappush(coming, one._replace(skipped=one.skipped + room, refs=rest))
                    one = one._replace(refs=one.refs[:room])
                self._ahead.append(one)
                self._files_ahead += len(one.refs)
                room -= len(one.refs)
            # Any reading so far of a file that is this far ahead was for an earlier use.
            is_far = step > self.position + _EARLY_STEPS
            batches.append(self._batch(one.refs, now if is_far else one.wanted_at, step))
        return batches or None

    def is_paused(self) -> bool:
        quiet = self._lane.clock.now - self.heard_at
        return quiet > _PAUSED_AFTER + _PAUSED_AFTER_GAPS * self._gap

    def is_spent(self) -> bool:
        return self.is_paused()

    def has_passed(self, step: int) -> bool:
        return self._is_abandoned or step < self.position - STRAGGLER_STEPS

    @abstractmethod
    def _find_more(self) -> None:
        """Call `_expect` for whatever may be needed before the first in `_coming`."""

    def _expect(self, refs: list[Ref], first: float, stop: float, wanted_at: int) -> None:
        """Spread files evenly over some steps."""
        each, start = (stop - first) / max(1, len(refs)), 0

        def step_of(number: int) -> int:
            return math.floor(first + number * each)

        while start < len(refs):
            end = bisect.bisect(range(len(refs)), step := step_of(start), start, key=step_of)
            one = Coming(step, next(self._serials), 0, refs[start:end], wanted_at)
            heapq.heappush(self._coming, one)
            start = end

    def _move(self, position: int) -> None:
        clock, ahead = self._lane.clock, self._ahead
        clock.now += 1
        self._gap, self.heard_at = clock.now - self.heard_at, clock.now
        if self._must_take_again:
            self._must_take_again, self._files_ahead = False, 0
            while ahead:
                heapq.heappush(self._coming, ahead.pop())
        self.position = max(self.position, position)
        while ahead and ahead[0].step < self.position:
            self._reached += (count := len(ahead.popleft().refs))
            self._files_ahead -= count

    def _most_ahead(self) -> int:
        """Return how many files may be taken beyond the position."""
        lanes, size = self._lane.lanes, self.mean_size
        earned = _FIRST_BYTES_AHEAD // lanes + self._reached * size // _EARNED_SHARE
        fitting = min(earned, _MOST_BYTES_AHEAD // lanes) // max(1, size)
        return min(max(1, fitting), _FILES_AHEAD_PER_REPLY * (1 + self._replies))


class Announced(Paced):
    """One pass of a loader."""

    def __init__(self, lane_context: LaneContext) -> None:
        super().__init__(lane_context)
        self._news: deque[tuple[Samples | None, Announcement]] = deque()
        self.is_finished = False

    def add(self, samples: Samples | None, news: Announcement) -> None:
        self._news.extend((samples, piece) for piece in _cut(news))

    def follow(self, progress: Progress) -> None:
        if progress.position > self.position:
            self._move(progress.position)
        self._is_abandoned |= progress.state is PassState.ABANDONED
        self.is_finished |= progress.state is PassState.FINISHED

    def is_paused(self) -> bool:
        """What is left of a finished pass is the next epoch's, and that pass will announce it."""
        is_succeeded = self.is_finished and self._lane.clock.now > self.heard_at
        return is_succeeded or super().is_paused()

    def is_spent(self) -> bool:
        return self.is_finished and self.is_paused()

    def _find_more(self) -> None:
        news, coming = self._news, self._coming
        while news and not (coming and news[0][1].first >= coming[0].step + 1):
            samples, (wanted, at, _, first, stop) = news.popleft()
            if stop > self.position - STRAGGLER_STEPS:
                self._expect(self._own(samples, wanted, int(first)), first, stop, at)


def _cut(news: Announcement) -> Iterable[Announcement]:
    count = len(news.wanted)
    each = (news.stop - news.first) / max(1, count)
    for start in range(0, count, AT_ONCE):
        stop = min(start + AT_ONCE, count)
        steps = {"first": news.first + start * each, "stop": news.first + stop * each}
        yield Announcement(news.wanted[start:stop], news.at, None, **steps)
