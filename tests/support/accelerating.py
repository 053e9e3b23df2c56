"""Checks of loaders that real Accelerate has prepared. Each holds for any number of ranks."""

import itertools
import pickle

import torch
from accelerate.utils import gather_object
from torch.utils import data

from ssdcache.torch import DataLoader, DistributedSampler
from tests.support.resuming import EPOCHS, Indices, seed_all, stored

COUNT, BATCH = 12, 2


def ours(count=COUNT):
    return DistributedSampler(Indices(count), batch_size=BATCH)


class Wrapping(data.BatchSampler):
    """A batch sampler of the script's own."""

    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


#: The ways to give a loader our sampler.
NESTINGS = {
    "ours": lambda one: {"sampler": one, "batch_size": BATCH},
    "as batch_sampler": lambda one: {"batch_sampler": data.BatchSampler(one, BATCH, False)},
    "as sampler": lambda one: {"sampler": data.BatchSampler(one, BATCH, False), "batch_size": None},
    "in the script's own": lambda one: {"batch_sampler": Wrapping(one, BATCH, False)},
}
ORDERS = {
    **{name: lambda nest=nest: nest(ours()) for name, nest in NESTINGS.items()},
    "shuffle": lambda: {"shuffle": True, "batch_size": BATCH},
    "generator": lambda: ORDERS["shuffle"]() | {"generator": torch.Generator().manual_seed(1)},
}


def prepared(accelerator, order, kind=DataLoader, **options):
    return accelerator.prepare(kind(Indices(), **ORDERS[order](), **options))


def set_a_deep_epoch(loader, epoch):
    """Accelerate sets none on a sampler inside a BatchSampler that was given as `sampler`."""
    if loader.batch_sampler is None:
        loader.sampler.batch_sampler.sampler.set_epoch(epoch)


def train(loader, first=0, save=lambda steps: None):
    seen = []
    for epoch in range(first, EPOCHS):
        set_a_deep_epoch(loader, epoch)
        for batch in loader:
            seen.append(batch.tolist())
            torch.rand(())  # as dropout does
            save(len(seen))
        save(len(seen))
    return seen


def check_that_each_sample_comes_once(accelerator, order):
    for kind, count in itertools.product((DataLoader, data.DataLoader), (COUNT, 13)):
        loader = accelerator.prepare(kind(Indices(count), **NESTINGS[order](ours(count))))
        ranks, steps = gather_object([train(loader)]), len(loader)
        epochs = [
            [index for rank in ranks for batch in rank[first : first + steps] for index in batch]
            for first in (0, steps)
        ]
        for seen in epochs:
            assert set(seen) == set(range(count)), (kind, order, seen)
            assert len(seen) - count < BATCH * accelerator.num_processes
        assert epochs[0] != epochs[1], (kind, order)


def check_resuming_from_a_state(accelerator, order, **options):
    def save(steps):
        saves.append((steps, stored(loader.state_dict())))

    seed_all(0)
    loader, saves = prepared(accelerator, order, **options), []
    whole = train(loader, save=save)
    for step, state in saves[: 2 * (len(loader) + 1)]:
        for tells_the_epoch in {False, step % len(loader) == 0}:
            accelerator._dataloaders.clear()
            seed_all(1)
            loader = prepared(accelerator, order, **options)
            loader.load_state_dict(state)
            if tells_the_epoch:
                loader.set_epoch(step // len(loader))
            assert train(loader, step // len(loader)) == whole[step:], (order, step)


def check_resuming_from_save_state(accelerator, order, folder):
    """`save_state` keeps only the first rank's copy of what is registered."""

    def begin():
        accelerator.free_memory()
        accelerator._custom_objects.clear()
        accelerator.register_for_checkpointing(loader := prepared(accelerator, order))
        return loader

    seed_all(0)
    whole = train(loader := begin(), save=lambda steps: accelerator.save_state(f"{folder}/{steps}"))
    accelerator.wait_for_everyone()
    for step in range(1, 2 * len(loader) + 1):
        seed_all(1)
        loader = begin()
        accelerator.load_state(f"{folder}/{step}")
        assert train(loader, step // len(loader)) == whole[step:], (order, step)


def check_skipping_first_batches(accelerator, order):
    """This is how Accelerate's own examples resume."""
    whole = train(loader := prepared(accelerator, order))
    for step in range(2 * len(loader)):
        loader = prepared(accelerator, order)
        epoch, done = divmod(step, len(loader))
        loader.set_epoch(epoch)
        set_a_deep_epoch(loader, epoch)
        seen = [batch.tolist() for batch in accelerator.skip_first_batches(loader, done)]
        loader.set_epoch(epoch + 1)
        assert seen + train(loader, epoch + 1) == whole[step:], (order, step)


def check_that_the_batches_are_those_of_torchs_loader(accelerator, order):
    runs = []
    for kind in (data.DataLoader, DataLoader):
        seed_all(0)
        loader = prepared(accelerator, order, kind)
        runs.append((train(loader), train(pickle.loads(pickle.dumps(loader))), torch.rand(())))
    assert runs[0] == runs[1], order


def check_all(accelerator, folder):
    # On one rank, Accelerate itself fails on any BatchSampler that is given as `sampler`.
    for order in (one for one in ORDERS if one != "as sampler" or accelerator.num_processes > 1):
        check_that_the_batches_are_those_of_torchs_loader(accelerator, order)
        check_resuming_from_a_state(accelerator, order)
        if order in NESTINGS:
            check_that_each_sample_comes_once(accelerator, order)
            check_skipping_first_batches(accelerator, order)
        if order in ("ours", "shuffle"):
            check_resuming_from_save_state(accelerator, order, f"{folder}/{order}")
