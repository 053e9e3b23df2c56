"""Making an external source pass for a reader, by overriding the pipeline's internals."""

import contextlib
import functools
import json
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ssdcache._cache import handle_of
from ssdcache._dataset import samples_of
from ssdcache.dali import _parallel, _versions, _workers
from ssdcache.dali._drop_ins import DropIn, DropIns
from ssdcache.dali._internals import require_known_internals
from ssdcache.dali._outputs import exposed_operators
from ssdcache.dali._source import EndlessSource
from ssdcache.dali._tensors import can_set_source_info
from ssdcache.dali._transport import feed

if TYPE_CHECKING:
    from nvidia.dali import Pipeline as _Base
else:
    _Base = object

F = TypeVar("F", bound=Callable[..., Any])


def unconverted(function: F) -> F:
    """Keep DALI's conditionals from rewriting a function, as `do_not_convert` does."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def current_pipeline() -> Any:
    """Return the pipeline that is being defined, with our overrides in place."""
    from nvidia.dali import Pipeline

    pipeline = Pipeline.current()
    if pipeline is None:
        raise RuntimeError("Call the reader inside a pipeline's definition.")
    if not pipeline.max_batch_size or pipeline.max_batch_size < 1:
        raise ValueError("The pipeline needs a batch_size before the reader is called.")
    if not isinstance(pipeline, _Overrides):
        require_known_internals(pipeline)
        pipeline._ssdcache = DropIns(pipeline._checkpoint, pipeline._enable_checkpointing)
        pipeline.__class__ = _with_overrides(pipeline.__class__)
    return pipeline


@functools.cache
def _with_overrides(kind: Any) -> type:
    return type(kind.__name__, (_Overrides, kind), {"__module__": kind.__module__})


class _Overrides(_Base):  # type: ignore[misc]
    """Mixed into the class of a pipeline that has a drop-in."""

    _ssdcache: DropIns
    _ssdcache_pacer: DropIn | None = None  # the reader whose size an iterator has asked for
    _ssdcache_is_stepping = False  # Ctrl-C is being held back already
    _ssdcache_has_begun = False  # the source has been checked for its first pass
    _ssdcache_is_torn = False  # a step was left half done

    def reader_meta(self, name: str | None = None) -> Any:
        if self.current() is not self:
            self.build()  # until then, a reader's order is not settled
        named = self._ssdcache.named()
        if name is None:
            return super().reader_meta() | {key: one.meta() for key, one in named.items()}
        if name not in named:
            return super().reader_meta(name)
        self._ssdcache_pacer = named[name]
        return named[name].meta()

    def epoch_size(self, name: str | None = None) -> Any:
        sizes = {key: one.epoch_size() for key, one in self._ssdcache.named().items()}
        if name is None:
            return super().epoch_size() | sizes
        return sizes[name] if name in sizes else super().epoch_size(name)

    def run(self, *arguments: Any, **inputs: Any) -> Any:
        self._ssdcache_begin_passes()
        return self._ssdcache_step(super().run, *arguments, **inputs)

    def schedule_run(self) -> None:
        if not self._ssdcache_has_begun:
            self._ssdcache_begin_passes()
        self._ssdcache_step(super().schedule_run)

    def outputs(self, *arguments: Any, **options: Any) -> Any:
        self._ssdcache_begin_passes()
        return super().outputs(*arguments, **options)

    def share_outputs(self, *arguments: Any, **options: Any) -> Any:
        self._ssdcache_begin_passes()
        return super().share_outputs(*arguments, **options)

    def _ssdcache_begin_passes(self) -> None:
        self.build()
        self._ssdcache.begin_passes(_consumed(self))
        self._ssdcache_has_begun = True

    def _ssdcache_step(self, step: Callable[..., Any], /, *arguments: Any, **inputs: Any) -> Any:
        if self._ssdcache_is_stepping:
            return step(*arguments, **inputs)
        self.build()
        with _workers.interrupt_deferred():
            self._ssdcache_is_stepping = True
            try:
                return step(*arguments, **inputs)
            finally:
                self._ssdcache_is_stepping = False

    def reset(self) -> None:
        """Skip to the end of the epoch, which an iterator that drops batches may not reach."""
        from nvidia.dali.types import PipelineAPIType

        pacer = self._ssdcache_pacer
        if pacer and not pacer.native and self._api_type == PipelineAPIType.ITERATOR:
            with self._check_api_type_scope(PipelineAPIType.ITERATOR):
                while self._consumer_iter % len(pacer.reader.schedule) and not self.empty():
                    self.share_outputs()
                    self.release_outputs()
                    self.schedule_run()
        if self._last_iter:  # another source has ended, so DALI counts from 0 again
            self._ssdcache.epoch_start = self._ssdcache.fed
        super().reset()
        self._ssdcache.end_passes(_consumed(self))
        for one in self._ssdcache.added:
            if monitor := handle_of(one.reader.data.cache).latest.monitor:
                monitor.tick()

    def _setup_input_callbacks(self) -> None:
        """Choose the orders, and between workers and this process, now that the graph is whole."""
        _refuse_empty_source_info(self._ops)
        self._ssdcache.choose_orders(self)
        groups = {op._group for op in self._ops if getattr(op, "_group", None)}
        drop_ins = {id(one.reader): one for one in self._ssdcache.added}
        ours = [group for group in groups if id(group.callback) in drop_ins]
        others_need_workers = any(group.parallel for group in groups.difference(ours))
        parallel = _parallel.choose(
            self, [drop_ins[id(one.callback)] for one in ours], others_need_workers
        )
        exposed = exposed_operators(self)
        for group, is_parallel in zip(ours, parallel):
            drop_in, group.parallel = drop_ins[id(group.callback)], is_parallel
            # A worker reads a whole batch, and should find the next one waiting when it is done.
            depth = group.prefetch_queue_depth = max(
                group.prefetch_queue_depth, min(self.py_num_workers, 8) + 2
            )
            queued = max(self._cpu_queue_size, self._gpu_queue_size) + depth * is_parallel
            drop_in.reader.place(is_parallel, queued, lends_views=drop_in.parallel is False)
            group.feed = functools.partial(feed, weakref.proxy(group), drop_in.annotations, exposed)
        super()._setup_input_callbacks()

    def _disable_pruned_external_source_instances(self) -> None:
        """A native reader's outputs may go unused without a warning."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The external source node '<ssdcache")
            super()._disable_pruned_external_source_instances()

    def _start_py_workers(self) -> None:
        are_ours = any(one.reader.is_parallel for one in self._ssdcache.added)
        tie = _workers.tied_to_trainer(self._py_start_method)
        with tie if are_ours else contextlib.nullcontext():
            super()._start_py_workers()
        if self._py_pool is not None:
            _workers.close_before_exit(self, self._py_pool)

    def _run_input_callbacks(self, *arguments: Any) -> Any:
        if self._ssdcache_is_torn:
            raise RuntimeError(
                "This pipeline was stopped in the middle of a step, so its readers may have lost "
                "a batch or be out of step with each other. Build it again."
            )
        self._ssdcache.forget_before(_consumed(self) - 1)
        asked = self._input_callbacks[0].current_iter if self._input_callbacks else 0
        try:
            steps, goes_on = super()._run_input_callbacks(*arguments)
        except BaseException as error:
            # After an error of a lone source, DALI asks it for the same batch again.
            is_alone = len(self._input_callbacks) == 1
            is_repeated = is_alone and self._input_callbacks[0].current_iter == asked
            self._ssdcache_is_torn = not (is_repeated and isinstance(error, Exception))
            raise
        self._ssdcache.fed += steps
        return steps, goes_on

    def _get_checkpoint(self, iterator_data: Any = "") -> Any:
        from nvidia.dali import backend

        context = backend.ExternalContextCheckpoint()
        place = {"iter": self._consumer_iter, "epoch_idx": self._epoch_idx}
        ours = self._ssdcache.state(_consumed(self))
        context.pipeline_data = json.dumps({**place, "ssdcache": ours})
        context.iterator_data = iterator_data
        return self._pipe.GetSerializedCheckpoint(context)

    def _restore_state_from_checkpoint(self) -> None:
        """Read what `_get_checkpoint` wrote, which is JSON also where DALI itself would pickle."""
        if self._checkpoint is not None:
            context = self._pipe.RestoreFromSerializedCheckpoint(self._checkpoint)
            saved = json.loads(context.pipeline_data)
            self._consumer_epoch_idx = self._epoch_idx = saved["epoch_idx"]
            self._consumer_iter = saved["iter"]
            for group in self._input_callbacks:
                group.current_iter = saved["iter"]
                group.current_sample = saved["iter"] * self.max_batch_size
            self._iterator_data = context.iterator_data
            self._is_restored_from_checkpoint = True
        self._ssdcache.start(self._consumer_iter)


