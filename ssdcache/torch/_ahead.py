"""Announcing a loader's samples ahead of need, without changing what it or anything else draws.

The script's own iterator is touched only as torch touches it: one `next` for each step. What is
announced comes from a copy of it, and is a guess that each real batch is checked against.
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils import data

from ssdcache._prefetch.passes import Pass, Span, entered
from ssdcache._prefetch.window import SAMPLES_AHEAD
from ssdcache.torch._copies import ForkedCopy, LocalCopy, copy_of
from ssdcache.torch._indices import can_look_into, flat, values

__all__ = ["Audience", "audience_for", "copy_of", "flat", "parts", "read_ahead"]

log = logging.getLogger("ssdcache")

_ANNOUNCED_AT_ONCE = 256
_BATCHES_AHEAD = 8
_MOST_FAILED_FORKS = 3  # in a row
_WORTH_A_FORK = 8 * SAMPLES_AHEAD  # samples guessed right, after which a fork has not failed


def parts(dataset: Any) -> list[Any]:
    """Return the datasets that a Subset or ConcatDataset is made of, or else the dataset."""
    if not _is_composite(dataset):
        return [dataset]
    inner = [dataset.dataset] if isinstance(dataset, data.Subset) else dataset.datasets
    return [part for one in inner for part in parts(one)]


def can_prefetch(dataset: Any) -> bool:
    return callable(getattr(dataset, "prefetch", None))


def split(dataset: Any, indices: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each of a dataset's parts that holds some of the samples, with their indices there."""
    if not _is_composite(dataset):
        yield dataset, indices
    elif isinstance(dataset, data.Subset):
        yield from split(dataset.dataset, [dataset.indices[index] for index in indices])
    else:
        flat = np.array(indices) % len(dataset)
        which = np.searchsorted(dataset.cumulative_sizes, flat, side="right")
        starts = [0, *dataset.cumulative_sizes]
        for part in np.unique(which):
            yield from split(dataset.datasets[part], (flat[which == part] - starts[part]).tolist())


def _is_composite(dataset: Any) -> bool:
    is_torchs = isinstance(dataset, data.Subset | data.ConcatDataset)
    return is_torchs and not hasattr(type(dataset), "prefetch")


class Audience:
    """Whoever fetches the samples of one pass. This one calls the dataset's `prefetch`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def is_listening(self) -> bool:
        return any(map(can_prefetch, parts(self.dataset)))

    def is_resting(self, drawn: int) -> bool:
        """Tell whether announcing is of no use for now, so many samples into the pass."""
        return False

    def announce(self, indices: list[Any]) -> None:
        for part, own in split(self.dataset, indices):
            if can_prefetch(part):
                part.prefetch(own)

    def pause(self) -> None:
        """Hear that nothing more will be announced for a while, if ever."""

    def give_up(self, reason: str) -> None:
        _warn_once(f"Samples of {type(self.dataset).__name__} are not fetched ahead: {reason}.")


_warn_once = functools.cache(log.warning)

#: `ssdcache.enable` puts one here that also serves datasets without a `prefetch`.
audience_for: Callable[[Any], Audience] = Audience


def read_ahead(
    batches: Iterator[Any],
    audience: Audience,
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
    if not audience.is_listening():
        return batches
    return _ReadAhead(batches, audience, batched, foresee, iter(following))


class _ReadAhead:
    """It is no generator, since a sampler may go on after it has raised or ended."""

    def __init__(
        self,
        batches: Iterator[Any],
        audience: Audience,
        batched: bool,
        foresee: Callable[[], Iterable[Any] | None],
        following: Iterator[list[int]],
    ) -> None:
        self._batches, self._audience, self._batched = batches, audience, batched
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
            self._forecast = _Forecast(copy, self._audience, self._following)
        elif not self._audience.is_resting(0):
            self._fork()

    def _step(self, batch: Any) -> None:
        indices = flat(batch, self._batched) if can_look_into(batch, self._batched) else None
        is_resting = self._audience.is_resting(self._drawn)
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
        self._forecast = _Forecast(ForkedCopy(self._batches, self._batched), self._audience)
        for indices in in_hand:
            self._forecast.start_with(indices or [])
        return self._forecast

    def _give_up(self, reason: str) -> None:
        self._end(is_finished=False)
        self._audience.give_up(reason)

    def _end(self, is_finished: bool) -> None:
        if self._forecast:
            self._forecast.close(is_finished)
        self._forecast, self._is_over = None, True
        self._audience.pause()


class _Forecast:
    """What one copy gives: announced a window ahead, and checked as the real batches come.

    The two are compared index by index, so that a change of batch size spoils nothing. The steps
    of the `Pass` are the copy's batches that were announced.
    """

    def __init__(
        self,
        copy: LocalCopy | ForkedCopy,
        audience: Audience,
        following: Iterator[list[int]] | None = None,
    ) -> None:
        self.copy, self._audience, self._following = copy, audience, following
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
            self._audience.pause()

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
                self._audience.announce(indices)
        self._announced = self._guessed

    def _reach(self) -> list[Any]:
        self._pass.advance()
        self._samples_waiting -= len(self._waiting[0])
        return self._waiting.popleft()
