"""The callbacks that `fn.external_source` calls, in a worker or in the trainer."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import resource
import secrets
import shutil
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ssdcache._base.location import show_folder
from ssdcache._base.notices import Notice
from ssdcache._base.processes import exit_with
from ssdcache._cache import runtime_of
from ssdcache._dataset import Dataset, Indexed, samples_of
from ssdcache._fetch.ref import LazyRefs
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule, plain_copy, require_size, unpadded_batch
from ssdcache._prefetch.feeds import STRAGGLER_STEPS
from ssdcache._prefetch.rest import Rest
from ssdcache._prefetch.window import Plan, rest_for
from ssdcache._read import reader as core
from ssdcache._read.hits import Allocate, Joined
from ssdcache._run.counters import Tally
from ssdcache._store.packs import Load, Packs
from ssdcache.dali._contents import Contents
from ssdcache.dali._transport import Block, InPlaceBatches, with_gaps

_USUAL_LEAD = 8  # batches; few pipelines ask for more before the script has taken one


class BatchIndices(NamedTuple):
    epoch: int
    step: int
    indices: Indices
    is_planned: bool = True  #: it is the schedule's, so the helper can work out what comes next


class Source:
    """A callback that gives a batch of bytes and labels, and fetches the next ones ahead.

    For `fn.external_source(source, num_outputs=2, batch=True, batch_info=True, parallel=True)`.
    It ends each epoch with StopIteration.
    """

    def __init__(self, data: Dataset, schedule: Schedule) -> None:
        require_size(schedule, len(data))
        if not len(schedule):
            raise ValueError(
                f"With last_batch='drop' there is no step: {root_of(data)} has {len(data)} "
                "samples, which is less than one batch for each shard."
            )
        self.data, self.schedule = data, schedule
        self._plan = pickle.dumps(Plan(samples_of(data), plain_copy(schedule)))
        self._id = secrets.randbits(60) + 1
        self._blocks_read, self._has_begun = 0, False
        self._called_in = os.getpid()
        if monitor := runtime_of(data.cache).monitor:
            monitor.readers[self._id] = root_of(data)

    def __call__(self, info: Any) -> Any:
        if not hasattr(info, "epoch_idx") or hasattr(info, "idx_in_batch"):
            raise TypeError("Pass batch=True and batch_info=True to fn.external_source.")
        if info.iteration >= len(self.schedule):
            raise StopIteration
        batch = self._batch(info.epoch_idx, info.iteration)
        # DALI may have begun this epoch before the script ended the last, so it is checked twice.
        half = 2 * batch.epoch + (batch.step >= _USUAL_LEAD)
        runtime_of(self.data.cache).begin_pass(self._id, half, is_restart=not batch.step)
        refs = samples_of(self.data).refs(batch.indices, runtime_of(self.data.cache).resolver)
        with self._reading(batch) as (reader, tally):
            samples = reader.read(refs, Packs.views, tally)
        return samples, list(labels_of(self.data, batch.indices))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_rest", None)  # it counts the steps and requests of the process that made it
        vars(self).update(state)

    def names(self, epoch: int, step: int) -> list[str]:
        """Return the names of the files in one batch."""
        return list(map(samples_of(self.data).name, self._indices(epoch, step)))

    def _batch(self, epoch: int, step: int) -> BatchIndices:
        return BatchIndices(epoch, step, self._indices(epoch, step))

    def _indices(self, epoch: int, step: int) -> Indices:
        return self.schedule.batch(epoch, step)

    @contextlib.contextmanager
    def _reading(self, batch: BatchIndices) -> Iterator[tuple[core.Reader, Tally]]:
        """Around the reading of a batch, keep the helper and the epoch's figures informed."""
        epoch, step, _, is_planned = batch
        began, tally = time.monotonic_ns(), Tally()
        runtime, steps = runtime_of(self.data.cache), len(self.schedule)
        blocks_read, before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, self._blocks_read
        self._blocks_read = blocks_read
        news = (self._plan, (epoch * steps + step, blocks_read != before))
        # Told at once, the helper would compete for the cores while the trainer takes its batch.
        is_deferred, self._has_begun = self._has_begun, True
        if is_planned and not is_deferred:
            runtime.helper.send(news)
        if self._called_in != os.getpid():
            self._called_in = os.getpid()
            self._enter_worker()
        yield runtime.reader, tally
        self._rest.add_step(runtime.counters, blocks_read != before)
        if is_planned and is_deferred and not self._rest.has_begun:
            runtime.helper.send(news)
        runtime.epochs.add_batch(self._id, epoch, steps, began, tally)

    @functools.cached_property
    def _rest(self) -> Rest:
        """Once the helper rests, as it will have by then, news would only wake it."""
        return rest_for(self.schedule, STRAGGLER_STEPS)

    def _enter_worker(self) -> None:
        """DALI's workers outlive a killed trainer unless they watch it."""
        parent = multiprocessing.parent_process()
        if parent and parent.pid and _is_dali_worker():
            exit_with(parent.pid)


