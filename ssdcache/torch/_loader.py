"""torch's DataLoader, with fetch-ahead and a state that can be saved."""

import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.utils.data

from ssdcache._cache import monitored
from ssdcache._watch.epochs import Epoch
from ssdcache.torch._order import Order

T = TypeVar("T")


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes torch's arguments and any sampler, and never shards by itself.

    It reads the sampler ahead, and calls `dataset.prefetch(indices)`, through Subset and
    ConcatDataset, on any dataset that has such a method.
    """

    _order: Order | None = None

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
            return super().__iter__()
        order = self._resumable()
        order.begin()
        return _Pass(order, _EpochLog(order.epoch), super().__iter__())

    @property
    def _has_sampler(self) -> bool:
        return not isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def _index_sampler(self) -> Any:
        return self._resumable() if self._has_sampler else super()._index_sampler

    def _resumable(self) -> Order:
        if self._order is None:
            self._order = Order(self.dataset, super()._index_sampler, self._auto_collation)
        return self._order


class _EpochLog:
    """Credits an epoch with what each open cache counted while it lasted."""

    def __init__(self, number: int) -> None:
        self._number, self._began = number, time.monotonic()
        self._before = {cache: cache.stats() for cache in monitored()}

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
    def __init__(self, order: Order, log: _EpochLog, batches: Iterator[Any]) -> None:
        self._order, self._log, self._batches = order, log, batches

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._order)

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._order.finished = True
            self._log.finish()
            raise
        except Exception:  # a script that carries on has passed this batch too
            self._order.advance()
            raise
        self._order.advance()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)
