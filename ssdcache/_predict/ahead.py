"""Announcing a loader's samples ahead of need, without changing what it or anything else draws.

The script's own iterator is touched only as torch touches it: one `next` for each step. What is
announced comes from a copy of it, and is a guess that each real batch is checked against.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ssdcache._predict import interception
from ssdcache._predict.announcer import Announcer
from ssdcache._predict.indices import can_look_into, flat, values
from ssdcache._predict.samplers import ForkedCopy, LocalCopy
from ssdcache._prefetch.passes import Pass, Span, entered
from ssdcache._prefetch.window import SAMPLES_AHEAD

_ANNOUNCED_AT_ONCE = 256
_BATCHES_AHEAD = 8
_MOST_FAILED_FORKS = 3  # in a row, after which the pass is no longer announced
_WORTH_A_FORK = 8 * SAMPLES_AHEAD  # samples guessed right, after which a fork has not failed


def announcer_for(dataset: Any) -> Announcer:
    """While files are intercepted, a dataset needs no `prefetch`."""
    if not (interceptor := interception.current()):
        return Announcer(dataset)
    from ssdcache._predict.files import FileAnnouncer

    return FileAnnouncer(dataset, interceptor)


def read_ahead(
    batches: Iterator[Any],
    announcer: Announcer,
    *,
    batched: bool,
    foresee: Callable[[], Iterable[Any] | None],
    following: Iterable[list[int]] = (),
) -> Iterator[Any]:
    """Return an iterator whose every `next` is one of `batches`, announced well before.

    `foresee` is called just before the first. It returns the same batches from elsewhere, as
    `copy_of(sampler)` does, and changes nothing. If it returns None or is wrong, `batches` is
    copied by forking. `following` is the next epoch.
    """
    if not announcer.can_announce():
        return batches
    return _ReadAhead(batches, announcer, batched, foresee, iter(following))


class _ReadAhead:
    """It is no generator, since a sampler may go on after it has raised or ended."""

    def __init__(
        self,
        batches: Iterator[Any],
        announcer: Announcer,
        batched: bool,
        foresee: Callable[[], Iterable[Any] | None],
        following: Iterator[list[int]],
    ) -> None:
        self._batches, self._announcer, self._batched = batches, announcer, batched
        self._foresee: Callable[[], Iterable[Any] | None] | None = foresee
        self._following = following
        self._forecast: _Forecast | None = None
        self._drawn = self._failed_forks = 0
        self._is_over = False

    def __iter__(self) -> "_ReadAhead":
        return self

    def __next__(self) -> Any:
        if self._foresee:
            self._safely(self._begin)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end(is_finished=True)
            raise
        self._safely(self._step, batch)
        return batch

    def _safely(self, action: Callable[..., None], *arguments: Any) -> None:
        """A wrong index far ahead, say, must not fail a step that torch would have taken."""
        try:
            if not self._is_over:
                action(*arguments)
        except Exception as error:
            self._give_up(f"{type(error).__name__}: {error}")

    def _begin(self) -> None:
        foresee, self._foresee = self._foresee, None
        if foresee and (foreseen := foresee()) is not None:
            copy = LocalCopy(foreseen, self._batched)
            self._forecast = _Forecast(copy, self._announcer, self._following)
        elif not self._announcer.is_resting(0):
            self._fork()

    def _step(self, batch: Any) -> None:
        indices = flat(batch, self._batched) if can_look_into(batch, self._batched) else None
        is_resting = self._announcer.is_resting(self._drawn)
        self._drawn += len(indices) if indices else 1
        if forecast := self._forecast:
            if forecast.step(indices, is_resting):
                return
            forecast.close(is_finished=False)
            self._forecast = None
            if forecast.right >= _WORTH_A_FORK:
                self._failed_forks = 0
            elif isinstance(forecast.copy, ForkedCopy):
                self._failed_forks += 1
            if self._failed_forks == _MOST_FAILED_FORKS:
                return self._give_up(
                    "its sampler's order depends on what training draws or does meanwhile"
                    if forecast.has_guessed
                    else "its sampler does not run in a forked process"
                )
        if not is_resting:
            self._fork(indices).step(indices, is_resting)

    def _fork(self, *in_hand: list[Any] | None) -> "_Forecast":
        self._forecast = _Forecast(ForkedCopy(self._batches, self._batched), self._announcer)
        for indices in in_hand:
            self._forecast.start_with(indices or [])
        return self._forecast

    def _give_up(self, reason: str) -> None:
        self._end(is_finished=False)
        self._announcer.give_up(reason)

    def _end(self, is_finished: bool) -> None:
        if self._forecast:
            self._forecast.close(is_finished)
        self._forecast, self._is_over = None, True
        self._announcer.pause()


class _Forecast:
    """What one copy gives: announced a window ahead, and checked as the real batches come.

    The two are compared index by index, so that a change of batch size spoils nothing. The steps
    of the `Pass` are the copy's batches that were announced.
    """

    def __init__(
        self,
        copy: LocalCopy | ForkedCopy,
        announcer: Announcer,
        following: Iterator[list[int]] | None = None,
    ) -> None:
        self.copy, self._announcer, self._following = copy, announcer, following
        self.right, self.has_guessed = 0, False
        self._pass, self._is_closed = Pass(), False
        self._waiting: deque[list[Any]] = deque()  # guessed, and not yet reached
        self._begun: list[Any] = []  # the values left of a batch that was reached
        self._unannounced: list[Any] = []
        self._samples_waiting = self._guessed = self._announced = 0
        self._samples_late = self._steps_late = 0  # drawn before the copy gave them
        self._is_all_announced = False

    def start_with(self, indices: list[Any]) -> None:
        """Add the batch that was drawn just before the copy was made."""
        self._expect(indices)

    def step(self, indices: list[Any] | None, is_resting: bool) -> bool:
        """Follow a real batch, whose indices may be hidden. Return whether the copy still holds."""
        self.copy.keep_up()
        if not is_resting:
            self._look_ahead()
        if indices is None:
            self._begun = []
            if self._waiting:
                self.right += len(self._reach())
            else:
                self._steps_late += 1
        else:
            count = len(indices)
            while self._waiting and len(self._begun) < count:
                self._begun += values(self._reach())
            guess, self._begun = self._begun[:count], self._begun[count:]
            if guess != values(indices[: len(guess)]):
                return False
            self.right += len(guess)
            self._samples_late += count - len(guess)
        return not (self.copy.has_ended and (self._samples_late or self._steps_late))

    def close(self, is_finished: bool) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._pass.end(is_finished)
            self.copy.close()

    def __del__(self) -> None:
        """A script that counts its steps never asks for the one after the last."""
        self.close(is_finished=self.copy.has_ended and not self._waiting)

    def _look_ahead(self) -> None:
        while self._samples_waiting <= SAMPLES_AHEAD or len(self._waiting) <= _BATCHES_AHEAD:
            if (indices := self.copy.take()) is None:
                break
            self.has_guessed = True
            if self._steps_late:
                self._steps_late -= 1
            elif self._samples_late >= max(1, len(indices)):
                self._samples_late -= len(indices)
            else:
                self._expect(indices[self._samples_late :])
                self._samples_late = 0
        else:
            return
        self._announce()
        if not self.copy.has_ended:
            return
        if self._following and (indices := next(self._following, None)):
            self._guessed += 1  # the window slides on into the next epoch
            self._unannounced = indices
            self._announce()
        elif not self._is_all_announced:
            self._is_all_announced = True
            self._announcer.pause()

    def _expect(self, indices: list[Any]) -> None:
        self._waiting.append(indices)
        self._samples_waiting += len(indices)
        self._guessed += 1
        self._unannounced += indices
        if len(self._unannounced) >= _ANNOUNCED_AT_ONCE:
            self._announce()

    def _announce(self) -> None:
        indices, self._unannounced = self._unannounced, []
        if indices:
            with entered(Span(self._pass, self._announced, self._guessed)):
                self._announcer.announce(indices)
        self._announced = self._guessed

    def _reach(self) -> list[Any]:
        self._pass.advance()
        self._samples_waiting -= len(self._waiting[0])
        return self._waiting.popleft()
