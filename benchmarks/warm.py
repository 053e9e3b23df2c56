"""Later epochs."""

import time

import numpy as np

import ssdcache
from benchmarks import loaders
from benchmarks.harness import drop_from_page_cache, names_in, seconds
from benchmarks.loaders import BATCH, native, ours, shuffled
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


TABLES = [dali, out_of_page_cache, half_fits]
