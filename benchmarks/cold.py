"""The first epoch, beside every peer. Slow peers are timed on part of it."""

import importlib.util
import os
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


def _litdata(root, scratch, count):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata.raw import StreamingRawDataset
    from torch.utils.data import DataLoader, Subset

    data = StreamingRawDataset(str(root), cache_dir=str(scratch), cache_files=True)  # not timed
    some, began = Subset(data, shuffled(range(len(data)), count)), time.perf_counter()
    return sum(DataLoader(some, 25, num_workers=8, collate_fn=len)) / (time.perf_counter() - began)


def peers(bench):
    import torch  # noqa: F401  (once, rather than inside each timing)

    local = bench.files(COUNT, 16_000)
    names, some = names_in(local), shuffled(names_in(local), 3000)
    with slow_mount(local, 2) as mount:
        root = mount.path
        contenders = {
            "ssdcache, DALI": lambda _: cold(ours(root), COUNT),
            "ssdcache, DataLoader": lambda _: _torch(root),
            "fn.readers.file, mmap on": lambda _: _native(root, False),
            "fn.readers.file, mmap off": lambda _: _native(root, True),
            "write-through callback, 8 workers": lambda scratch: cold(
                loaders.write_through(root, names, scratch), 4000, py_num_workers=8
            ),
            "DataLoader, 8 workers": lambda _: torch_loader(
                lambda n: (root / n).read_bytes(), some
            ),
            "simplecache, 8 workers": lambda s: torch_loader(loaders.simplecache(root, s), some),
            "diskcache, 8 workers": lambda s: torch_loader(loaders.disk_cache(root, s), some),
            "ceiling: bare loop, 128 threads": lambda s: loaders.bare_loop(root, names, s),
            "ceiling: fn.readers.file, local copy": lambda _: cold(native(local), COUNT),
        }
        if importlib.util.find_spec("litdata"):
            contenders["litdata raw, 8 workers"] = lambda scratch: _litdata(root, scratch, 3000)
        bench.compare(
            "Epoch 1, 12,000 x 16 kB, 2 ms",
            {name: lambda s, run=run: {"files/s": run(s)} for name, run in contenders.items()},
        )


def _native(root, dont_use_mmap):
    pipe = loaders.pipeline(native(root, dont_use_mmap=dont_use_mmap), batch=20)
    loaders.rate(pipe, 100)  # it reads ahead before it gives its first batch
    return loaders.rate(pipe, 500)


TABLES = [peers]
