"""Dealing each epoch's samples to the shards."""

import logging
import operator
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from ssdcache._base import parse
from ssdcache._base.launcher import ranks, ranks_or_alone
from ssdcache._order.homes import Homes, are_alike, digest_of, homes_of
from ssdcache._order.pairing import Pairing, pairing_for
from ssdcache._order.permutation import Hashes, Indices, permute, permute_range, shuffle_key, spread

log = logging.getLogger("ssdcache")

_FIELDS = (
    *("_count", "_homes", "batch_size", "shuffle", "seed"),
    *("shard_id", "num_shards", "placement", "last_batch"),
)
_SHARDS = "number of fixed shards"
_PARTNER = "shuffle that it is in step with (a hash of its names)"
#: The parts of an identity that say who has which samples. They may change between epochs.
FIXED_LAYOUT = (_SHARDS, _PARTNER)

_placements_used: set[str] = set()


class _Loan(NamedTuple):
    own: Homes | None  #: the homes that a schedule has alone
    digest: str  #: of those that it has taken from its partner instead


class _Population(NamedTuple):
    size: int
    homes: Homes | None
    loan: _Loan | None


class Schedule:
    """Which samples one shard reads at each step.

    Over all shards, each epoch holds every sample exactly once, apart from what `last_batch`
    repeats ("pad") or leaves out ("drop"); "partial" does neither.

    `placement` says who gets a sample. With "nearby" the shuffle is global, and each global batch
    is dealt so that a sample tends to return to the node that has cached it. "none" deals it as
    shuffled. With "fixed", each shard keeps its samples and reshuffles only those.

    The order follows from the arguments, unless a live schedule differs from this one only by the
    names of its files. This one then takes its order, so that images and masks stay in step.
    """

    _family = ""  # only schedules of one family are paired
    _pairing: Pairing | None = None
    _loan: _Loan | None = None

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
        self._homes: Homes | None = homes_of(data, self._count)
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
        self._pairing = self._find_pairing()
        if self._pairing and not are_alike(shared := self._pairing.homes, self._homes):
            self._loan, self._homes = _Loan(self._homes, digest_of(shared)), shared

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
        real = unpadded_batch(self, epoch, step, self.shard_id)
        if self.last_batch != "pad" or len(real) == self.batch_size:
            return real
        last = (real if len(real) else unpadded_batch(self, epoch, step - 1, self.shard_id))[-1]
        return np.concatenate([real, np.full(self.batch_size - len(real), last)])

    @property
    def __ssdcache__(self) -> _Population:
        return _Population(self._count, self._homes, self._loan)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pairing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy keeps its order, and passes it on to partners that are made later."""
        vars(self).update(state)
        if (pairing := self._find_pairing()) and are_alike(pairing.homes, self._homes):
            self._pairing = pairing

    def _find_pairing(self) -> Pairing | None:
        is_fixed = self.placement == "fixed"
        if not (
            self.shuffle and (is_fixed or (self.placement == "nearby" and self.num_shards > 1))
        ):
            return None  # homes play no part in its order
        # Not by shard: the shards of one dataset must agree on its homes to hold each sample once.
        # And a fixed shard's samples come in the same order at any batch size.
        layout = (self.placement, self.num_shards, None if is_fixed else self.batch_size)
        return pairing_for((self._family, self._count, self.seed, layout), self._homes)


class ReaderSchedule(Schedule):
    """That of a DALI reader, whose native order is never that of a sampler."""

    _family = "DALI"


class UnpairedSchedule(Schedule):
    """That of a DALI reader whose native shuffle would be seeded by chance, or is used instead."""

    def _find_pairing(self) -> None:
        return None


# What the rest of the package may ask of a schedule. As functions, they stay out of its interface.


def has_dealt_by_home() -> bool:
    """Tell whether this process has drawn on a "nearby" or "fixed" order of several shards."""
    return bool(_placements_used - {"none"})


def sample_count(schedule: Schedule) -> int:
    return schedule.__ssdcache__.size


def require_size(schedule: Schedule, count: int) -> None:
    if sample_count(schedule) != count:
        raise ValueError(f"The schedule is for {sample_count(schedule)} samples, not {count}.")


def unpadded_batch(schedule: Schedule, epoch: int, step: int, shard: int) -> Indices:
    """Return any shard's samples for a step, without padding."""
    if schedule.num_shards > 1:
        _placements_used.add(schedule.placement)
    if schedule.placement == "fixed":
        return _from_own_block(schedule, epoch, step, shard)
    (count, homes, _), shards = schedule.__ssdcache__, schedule.num_shards
    start = step * shards * schedule.batch_size
    size = min(shards * schedule.batch_size, count - start)
    low, high = size * shard // shards, size * (shard + 1) // shards
    if not schedule.shuffle:
        rounds, rest = divmod(size, shards)
        dealt = np.arange(high - low) * shards + shard
        dealt[rounds:] = rounds * shards + rest * shard // shards  # the last, short round
        return start + dealt
    key = shuffle_key(schedule.seed, epoch)
    if shards == 1:
        return permute_range(start, start + size, count, key)
    if schedule.placement == "none" or low == high:
        return permute(np.arange(start + low, start + high), count, key)
    batch = permute_range(start, start + size, count, key)
    return batch[_ranked_between(spread(batch) if homes is None else homes.homes[batch], low, high)]


