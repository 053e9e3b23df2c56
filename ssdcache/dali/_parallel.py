"""Whether a drop-in reads in DALI's workers or in the trainer.

The helper does the waiting on the source either way. Passing a batch between processes costs about
as much as reading small samples does, so workers pay only where a batch is large.
"""

import contextlib
import os
import threading
import weakref
from typing import Any

import numpy as np

from ssdcache._base.launcher import spare_cores
from ssdcache._base.location import is_url
from ssdcache._cache import runtime_of
from ssdcache._dataset import samples_of
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Kind
from ssdcache._read import reader as core
from ssdcache.dali._drop_ins import DropIn
from ssdcache.dali._source import EndlessSource

_LARGE_BATCH = 32 << 20  # bytes, whose checksums take the trainer some 5 ms
_FEWEST_WORKERS, _MOST_WORKERS = 2, 4
_LOOKED_UP, _ASKED = 64, 4  # samples, to tell their size
_PATIENCE = 0.5  # seconds, with a mount

_started: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # by pipeline


def choose(pipeline: Any, drop_ins: list[DropIn], others_need_workers: bool) -> list[bool]:
    """Return which drop-ins use workers, and set how many the pipeline has unless the user did."""
    from nvidia.dali import backend

    cannot_fork = pipeline._py_start_method == "fork" and backend.IsDriverInitialized()
    would_crash = not pipeline._exec_async or pipeline._exec_separated
    if pipeline.py_num_workers < 1 or cannot_fork or would_crash:
        return [False] * len(drop_ins)
    if pipeline.py_num_workers > 1:
        return [one.parallel is not False for one in drop_ins]
    # All the pipelines of a process share half of its cores.
    free = max(_FEWEST_WORKERS, spare_cores() // 2) - sum(_started.values())
    chosen = [
        free >= _FEWEST_WORKERS and _batch_bytes(one.reader) >= _LARGE_BATCH
        if one.parallel is None
        else one.parallel
        for one in drop_ins
    ]
    if any(chosen) and not others_need_workers:
        workers = max(_FEWEST_WORKERS, min(_MOST_WORKERS, free))
        pipeline._py_num_workers = _started[pipeline] = workers
    return chosen


def _batch_bytes(reader: EndlessSource) -> float:
    """Estimate a batch's size. The source is asked only if none of some samples is cached."""
    runtime, samples = runtime_of(reader.data.cache), samples_of(reader.data)
    indices = np.unique(np.linspace(0, len(reader.data) - 1, _LOOKED_UP).astype(np.int64))
    refs, sizes = [], []
    with contextlib.suppress(OSError):  # reading will meet the same trouble, and report it
        refs = samples.refs(indices, runtime.resolver)
        for ref in refs:
            if not ref.is_whole:
                sizes.append(ref.length)
            elif (entry := runtime.reader.entry(ref)).is_stored:
                sizes.append(entry.length)
        if not sizes:
            sizes = _sizes_at_source(runtime.reader, refs[:: len(refs) // _ASKED + 1])
    return sum(sizes) / max(1, len(sizes)) * len(refs) / len(indices) * reader.schedule.batch_size


def _sizes_at_source(reader: core.Reader, refs: list[Ref]) -> list[int]:
    """On a mount, a request for a size would open the file, which a guess does not need."""
    if all(is_url(ref.location) for ref in refs):
        requests = [reader.about(Kind.SIZE, ref.location) for ref in refs]
        return [request.entry.length for request in reader.fetched(requests)]
    sizes: list[int] = []

    def look() -> None:
        with contextlib.suppress(OSError):
            for ref in refs:
                sizes.append(os.path.getsize(ref.location))

    with contextlib.suppress(RuntimeError):  # out of threads
        (thread := threading.Thread(target=look, daemon=True)).start()
        thread.join(_PATIENCE)
    return sizes[:]
