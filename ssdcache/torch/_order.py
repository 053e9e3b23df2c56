"""A loader's batches of indices: read ahead of the workers, and resumable."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import BatchSampler, ConcatDataset, Subset

from ssdcache._fetch.window import SAMPLES_AHEAD
from ssdcache._order.schedule import require_same
from ssdcache.torch._sampler import DistributedSampler

_STATE_FORMAT = 1
_ANNOUNCED_AT_ONCE = 256


def prefetch(dataset: Any, indices: list[Any]) -> None:
    if hasattr(type(dataset), "prefetch") or not isinstance(dataset, Subset | ConcatDataset):
        if hasattr(dataset, "prefetch"):
            dataset.prefetch(indices)
    elif isinstance(dataset, Subset):
        prefetch(dataset.dataset, [dataset.indices[index] for index in indices])
    else:
        flat = np.array(indices) % len(dataset)
        which = np.searchsorted(dataset.cumulative_sizes, flat, side="right")
        starts = [0, *dataset.cumulative_sizes]
        for part in np.unique(which):
            prefetch(dataset.datasets[part], (flat[which == part] - starts[part]).tolist())


def _fingerprint(dataset: Any) -> str | None:
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, np.int64).tobytes()
        return xxhash.xxh3_128_hexdigest(f"{_fingerprint(dataset.dataset)}".encode() + indices)
    if isinstance(dataset, ConcatDataset):
        return xxhash.xxh3_128_hexdigest(repr(list(map(_fingerprint, dataset.datasets))).encode())
    return getattr(getattr(dataset, "_manifest", None) or dataset, "fingerprint", None)


class Order:
    """Wraps a loader's sampler of batches, or of single indices if `batched` is false."""

    def __init__(self, dataset: Any, batches: Iterable[Any], batched: bool) -> None:
        self._dataset, self._batches, self._batched = dataset, batches, batched
        self._sampler: Any = getattr(batches, "sampler", batches)
        self._ours: DistributedSampler | None = None  # if its steps are exactly the loader's
        if type(self._sampler).__iter__ is DistributedSampler.__iter__:
            size = self._sampler.batch_size
            if type(batches) is BatchSampler and batches.batch_size == size:
                self._ours = self._sampler
        self._resume: dict[str, Any] | None = None
        self._random: dict[str, Any] | None = None
        self._digests: deque[int] = deque([0])  # of the indices so far, for each step under way
        self._passes = self.epoch = self.step = 0
        self.finished = False

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def begin(self) -> None:
        """Start a pass: where a loaded state left off if it is of this epoch, else from the top."""
        resume, self._resume = self._resume, None
        self.epoch, self._passes = getattr(self._sampler, "epoch", self._passes), self._passes + 1
        resume = resume if resume and resume["epoch"] == self.epoch else None
        self.step, self.finished = resume["step"] if resume else 0, False
        self._random = resume["random"] if resume else None
        self._digests = deque([resume["digest"] if resume else 0])

    def advance(self) -> None:
        self.step += 1
        if len(self._digests) > 1:
            self._digests.popleft()

    def __iter__(self) -> Iterator[Any]:
        batches = self._scheduled(self._ours) if self._ours else self._replayed()
        waiting: deque[Any] = deque()
        unannounced: list[Any] = []
        ahead = 0
        for batch in batches:
            indices = self._flat(batch)
            waiting.append(batch)
            unannounced += indices
            ahead += len(indices)
            if len(unannounced) >= _ANNOUNCED_AT_ONCE:
                prefetch(self._dataset, unannounced)
                unannounced = []
            if ahead > SAMPLES_AHEAD and len(waiting) > 8:
                ahead -= len(self._flat(waiting[0]))
                yield waiting.popleft()
        if unannounced:
            prefetch(self._dataset, unannounced)
        following = self._ours._batches(self.epoch + 1, 0) if self._ours else iter(())
        while waiting:  # The window slides on into the next epoch, where that is known.
            if (batch := next(following, None)) is not None:
                prefetch(self._dataset, batch.tolist())
            yield waiting.popleft()

    def state(self) -> dict[str, Any]:
        if self._resume:
            return dict(self._resume)
        state = {"format": _STATE_FORMAT, "identity": self._identity(), "epoch": self.epoch}
        state |= {"step": self.step, "finished": self.finished}
        state |= {"random": self._random, "digest": self._digests[0]}
        epoch = getattr(self._sampler, "epoch", self.epoch)
        if epoch != self.epoch:  # set_epoch has been called for a pass that has not begun
            state |= {"epoch": epoch, "step": 0, "finished": False, "random": None, "digest": 0}
        return state

    def load(self, state: dict[str, Any]) -> None:
        if state.get("format") != _STATE_FORMAT:
            raise ValueError("This is not a state that ssdcache.torch.DataLoader saved.")
        identity = self._identity()
        if state["finished"] or not state["step"]:  # between epochs, any layout can follow
            identity.pop("number of fixed shards", None)
        require_same(state["identity"], identity)
        self._resume = dict(state)
        self._passes = state["epoch"] + state["finished"]
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._passes)

    def _identity(self) -> dict[str, Any]:
        files = {"list of files (its fingerprint)": _fingerprint(self._dataset)}
        if self._ours:
            return files | self._ours.schedule._identity()
        size = getattr(self._batches, "batch_size", None)
        return files | {"number of samples": len(self._dataset), "batch size": size}

    def _flat(self, batch: Any) -> list[Any]:
        return list(batch) if self._batched or isinstance(batch, list) else [batch]

    def _scheduled(self, sampler: DistributedSampler) -> Iterator[list[int]]:
        batches = sampler._batches(self.epoch, self.step)
        return (
            batch.tolist() for batch in itertools.islice(batches, max(0, len(self) - self.step))
        )

    def _replayed(self) -> Iterator[Any]:
        """Run any sampler from the random state that it began with, past the steps already done."""
        generator = getattr(self._sampler, "generator", None)
        saved, digests, done = self._random, self._digests, self.step
        with torch.random.fork_rng(devices=[], enabled=saved is not None):
            if saved:
                torch.set_rng_state(saved["global"].cpu())
                if generator is not None and saved["own"] is not None:
                    generator.set_state(saved["own"].cpu())
            own = generator.get_state() if isinstance(generator, torch.Generator) else None
            self._random = {"global": torch.get_rng_state(), "own": own}
            batches = iter(self._batches)
            first = list(itertools.islice(batches, 1))
        digest, expected = 0, digests[0]
        for step, batch in enumerate(itertools.chain(first, batches), 1):
            digest = xxhash.xxh32_intdigest(repr(self._flat(batch)).encode(), digest)
            if step > done:
                digests.append(digest)
                yield batch
            elif step == done and digest != expected:
                raise ValueError(
                    "Cannot resume: the sampler gives another order than when the state was "
                    "saved. Seed it by the epoch, or use ssdcache.torch.DistributedSampler."
                )
