"""A loader's batches of indices: read ahead of the workers, and resumable."""

import contextlib
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import BatchSampler, ConcatDataset, Subset

from ssdcache._base.launcher import ranks_or_alone
from ssdcache._order.schedule import FIXED_LAYOUT, identity_of, require_same, resume_as_saved
from ssdcache._predict.ahead import announcer_for, read_ahead
from ssdcache._predict.samplers import copy_of
from ssdcache._samples.manifest import Manifest
from ssdcache.torch import _accelerate
from ssdcache.torch._draws import Draws, Position, scheduled
from ssdcache.torch._generators import Generators, States
from ssdcache.torch._sampler import DistributedSampler

_STATE_FORMAT = 1

State = dict[str, Any]


def _fingerprint(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, np.int64).tobytes()
        return xxhash.xxh3_128_hexdigest(f"{_fingerprint(dataset.dataset)}".encode() + indices)
    if isinstance(dataset, ConcatDataset):
        return xxhash.xxh3_128_hexdigest(repr(list(map(_fingerprint, dataset.datasets))).encode())
    manifest = getattr(dataset, "_manifest", None)
    found = getattr(manifest if isinstance(manifest, Manifest) else dataset, "fingerprint", None)
    return None if callable(found) else found


def _lazily(make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    yield from make()


def of_its_pass(state: State) -> State:
    """A state from an epoch's last step names the next epoch. Return it with the one it ends."""
    if steps := state.get("steps_before"):
        return state | {"epoch": state["epoch"] - 1, "step": steps, "steps_before": 0}
    return state


class Order:
    """Wraps a loader's sampler of batches, or of single indices if `batched` is false."""

    _marked: Position | None = None

    def __init__(self, dataset: Any, batches: Iterable[Any], batched: bool) -> None:
        self._dataset, self._batches, self._batched = dataset, batches, batched
        self._resume: State | None = None
        self._passes = 0  # the next pass's epoch, for a sampler that has none
        self.latest = Position()  #: of the pass that was last begun or advanced

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "latest" not in state:  # pickled by 0.1.0
            names = ("epoch", "step", "finished", "_random", "_digests")
            state["latest"] = Position(*map(state.pop, names))
        vars(self).update(state)
        if self.latest.sampler_epoch is None:
            self.latest.sampler_epoch = self.latest.epoch

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    @property
    def pending(self) -> State | None:
        """The state that has been loaded since the last pass began."""
        return self._resume

    @property
    def next_epoch(self) -> int:
        own = self._sampler_epoch
        return self._passes if own is None else own

    def begin(self) -> Position:
        """Start a pass: where a loaded state left off if it is of this epoch, else from the top."""
        self.latest, self._marked = self._placed(self._resume), None
        self._resume, self._passes = None, self._passes + 1
        return self.latest

    def __iter__(self) -> Iterator[Any]:
        """Give the indices of the pass that has just begun."""
        at, announcer = self.latest, announcer_for(self._dataset)
        if self._is_direct:
            foresee = functools.partial(self._scheduled, at)
            following = _lazily(lambda: scheduled(self._batches, at.epoch + 1, 0))
            return read_ahead(
                _lazily(foresee), announcer, batched=True, foresee=foresee, following=following
            )
        if self._sampler_epoch not in (None, at.epoch):  # with workers, torch calls this twice
            self._place_again(at)
        settle = functools.partial(self._settle, at)
        draws = Draws(self._batches, self._batched, self._generators, at, settle)
        self.note_epoch(at)

        def copy() -> Iterable[Any] | None:
            draws.settle()
            if not at.is_resumed:
                return copy_of(self._batches)  # type: ignore[no-any-return]
            with self._generators.rewound(at.random or {}):
                whole = copy_of(self._batches)
            return None if whole is None else itertools.islice(whole, at.step, None)

        return read_ahead(draws, announcer, batched=self._batched, foresee=copy)

    def note_epoch(self, at: Position) -> None:
        """Some samplers move their `epoch` on as they are drawn from, which begins no new one."""
        at.sampler_epoch = self._sampler_epoch

    def expect(self, epoch: int) -> None:
        """Number the next pass, where the sampler has no epoch to go by."""
        self._passes = epoch

    def mark(self) -> None:
        """Have `state` give the present step from now on, since the next is drawn early."""
        at = self.latest
        self._marked = dataclasses.replace(at, finished=False, digests=deque([at.digests[0]]))

    def state(self) -> State:
        """Return what a checkpoint holds. One that is loaded may lack the keys from `now` on.

        format          1
        epoch, step     The next batch. On an epoch's last step, step 0 of the next epoch
        finished        The loop over `epoch` has ended, so the next one follows
        identity        What a resuming loader must match
        random, digest  For other samplers than ours: their generators' states when the pass
                        began, and a hash of the indices so far
        now             Those generators' states when it was saved
        rank, seeds     Who saved it. Another rank takes over only the generators seeded alike
        steps_before    On an epoch's last step, the number of steps that it had
        """
        epoch, at = self._sampler_epoch, self._marked or self.latest
        if saved := self._resume:
            if epoch in (None, self._passes, of_its_pass(saved)["epoch"]):
                return dict(saved)
            at = self._placed(None)
        elif epoch not in (None, self.latest.sampler_epoch):  # set for a pass that has not begun
            at = self._placed(None)
        used = self.latest.random or (saved or self.latest.loaded or {}).get("now", ())
        now = self._generators.states()
        state = {"format": _STATE_FORMAT, "identity": self._identity(), "epoch": at.epoch}
        state |= {"step": at.step, "finished": at.finished}
        state |= {"random": at.random, "digest": None if self._ours else at.digests[0]}
        state |= {"now": {name: now[name] for name in used if name in now}}
        state |= {"rank": self._rank, "seeds": self._generators.seeds() if used else {}}
        if not at.finished and self._is_last(at.step):
            state |= {"epoch": at.epoch + 1, "step": 0, "steps_before": at.step}
        return state

    def load(self, state: State, *, within: bool = False) -> None:
        """Make the next pass go on from a state.

        After an epoch's last step that is the next epoch, unless the caller knows that training
        resumes `within` the saved epoch, or says so afterwards with `set_epoch`.
        """
        if state.get("format") != _STATE_FORMAT:
            raise ValueError("This is not a state that ssdcache.torch.DataLoader saved.")
        saved = of_its_pass(state)
        is_over = bool(saved["finished"] or state.get("steps_before"))
        is_over = is_over or ("rank" not in state and self._is_last(saved["step"]))
        is_between_epochs = is_over or not saved["step"]
        if (ours := self._ours) and not is_between_epochs:
            resume_as_saved(ours.schedule, saved["identity"])
        identity = self._identity()
        for what in FIXED_LAYOUT if is_between_epochs else ():
            identity.pop(what, None)
        require_same(saved["identity"], identity)

        self._resume = dict(state)
        self.restore_generators(state)
        if is_over and not (within or (saved["finished"] and "now" in saved)):
            self._finish_drawing(saved)
        self._set_epoch(saved["epoch"] + (is_over and not within))

    def restore_generators(self, state: State) -> None:
        """Put those that the sampler draws from as they were, so that later epochs follow on."""
        self._generators.restore(self._for_this_rank(state, "now"))

    def _finish_drawing(self, saved: State) -> None:
        """A sampler may draw from its generator once more after its last index, as torch's does."""
        if (random := self._for_this_rank(saved, "random")).get("own") is not None:
            self._set_epoch(saved["epoch"])
            with self._generators.rewound(random):
                deque(itertools.islice(self._batches, saved["step"] + 1), maxlen=0)

    def _set_epoch(self, epoch: int) -> None:
        self._passes = epoch
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def _placed(self, loaded: State | None) -> Position:
        at = Position(self.next_epoch, loaded=loaded, sampler_epoch=self._sampler_epoch)
        if loaded and (saved := of_its_pass(loaded))["epoch"] == at.epoch:
            at.is_resumed = bool(saved["step"]) or saved["random"] is not None
            at.step = at.first_step = saved["step"]
            at.random = self._for_this_rank(saved, "random") if at.is_resumed else None
            # Lightning gives rank 0's state to every rank, though each has other indices.
            if at.step:
                at.digests[0] = saved["digest"] if saved.get("rank", 0) == self._rank else None
        return at

    def _settle(self, at: Position) -> None:
        """Follow a `set_epoch` between `iter` and the first draw, as the sampler itself would."""
        if self._sampler_epoch != at.sampler_epoch:
            self._place_again(at)

    def _place_again(self, at: Position) -> None:
        vars(at).update(vars(self._placed(at.loaded)))

    def _scheduled(self, at: Position) -> Iterator[list[int]]:
        self._settle(at)
        return scheduled(self._batches, at.epoch, at.step)

    def _for_this_rank(self, state: State, key: str) -> States:
        """Ranks that were seeded apart must not all take the generators of the one that saved."""
        states: States = state.get(key) or {}
        if state.get("rank", self._rank) == self._rank:
            return states
        seeds = state["seeds"]
        if _accelerate.is_sharded(self._batches):  # which gives every rank the first's generator
            seeds = seeds | {"own": self._generators.seeds().get("own")}
        return self._generators.seeded_alike(states, seeds)

    def _identity(self) -> dict[str, Any]:
        files = {"list of files (its fingerprint)": _fingerprint(self._dataset)}
        if ours := self._ours:
            return files | identity_of(ours.schedule)
        size = getattr(self._batches, "batch_size", None)
        return files | {"number of samples": len(self._dataset), "batch size": size}

    def _is_last(self, step: int) -> bool:
        with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
            return 0 < step == len(self)
        return False

    @property
    def _sampler(self) -> Any:
        batches = _accelerate.unwrapped(self._batches)
        return _accelerate.unwrapped(getattr(batches, "sampler", batches))

    @property
    def _sampler_epoch(self) -> int | None:
        epoch = getattr(self._sampler, "epoch", None)
        return int(epoch) if isinstance(epoch, int | np.integer) else None

    @property
    def _generators(self) -> Generators:
        return Generators(self._sampler)

    @property
    def _rank(self) -> int:
        rank = getattr(self._sampler, "rank", None)
        return rank if isinstance(rank, int) else ranks_or_alone().rank

    @property
    def _ours(self) -> DistributedSampler | None:
        """Our sampler, if its steps are exactly the loader's."""
        batches, sampler = _accelerate.unwrapped(self._batches), self._sampler
        is_ours = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        if is_ours and type(batches) is BatchSampler and batches.batch_size == sampler.batch_size:
            return sampler  # type: ignore[no-any-return]
        return None

    @property
    def _is_direct(self) -> bool:
        """Whether our sampler's steps reach the loader without passing through Accelerate's."""
        ours = self._ours
        return (
            ours is not None and getattr(self._batches, "sampler", None) is ours and self._batched
        )
