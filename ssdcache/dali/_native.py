"""DALI's own order, which we get by asking DALI.

Its shuffles depend on its version and its C++ library, so they are not rebuilt here. A *twin*
pipeline runs the native reader on empty stand-ins for the files, and gives each sample's index.
"""

import contextlib
import re
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssdcache._order.permutation import Indices
from ssdcache._prefetch.passes import Pass, Span, entered

_TWIN_READER = "Twin"


#: Takes a native reader's arguments and `name`, and gives a node of indices. Its stand-ins last
#: while it is entered.
Define = Callable[..., AbstractContextManager[Any]]


@contextlib.contextmanager
def file_indices(count: int, **arguments: Any) -> Iterator[Any]:
    """Define the indices that the file, numpy or COCO reader reads among `count` files."""
    from nvidia.dali import fn

    stand_ins = {"file_root": "/dev", "files": ["null"] * count, "dont_use_mmap": True}
    yield fn.readers.file(**stand_ins, tensor_init_bytes=1, **arguments)[1]


@contextlib.contextmanager
def shard_indices(counts: list[int], **arguments: Any) -> Iterator[Any]:
    """Define the indices that `fn.readers.webdataset` reads from shards with so many samples.

    A stand-in sample is named by its index, and is known by its `source_info`, which ends in that.
    """
    from nvidia.dali import fn

    with tempfile.TemporaryDirectory(prefix="ssdcache-order-") as folder:
        (tar := Path(folder, "tar")).write_bytes(b"x")
        indexes, first = [f"{folder}/{number}" for number in range(len(counts))], 0
        for index, count in zip(indexes, counts):
            lines = "".join(map("x 0 1 {}\n".format, range(first, first := first + count)))
            # No index may be empty, so each ends with a sample that is skipped.
            Path(index).write_text(f"v1.2 {count + 1}\n{lines}y 0 1 y\n")
        stand_ins = {"paths": [str(tar)] * len(counts), "index_paths": indexes, "ext": "x"}
        arguments |= {"missing_component_behavior": "skip", "tensor_init_bytes": 1}
        yield fn.readers.webdataset(**stand_ins, **arguments)


def _indices_in(batch: Any) -> Indices:
    if not batch[0].source_info():
        return np.asarray(batch.as_array(), np.int64).ravel()
    return np.array([int(one.source_info().rpartition(":")[2]) for one in batch], np.int64)


def is_native_reader(operator: Any) -> bool:
    return bool(operator._op.schema.HasArgument("num_shards"))


def seeds_drawn(operators: Iterable[Any]) -> int:
    """Count the operators that take the next of the pipeline's default seeds."""
    return sum(
        operator._op.schema.HasRandomSeedArg() and not re.search(r"\n +seed: ", repr(operator.spec))
        for operator in operators
    )


def seed_placeholder(number: int) -> Any:
    """Return an operator that draws a default seed. DALI then prunes it, since it has no use."""
    from nvidia.dali import Pipeline, fn

    with Pipeline(1, 1, None):
        operator = fn.random.coin_flip(name=f"__ssdcache_seed_{number}").source
    operator._id = -1 - number  # or it might have that of an unused output, which then seems used
    return operator


class _Step(NamedTuple):
    indices: Indices
    state: bytes  #: the twin's checkpoint from before this step


class NativeOrder:
    """The batches of one native reader, by their position since the start of training."""

    def __init__(
        self,
        define: Define,
        pipeline: Any,
        seeds_before: int,
        *,
        reach: int,
        prefetch: Callable[[Indices], None],
    ) -> None:
        """`define` needs only a `name`. `reach` counts steps."""
        self._define, self._seeds_before = define, seeds_before
        self._settings = {"batch_size": pipeline.max_batch_size, "seed": pipeline.seed}
        # This changes the order of shuffle_after_epoch.
        self._has_checkpoints = bool(pipeline._enable_checkpointing)
        self._reach, self._prefetch = reach, prefetch
        self._twin: Any = None
        self._steps: deque[_Step] = deque()
        self._first = 0  # the position of the first of those

    def start(self, position: int, state: bytes | None) -> None:
        """Build the twin. It has threads, so this waits until DALI has forked its workers."""
        from nvidia.dali import Pipeline

        resume = {"enable_checkpointing": self._has_checkpoints, "checkpoint": state}
        twin = Pipeline(num_threads=1, device_id=None, **self._settings, **resume)
        twin._ssdcache_stays_native = True  # under `enable`, $TMPDIR may lie below a root
        with contextlib.ExitStack() as stand_ins:
            with twin:
                twin.set_outputs(stand_ins.enter_context(self._define(name=_TWIN_READER)))
            twin.start_py_workers()  # there are none, but this collects the operators
            twin._ops[:0] = map(seed_placeholder, range(self._seeds_before))
            twin.build()
        for _ in range(0 if state else position):
            twin.run()
        self._twin, self._first = twin, position
        self._pass = Pass(position)
        weakref.finalize(self, self._pass.end, is_finished=False).atexit = False

    def meta(self) -> dict[str, int]:
        return self._twin.reader_meta(_TWIN_READER)  # type: ignore[no-any-return]

    def batch(self, position: int) -> Indices:
        """Return a batch's indices, and have those that follow it fetched."""
        new = []
        while self._first + len(self._steps) <= position + self._reach:
            state = self._twin.checkpoint() if self._has_checkpoints else b""
            new.append(_indices_in(self._twin.run()[0]))
            self._steps.append(_Step(new[-1], state))
        if new:
            stop = self._first + len(self._steps)
            self._pass.advance(max(0, position + 1 - self._pass.progress.position))
            with entered(Span(self._pass, stop - len(new), stop)):
                self._prefetch(np.concatenate(new))
        return self._steps[position - self._first].indices

    def last_before(self, position: int) -> Indices:
        """Return the batch before a position, or the first one if none has been given."""
        return self.batch(max(position - 1, self._first))

    def state(self, position: int) -> bytes:
        """Return the checkpoint from which `start` goes on at a position."""
        if position - self._first < len(self._steps):
            return self._steps[position - self._first].state
        return self._twin.checkpoint()  # type: ignore[no-any-return]

    def forget_before(self, position: int) -> None:
        while self._first < position and self._steps:
            self._steps.popleft()
            self._first += 1
