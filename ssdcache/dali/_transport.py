"""Getting a batch into the pipeline with at most one copy, by way of DALI's internals.

DALI spends more on each array of a batch than a small file costs to read. So a batch is read into
one block of memory, and goes as one array.

A worker's block is the start of the chunk of shared memory that DALI gives each task. DALI will
copy the block to that very place, and NumPy skips a copy of an array onto itself.
"""

import functools
from collections import deque
from collections.abc import Callable, Container, Sequence
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._order.permutation import Indices
from ssdcache._read.hits import Allocate, Joined
from ssdcache._store.entry import Entry
from ssdcache._store.packs import Bytes, Load, Packs
from ssdcache.dali import _versions
from ssdcache.dali._tensors import Texts, named_batch, named_tensors, owned

#: Gives an output that needs no file, from a batch's indices, as a list that owns its memory.
Annotation = Callable[[Indices], Any]
#: One array that holds a batch's pieces, and a row of each one's start, size and shape.
InOne = tuple[NDArray[Any], Indices]
Packed = InOne | tuple[list[NDArray[Any]], None]
#: Reads a batch: into one piece of memory if it is given any and can, else with the `Load`.
Read = Callable[[Load, Allocate | None], Joined | list[NDArray[Any]]]

NOTHING: Bytes = np.empty(0, np.uint8)

# What follows the batch must fit as well, or DALI would move the chunk before it copies.
_SPARE, _SPARE_PER_PIECE = 64 << 10, 528
_ALIGNMENT = 64
_WORTH_COPYING = 24_000  # bytes in the mean piece; above that, a view of each is cheaper

_chunk: Any = None


@functools.cache
def _follow_tasks() -> None:
    """From the worker's next task on, keep `_chunk` at the current task's chunk."""

    if _versions.installed().has_known_layout:  # else a batch is copied twice more
        from nvidia.dali._multiproc.worker import WorkerContext

        get_task = WorkerContext.get_task

        def noting(context: Any) -> Any:
            global _chunk
            task, _chunk = get_task(context)
            return task, _chunk

        WorkerContext.get_task = noting


def with_gaps(pieces: Joined | list[Bytes], are_present: list[bool]) -> Joined | list[Bytes]:
    """Put an empty piece wherever a sample has none."""
    if isinstance(pieces, Joined):
        sizes = np.zeros(len(are_present), np.int64)
        sizes[are_present] = pieces.sizes
        return Joined(pieces.data, sizes)
    found = iter(pieces)
    return [next(found) if is_present else NOTHING for is_present in are_present]


def _described(joined: Joined) -> InOne:
    data, sizes = joined
    rows = np.empty((len(sizes), 3), np.int64)
    rows[:, 1] = rows[:, 2] = sizes
    rows[:, 0] = sizes.cumsum() - sizes
    return data, rows


