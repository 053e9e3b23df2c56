"""Dealing each epoch's samples to the shards."""

import logging
import operator
from collections.abc import Sized
from typing import Any

import numpy as np

from ssdcache._base import parse
from ssdcache._base.launcher import ranks
from ssdcache._order.homes import Homes
from ssdcache._order.permutation import Hashes, Indices, key_of, permute, spread

log = logging.getLogger("ssdcache")

_FIELDS = (
    *("_count", "_homes", "batch_size", "shuffle", "seed"),
    *("shard_id", "num_shards", "placement", "last_batch"),
)


class Schedule:
    """Which samples one shard reads at each step: a pure function of its arguments.

    Over all shards, each epoch holds every sample exactly once, apart from what `last_batch`
    repeats ("pad") or leaves out ("drop"); "partial" does neither.

    `placement` says who gets a sample. With "nearby" the shuffle is global, and each global batch
    is dealt so that a sample tends to return to the node that has cached it. "none" deals it as
    shuffled. With "fixed", each shard keeps its samples and reshuffles only those.
    """

    def __init__(
        self,
        data_or_count: Sized | int,
        batch_size: int,
        *,
        shuffle: bool | str = True,
        seed: int = 0,
        shard_id: int | None = None,
        num_shards: int | None = None,
        placement: str = "nearby",
        last_batch: str = "pad",
    ) -> None:
        data = data_or_count
        self._count = len(data) if isinstance(data, Sized) else operator.index(data)
        self._homes: Homes | None = getattr(data, "_manifest", None)
        self.batch_size = parse.count(batch_size, "batch_size")
        self.shuffle = parse.switch(shuffle, "shuffle")
        self.seed = operator.index(seed)
        self.shard_id, self.num_shards = _shard(shard_id, num_shards)
        self.placement = _choice("placement", placement, "nearby", "fixed", "none")
        self.last_batch = _choice("last_batch", last_batch, "pad", "partial", "drop")
        if self._count < self.num_shards:
            where = f" in {data.root}" if hasattr(data, "root") else ""
            raise ValueError(
                f"There are more shards ({self.num_shards}) than samples ({self._count}){where}. "
                "Every shard needs at least one."
            )

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on every shard."""
        steps, rest = divmod(self._count, self.num_shards * self.batch_size)
        return steps + (rest > 0 and self.last_batch != "drop")

    def batch(self, epoch: int, step: int) -> Indices:
        """Return this shard's sample indices for one step."""
        epoch, step = operator.index(epoch), operator.index(step)
        if not 0 <= step < len(self):
            raise IndexError(f"There is no step {step}: an epoch has {len(self)}.")
        if epoch < 0:
            raise ValueError(f"epoch is {epoch}, but epochs count from 0.")
        real = self._real(epoch, step, self.shard_id)
        if self.last_batch != "pad" or len(real) == self.batch_size:
            return real
        last = (real if len(real) else self._real(epoch, step - 1, self.shard_id))[-1]
        return np.concatenate([real, np.full(self.batch_size - len(real), last)])

    def _real(self, epoch: int, step: int, shard: int) -> Indices:
        """Return a shard's samples for a step, without padding."""
        if self.placement == "fixed":
            return self._from_own_block(epoch, step, shard)
        shards = self.num_shards
        start = step * shards * self.batch_size
        size = min(shards * self.batch_size, self._count - start)
        low, high = size * shard // shards, size * (shard + 1) // shards
        if not self.shuffle:
            rounds, rest = divmod(size, shards)
            dealt = np.arange(high - low) * shards + shard
            dealt[rounds:] = rounds * shards + rest * shard // shards  # the last, short round
            return start + dealt
        key = key_of(self.seed, epoch)
        if self.placement == "none" or shards == 1 or low == high:
            return permute(np.arange(start + low, start + high), self._count, key)
        batch = permute(np.arange(start, start + size), self._count, key)
        homes = spread(batch) if self._homes is None else self._homes.homes[batch]
        return batch[_ranked_between(homes, low, high)]

    def _from_own_block(self, epoch: int, step: int, shard: int) -> Indices:
        low = self._count * shard // self.num_shards
        size = self._count * (shard + 1) // self.num_shards - low
        positions = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, size))
        if not self.shuffle:
            return low + positions
        # The seed orders a block but never picks its members: scripts seed each rank differently.
        places = low + permute(positions, size, key_of(self.seed, epoch, shard))
        if self._homes is None:
            return permute(places, self._count, key_of())
        return self._homes.by_home[places].astype(np.int64)

    def _plain(self) -> "Schedule":
        """Return a copy that the helper can unpickle without importing a subclass's module."""
        copy = object.__new__(Schedule)
        vars(copy).update({name: getattr(self, name) for name in _FIELDS})
        return copy

    def _identity(self) -> dict[str, Any]:
        """Return what a checkpoint must agree with for the global batches to be the same."""
        fixed = self.placement == "fixed"
        return {
            "number of samples": self._count,
            "global batch size": self.num_shards * self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed if self.shuffle else None,
            "number of fixed shards": self.num_shards if fixed else None,
        }


def require_same(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse to resume where samples would be repeated or skipped."""
    for what, now in current.items():
        if saved.get(what) != now:
            raise ValueError(
                f"Cannot resume: the {what} was {saved.get(what)!r} when the state was saved, and "
                f"is {now!r} now. Restore that, or start the next epoch without the state."
            )


def _ranked_between(homes: Hashes, low: int, high: int) -> Indices:
    """Return, in ascending order, the positions whose homes rank from `low` to before `high`."""
    least, most = np.partition(homes, (low, high - 1))[[low, high - 1]]
    chosen = np.flatnonzero((homes >= least) & (homes <= most))
    if len(chosen) != high - low:  # equal homes at an edge
        chosen = np.sort(np.argsort(homes, kind="stable")[low:high])
    return chosen


def _choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}.")
    return value


def _shard(shard_id: int | None, num_shards: int | None) -> tuple[int, int]:
    place = ranks()
    if shard_id is None and num_shards is None:
        return place.rank, place.world_size
    if shard_id is None or num_shards is None:
        raise ValueError("Give both shard_id and num_shards, or neither to ask the launcher.")
    shard_id, num_shards = operator.index(shard_id), parse.count(num_shards, "num_shards")
    if not 0 <= shard_id < num_shards:
        raise ValueError(f"shard_id is {shard_id}, but must be from 0 to {num_shards - 1}.")
    if num_shards == place.world_size and shard_id == place.local_rank != place.rank:
        log.warning(
            "shard_id is %d, this process's local rank, but its global rank is %d of %d. Every "
            "node would train on the same fraction of the data. Pass ssdcache.ranks().rank.",
            *(shard_id, place.rank, place.world_size),
        )
    return shard_id, num_shards
