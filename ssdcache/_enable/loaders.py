"""torch's loaders, whoever built them. All of them take their indices in one method."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ssdcache._enable import patches, state

if TYPE_CHECKING:
    from ssdcache._predict.interception import Interceptor


def install() -> None:
    patches.when_imported("multiprocessing.process", _patch_processes)
    patches.when_imported("torch.utils.data.dataloader", _patch_iterators)
    patches.when_imported("torch.utils.data._utils.fetch", _patch_fetchers)
    patches.when_imported("torch.utils.data._utils.worker", _patch_workers)
    patches.when_imported("ssdcache._predict.interception", _serve_predictions)


def _patch_processes(module: Any) -> None:
    patches.wrap(module.BaseProcess, "start", _start)


def _patch_iterators(module: Any) -> None:
    patches.wrap(module._BaseDataLoaderIter, "__init__", _begin)
    patches.wrap(module.DataLoader, "__iter__", _new_pass)
    patches.wrap(module._BaseDataLoaderIter, "_reset", _reset)
    patches.wrap(module._BaseDataLoaderIter, "__next__", _next)
    patches.wrap(module._BaseDataLoaderIter, "_next_index", _next_index)


def _patch_fetchers(module: Any) -> None:
    patches.wrap(module._MapDatasetFetcher, "fetch", loading)
    patches.wrap(module._IterableDatasetFetcher, "fetch", loading)
    patches.wrap(module._IterableDatasetFetcher, "__init__", loading)


def _patch_workers(module: Any) -> None:
    patches.wrap(module, "_worker_loop", working)


def _serve_predictions(interception: Any) -> None:
    interception.provide(_interceptor)


def _interceptor() -> "Interceptor | None":
    if not state.current:
        return None
    from ssdcache._enable.interceptor import EnabledInterceptor

    return EnabledInterceptor(state.current)


def loading(real: Any) -> Any:
    """Wrap a function that reads samples."""

    def fetch(*arguments: Any, **options: Any) -> Any:
        before = state.this_thread.is_loading
        state.set_loading(True)
        try:
            return real(*arguments, **options)
        finally:
            state.set_loading(before)

    return fetch


def working(real: Any) -> Any:
    """Wrap the main function of a process that does nothing else."""

    def _worker_loop(*arguments: Any, **options: Any) -> None:
        state.is_worker = True
        from ssdcache._base.libc import keep_freed_memory

        keep_freed_memory()  # our copies can move a sample's buffers to the heap's end
        state.set_loading(False)
        _ = state.current and state.current.cache  # whose checks the hook goes by
        try:
            real(*arguments, **options)
        finally:
            if state.current:
                state.current.hook.count()
                state.current.hook.start_the_filler()

    return _worker_loop


def _new_pass(real: Any) -> Any:
    def __iter__(self: Any) -> Any:
        current = None if state.spy else state.current
        if not (current and current.cache):
            return real(self)
        is_ours = hasattr(self, "_resumable")  # which has checked, and logs its epochs
        epoch = None if is_ours else current.epochs.begin(self)
        current.begin_pass(is_checked=is_ours)
        current.runtime.state.is_unforeseen = _is_unforeseen(self.dataset)
        iterator = real(self)
        if epoch and hasattr(iterator, "__dict__"):
            iterator._ssdcache_epoch = epoch
        return iterator

    return __iter__


def _is_unforeseen(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    from ssdcache._predict.ahead import announcer_for

    return isinstance(dataset, IterableDataset) or not announcer_for(dataset).can_announce()


def _next(real: Any) -> Any:
    def __next__(self: Any) -> Any:
        if not (epoch := vars(self).get("_ssdcache_epoch")):
            return real(self)
        try:
            batch = real(self)
        except StopIteration:
            epoch.end()
            raise
        epoch.batches += 1
        return batch

    return __next__


def _start(real: Any) -> Any:
    def start(self: Any) -> None:
        if state.current:
            _ = state.current.cache  # before a worker starts, so that they all share one run
        real(self)

    return start


def _begin(real: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        real(self, *arguments, **options)
        current = state.current if self._num_workers and not state.spy else None
        # A dataset that keeps its files open will hardly need the helper.
        if current and current.cache and not current.hook.has_files():
            current.start_guessing()  # it gets ready while the workers are being forked

    return __init__


def _reset(real: Any) -> Any:
    def _reset(self: Any, *arguments: Any, **options: Any) -> None:
        vars(self).pop("_ssdcache_pass", None)  # a sampler may be its own iterator in each pass
        real(self, *arguments, **options)

    return _reset


def _next_index(real: Any) -> Any:
    def _next_index(self: Any) -> Any:
        drawn, batches = vars(self).get("_ssdcache_pass", (None, None))
        if drawn is not self._sampler_iter:  # a new pass
            batches = _batches(self)
            self._ssdcache_pass = self._sampler_iter, batches
        state.this_thread.drawing = self
        try:
            return real(self) if batches is None else next(batches)
        finally:
            state.this_thread.drawing = None

    return _next_index


def _batches(iterator: Any) -> Iterator[Any] | None:
    """Return the indices for a pass, announced ahead, or None to leave the pass alone."""
    from torch.utils.data import IterableDataset

    from ssdcache._predict.ahead import announcer_for, read_ahead
    from ssdcache._predict.samplers import copy_of
    from ssdcache.torch import _order

    current, dataset, sampler = state.current, iterator._dataset, iterator._index_sampler
    if not current or state.spy or isinstance(sampler, _order.Order):
        return None
    if isinstance(dataset, IterableDataset):
        return None
    nearby = _nearby(sampler, current) if current.plan.placement == "nearby" else None
    return read_ahead(
        iterator._sampler_iter if nearby is None else iter(nearby),
        announcer_for(dataset),
        batched=iterator._auto_collation,
        foresee=lambda: copy_of(sampler if nearby is None else nearby),
    )


def _nearby(batches: Any, current: state.State) -> Iterable[list[int]] | None:
    """Return our order in place of that of torch's DistributedSampler, with the same lengths."""
    from torch.utils import data

    from ssdcache._base.launcher import ranks
    from ssdcache.torch import DistributedSampler

    theirs: Any = batches.sampler if type(batches) is data.BatchSampler else None
    if isinstance(theirs, DistributedSampler):
        return None
    if type(theirs) is not data.DistributedSampler:
        if ranks().world_size > 1:
            current.explain("A loader without torch's own DistributedSampler kept its order.")
        return None
    count, shards = len(batches.sampler.dataset), theirs.num_replicas
    if not theirs.shuffle or not 1 < shards <= count:  # each sample stays on its rank as it is
        return None
    # Given only a count, two samplers that were in step stay so.
    arguments = range(count), shards, theirs.rank, True, theirs.seed, theirs.drop_last
    ours = DistributedSampler(*arguments, batch_size=batches.batch_size)
    ours.set_epoch(theirs.epoch)
    return data.BatchSampler(ours, batches.batch_size, batches.drop_last)
