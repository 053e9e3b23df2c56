"""Loaders whose batches are their indices, and training runs that are broken off and resumed."""

import io
import random

import numpy as np
import torch
from torch.utils import data

import ssdcache.torch

COUNT, BATCH, STEPS, EPOCHS = 12, 4, 3, 3


class Indices:
    """It has no `prefetch`, which would cost a fork for each pass of an unknown sampler."""

    def __init__(self, count=COUNT):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor(index)


class Shuffled(data.Sampler):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __len__(self):
        return COUNT

    def __iter__(self):
        self.shuffle(order := list(range(COUNT)))
        return iter(order)


class CountsItsEpochs(data.DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


ORDERS = {
    "ours": lambda: {"sampler": ssdcache.torch.DistributedSampler(Indices(), batch_size=BATCH)},
    "torch's": lambda: {"sampler": data.DistributedSampler(Indices(), 1, 0)},
    "self-counting": lambda: {"sampler": CountsItsEpochs(Indices(), 1, 0)},
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * COUNT, COUNT)},
    "random": lambda: {"sampler": Shuffled(random.shuffle)},
    "numpy": lambda: {"sampler": Shuffled(np.random.shuffle)},
}


def seed_all(seed):
    for function in (torch.manual_seed, random.seed, np.random.seed):
        function(seed)


def make_loader(order, kind=ssdcache.torch.DataLoader, **options):
    return kind(Indices(), BATCH, **ORDERS[order](), **options)


def stored(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
