"""Getting a batch from a worker into the pipeline with one copy, by way of DALI's internals.

DALI gives each task a chunk of shared memory, and copies the callback's arrays there at some 30 µs
each. So a batch goes as one array, which is read straight into the place that DALI will copy it
to: the start of the chunk. NumPy skips a copy of an array onto itself.
"""

import functools
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._order.permutation import Indices
from ssdcache._store.entry import Entry
from ssdcache._store.packs import Bytes, Packs
from ssdcache._store.writer import padded
from ssdcache.dali._source_info import set_source_info

_KNOWN_LAYOUT = ("1.53.", "2.4.")  # with other versions of DALI, a batch is copied twice more
# What follows the batch must fit as well, or DALI would move the chunk before it copies.
_SPARE, _SPARE_PER_SAMPLE = 64 << 10, 528

#: Gives an output that needs no file, from a batch's indices, as a list that owns its memory.
Annotation = Callable[[Indices], Any]

_chunk: Any = None


@functools.cache
def _follow_tasks() -> None:
    """From the worker's next task on, keep `_chunk` at the current task's chunk."""
    from nvidia.dali import __version__

    if __version__.startswith(_KNOWN_LAYOUT):
        from nvidia.dali._multiproc.worker import WorkerContext

        get_task = WorkerContext.get_task

        def noting(context: Any) -> Any:
            global _chunk
            task, _chunk = get_task(context)
            return task, _chunk

        WorkerContext.get_task = noting


class BatchBuffer:
    """The memory in which a worker lays out one batch."""

    def __init__(self, memory: Bytes) -> None:
        self._memory, self._used = memory, 0
        self._pieces: list[Bytes] = []

    @classmethod
    def for_this_task(cls, batch_size: int, names_size: int) -> "BatchBuffer":
        _follow_tasks()
        memory = np.frombuffer(_chunk.buf if _chunk else bytearray(), np.uint8)
        return cls(memory[: -_SPARE - _SPARE_PER_SAMPLE * batch_size - names_size])

    def read(self, packs: Packs, entry: Entry) -> Bytes | None:
        return packs.read(entry, b"", self._take(entry.length))

    def pack(self, arrays: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], Indices]:
        """Return one array that holds them all, and a row of each one's start, size and shape."""
        if len(arrays) == len(self._pieces) and all(map(is_, arrays, self._pieces)):
            sizes = np.fromiter(map(len, arrays), np.int64)  # as in every warm batch
            spans = padded(sizes)
            return self._memory[: self._used], np.stack([spans.cumsum() - spans, sizes, sizes], 1)
        rows, base = [], self._memory.ctypes.data
        for array in arrays:
            start = array.ctypes.data - base
            if not 0 <= start < len(self._memory):  # it came from the source, or was converted
                start = self._used
                if (place := self._take(array.nbytes)) is None:  # DALI will enlarge the chunk
                    size = sum(padded(array.nbytes) for array in arrays)
                    return BatchBuffer(np.empty(size, np.uint8)).pack(arrays)
                place.view(array.dtype)[:] = array.ravel()
            rows.append((start // array.itemsize, array.size, *array.shape))
        return self._memory[: self._used].view(arrays[0].dtype), np.array(rows, np.int64)

    def _take(self, length: int) -> Bytes | None:
        start, end = self._used, self._used + padded(length)
        if end > len(self._memory):
            return None
        self._used = end
        self._pieces.append(piece := self._memory[start : start + length])
        return piece


def _unpacked(joined: NDArray[Any], rows: Indices) -> list[NDArray[Any]]:
    arrays = [joined[start : start + size] for start, size in rows[:, :2].tolist()]
    if rows.shape[1] == 3:
        return arrays
    return [array.reshape(shape) for array, shape in zip(arrays, rows[:, 2:].tolist())]


def owning(arrays: NDArray[Any] | Sequence[NDArray[Any]]) -> Any:
    """Return a copy of a batch in memory of DALI's, which lasts as long as DALI needs it."""
    from nvidia.dali.tensors import TensorCPU, TensorListCPU

    if isinstance(arrays, np.ndarray):
        return TensorListCPU(arrays)._make_copy()
    return TensorListCPU(list(map(TensorCPU, arrays)))


def feed(
    group: Any, annotations: Sequence[Annotation], pipeline: Any, sent: Any, batch_size: int
) -> None:
    """Hand a batch to the backend, without the checks of each sample that DALI would make."""
    from nvidia.dali.tensors import TensorCPU

    *contents, names, indices = sent
    arrays = _unpacked(*contents) if group.parallel else contents[0]
    for operator in group.utilized_instances:
        if operator._output_index:
            batch = annotations[operator._output_index - 1](indices)
            pipeline._pipe.SetExternalTLInput(operator._name, batch, None, False)
        else:
            tensors = list(map(TensorCPU, arrays))
            set_source_info(tensors, names)
            pipeline._pipe.SetExternalTensorInput(operator._name, tensors, None, False)
