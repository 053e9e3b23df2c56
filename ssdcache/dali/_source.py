"""The callbacks that `fn.external_source` calls, in a worker or in the trainer."""

import multiprocessing
import os
import pickle
import resource
import secrets
import shutil
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdcache._base.notices import Notice
from ssdcache._base.processes import exit_with
from ssdcache._cache import runtime_of
from ssdcache._dataset import Dataset, read_bytes, samples_of
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule, plain_copy, require_size, unpadded_batch
from ssdcache._prefetch.window import Plan
from ssdcache._run.counters import Tally
from ssdcache._store.packs import Bytes, Load, Packs
from ssdcache.dali._npy import view_of
from ssdcache.dali._source_info import Spelling
from ssdcache.dali._transport import BatchBuffer


class Batch(NamedTuple):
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
                f"With last_batch='drop' there is no step: {data.root} has {len(data)} samples, "
                "which is less than one batch for each shard."
            )
        self.data, self.schedule = data, schedule
        self._plan = pickle.dumps(Plan(samples_of(data), plain_copy(schedule)))
        self._id = secrets.randbits(60) + 1
        self._blocks_read, self._has_begun = 0, False
        self._called_in = os.getpid()
        if monitor := runtime_of(data.cache).monitor:
            monitor.readers[self._id] = data.root

    def __call__(self, info: Any) -> Any:
        if not hasattr(info, "epoch_idx") or hasattr(info, "idx_in_batch"):
            raise TypeError("Pass batch=True and batch_info=True to fn.external_source.")
        if info.iteration >= len(self.schedule):
            raise StopIteration
        batch = self._batch(info.epoch_idx, info.iteration)
        return self._read(batch, Packs.view), list(labels_of(self.data, batch.indices))

    def names(self, epoch: int, step: int) -> list[str]:
        """Return the names of the files in one batch."""
        return [self.data.name(index) for index in self._indices(epoch, step)]

    def _batch(self, epoch: int, step: int) -> Batch:
        return Batch(epoch, step, self._indices(epoch, step))

    def _indices(self, epoch: int, step: int) -> Indices:
        return self.schedule.batch(epoch, step)

    def _read(self, batch: Batch, load: Load) -> list[Bytes]:
        epoch, step, indices, is_planned = batch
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
        samples = read_bytes(self.data, indices, load, tally)
        if is_planned and is_deferred:
            runtime.helper.send(news)
        runtime.epochs.add_batch(self._id, epoch, steps, began, tally)
        return samples

    def _enter_worker(self) -> None:
        """DALI's workers outlive a killed trainer unless they watch it."""
        parent = multiprocessing.parent_process()
        if parent and parent.pid and _is_dali_worker():
            exit_with(parent.pid)


def labels_of(data: Dataset, indices: Indices) -> NDArray[np.int32]:
    return samples_of(data).manifest.labels[indices].astype(np.int32).reshape(-1, 1)


def _is_dali_worker() -> bool:
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).startswith("nvidia.dali")


class Reader(Source):
    """Stands in for a native reader: it never ends, and every batch is full."""

    def __init__(
        self, data: Dataset, schedule: Schedule, start_epoch: int, pad: bool, spelling: Spelling
    ) -> None:
        super().__init__(data, schedule)
        self.start_epoch, self.pad = start_epoch, pad
        self.queued = 2  #: how many batches DALI holds at once
        self.is_parallel = False
        self.is_native = False  #: DALI chooses the samples, and each call is given its `Batch`
        self._spelling = spelling
        self._lent: deque[Any] = deque()
        self._checked_memory = False

    def __call__(self, info: Any) -> Any:
        """Return what `_transport.feed` turns into the outputs."""
        batch = (
            info
            if self.is_native
            else self._batch(*self.epoch_and_step(info.epoch_idx, info.iteration))
        )
        indices = batch.indices
        names = self._spelling.joined(indices, samples_of(self.data).manifest.names(indices))
        if not self.is_parallel:
            samples = self._read(batch, Packs.view)
            self._lent.append((self._arrays(indices, samples), names, indices))
            if len(self._lent) > self.queued + 2:  # DALI reads these in place, some steps from now
                self._lent.popleft()
            return self._lent[-1]
        buffer = BatchBuffer.for_this_task(len(indices), names.nbytes)
        samples = self._read(batch, buffer.read)
        if not self._checked_memory:
            self._checked_memory = True
            self._check_shared_memory(sum(map(len, samples)))
        return *buffer.pack(self._arrays(indices, samples)), names, indices

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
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

    def _arrays(self, indices: Indices, samples: list[Bytes]) -> list[NDArray[Any]]:
        return samples

    def _check_shared_memory(self, batch_bytes: int) -> None:
        need, free = self.queued * batch_bytes * 5 // 4, shutil.disk_usage("/dev/shm").free
        if need > free:
            runtime_of(self.data.cache).notices.warn(
                Notice.SHARED_MEMORY,
                f"/dev/shm has {free >> 20} MiB free, but DALI's queues for {self.data.root} need "
                f"about {need >> 20} MiB, and its workers die when it is full. Enlarge it (docker "
                "run --shm-size), or pass parallel=False to the reader.",
                urgent=True,
            )


class ArrayReader(Reader):
    def _arrays(self, indices: Indices, samples: list[Bytes]) -> list[NDArray[Any]]:
        arrays: list[NDArray[Any]] = []
        try:
            for sample in samples:
                array = view_of(sample)
                if arrays and (array.dtype != arrays[0].dtype or array.ndim != arrays[0].ndim):
                    raise ValueError(
                        f"it is {array.ndim}-D {array.dtype}, but {self.data.name(indices[0])} "
                        f"in the same batch is {arrays[0].ndim}-D {arrays[0].dtype}"
                    )
                arrays.append(array)
        except ValueError as error:
            path = samples_of(self.data).path(indices[len(arrays)])
            raise ValueError(f"Cannot read {path}: {error}.") from None
        return arrays