def root_of(data: Indexed) -> str:
    return show_folder(samples_of(data).root)


def labels_of(data: Dataset, indices: Indices) -> NDArray[np.int32]:
    return samples_of(data).manifest.labels[indices].astype(np.int32).reshape(-1, 1)


def _is_dali_worker() -> bool:
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).startswith("nvidia.dali")


class EndlessSource(Source):
    """Stands in for a native reader: it never ends, and every batch is full."""

    def __init__(
        self, data: Indexed, schedule: Schedule, start_epoch: int, pad: bool, contents: Contents
    ) -> None:
        super().__init__(cast(Dataset, data), schedule)  # only a plain source needs labels
        self.start_epoch, self.pad, self.contents = start_epoch, pad, contents
        self.is_native = (
            False  #: DALI chooses the samples, and each call is given its `BatchIndices`
        )
        self.place(in_workers=False, queued=2)
        self._checked_memory = False

    def place(self, in_workers: bool, queued: int, lends_views: bool = False) -> None:
        """Say where it will be called, and how many of its batches DALI holds at once."""
        self.is_parallel, self._queued = in_workers, queued
        self._in_place = InPlaceBatches(queued, self.contents.is_plain, lends_views)

    def __call__(self, info: Any) -> Any:
        """Return what `_transport.feed` turns into the outputs."""
        batch = (
            info
            if self.is_native
            else self._batch(*self.epoch_and_step(info.epoch_idx, info.iteration))
        )
        refs, names = self.contents.pieces(batch.indices, runtime_of(self.data.cache).resolver)

        def read(load: Load, allocate: Allocate | None) -> Joined | list[NDArray[Any]]:
            present = refs if isinstance(refs, LazyRefs) else list(filter(None, refs))
            with self._reading(batch) as (reader, tally):
                if allocate and self.contents.is_plain:
                    pieces = reader.read_joined(present, allocate, load, tally)
                else:
                    pieces = reader.read(present, load, tally)
            if len(present) < len(refs):
                pieces = with_gaps(pieces, list(map(bool, refs)))
            if isinstance(pieces, Joined):
                return pieces
            return self.contents.arrays(batch.indices, pieces)

        if self.is_parallel:
            block = Block.for_this_task(len(refs), len(names), self.contents.is_plain)
            packed = block.pack(read(block.read, block.whole))
            if not self._checked_memory:
                self._checked_memory = True
                self._check_shared_memory(packed[0].nbytes)
            return *packed, np.frombuffer(names, np.uint8), batch.indices
        return *self._in_place.read(read), np.frombuffer(names, np.uint8), batch.indices

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_lender" in state:  # pickled by 0.1.0
            state["_in_place"] = state.pop("_lender")
        super().__setstate__(state)
        if _is_dali_worker():
            self._called_in = os.getpid()
            self._enter_worker()

    def epoch_and_step(self, resets: int, iteration: int) -> tuple[int, int]:
        epoch, step = divmod(iteration, len(self.schedule))
        return self.start_epoch + resets + epoch, step

    def _indices(self, epoch: int, step: int) -> Indices:
        if self.is_native:
            raise ValueError(
                'With placement="native", DALI chooses each batch as the pipeline runs. '
                "Ask ssdcache.dali.batch_names(pipeline) for the current one."
            )
        schedule = self.schedule
        if self.pad or step < len(schedule) - 1:
            return schedule.batch(epoch, step)
        # Without pad_last_batch, the native reader runs on into its next epoch.
        real = unpadded_batch(schedule, epoch, step, schedule.shard_id)
        following = unpadded_batch(schedule, epoch + 1, 0, schedule.shard_id)
        return np.concatenate([real, np.resize(following, schedule.batch_size - len(real))])

    def _check_shared_memory(self, batch_bytes: int) -> None:
        need, free = self._queued * batch_bytes * 5 // 4, shutil.disk_usage("/dev/shm").free
        if need > free:
            runtime_of(self.data.cache).notices.warn(
                Notice.SHARED_MEMORY,
                f"/dev/shm has {free >> 20} MiB free, but DALI's queues for {root_of(self.data)} "
                f"need about {need >> 20} MiB, and its workers die when it is full. Enlarge it "
                "(docker run --shm-size), or pass parallel=False to the reader.",
                urgent=True,
            )


Reader = EndlessSource  # as the pickles of 0.1.0 name it
