"""A DistributedSampler that deals each sample to the node that has it."""

from collections.abc import Iterator
from typing import Any

import torch.utils.data

from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule
from ssdcache.torch import _accelerate


class DistributedSampler(torch.utils.data.DistributedSampler[int]):
    """torch's sampler on a `Schedule`. `batch_size` is the loader's, for one rank.

    Like torch's, it gives every rank the same number of samples, by repeating at most one or, with
    `drop_last`, by leaving one out. `last_batch` picks a policy of the schedule's instead; there
    "partial" repeats a sample only on a rank that would otherwise be a step short, and hang.
    """

    _is_stateless = True

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        batch_size: int,
        placement: str = "nearby",
        last_batch: str | None = None,
    ) -> None:
        self.schedule = schedule = Schedule(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            shard_id=rank,
            num_shards=num_replicas,
            placement=placement,
            last_batch="pad" if last_batch in (None, "partial") else str(last_batch),
        )
        shards, shard, count = schedule.num_shards, schedule.shard_id, len(dataset)
        super().__init__(dataset, shards, shard, schedule.shuffle, seed, drop_last)
        self.batch_size = schedule.batch_size
        if last_batch == "partial":
            real = count * (shard + 1) // shards - count * shard // shards
            self.num_samples = max(real, (len(schedule) - 1) * self.batch_size + 1)
        elif last_batch:
            self.num_samples = len(schedule) * self.batch_size
        self.total_size = self.num_samples * shards
        _accelerate.adapt()

    def __iter__(self) -> Iterator[int]:
        for batch in batches_of(self, self.epoch, 0):
            yield from batch.tolist()


def batches_of(sampler: DistributedSampler, epoch: int, first: int) -> Iterator[Indices]:
    size = sampler.batch_size
    for step in range(first, -(-sampler.num_samples // size)):
        yield sampler.schedule.batch(epoch, step)[: sampler.num_samples - step * size]
