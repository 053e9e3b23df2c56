"""Surviving `accelerator.prepare`, which builds a loader of its own and shards the sampler again.

Accelerate has no hook for either, so the function that does it is wrapped. Loaders that use
nothing of ours pass straight through.
"""

import copy
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from ssdcache._order.schedule import unpadded_batch
from ssdcache.torch._ahead import Announced


class _AllShards(data.Sampler[int]):
    """Every rank's batches in turn, from which Accelerate deals each rank its own."""

    _is_stateless = True

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return min(len(self._sampler.dataset), int(self._sampler.total_size))

    def __iter__(self) -> Iterator[int]:
        schedule, epoch = self._sampler.schedule, self._sampler.epoch
        turns = itertools.product(range(len(schedule)), range(schedule.num_shards))
        batches = (unpadded_batch(schedule, epoch, *turn).tolist() for turn in turns)
        return itertools.islice(itertools.chain.from_iterable(batches), len(self))

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)


class _Prepared(data.DataLoader[Any]):
    @property
    def _index_sampler(self) -> Any:
        batched = self._auto_collation
        return Announced(self.batch_sampler if batched else self.sampler, self.dataset, batched)


def adapt() -> None:
    """Wrap Accelerate's function, if the script has imported it."""
    module: Any = sys.modules.get("accelerate.accelerator")
    real = getattr(module, "prepare_data_loader", None)
    if real and getattr(real, "func", None) is not _prepare:
        module.prepare_data_loader = functools.partial(_prepare, real)


def _prepare(real: Any, loader: Any, *arguments: Any, **options: Any) -> Any:
    from ssdcache.torch import DataLoader, DistributedSampler

    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", None)
    is_ours = isinstance(loader, DataLoader) and not isinstance(
        loader.dataset, data.IterableDataset
    )
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        if type(sampler).__iter__ is not DistributedSampler.__iter__:
            raise ValueError(
                f"Accelerate would shard {type(sampler).__name__} a second time, and skip "
                "samples. Pass shuffle=True instead of it, or leave the loader out of prepare()."
            )
        loader, batches = copy.copy(loader), copy.copy(batches)
        assert batches is not None
        batches.sampler = _AllShards(sampler)
        vars(loader).update(sampler=batches.sampler, batch_sampler=batches)
    prepared = real(loader, *arguments, **options)
    if is_ours and type(base := getattr(prepared, "base_dataloader", None)) is data.DataLoader:
        base.__class__ = _Prepared
    return prepared
