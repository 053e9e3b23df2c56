"""Announcing samples to a dataset, through Subset and ConcatDataset."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data

log = logging.getLogger("ssdcache")


def parts(dataset: Any) -> list[Any]:
    """Return the datasets that a Subset or ConcatDataset is made of, or else the dataset."""
    if not _is_composite(dataset):
        return [dataset]
    inner = [dataset.dataset] if isinstance(dataset, data.Subset) else dataset.datasets
    return [part for one in inner for part in parts(one)]


def can_prefetch(dataset: Any) -> bool:
    return callable(getattr(dataset, "prefetch", None))


def split(dataset: Any, indices: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each of a dataset's parts that holds some of the samples, with their indices there."""
    if not _is_composite(dataset):
        yield dataset, indices
    elif isinstance(dataset, data.Subset):
        yield from split(dataset.dataset, [dataset.indices[index] for index in indices])
    else:
        flat = np.array(indices) % len(dataset)
        which = np.searchsorted(dataset.cumulative_sizes, flat, side="right")
        starts = [0, *dataset.cumulative_sizes]
        for part in np.unique(which):
            yield from split(dataset.datasets[part], (flat[which == part] - starts[part]).tolist())


def _is_composite(dataset: Any) -> bool:
    is_torchs = isinstance(dataset, data.Subset | data.ConcatDataset)
    return is_torchs and not hasattr(type(dataset), "prefetch")


class Announcer:
    """Has the samples of one pass fetched ahead, by calling the dataset's `prefetch`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def can_announce(self) -> bool:
        return any(map(can_prefetch, parts(self.dataset)))

    def is_resting(self, drawn: int) -> bool:
        """Tell whether announcing is of no use for now, so many samples into the pass."""
        return False

    def announce(self, indices: list[Any]) -> None:
        for part, own in split(self.dataset, indices):
            if can_prefetch(part):
                part.prefetch(own)

    def pause(self) -> None:
        """Hear that nothing more will be announced for a while, if ever."""

    def give_up(self, reason: str) -> None:
        _warn_once(f"Samples of {type(self.dataset).__name__} are not fetched ahead: {reason}.")


_warn_once = functools.cache(log.warning)
