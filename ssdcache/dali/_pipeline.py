"""Making an external source pass for a reader, by way of the pipeline's internals."""

import functools
import json
import os
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ssdcache._base.launcher import spare_cores
from ssdcache._base.processes import exit_with
from ssdcache.dali._source import Reader
from ssdcache.dali._transport import feed

F = TypeVar("F", bound=Callable[..., Any])

_CHECKPOINT_FORMAT = 1
_MOST_WORKERS = 4


def unconverted(function: F) -> F:
    """Keep DALI's conditionals from rewriting a function, as `do_not_convert` does."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


class _Added(NamedTuple):
    reader: Reader
    name: str | None
    parallel: bool


class StandIns:
    """The readers of ours in one pipeline. Its methods replace the pipeline's of the same name."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = weakref.ref(pipeline)
        self.added: list[_Added] = []
        self._pacer: Reader | None = None  # the reader whose size an iterator has asked for
        for name in (
            *("reader_meta", "epoch_size", "reset"),
            *("_setup_input_callbacks", "_start_py_workers", "_get_checkpoint"),
        ):
            setattr(pipeline, name, getattr(self, name))

    @classmethod
    def current(cls) -> "StandIns":
        from nvidia.dali import Pipeline

        pipeline = Pipeline.current()
        if pipeline is None:
            raise RuntimeError("Call the reader inside a pipeline's definition.")
        if not pipeline.max_batch_size or pipeline.max_batch_size < 1:
            raise ValueError("The pipeline needs a batch_size before the reader is called.")
        if not hasattr(pipeline, "_ssdcache"):
            pipeline._ssdcache = cls(pipeline)
        return pipeline._ssdcache  # type: ignore[no-any-return]

    @property
    def pipeline(self) -> Any:
        return self._pipeline()

    def saved_state(self) -> dict[str, Any] | None:
        """Return what the pipeline's checkpoint says about the reader that is being defined."""
        if self.pipeline._checkpoint is None:
            return None
        match = re.search(rb'"ssdcache": "([0-9a-f]*)"', self.pipeline._checkpoint)
        saved = json.loads(bytes.fromhex(match[1].decode())) if match else {}
        if saved.get("format") != _CHECKPOINT_FORMAT or len(saved["readers"]) <= len(self.added):
            raise ValueError(
                "The checkpoint was not saved from a pipeline with this ssdcache reader. "
                "Leave it out and pass start_epoch= to the reader instead."
            )
        return saved["readers"][len(self.added)]  # type: ignore[no-any-return]

    def add(
        self, reader: Reader, outputs: int, name: str | None, parallel: bool, depth: int
    ) -> Any:
        from nvidia.dali import fn

        if name is not None and name in self._named():
            raise ValueError(f"Two readers in the pipeline are both named {name!r}.")
        self.added.append(_Added(reader, name, parallel))
        return fn.external_source(
            reader,
            num_outputs=outputs,
            batch=True,
            batch_info=True,
            parallel=True,
            prefetch_queue_depth=depth,
        )

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        named = self._named()
        if name is None:
            return {**self._native("reader_meta"), **{k: _meta(one) for k, one in named.items()}}
        if name not in named:
            return self._native("reader_meta", name)  # type: ignore[no-any-return]
        self._pacer = named[name]
        return _meta(named[name])

    def epoch_size(self, name: str | None = None) -> Any:
        sizes = {
            key: _meta(one)["epoch_size_padded" if one.pad else "epoch_size"]
            for key, one in self._named().items()
        }
        if name is None:
            return self._native("epoch_size") | sizes
        return sizes[name] if name in sizes else self._native("epoch_size", name)

    def reset(self) -> None:
        """Skip to the end of the epoch, which an iterator that drops batches may not reach."""
        from nvidia.dali.types import PipelineAPIType

        pipeline = self.pipeline
        if self._pacer and pipeline._api_type == PipelineAPIType.ITERATOR:
            with pipeline._check_api_type_scope(PipelineAPIType.ITERATOR):
                while pipeline._consumer_iter % len(self._pacer.schedule) and not pipeline.empty():
                    pipeline.share_outputs()
                    pipeline.release_outputs()
                    pipeline.schedule_run()
        self._native("reset")
        for added in self.added:
            if monitor := added.reader.data.cache._monitor:
                monitor.tick()

    def _setup_input_callbacks(self) -> None:
        """Choose between workers and this process, now that the pipeline is being built."""
        from nvidia.dali import backend

        pipeline = self.pipeline
        groups = {op._group for op in pipeline._ops if getattr(op, "_group", None)}
        wishes = {id(added.reader): added.parallel for added in self.added}
        ours = [group for group in groups if id(group.callback) in wishes]
        workers = pipeline._py_num_workers
        cannot_fork = pipeline._py_start_method == "fork" and backend.IsDriverInitialized()
        suits = pipeline._exec_async and not pipeline._exec_separated  # else DALI crashes
        possible = workers > 0 and suits and not cannot_fork
        if workers == 1 and not any(group.parallel for group in groups.difference(ours)):
            pipeline._py_num_workers = workers = max(2, min(_MOST_WORKERS, spare_cores() // 2))
        for group in ours:
            group.parallel = bool(possible and wishes[id(group.callback)])
            # A worker reads a whole batch, and should find the next one waiting when it is done.
            group.prefetch_queue_depth = max(group.prefetch_queue_depth, min(workers, 8) + 2)
            queued = max(pipeline._cpu_queue_size, pipeline._gpu_queue_size)
            group.callback.is_parallel = group.parallel
            group.callback.queued = queued + group.prefetch_queue_depth * group.parallel
            group.feed = functools.partial(feed, weakref.proxy(group))
        self._native("_setup_input_callbacks")

    def _start_py_workers(self) -> None:
        global _forking_for
        _forking_for = os.getpid() if self.pipeline._py_start_method == "fork" else 0
        try:
            self._native("_start_py_workers")
        finally:
            _forking_for = 0

    def _get_checkpoint(self, iterator_data: str = "") -> Any:
        from nvidia.dali import backend

        pipeline = self.pipeline
        readers = [
            {"start_epoch": one.reader.start_epoch, "identity": identity(one.reader)}
            for one in self.added
        ]
        ours = json.dumps({"format": _CHECKPOINT_FORMAT, "readers": readers}).encode().hex()
        context = backend.ExternalContextCheckpoint()
        context.pipeline_data = json.dumps(
            {"iter": pipeline._consumer_iter, "epoch_idx": pipeline._epoch_idx, "ssdcache": ours}
        )
        context.iterator_data = iterator_data
        return pipeline._pipe.GetSerializedCheckpoint(context)

    def _named(self) -> dict[str, Reader]:
        return {added.name: added.reader for added in self.added if added.name is not None}

    def _native(self, method: str, *arguments: Any) -> Any:
        return getattr(type(self.pipeline), method)(self.pipeline, *arguments)


def identity(reader: Reader) -> dict[str, Any]:
    schedule = reader.schedule
    return {
        "list of files (its fingerprint)": reader.data.fingerprint,
        **schedule._identity(),
        "batch size": schedule.batch_size,  # DALI's iterators save counts of samples
    }


def _meta(reader: Reader) -> dict[str, int]:
    count, shards = len(reader.data), reader.schedule.num_shards
    return {
        "epoch_size": count,
        "epoch_size_padded": -(-count // shards) * shards,
        "number_of_shards": shards,
        "shard_id": reader.schedule.shard_id,
        # Always: every epoch is filled to whole batches, and a shard's size never changes.
        "pad_last_batch": 1,
        "stick_to_shard": 1,
    }


def reader(pipeline: Any, name: str | None = None) -> Reader:
    """Return the `Source`, with its `data` and `schedule`, behind a reader in a pipeline."""
    added = pipeline._ssdcache.added if hasattr(pipeline, "_ssdcache") else []
    found: list[Reader] = [one.reader for one in added if name in (None, one.name)]
    if len(found) != 1:
        called = "; pass the name of one" if name is None else f" named {name!r}"
        raise ValueError(f"The pipeline has {len(found)} ssdcache readers{called}.")
    return found[0]


def batch_names(pipeline: Any, name: str | None = None) -> list[str]:
    """Return the file names in the batch that a pipeline last gave, or failed to give."""
    source = reader(pipeline, name)
    return source.names(*source.place(pipeline._epoch_idx, max(pipeline._consumer_iter - 1, 0)))


_forking_for = 0


def _after_fork() -> None:
    """Make even a worker that never gets a batch end with its trainer."""
    global _forking_for
    if _forking_for:
        exit_with(_forking_for)
        _forking_for = 0


os.register_at_fork(after_in_child=_after_fork)
