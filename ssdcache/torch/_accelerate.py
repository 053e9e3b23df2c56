"""Surviving `accelerator.prepare`, which builds a loader of its own and shards the sampler again.

Accelerate has no hook for either, so the function that does it is wrapped, and so are its loaders'
`set_epoch` and `load_state_dict`. Loaders that use nothing of ours pass straight through.
"""

import copy
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from ssdcache._order.schedule import unpadded_batch

_INNER = ("sampler", "batch_sampler")  # the usual names for what a sampler wraps

#: The loaders of ours inside Accelerate's, by the id of the sampler that each draws from.
_adopted: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _AllShards(data.Sampler[int]):
    """Every rank's batches in turn, from which Accelerate deals each rank its own."""

    _is_stateless = True

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return min(len(self.sampler.dataset), int(self.sampler.total_size))

    def __iter__(self) -> Iterator[int]:
        schedule, epoch = self.sampler.schedule, self.sampler.epoch
        turns = itertools.product(range(len(schedule)), range(schedule.num_shards))
        batches = (unpadded_batch(schedule, epoch, *turn).tolist() for turn in turns)
        return itertools.islice(itertools.chain.from_iterable(batches), len(self))

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


def is_sharded(batches: Any) -> bool:
    return _is_accelerates(batches, "BatchSamplerShard")


def unwrapped(sampler: Any) -> Any:
    """Return a sampler as the script made it."""
    while is_sharded(sampler) or _is_accelerates(sampler, "SkipBatchSampler"):
        sampler = sampler.batch_sampler
    return sampler.sampler if isinstance(sampler, _AllShards) else sampler


def _is_accelerates(thing: Any, name: str) -> bool:
    return (type(thing).__module__, type(thing).__name__) == ("accelerate.data_loader", name)


def adapt() -> None:
    """Wrap Accelerate's functions, if the script has imported it."""
    module: Any = sys.modules.get("accelerate.accelerator")
    real = getattr(module, "prepare_data_loader", None)
    if real and getattr(real, "func", None) is not _prepare:
        module.prepare_data_loader = functools.partial(_prepare, real)
        loaders = sys.modules["accelerate.data_loader"]
        for kind in (loaders.DataLoaderShard, loaders.DataLoaderDispatcher):
            kind.set_epoch = functools.partialmethod(_set_epoch, kind.set_epoch)
        # On the class: a loader that referred to itself would keep its workers alive.
        shard = loaders.DataLoaderShard
        if load := getattr(shard, "load_state_dict", None):
            shard.load_state_dict = functools.partialmethod(_load, load)


def _prepare(real: Any, loader: Any, *arguments: Any, **options: Any) -> Any:
    from ssdcache.torch import DataLoader

    prepared = real(_unsharded(loader), *arguments, **options)
    if isinstance(loader, DataLoader) and loader._has_sampler and _adopt(prepared):
        order = prepared.base_dataloader._resumable()
        if _is_accelerates(prepared, "DataLoaderShard"):
            prepared._update_state_dict = order.mark  # called before each batch that it draws early
            prepared.state_dict = prepared.base_dataloader.state_dict
            del prepared.load_state_dict
        if state := loader._resumable().pending:
            prepared.load_state_dict(state)
        loader._prepared = prepared
    return prepared


def _adopt(prepared: Any) -> bool:
    """Make the torch loader inside one of Accelerate's into ours."""
    from ssdcache.torch import DataLoader

    if type(base := getattr(prepared, "base_dataloader", None)) is not data.DataLoader:
        return False
    _adopted[id(base._index_sampler)] = base
    base.__class__ = DataLoader
    prepared._update_state_dict = _do_nothing
    prepared.state_dict = prepared.load_state_dict = _refuse_state
    return True


def _do_nothing() -> None:
    pass


def _refuse_state(*_: Any) -> None:
    raise ValueError(
        "With dispatch_batches or skip_first_batches, a loader has no position that can be saved "
        "or loaded. Count its steps, and resume with accelerator.skip_first_batches."
    )


def _load(prepared: Any, real: Any, state_dict: dict[str, Any]) -> None:
    from ssdcache.torch import DataLoader

    real(prepared, state_dict)
    if isinstance(base := prepared.base_dataloader, DataLoader):
        prepared.set_epoch(base._resumable().next_epoch)


def _set_epoch(prepared: Any, real: Any, epoch: int) -> None:
    """Accelerate calls this before each pass, with its own count of them."""
    from ssdcache.torch import DataLoader

    base = getattr(prepared, "base_dataloader", prepared)
    batches = base.sampler if base.batch_sampler is None else base.batch_sampler
    if _is_accelerates(batches, "SkipBatchSampler") and id(batches.batch_sampler) in _adopted:
        _adopt(prepared)
    if isinstance(base, DataLoader) and base._has_sampler:
        order = base._resumable()
        if epoch == prepared.iteration:
            if order.pending:  # the script may have set the sampler to the saved epoch
                epoch = order.next_epoch
            elif order.latest.had_nothing_left and order.latest.epoch == epoch:
                epoch += 1  # Accelerate does not count an empty pass
        order.expect(epoch)
    real(prepared, epoch)


def _wrapped_by(outer: Any) -> dict[str, Any]:
    """Return the samplers that a loader or a sampler holds, by their names there."""
    held = getattr(outer, "__dict__", {}).items()
    return {name: one for name, one in held if name in _INNER or isinstance(one, data.Sampler)}


def _ours_in(sampler: Any) -> Any:
    from ssdcache.torch import DistributedSampler

    waiting, seen = [sampler], set()
    while waiting:
        if isinstance(one := waiting.pop(), DistributedSampler):
            return one
        if id(one) not in seen:
            seen.add(id(one))
            waiting += _wrapped_by(one).values()
    return None


def _unsharded(outer: Any) -> Any:
    """Return a copy of a loader or a sampler in which ours, at any depth, gives every shard."""
    from ssdcache.torch import DistributedSampler

    if (ours := _ours_in(outer)) is None or ours.num_replicas == 1:
        return outer
    if ours is not outer:
        inner = {name: _unsharded(one) for name, one in _wrapped_by(outer).items()}
        vars(outer := copy.copy(outer)).update(inner)
        return outer
    if type(ours).__iter__ is not DistributedSampler.__iter__:
        raise ValueError(
            f"Accelerate would shard {type(ours).__name__} a second time, and skip "
            "samples. Pass shuffle=True instead of it, or leave the loader out of prepare()."
        )
    return _AllShards(ours)
