"""torch's DataLoader, with fetch-ahead and a state that can be saved."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.data
import xxhash

from ssdcache._predict.ahead import announcer_for
from ssdcache._predict.announcer import parts
from ssdcache._runtime import open_runs, trainers
from ssdcache.torch import _accelerate, _lightning
from ssdcache.torch._draws import Position
from ssdcache.torch._epoch_log import EpochLog
from ssdcache.torch._order import Order

log = logging.getLogger("ssdcache")

T = TypeVar("T")


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes torch's arguments and any sampler, and never shards by itself.

    It reads the sampler ahead, and calls `dataset.prefetch(indices)`, through Subset and
    ConcatDataset, on any dataset that has such a method.
    """

    _order: Order | None = None
    _prepared: Any = None  # Accelerate's loader, if that is looped over in this one's stead
    _was_checked = False

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":  # asked just before Accelerate rebuilds a loader
            _accelerate.adapt()
        return object.__getattribute__(self, name)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out."""
        if self._prepared is not None:
            return self._prepared.state_dict()  # type: ignore[no-any-return]
        if not getattr(self, "in_order", True):
            raise ValueError("A loader with in_order=False has no position that can be saved.")
        return self._resumable().state() if self._has_sampler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass over the saved epoch continue from the saved position."""
        if self._prepared is not None:
            self._prepared.load_state_dict(state)
        elif self._has_sampler:
            self._resumable().load(state)

    def __iter__(self) -> Any:
        for runtime in open_runs():
            runtime.begin_pass()
        if not self._has_sampler:
            self._check_for_a_cache(bool(trainers()))
            return super().__iter__()
        _lightning.adapt()
        order, self._prepared = self._resumable(), None
        position, check = order.begin(), None if self._was_checked else self._check_for_a_cache
        log, batches = EpochLog(), self._torchs_pass(position)
        order.note_epoch(position)
        return _LoaderIterator(order, position, log, batches, self.persistent_workers, check)

    def _torchs_pass(self, at: Position) -> Iterator[Any]:
        """torch draws a seed for the workers. Where the unbroken run drew none, we give it one.

        It would otherwise move the generator that later shuffles, and the training, draw from.
        """
        generator = self.generator
        if at.is_resumed or (at.loaded and at.epoch and self.persistent_workers):
            words = (generator or torch.default_generator).initial_seed(), at.epoch, at.step
            seed = xxhash.xxh32_intdigest(repr(words).encode())
            self.generator = torch.Generator(torch.empty(()).device).manual_seed(seed)
        try:
            return super().__iter__()
        finally:
            self.generator = generator

    def _check_for_a_cache(self, is_used: bool) -> None:
        was_checked, self._was_checked = self._was_checked, True
        if not (was_checked or is_used or announcer_for(self.dataset).can_announce()):
            log.warning(
                "%s reads nothing through a cache and has no prefetch method, so "
                "ssdcache.torch.DataLoader cannot speed it up. Call ssdcache.enable(root) first, "
                "or read its files with Cache.read.",
                type(parts(self.dataset)[0]).__name__,
            )

    @property
    def _has_sampler(self) -> bool:
        return not isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def _index_sampler(self) -> Any:
        return self._resumable() if self._has_sampler else super()._index_sampler

    def _resumable(self) -> Order:
        if self._order is None:
            batched = self._auto_collation
            batches: Any = self.batch_sampler if batched else self.sampler
            self._order = Order(self.dataset, batches, batched)
        return self._order


class _LoaderIterator:
    def __init__(
        self,
        order: Order,
        position: Position,
        log: EpochLog,
        batches: Iterator[Any],
        is_persistent: bool,
        check_for_a_cache: Callable[[bool], None] | None,
    ) -> None:
        self._order, self._position, self._log, self._batches = order, position, log, batches
        self._is_persistent, self._check_for_a_cache = is_persistent, check_for_a_cache

    def __iter__(self) -> "_LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._order)

    def __next__(self) -> Any:
        if self._is_persistent:  # torch gives all passes one iterator, and restarts it
            self._position = self._order.latest
        position = self._order.latest = self._position
        try:
            batch = next(self._batches)
        except StopIteration:
            position.finished = True
            self._log.finish(position.epoch)
            raise
        except Exception:  # a script that carries on has passed this batch too
            position.advance()
            raise
        finally:
            self._order.note_epoch(position)
            if position.is_astray:
                _refuse_another_order(position)
        position.advance()
        if check := self._check_for_a_cache:
            self._check_for_a_cache = None
            check(self._log.has_reads())
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


def _refuse_another_order(at: Position) -> None:
    cause = "the sampler gives another order than when the state was saved"
    remedy = "Seed it by the epoch, or use ssdcache.torch.DistributedSampler."
    if not (at.loaded and at.loaded.get(_lightning.UNASKED)):
        raise ValueError(f"Cannot resume: {cause}. {remedy}") from None
    at.is_astray = False
    log.warning("Epoch %d goes on with a new shuffle, since %s. %s", at.epoch, cause, remedy)
