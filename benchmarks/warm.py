"""Later epochs."""

import contextlib
import io
import time
from unittest import mock

import numpy as np
from nvidia.dali import fn

import ssdcache
from benchmarks import loaders
from benchmarks.harness import drop_from_page_cache, names_in, seconds
from benchmarks.loaders import BATCH, native, ours, shuffled
from ssdcache._cache import runtime_of
from ssdcache._store.packs import Packs
from tests.support.slowfs import slow_mount

COUNT = 12_000


def _warm(reader, count=COUNT, epochs=4, **settings):
    pipe = loaders.pipeline(reader, **settings)
    loaders.rate(pipe, 2 * count)
    return {"files/s": loaders.rate(pipe, epochs * count)}


def dali(bench):
    for count, size in ((COUNT, 16_000), (8000, 110_000)):
        root = bench.files(count, size)
        readers = {
            "ssdcache": ours(root),
            "ssdcache, parallel=False": ours(root, parallel=False),
            "ssdcache, parallel=True": ours(root, parallel=True),
            "fn.readers.file, local copy, mmap on": native(root),
            "fn.readers.file, local copy, mmap off": native(root, dont_use_mmap=True),
        }
        bench.compare(
            f"Warm bytes through DALI, {size // 1000} kB",
            {name: lambda _, r=one, n=count: _warm(r, n) for name, one in readers.items()},
        )


def _batches(count):
    return np.array_split(np.array(shuffled(range(count))), count // BATCH)


def _epoch(data):
    for batch in _batches(len(data)):
        data.__getitems__(batch)


def _each(read, names):
    for batch in _batches(len(names)):
        [read(names[index]) for index in batch]


def one_process(bench):
    def timed(epoch, *arguments):
        epoch(*arguments)
        epoch(*arguments)
        return {"files/s": count / min(seconds(epoch, *arguments) for _ in range(3))}

    for count, size in ((COUNT, 16_000), (8000, 110_000)):
        root = bench.files(count, size)
        names = names_in(root)
        contenders = {
            "ssdcache": lambda _, root=root: timed(_epoch, ssdcache.Dataset(root)),
            "diskcache": lambda s, root=root, n=names: timed(_each, loaders.disk_cache(root, s), n),
            "simplecache": lambda s, root=root, n=names: timed(
                _each, loaders.simplecache(root, s), n
            ),
        }
        bench.compare(f"Warm batches in one process, {size // 1000} kB", contenders)


def out_of_page_cache(bench):
    def cached(scratch):
        with ssdcache.Cache() as cache:
            _epoch(ssdcache.Dataset(root, cache=cache))
        drop_from_page_cache(scratch)
        with ssdcache.Cache(immutable=True) as cache:
            data, began = ssdcache.Dataset(root, cache=cache), time.perf_counter()
            data.prefetch(np.concatenate(_batches(count)))
            _epoch(data)
            return {"files/s": count / (time.perf_counter() - began)}

    def plain(_):
        drop_from_page_cache(root)
        return {
            "files/s": count / seconds(_each, lambda n: (root / n).read_bytes(), names_in(root))
        }

    for count, size in ((24_000, 16_000), (8000, 110_000)):
        root = bench.files(count, size)
        title = f"Warm, but out of the page cache, {size // 1000} kB"
        bench.compare(title, {"ssdcache": cached, "plain local files": plain})


def half_fits(bench):
    def epochs(max_size):
        cache = ssdcache.Cache(max_size=max_size)
        pipe = loaders.pipeline(ours(mount.path, cache=cache))
        first, before = loaders.rate(pipe, 24_000), cache.stats()
        later, after = loaders.rate(pipe, 2 * 24_000), cache.stats()
        hits, misses = (after[name] - before[name] for name in ("hits", "misses"))
        return {
            "epoch 1, files/s": first,
            "later, files/s": later,
            "later, % hits": 100 * hits / (hits + misses),
        }

    with slow_mount(bench.files(24_000, 16_000), 2) as mount:
        bench.compare("Room for half the data, 2 ms", {"ssdcache": lambda _: epochs("235MB")})


def arrays(bench):
    def array(_):
        np.save(buffer := io.BytesIO(), np.random.default_rng().random(4000, np.float32))
        return buffer.getvalue()

    def loaded(info):
        return np.load(order[info.idx_in_epoch % COUNT])

    def twice(node):
        return node, fn.constant(idata=0)

    root = bench.files(COUNT, 16_128, array, "npy")
    order = [f"{root}/{name}" for name in shuffled(names_in(root))]
    options = {"file_root": str(root), "shuffle_after_epoch": True}
    readers = {
        "ssdcache": lambda: twice(ssdcache.dali.readers.numpy(**options)),
        "np.load callback, local copy": lambda: twice(
            fn.external_source(loaded, batch=False, parallel=True, prefetch_queue_depth=2)
        ),
        "fn.readers.numpy, local copy": lambda: twice(fn.readers.numpy(**options)),
    }
    bench.compare(
        "Warm 16 kB arrays, 2 workers",
        {
            name: lambda _, r=one: _warm(r, epochs=2, py_num_workers=2)
            for name, one in readers.items()
        },
    )


def watching(bench):
    """The counters' cost is far below a run's noise, so both forms take turns in one process."""

    def read(source, batch, refs):
        with source._reading(batch) as (reader, tally):
            reader.read(refs, Packs.views, tally)

    def share(_):
        data = ssdcache.Dataset(bench.files(COUNT, 16_000))
        source = ssdcache.dali.Source(data, ssdcache.Schedule(data, BATCH))
        nothing = {"new": lambda *_: 0}
        silenced = (
            mock.patch("ssdcache._run.epochs.OpenEpochs.add_batch", **nothing),
            mock.patch("ssdcache._run.counters.Counters.add_wait", **nothing),
            mock.patch("ssdcache._run.counters.Counters.add_reads", **nothing),
            mock.patch("ssdcache._read.reader.thread_time_ns", **nothing),
        )
        times = ([], [])
        for epoch in range(62):
            with contextlib.ExitStack() as stack:
                for patch in silenced * (epoch % 2):
                    stack.enter_context(patch)
                for step in range(COUNT // BATCH):
                    batch = source._batch(epoch, step)
                    refs = data._samples.refs(batch.indices, runtime_of(data.cache).resolver)
                    times[epoch % 2].append(seconds(read, source, batch, refs))
        batch = np.median(times[0]) - np.median(times[1])
        tick = np.median(
            [seconds(data.cache.__ssdcache__.runtime.monitor._save, True) for _ in range(99)]
        )
        epoch = COUNT / _warm(ours(data.root))["files/s"]
        spent = batch * COUNT / BATCH + tick * epoch / 0.5
        return {"µs a batch": batch * 1e6, "% of a warm epoch through DALI": 100 * spent / epoch}

    bench.compare("Cost of the counters, warm 16 kB", {"ssdcache": share})


TABLES = [dali, one_process, out_of_page_cache, half_fits, arrays, watching]
