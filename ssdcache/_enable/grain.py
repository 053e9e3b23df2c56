"""Grain's loaders. All of them read their samples through one kind of iterator.

A pass begins when the script makes an iterator. One that repeats its data has no ends of epochs, so
another begins whenever the run has read as many files as this rank's share of the source.
"""

import contextlib
import inspect
import itertools
import time
from typing import Any

from ssdcache._enable import loaders, patches, state

_PACKAGE = "grain._src.python"
_FEWEST_READS_FOR_A_PASS, _COUNT_EVERY = 8192, 64
_SAME_PASS = 1.0  # seconds; one `iter` makes an iterator for each step of the pipeline

_latest = (-1, 0.0)  # the run's reads and the time, as the last pass began
_calls = itertools.count()


def install() -> None:
    patches.when_imported(f"{_PACKAGE}.dataset.dataset", _patch_iterators("DatasetIterator"))
    patches.when_imported(f"{_PACKAGE}.data_loader", _patch_iterators("DataLoaderIterator"))
    patches.when_imported(f"{_PACKAGE}.dataset.transformations.prefetch", _patch_threads)
    patches.when_imported(f"{_PACKAGE}.dataset.transformations.process_prefetch", _patch_workers)


def _patch_iterators(name: str) -> Any:
    def patch(module: Any) -> None:
        if iterator := vars(module).get(name):
            patches.wrap(iterator, "__init__", _new)

    return patch


def _patch_threads(module: Any) -> None:
    patches.wrap(module, "_getitem", loaders.loading)
    if iterator := vars(module).get("PrefetchDatasetIterator"):
        patches.wrap(iterator, "__next__", _next)


def _patch_workers(module: Any) -> None:
    patches.wrap(module, "_put_dataset_elements_in_buffer", loaders.working)


def _reads(current: state.State) -> int:
    from ssdcache._run.counters import HITS, MISSES

    return sum(map(current.runtime.counters.total, (HITS, MISSES)))


def _is_the_scripts_call() -> bool:
    """Grain also makes iterators as it goes, as for each shard that it interleaves."""
    frame = inspect.currentframe()
    while frame and (name := str(frame.f_globals.get("__name__"))).startswith(("grain.", __name__)):
        if frame.f_code.co_name == "__next__":
            return False
        frame = frame.f_back
    return not name.startswith(("threading", "concurrent."))


def _new(real: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        global _latest
        current = None if state.spy or state.is_in_sample() else state.current
        if current and _is_the_scripts_call() and current.cache:
            if _reads(current) != _latest[0] or time.monotonic() > _latest[1] + _SAME_PASS:
                current.begin_pass(is_checked=False)
                current.runtime.state.is_unforeseen = True
                current.start_guessing()
            _latest = _reads(current), time.monotonic()
        real(self, *arguments, **options)

    return __init__


def _next(real: Any) -> Any:
    load = loaders.loading(real)

    def __next__(self: Any) -> Any:
        current = None if state.spy or next(_calls) % _COUNT_EVERY else state.current
        if current and current.cache and (reads := _reads(current)) > _FEWEST_READS_FOR_A_PASS:
            length = max(_FEWEST_READS_FOR_A_PASS, _share_of(vars(self).get("_map_parent")))
            if reads >= length:
                current.runtime.begin_pass(length, reads // length)
        return load(self)

    return __next__


def _share_of(dataset: Any) -> int:
    from ssdcache._base.launcher import ranks_or_alone

    with contextlib.suppress(AttributeError, TypeError):
        while dataset.parents:
            dataset = dataset.parents[0]
        return len(getattr(dataset, "_data_source", dataset)) // ranks_or_alone().world_size
    return 0