def _from_own_block(schedule: Schedule, epoch: int, step: int, shard: int) -> Indices:
    (count, homes, _), batch_size = schedule.__ssdcache__, schedule.batch_size
    low = count * shard // schedule.num_shards
    size = count * (shard + 1) // schedule.num_shards - low
    start, stop = step * batch_size, min((step + 1) * batch_size, size)
    if not schedule.shuffle:
        return low + np.arange(start, stop)
    # The seed orders a block but never picks its members: scripts seed each rank differently.
    ranked = low + permute_range(start, stop, size, shuffle_key(schedule.seed, epoch, shard))
    if homes is None:
        return permute(ranked, count, shuffle_key())
    return homes.by_home[ranked].astype(np.int64)


def plain_copy(schedule: Schedule) -> Schedule:
    """Return a copy that the helper can unpickle without importing a subclass's module."""
    copy = object.__new__(Schedule)
    vars(copy).update({name: getattr(schedule, name) for name in _FIELDS})
    return copy


def identity_of(schedule: Schedule) -> dict[str, Any]:
    """Return what a checkpoint must agree with for the global batches to be the same."""
    loan = schedule.__ssdcache__.loan
    return {
        "number of samples": sample_count(schedule),
        "global batch size": schedule.num_shards * schedule.batch_size,
        "shuffle": schedule.shuffle,
        "seed": schedule.seed if schedule.shuffle else None,
        _SHARDS: schedule.num_shards if schedule.placement == "fixed" else None,
        _PARTNER: loan.digest if loan and schedule.placement == "fixed" else None,
    }


def unpair(schedule: Schedule) -> None:
    """Give a schedule the order that it has alone, and keep it from passing that on."""
    _, homes, loan = schedule.__ssdcache__
    vars(schedule).update(_homes=loan.own if loan else homes, _loan=None, _pairing=None)


def resume_as_saved(schedule: Schedule, saved: dict[str, Any]) -> None:
    """Leave a partner that the saved schedule did not have, or fixed shards would trade samples."""
    if identity_of(schedule)[_PARTNER] and not saved.get(_PARTNER):
        unpair(schedule)
        log.warning(
            "A shuffle of %d samples resumes in the order that it was saved with, so it is not in "
            "step with the other of that length and seed. If their samples go together, as images "
            "and their masks do, start the next epoch without the saved state.",
            sample_count(schedule),
        )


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
    own = ranks() if shard_id is None and num_shards is None else ranks_or_alone()
    if shard_id is None and num_shards is None:
        return own.rank, own.world_size
    if shard_id is None or num_shards is None:
        raise ValueError("Give both shard_id and num_shards, or neither to ask the launcher.")
    shard_id, num_shards = operator.index(shard_id), parse.count(num_shards, "num_shards")
    if not 0 <= shard_id < num_shards:
        raise ValueError(f"shard_id is {shard_id}, but must be from 0 to {num_shards - 1}.")
    if num_shards == own.world_size and shard_id == own.local_rank != own.rank:
        log.warning(
            "shard_id is %d, this process's local rank, but its global rank is %d of %d. Every "
            "node would train on the same fraction of the data. Pass ssdcache.ranks().rank.",
            *(shard_id, own.rank, own.world_size),
        )
    return shard_id, num_shards
