"""DALI's own order, which we get by asking DALI.

Its shuffles depend on its version and its C++ library, so they are not rebuilt here. A *twin*
pipeline runs the native reader on empty stand-ins for the files, and gives each sample's index. A
drop-in for another reader needs only its own function in place of `file_indices`.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ssdcache._order.permutation import Indices

_TWIN_READER = "Twin"


def file_indices(count: int, **arguments: Any) -> Any:
    """Define the indices that `fn.readers.file` or `fn.readers.numpy` reads among `count` files."""
    from nvidia.dali import fn

    stand_ins = {"file_root": "/dev", "files": ["null"] * count, "dont_use_mmap": True}
    _, positions = fn.readers.file(**stand_ins, tensor_init_bytes=1, **arguments)
    return positions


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
        return fn.random.coin_flip(name=f"__ssdcache_seed_{number}").source


class _Step(NamedTuple):
    indices: Indices
    state: bytes  #: the twin's checkpoint from before this step


class NativeOrder:
    """The batches of one native reader, by their position since the start of training."""

    def __init__(
        self,
        define: Callable[..., Any],
        pipeline: Any,
        seeds_before: int,
        *,
        reach: int,
        prefetch: Callable[[Indices], None],
    ) -> None:
        """`define` takes a `name`, and returns the node of indices. `reach` counts steps."""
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
        with (twin := Pipeline(num_threads=1, device_id=None, **self._settings, **resume)):
            twin.set_outputs(self._define(name=_TWIN_READER))
        twin.start_py_workers()  # there are none, but this collects the operators
        twin._ops[:0] = map(seed_placeholder, range(self._seeds_before))
        twin.build()
        for _ in range(0 if state else position):
            twin.run()
        self._twin, self._first = twin, position

    def meta(self) -> dict[str, int]:
        return self._twin.reader_meta(_TWIN_READER)  # type: ignore[no-any-return]

    def batch(self, position: int) -> Indices:
        """Return a batch's indices, and have those that follow it fetched."""
        new = []
        while self._first + len(self._steps) <= position + self._reach:
            state = self._twin.checkpoint() if self._has_checkpoints else b""
            new.append(self._twin.run()[0].as_array().astype(np.int64).ravel())
            self._steps.append(_Step(new[-1], state))
        if new:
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
