"""The first epoch, beside every peer. Slow peers are timed on part of it."""

import time

from benchmarks import loaders
from benchmarks.harness import names_in
from benchmarks.loaders import cold, native, ours, shuffled, torch_loader
from tests.support.slowfs import slow_mount

COUNT = 12_000


def _torch(root):
    import ssdcache.torch

    began = time.perf_counter()
    loader = ssdcache.torch.DataLoader(
        ssdcache.Dataset(root), loaders.BATCH, shuffle=True, collate_fn=len
    )
    return sum(loader) / (time.perf_counter() - began)


def peers(bench):
    import torch  # noqa: F401  (once, rather than inside each timing)

    local = bench.files(COUNT, 16_000)
    names, some = names_in(local), shuffled(names_in(local), 3000)
    with slow_mount(local, 2) as mount:
        root = mount.path
        contenders = {
            "ssdcache, DALI": lambda _: cold(ours(root), COUNT),
            "ssdcache, DataLoader": lambda _: _torch(root),
            "fn.readers.file": lambda _: _native(root),
            "write-through callback, 8 workers": lambda scratch: cold(
                loaders.write_through(root, names, scratch), 4000, py_num_workers=8
            ),
            "DataLoader, 8 workers": lambda _: torch_loader(
                lambda n: (root / n).read_bytes(), some
            ),
            "simplecache, 8 workers": lambda s: torch_loader(loaders.simplecache(root, s), some),
            "diskcache, 8 workers": lambda s: torch_loader(loaders.disk_cache(root, s), some),
        }
        bench.compare(
            "Epoch 1, 12,000 x 16 kB, 2 ms",
            {name: lambda s, run=run: {"files/s": run(s)} for name, run in contenders.items()},
        )


def _native(root):
    pipe = loaders.pipeline(native(root), batch=20)
    loaders.rate(pipe, 100)  # it reads ahead before it gives its first batch
    return loaders.rate(pipe, 500)


TABLES = [peers]
