"""A loader's batches of indices: read ahead of the workers, and resumable."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import BatchSampler, ConcatDataset, Subset

from ssdcache._order.schedule import FIXED_LAYOUT, identity_of, require_same, resume_as_saved
from ssdcache._samples.manifest import Manifest
from ssdcache.torch import _ahead
from ssdcache.torch._sampler import DistributedSampler, batches_of

_STATE_FORMAT = 1


def _fingerprint(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, np.int64).tobytes()
        return xxhash.xxh3_128_hexdigest(f"{_fingerprint(dataset.dataset)}".encode() + indices)
    if isinstance(dataset, ConcatDataset):
        return xxhash.xxh3_128_hexdigest(repr(list(map(_fingerprint, dataset.datasets))).encode())
    manifest = getattr(dataset, "_manifest", None)
    found = getattr(manifest if isinstance(manifest, Manifest) else dataset, "fingerprint", None)
    return None if callable(found) else found


@dataclass
class Position:
    """How far one pass has come. Several passes over a loader may be under way at once."""

    epoch: int = 0
    step: int = 0
    finished: bool = False
    random: dict[str, Any] | None = None  #: the generators' states when the sampler began
    #: A hash of the indices so far, for this step and each later one that has been drawn.
    digests: deque[int] = field(default_factory=lambda: deque([0]))

    def advance(self) -> None:
        self.step += 1
        if len(self.digests) > 1:
            self.digests.popleft()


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
        self._passes = 0
        self.latest = Position()  #: of the pass that was last begun or advanced

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "latest" not in state:  # pickled by 0.1.0
            names = ("epoch", "step", "finished", "_random", "_digests")
            state["latest"] = Position(*map(state.pop, names))
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def begin(self) -> Position:
        """Start a pass: where a loaded state left off if it is of this epoch, else from the top."""
        resume, self._resume = self._resume, None
        epoch, self._passes = getattr(self._sampler, "epoch", self._passes), self._passes + 1
        self.latest = Position(epoch)
        if resume and resume["epoch"] == epoch:
            digests = deque([resume["digest"]])
            self.latest = Position(epoch, resume["step"], False, resume["random"], digests)
        return self.latest

    def __iter__(self) -> Iterator[Any]:
        """Give the indices of the pass that has just begun."""
        at, ours = self.latest, self._ours
        epoch, step, is_resumed = at.epoch, at.step, bool(at.random)

        def foresee() -> Iterable[Any] | None:
            if ours:
                return self._scheduled(ours, epoch, step)
            return None if is_resumed else _ahead.copy_of(self._batches)

        return _ahead.read_ahead(
            self._scheduled(ours, at.epoch, at.step) if ours else self._replayed(at),
            _ahead.audience_for(self._dataset),
            batched=self._batched,
            foresee=foresee,
            following=self._scheduled(ours, at.epoch + 1, 0) if ours else (),
        )

    def state(self) -> dict[str, Any]:
        if self._resume:
            return dict(self._resume)
        at = self.latest
        if (epoch := getattr(self._sampler, "epoch", at.epoch)) != at.epoch:
            at = Position(epoch)  # set_epoch has been called for a pass that has not begun
        state = {"format": _STATE_FORMAT, "identity": self._identity(), "epoch": at.epoch}
        state |= {"step": at.step, "finished": at.finished}
        return state | {"random": at.random, "digest": at.digests[0]}

    def load(self, state: dict[str, Any]) -> None:
        if state.get("format") != _STATE_FORMAT:
            raise ValueError("This is not a state that ssdcache.torch.DataLoader saved.")
        is_between_epochs = state["finished"] or not state["step"]
        if self._ours and not is_between_epochs:
            resume_as_saved(self._ours.schedule, state["identity"])
        identity = self._identity()
        for what in FIXED_LAYOUT if is_between_epochs else ():
            identity.pop(what, None)
        require_same(state["identity"], identity)
        self._resume = dict(state)
        self._passes = state["epoch"] + state["finished"]
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._passes)

    def _identity(self) -> dict[str, Any]:
        files = {"list of files (its fingerprint)": _fingerprint(self._dataset)}
        if self._ours:
            return files | identity_of(self._ours.schedule)
        size = getattr(self._batches, "batch_size", None)
        return files | {"number of samples": len(self._dataset), "batch size": size}

    def _scheduled(self, sampler: DistributedSampler, epoch: int, step: int) -> Iterator[list[int]]:
        batches = itertools.islice(batches_of(sampler, epoch, step), max(0, len(self) - step))
        return (batch.tolist() for batch in batches)

    def _replayed(self, at: Position) -> Iterator[Any]:
        """Run any sampler from the random state that it began with, past the steps already done."""
        if at.random:
            return self._digested(at, self._restarted(at.random))
        # Some samplers draw when their iterator is made, and others at its first index. torch
        # draws its workers' seed between the two, so each must happen when it would without us.
        before = self._random_state()
        batches = iter(self._batches)
        has_drawn = not all(map(_is_same, before.values(), self._random_state().values()))

        def noted() -> Iterator[Any]:
            at.random = before if has_drawn else self._random_state()
            yield from batches

        return self._digested(at, noted())

    def _random_state(self) -> dict[str, Any]:
        generator = getattr(self._sampler, "generator", None)
        own = generator.get_state() if isinstance(generator, torch.Generator) else None
        return {"global": torch.get_rng_state(), "own": own}

    def _restarted(self, saved: dict[str, Any]) -> Iterator[Any]:
        generator = getattr(self._sampler, "generator", None)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(saved["global"].cpu())
            if generator is not None and saved["own"] is not None:
                generator.set_state(saved["own"].cpu())
            batches = iter(self._batches)
            first = list(itertools.islice(batches, 1))
        yield from itertools.chain(first, batches)

    def _digested(self, at: Position, batches: Iterator[Any]) -> Iterator[Any]:
        digest, expected, done = 0, at.digests[0], at.step
        for step, batch in enumerate(batches, 1):
            indices = _ahead.flat(batch, self._batched)
            digest = xxhash.xxh32_intdigest(repr(indices).encode(), digest)
            if step > done:
                at.digests.append(digest)
                yield batch
            elif step == done and digest != expected:
                raise ValueError(
                    "Cannot resume: the sampler gives another order than when the state was "
                    "saved. Seed it by the epoch, or use ssdcache.torch.DistributedSampler."
                )


def _is_same(state: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return state is other or (state is not None and other is not None and state.equal(other))