def _consumed(pipeline: Any) -> int:
    """Return the position of the next batch to leave a pipeline."""
    return DropIns.of(pipeline).fed - int(pipeline._batches_to_consume)


def _refuse_empty_source_info(operators: list[Any]) -> None:
    asking = (op for op in operators if type(op._op).__name__ == "GetProperty")
    if any("key: source_info" in repr(op.spec) for op in asking) and not can_set_source_info():
        raise RuntimeError(
            "This build of DALI gives ssdcache no way to set source_info, so fn.get_property would "
            f"return empty text. Use DALI {_versions.tested('or')}, or take each batch's names "
            "from ssdcache.dali.batch_names(pipeline)."
        )


def _drop_in(pipeline: Any, name: str | None) -> DropIn:
    added = DropIns.of(pipeline).added if isinstance(pipeline, _Overrides) else []
    found = [one for one in added if name in (None, one.name)]
    if len(found) != 1:
        called = "; pass the name of one" if name is None else f" named {name!r}"
        raise ValueError(f"The pipeline has {len(found)} ssdcache readers{called}.")
    return found[0]


def reader(pipeline: Any, name: str | None = None) -> EndlessSource:
    """Return the `Source`, with its `data` and `schedule`, behind a reader in a pipeline."""
    return _drop_in(pipeline, name).reader


def batch_names(pipeline: Any, name: str | None = None) -> list[str]:
    """Return the file names in the batch that a pipeline last gave, or failed to give."""
    drop_in = _drop_in(pipeline, name)
    source = drop_in.reader
    if drop_in.native:
        pipeline.build()
        return list(
            map(samples_of(source.data).name, drop_in.native.last_before(_consumed(pipeline)))
        )
    return source.names(
        *source.epoch_and_step(pipeline._epoch_idx, max(pipeline._consumer_iter - 1, 0))
    )
