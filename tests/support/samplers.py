"""Samplers of every kind that scripts use, and what scripts do to them in mid-epoch."""

import itertools
import random

import numpy as np
import torch
from torch.utils import data

COUNT = 24


class OwnIterator:
    """It notes each call, shuffles when a pass begins, and goes on after its end."""

    def __init__(self, fails_at=None):
        self.calls, self.order, self.fails_at = [], list(range(COUNT)), fails_at

    def __iter__(self):
        self.calls.append("iter")
        random.shuffle(self.order)
        self.at = 0
        return self

    def __next__(self):
        self.calls.append("next")
        self.at += 4
        if self.at == self.fails_at:
            raise KeyError
        if self.at > COUNT:
            raise StopIteration
        return self.order[self.at - 4 : self.at]


class Made:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class OnlyNext:
    def __init__(self):
        self.batches = iter([[1, 2], [3], [4, 5]])

    def __next__(self):
        return next(self.batches)


def sharing_one_iterator():
    indices = iter(range(COUNT))
    return (itertools.islice(indices, 4) for _ in range(COUNT // 4))


def reusing_one_list():
    batch = []
    for start in range(0, COUNT, 4):
        batch[:] = range(start, start + 4)
        yield batch


def seeded():
    return torch.Generator().manual_seed(1)


#: Those that are copied without a fork. Each is given a list that the script may edit.
KNOWN = {
    "sequential": lambda pool: data.SequentialSampler(pool),
    "random": lambda pool: data.RandomSampler(pool),
    "random, own generator": lambda pool: data.RandomSampler(pool, generator=seeded()),
    "with replacement": lambda pool: data.RandomSampler(pool, True, 40),
    "subset": lambda pool: data.SubsetRandomSampler(pool),
    "subset of a tensor": lambda pool: data.SubsetRandomSampler(torch.tensor(pool), seeded()),
    "weighted": lambda pool: data.WeightedRandomSampler(pool, COUNT),
    "distributed": lambda pool: data.DistributedSampler(pool, 2, 1),
    "list": lambda pool: pool,
    "array": lambda pool: np.array(pool),
    "tensor": lambda pool: torch.tensor(pool),
}
SAMPLERS = KNOWN | {
    "global generator": lambda pool: data.RandomSampler(pool, True, 40, torch.default_generator),
    "lazy": lambda pool: Made(lambda: (random.choice(pool) for _ in range(COUNT))),
    "lazy numpy": lambda pool: Made(lambda: (np.random.choice(pool) for _ in range(COUNT))),
    "used once": lambda pool: iter(pool),
    "pairs": lambda pool: Made(lambda: ((index, 224) for index in pool)),
}
BATCH_SAMPLERS = {
    "own iterator": OwnIterator,
    "failing": lambda: OwnIterator(fails_at=12),
    "only next": lambda: Made(OnlyNext),
    "iterators": lambda: Made(lambda: (map(int, row) for row in np.arange(COUNT).reshape(-1, 4))),
    "sharing one iterator": lambda: Made(sharing_one_iterator),
    "reusing one list": lambda: Made(reusing_one_list),
    "tensor rows": lambda: torch.randperm(COUNT).view(-1, 4),
    "with an empty one": lambda: [[0, 1], [], [2]],
}
# A worker cannot be sent these, or is sent them at a moment that varies.
NOT_FOR_WORKERS = ("failing", "sharing one iterator", "reusing one list")
CHANGES = {
    "batch size": lambda loader, pool: vars_of(loader.batch_sampler).update(batch_size=5),
    "append": lambda loader, pool: pool.extend([0, 1]),
    "reverse": lambda loader, pool: pool.reverse(),
    "seed": lambda loader, pool: torch.manual_seed(7),
    "epoch": lambda loader, pool: vars_of(loader.sampler).update(epoch=3),
}


def vars_of(sampler):
    return getattr(sampler, "__dict__", {})
