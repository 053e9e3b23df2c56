"""torch's DataLoader, with fetch-ahead and a state that can be saved."""

import logging
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.utils.data

from ssdcache._cache import monitored
from ssdcache._watch.epochs import Epoch
from ssdcache.torch import _accelerate, _ahead
from ssdcache.torch._order import Order, Position

log = logging.getLogger("ssdcache")

T = TypeVar("T")


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes torch's arguments and any sampler, and never shards by itself.

    It reads the sampler ahead, and calls `dataset.prefetch(indices)`, through Subset and
    ConcatDataset, on any dataset that has such a method.
    """

    _order: Order | None = None
    _was_checked = False

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":  # asked just before Accelerate rebuilds a loader
            _accelerate.adapt()
        return object.__getattribute__(self, name)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out."""
        if not getattr(self, "in_order", True):
            raise ValueError("A loader with in_order=False has no position that can be saved.")
        return self._resumable().state() if self._has_sampler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass over the saved epoch continue from the saved position."""
        if self._has_sampler:
            self._resumable().load(state)

    def __iter__(self) -> Any:
        if not self._has_sampler:
            self._check_for_a_cache(bool(monitored()))
            return super().__iter__()
        position = self._resumable().begin()
        return _Pass(self, position, _EpochLog(position.epoch), super().__iter__())

    def _check_for_a_cache(self, is_used: bool) -> None:
        was_checked, self._was_checked = self._was_checked, True
        if not (was_checked or is_used or _ahead.audience_for(self.dataset).is_listening()):
            log.warning(
                "%s reads nothing through a cache and has no prefetch method, so "
                "ssdcache.torch.DataLoader cannot speed it up. Call ssdcache.enable(root) first, "
                "or read its files with Cache.read.",
                type(_ahead.parts(self.dataset)[0]).__name__,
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


class _EpochLog:
    """Credits an epoch with what each open cache counted while it lasted."""

    def __init__(self, number: int) -> None:
        self._number, self._began = number, time.monotonic()
        self._before = {cache: cache.stats() for cache in monitored()}

    def has_reads(self) -> bool:
        return any(
            cache.stats()[name] > self._before.get(cache, {}).get(name, 0)
            for cache in monitored()
            for name in ("hits", "misses")
        )

    def finish(self) -> None:
        seconds = time.monotonic() - self._began
        for cache, before in self._before.items():
            change = {name: value - before[name] for name, value in cache.stats().items()}
            hits, samples = int(change["hits"]), int(change["hits"] + change["misses"])
            if samples and cache._monitor:
                name = ", ".join(cache._monitor.datasets) or "the data"
                waits = change["source_wait_s"], change["ssd_wait_s"]
                cache._monitor.tick(Epoch(name, self._number, samples, hits, seconds, *waits))
        self._before = {}


class _Pass:
    def __init__(
        self, loader: DataLoader[Any], position: Position, log: _EpochLog, batches: Iterator[Any]
    ) -> None:
        self._loader, self._order = loader, loader._resumable()
        self._position, self._log, self._batches = position, log, batches

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._order)

    def __next__(self) -> Any:
        if self._loader.persistent_workers:  # torch gives all passes one iterator, and restarts it
            self._position = self._order.latest
        position = self._order.latest = self._position
        try:
            batch = next(self._batches)
        except StopIteration:
            position.finished = True
            self._log.finish()
            raise
        except Exception:  # a script that carries on has passed this batch too
            position.advance()
            raise
        position.advance()
        if not self._loader._was_checked:
            self._loader._check_for_a_cache(self._log.has_reads())
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)