class Block:
    """The memory in which one batch is laid out."""

    def __init__(self, memory: Bytes, alignment: int = 1) -> None:
        self._memory, self._alignment, self._used = memory, alignment, 0
        self._pieces: list[Bytes | None] = []

    @classmethod
    def for_this_task(cls, pieces: int, names_size: int, is_plain: bool) -> "Block":
        _follow_tasks()
        memory = np.frombuffer(_chunk.buf if _chunk else bytearray(), np.uint8)
        usable = memory[: -_SPARE - _SPARE_PER_PIECE * pieces - names_size]
        return cls(usable, 1 if is_plain else _ALIGNMENT)

    def whole(self, size: int) -> Bytes | None:
        return self._memory if size <= len(self._memory) else None

    def read(self, packs: Packs, entries: Sequence[Entry]) -> list[Bytes | None]:
        return [packs.read(entry, b"", self._take(entry.length)) for entry in entries]

    def end_to_end(self, arrays: Joined | Sequence[NDArray[Any]]) -> InOne | None:
        """Describe the arrays if they were all read here, in order, as in every warm batch."""
        if isinstance(arrays, Joined):
            return _described(arrays)
        read: Sequence[NDArray[Any]] = arrays
        if len(read) > len(self._pieces):
            read = [array for array in arrays if array is not NOTHING]
        if len(read) != len(self._pieces) or not all(map(is_, read, self._pieces)):
            return None
        sizes = np.array([len(array) for array in arrays], np.int64)
        return _described(Joined(self._memory[: self._used], sizes))

    def pack(self, arrays: Joined | Sequence[NDArray[Any]]) -> InOne:
        """Describe the arrays, after copying in those that lie elsewhere."""
        if self._alignment == 1 and (packed := self.end_to_end(arrays)):
            return packed
        rows, base = [], self._memory.ctypes.data
        assert not isinstance(arrays, Joined)
        for array in arrays:
            start = array.ctypes.data - base
            if not 0 <= start < len(self._memory):  # it came from the source, or was converted
                start = self._used
                if (place := self._take(array.nbytes)) is None:  # DALI will enlarge the chunk
                    size = sum(array.nbytes + self._alignment for array in arrays)
                    return Block(np.empty(size, np.uint8), self._alignment).pack(arrays)
                place.view(array.dtype)[:] = array.ravel()
            rows.append((start // array.itemsize, array.size, *array.shape))
        return self._memory[: self._used].view(arrays[0].dtype), np.array(rows, np.int64)

    def _take(self, length: int) -> Bytes | None:
        start = self._used
        end = start + length + -length % self._alignment
        if end > len(self._memory):
            return None
        self._used = end
        self._pieces.append(piece := self._memory[start : start + length])
        return piece


class InPlaceBatches:
    """The trainer's own batches. DALI reads them in place, some steps after they are fed."""

    def __init__(self, queued: int, is_plain: bool, lends_views: bool) -> None:
        """A view saves a copy, but damage to the cache could reach it after it was checked."""
        self._queued, self._is_plain, self._lends_views = queued, is_plain, lends_views
        self._lent: deque[Any] = deque()
        self._size = 0  # of the next block, or 0 for views
        libc.keep_freed_memory()  # for what DALI frees of each batch

    def read(self, read: Read) -> Packed:
        memory = self._memory()
        block, is_copied = Block(memory), self._size > 0
        apart = Packs.views if self._lends_views else Packs.copies
        arrays: Any = read(block.read, block.whole) if is_copied else read(apart, None)
        packed = block.end_to_end(arrays) if is_copied else None
        self._lent.append((memory, None if packed else arrays))
        if self._is_plain:
            if packed:
                size, pieces = map(len, packed)
            else:
                size, pieces = sum(map(len, arrays)), len(arrays)
            is_small = size < _WORTH_COPYING * pieces
            self._size = size + size // 4 if is_small or not self._lends_views else 0
        return packed or (arrays, None)

    def _memory(self) -> Bytes:
        """Reuse the oldest block, which DALI is done with."""
        memory = self._lent.popleft()[0] if len(self._lent) > self._queued + 1 else NOTHING
        if self._size <= len(memory) <= 4 * self._size:
            return memory
        return np.empty(self._size + self._size // 4, np.uint8)


def feed(
    group: Any,
    annotations: Sequence[Annotation],
    exposed: Container[str],
    pipeline: Any,
    sent: Any,
    batch_size: int,
) -> None:
    """Hand a batch to the backend, without the checks of each sample that DALI would make."""
    pieces, rows, names, indices = sent
    types, count = group.callback.contents.types, len(indices)
    texts = [names]
    if len(types) > 1:
        texts = np.split(names, np.flatnonzero(names == 0)[count - 1 : -1 : count] + 1)
    for operator in group.utilized_instances:
        if (output := operator._output_index) >= len(types):
            batch = annotations[output - len(types)](indices)
        else:
            own = slice(output * count, (output + 1) * count)
            if rows is None:
                batch = _from_arrays(pieces[own], types[output], texts[output])
            else:
                batch = _from_block(pieces, rows[own], types[output], texts[output])
            if operator.name in exposed:
                batch = owned(batch)
        if isinstance(batch, list):
            pipeline._pipe.SetExternalTensorInput(operator._name, batch, None, False)
        else:
            pipeline._pipe.SetExternalTLInput(operator._name, batch, None, False)


def _from_block(joined: NDArray[Any], rows: Indices, kind: Any, names: Texts) -> Any:
    starts, sizes, is_flat = rows[:, 0], rows[:, 1], rows.shape[1] == 3
    ends = starts + sizes
    if is_flat and (starts[1:] == ends[:-1]).all():
        whole = _as(kind, joined[starts[0] : ends[-1]])
        counts = sizes * joined.itemsize // whole.itemsize
        if (batch := named_batch(whole, counts, names)) is not None:
            return batch
    arrays = [joined[start:end] for start, end in zip(starts.tolist(), ends.tolist())]
    if not is_flat:
        arrays = [array.reshape(shape) for array, shape in zip(arrays, rows[:, 2:].tolist())]
    return _from_arrays(arrays, kind, names)


def _from_arrays(arrays: list[NDArray[Any]], kind: Any, names: Texts) -> list[Any]:
    is_ready = kind is None or kind == np.uint8
    return named_tensors(arrays if is_ready else [_as(kind, array) for array in arrays], names)


def _as(kind: Any, array: NDArray[Any]) -> NDArray[Any]:
    array = array if kind is None else array.view(kind)
    return array if array.flags.aligned else array.copy()


Lender = InPlaceBatches  # as the pickles of 0.1.0 name it
