"""Drawing one pass's batches from a sampler, in such a way that it can be done again."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash
from torch.utils.data import BatchSampler

from ssdcache._predict.indices import can_look_into, flat
from ssdcache.torch._generators import Generators, States
from ssdcache.torch._sampler import batches_of


@dataclass
class Position:
    """How far one pass has come. Several passes over a loader may be under way at once."""

    epoch: int = 0
    step: int = 0
    finished: bool = False
    random: States | None = None  #: of the generators that the sampler drew from, when it began
    #: A hash of the indices so far, for this step and each later one that has been drawn.
    #: It is None where they are not known.
    digests: deque[int | None] = field(default_factory=lambda: deque([0]))
    loaded: dict[str, Any] | None = None  #: the state that was loaded just before this pass
    is_resumed: bool = False  #: whether it goes on with that state's pass
    first_step: int = 0
    is_astray: bool = False  #: whether the sampler has then failed to give the same order
    sampler_epoch: int | None = None  #: the sampler's `epoch` when this pass last touched it

    @property
    def had_nothing_left(self) -> bool:
        return self.finished and 0 < self.first_step == self.step

    def advance(self) -> None:
        self.step += 1
        if len(self.digests) > 1:
            self.digests.popleft()


class Draws:
    """Any sampler's iterator. It is no generator, since a sampler may go on after it has raised.

    `settle` is called before the first batch, if that is when the sampler reads its epoch.
    """

    def __init__(
        self,
        batches: Any,
        batched: bool,
        generators: Generators,
        at: Position,
        settle: Callable[[], None],
    ) -> None:
        self._batches, self._batched, self._generators = batches, batched, generators
        self._at, self._settle = at, settle
        self._digest: int | None = 0
        self._has_begun = False
        self._iterator: Any = None
        self._drawn_from: States = {}
        if not at.is_resumed:
            # Some samplers draw when their iterator is made, and others at its first index. torch
            # draws its workers' seed between the two, so each must happen when it would without us.
            before = generators.states()
            self._iterator = iter(batches)
            self._drawn_from = generators.drawn_from(before)

    def __iter__(self) -> "Draws":
        return self

    def __next__(self) -> Any:
        batch = next(self._iterator) if self._has_begun else self._first()
        is_known = self._digest is not None and can_look_into(batch, self._batched)
        self._digest = self._with(batch) if is_known else None
        self._at.digests.append(self._digest)
        return batch

    def settle(self) -> None:
        if self._iterator is None or inspect.isgenerator(self._iterator):
            self._settle()

    def _first(self) -> Any:
        self.settle()
        self._has_begun = True
        if self._at.is_resumed:
            return self._replay()
        before = self._generators.states()
        try:
            if self._iterator is None:
                self._iterator = iter(self._batches)
            return next(self._iterator)
        finally:
            own = {"own": before["own"]} if "own" in before else {}
            self._at.random = own | self._generators.drawn_from(before) | self._drawn_from

    def _replay(self) -> Any:
        """Run the sampler from the random state that it began with, past the steps already done."""
        at = self._at
        with self._generators.rewound(at.random or {}):
            self._iterator = iter(self._batches)
            if not at.step:
                return next(self._iterator)
            try:
                for _ in range(at.step):
                    self._digest = self._with(next(self._iterator))
            finally:
                at.is_astray = at.digests[0] not in (None, self._digest)
                at.digests[0] = self._digest
        return next(self._iterator)

    def _with(self, batch: Any) -> int:
        return xxhash.xxh32_intdigest(repr(flat(batch, self._batched)).encode(), self._digest or 0)


def scheduled(batches: Any, epoch: int, step: int) -> Iterator[list[int]]:
    """Yield what a BatchSampler over our sampler gives from any step on, with no replay."""
    indices = (batch.tolist() for batch in batches_of(batches.sampler, epoch, step))
    rest: Any = _WithOtherIndices(batches, itertools.chain.from_iterable(indices))
    return BatchSampler.__iter__(rest)


class _WithOtherIndices:
    """A BatchSampler with other indices. It follows the real one's changes of batch size."""

    def __init__(self, batches: Any, indices: Iterator[int]) -> None:
        self._batches, self.sampler = batches, indices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)
