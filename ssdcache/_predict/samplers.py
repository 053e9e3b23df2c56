"""Copies of a sampler, which can run ahead while the real one is left alone.

A sampler whose code we know is copied in this process, with a random generator of its own. Any
other may draw from a generator that the transforms share, or count its steps, so it is copied by
forking.
"""

import copy
import functools
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ssdcache._predict.indices import flat, pickled
from ssdcache._predict.sandbox import Sandbox

_SEQUENCES = (range, list, tuple, np.ndarray, torch.Tensor)
_FIRST_STEP_WAIT = 1.0  # seconds in all
_NEXT_MESSAGE_WAIT = 0.005  # seconds, which only a slow sampler exceeds
_SENT_AT_ONCE = 256  # samples
#: A fork ends after so many samples, since it holds on to each page that training rewrites.
SAMPLES_OF_A_FORK = 1 << 18


def copy_of(sampler: Any) -> Any:
    """Return an iterable of what `sampler` gives if it is first drawn from now, or else None."""
    kind = type(sampler)
    if kind is torch.Tensor:  # its iterator would make an object for each element at once
        return (sampler[place] for place in range(len(sampler)))
    if kind in _SEQUENCES:
        return sampler
    if kind in (data.SequentialSampler, data.DistributedSampler) or vars(kind).get("_is_stateless"):
        return _with(sampler)
    if kind is data.BatchSampler:
        return _around_a_copy(sampler, "sampler")
    if (kind.__module__, kind.__name__) == ("accelerate.data_loader", "BatchSamplerShard"):
        return _around_a_copy(sampler, "batch_sampler")
    if kind is data.RandomSampler:
        generator = _cloned(sampler.generator)
        if sampler.generator is None:  # it seeds one from the global generator
            seed = torch.empty((), dtype=torch.int64).random_(generator=generator)
            generator.manual_seed(int(seed))
        return _with(sampler, generator=generator)
    if (kind is data.SubsetRandomSampler and type(sampler.indices) in _SEQUENCES) or (
        kind is data.WeightedRandomSampler and sampler.weights.is_cpu
    ):
        return _with(sampler, generator=_cloned(sampler.generator))
    return None


def _with(sampler: Any, /, **attributes: Any) -> Any:
    vars(made := copy.copy(sampler)).update(attributes)
    return made


def _around_a_copy(sampler: Any, name: str) -> Any:
    inner = copy_of(getattr(sampler, name))
    return None if inner is None else _with(sampler, **{name: inner})


def _cloned(generator: torch.Generator | None) -> torch.Generator:
    generator = generator or torch.default_generator
    return torch.Generator(generator.device).set_state(generator.get_state())


class LocalCopy:
    """The batches of a copy in this process."""

    def __init__(self, batches: Iterable[Any], batched: bool) -> None:
        self._batches = (flat(batch, batched) for batch in batches)
        self.has_ended = False

    def take(self) -> list[Any] | None:
        """Return the indices of the next batch, or None if there is none for now."""
        try:
            return next(self._batches)
        except Exception:  # its end, or an error that the real one will raise in its time
            self.has_ended = True
            return None

    def keep_up(self) -> None:
        """Do what is due at each step."""

    def close(self) -> None:
        pass


class ForkedCopy:
    """The batches of a forked copy of an iterator, from where that stands now.

    It has the methods of LocalCopy. Raises OSError if there can be no fork.
    """

    def __init__(self, batches: Iterator[Any], batched: bool) -> None:
        self._sandbox = Sandbox(functools.partial(_report, batches, batched))
        self._messages: deque[bytes] = deque()
        self._batches: deque[list[Any]] = deque()
        self._wait_until = time.monotonic() + _FIRST_STEP_WAIT

    @property
    def has_ended(self) -> bool:
        return self._sandbox.connection.closed and not (self._messages or self._batches)

    def take(self) -> list[Any] | None:
        while self._messages and not self._batches:
            self._batches += pickle.loads(self._messages.popleft())
        return self._batches.popleft() if self._batches else None

    def keep_up(self) -> None:
        """Receive all that has come, however early, so that the fork can end.

        The first step waits for a quick sampler's end, before training can rewrite any page.
        """
        connection, wait = self._sandbox.connection, _FIRST_STEP_WAIT
        until, self._wait_until = self._wait_until, 0.0
        try:
            while not connection.closed and connection.poll(min(wait, _left(until))):
                self._messages.append(connection.recv_bytes())
                wait = _NEXT_MESSAGE_WAIT
        except (EOFError, OSError):
            self.close()

    def close(self) -> None:
        # If the garbage collector has ended the fork, it may have closed the descriptor already.
        if self._sandbox.close.alive:
            self._sandbox.connection.close()
        self._sandbox.close()


def _left(until: float) -> float:
    return max(0, until - time.monotonic())


def _report(batches: Iterator[Any], batched: bool, connection: Connection) -> None:
    group: list[list[Any]] = []
    samples = sent = 0
    try:
        while samples < SAMPLES_OF_A_FORK:
            group.append(flat(next(batches), batched))
            samples += len(group[-1]) or 1
            if samples - sent >= _SENT_AT_ONCE:
                connection.send_bytes(pickled(group))
                group, sent = [], samples
    finally:
        connection.send_bytes(pickled(group))
