"""Learning which indices a sampler will give, without changing what it or anything else draws.

A sampler may draw lazily from a generator that the transforms share, or follow the training. So
only torch's own stateless samplers are really read ahead. Any other is left to be read when torch
reads it, while a forked copy runs ahead and reports its batches as guesses.
"""

import functools
import itertools
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from torch.utils import data

from ssdcache._prefetch.passes import Pass, Span, entered
from ssdcache._prefetch.window import SAMPLES_AHEAD
from ssdcache.torch._sandbox import Sandbox

log = logging.getLogger("ssdcache")

_ANNOUNCED_AT_ONCE = 256
_BATCHES_AHEAD = 8
_FIRST_GUESS_WAIT = 1.0  # seconds
_MOST_WRONG_GUESSES = 3
_DRAWN_AT_THE_START = (
    *(data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, range, list, tuple, np.ndarray),
)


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

    def announce(self, indices: list[Any]) -> None:
        for part, own in split(self.dataset, indices):
            if can_prefetch(part):
                part.prefetch(own)

    def give_up(self, reason: str) -> None:
        _warn_once(f"Samples of {type(self.dataset).__name__} are not fetched ahead: {reason}.")


_warn_once = functools.cache(log.warning)

#: `ssdcache.enable` puts one here that also serves datasets without a `prefetch`.
audience_for: Callable[[Any], Audience] = Audience


def flat(batch: Any, batched: bool) -> list[Any]:
    return list(batch) if batched or isinstance(batch, list) else [batch]


def is_stateless(sampler: Any) -> bool:
    """Tell whether all that can be seen of a pass happens as its first index is drawn."""
    kind = type(sampler)
    if kind is data.BatchSampler:
        return is_stateless(sampler.sampler)
    if kind is data.RandomSampler:
        return sampler.generator is None
    if (kind.__module__, kind.__name__) == ("accelerate.data_loader", "BatchSamplerShard"):
        return is_stateless(sampler.batch_sampler)
    return kind in _DRAWN_AT_THE_START or vars(kind).get("_is_stateless", False)


def read_ahead(
    batches: Iterator[Any],
    audience: Audience,
    *,
    batched: bool,
    stateless: bool,
    following: Iterable[list[int]] = (),
) -> Iterator[Any]:
    """Yield the batches, having announced each well before. `following` is the next epoch."""
    if not audience.is_listening():
        return batches
    if stateless:
        return _drawn_early(batches, audience, batched, iter(following))
    return _guessed(batches, audience, batched)


class Announced:
    """A sampler that announces its indices ahead, and otherwise is the one that it wraps."""

    def __init__(self, sampler: Any, dataset: Any, batched: bool) -> None:
        self._sampler, self._dataset, self._batched = sampler, dataset, batched

    def __iter__(self) -> Iterator[Any]:
        audience, stateless = audience_for(self._dataset), is_stateless(self._sampler)
        return read_ahead(iter(self._sampler), audience, batched=self._batched, stateless=stateless)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)


def _is_far_enough(samples: int, batches: int) -> bool:
    return samples > SAMPLES_AHEAD and batches > _BATCHES_AHEAD


def _drawn_early(
    batches: Iterator[Any], audience: Audience, batched: bool, following: Iterator[list[int]]
) -> Iterator[Any]:
    waiting: deque[Any] = deque()
    unannounced: list[Any] = []
    tour, ahead, drawn, announced = Pass(), 0, 0, 0

    def announce(indices: list[Any]) -> None:
        nonlocal announced
        with entered(Span(tour, announced, drawn)):
            audience.announce(indices)
        announced = drawn

    try:
        for drawn, batch in enumerate(batches, 1):  # noqa: B007
            indices = flat(batch, batched)
            waiting.append(batch)
            unannounced += indices
            ahead += len(indices)
            if len(unannounced) >= _ANNOUNCED_AT_ONCE:
                announce(unannounced)
                unannounced = []
            if _is_far_enough(ahead, len(waiting)):
                ahead -= len(flat(waiting[0], batched))
                tour.advance()
                yield waiting.popleft()
        if unannounced:
            announce(unannounced)
        while waiting:  # The window slides on into the next epoch, where that is known.
            if indices := next(following, []):
                drawn += 1
                announce(indices)
            tour.advance()
            yield waiting.popleft()
    finally:
        tour.end(is_finished=not waiting)


def _guessed(batches: Iterator[Any], audience: Audience, batched: bool) -> Iterator[Any]:
    reason = "its sampler's order depends on what training draws or does meanwhile"
    for _ in range(_MOST_WRONG_GUESSES):
        try:
            guesses = _Guesses(batches, audience, batched)
        except OSError as error:
            reason = f"no process could be started to read its sampler ahead ({error})"
            break
        try:
            if (yield from guesses.follow(batches)):
                return
        finally:
            guesses.close()
    audience.give_up(reason)
    yield from batches


class _Guesses:
    """What a copy of a sampler's iterator gives, from where the real one stands."""

    def __init__(self, batches: Iterator[Any], audience: Audience, batched: bool) -> None:
        self._audience, self._batched = audience, batched
        self._sandbox = Sandbox(functools.partial(_report, batches, batched))
        self._pass, self._is_finished = Pass(), False
        self._waiting: deque[list[Any]] = deque()
        self._samples = self._received = 0
        self._has_ended = False

    def follow(self, batches: Iterator[Any]) -> Generator[Any, None, bool]:
        """Yield the real batches. Return true at their end, and false after a wrong guess."""
        step = 0
        for step, batch in enumerate(batches):
            self._receive(step, 0 if step else _FIRST_GUESS_WAIT)
            is_wrong = False
            if self._waiting:
                guess = self._waiting.popleft()
                self._samples -= len(guess)
                is_wrong = repr(guess) != repr(flat(batch, self._batched))
            self._pass.advance()
            yield batch
            if is_wrong:
                return False
        self._is_finished = True
        if step and not self._received:
            self._audience.give_up("its sampler does not run in a forked process")
        return True

    def close(self) -> None:
        self._pass.end(self._is_finished)
        self._sandbox.close()

    def _receive(self, step: int, patience: float) -> None:
        connection, deadline = self._sandbox.connection, time.monotonic() + patience
        while not (self._has_ended or _is_far_enough(self._samples, len(self._waiting))):
            try:
                if not connection.poll(max(0, deadline - time.monotonic())):
                    return
                group = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                self._has_ended = True
                return
            in_time = group[max(0, step - self._received) :]
            self._received += len(group)
            self._waiting += in_time
            if indices := list(itertools.chain.from_iterable(in_time)):
                self._samples += len(indices)
                with entered(Span(self._pass, self._received - len(in_time), self._received)):
                    self._audience.announce(indices)


def _report(batches: Iterator[Any], batched: bool, connection: Connection) -> None:
    group: list[list[Any]] = []
    samples = 0
    for batch in batches:
        group.append(flat(batch, batched))
        samples += len(group[-1])
        if samples >= _ANNOUNCED_AT_ONCE:
            connection.send_bytes(pickle.dumps(group))  # `send` would share tensors through files
            group, samples = [], 0
    connection.send_bytes(pickle.dumps(group))
