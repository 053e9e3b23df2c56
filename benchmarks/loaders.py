"""ssdcache and its peers, each as a function that returns a shuffled epoch's files a second."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from nvidia.dali import Pipeline, fn

import ssdcache

BATCH = 200


def pipeline(reader, batch=BATCH, then=None, threads=2, device=None, **settings):
    pipe = Pipeline(batch, threads, device, **settings)
    with pipe:
        data, labels = reader()
        pipe.set_outputs(then(data) if then else data, labels)
    pipe.build()
    return pipe


def rate(pipe, count):
    steps, began = count // pipe.max_batch_size, time.perf_counter()
    for _ in range(steps):
        pipe.run()
    return steps * pipe.max_batch_size / (time.perf_counter() - began)


def ours(root, **arguments):
    reader = ssdcache.dali.readers.file
    return lambda: reader(file_root=root, shuffle_after_epoch=True, **arguments)


def native(root, **arguments):
    return lambda: fn.readers.file(file_root=str(root), shuffle_after_epoch=True, **arguments)


def cold(reader, count, **settings):
    """Time an epoch from the definition of the pipeline, so with the listing and the start-up."""
    began = time.perf_counter()
    pipe = pipeline(reader, **settings)
    rate(pipe, count)
    return count // pipe.max_batch_size * pipe.max_batch_size / (time.perf_counter() - began)


def shuffled(names, most=None):
    return random.Random(0).sample(names, min(len(names), most or len(names)))


def write_through(root, names, scratch):
    """The callback that people write by hand: a local file for each sample."""
    order = shuffled(names)

    def sample(info):
        name = order[info.idx_in_epoch % len(order)]
        if (local := scratch / name.replace("/", "-")).exists():
            data = local.read_bytes()
        else:
            local.write_bytes(data := (root / name).read_bytes())
        return np.frombuffer(data, np.uint8), np.zeros(1, np.int32)

    return lambda: fn.external_source(sample, 2, batch=False, parallel=True, prefetch_queue_depth=2)


def torch_loader(read, names, workers=8):
    from torch.utils.data import DataLoader

    class Files:
        def __len__(self):
            return len(names)

        def __getitem__(self, index):
            return read(names[index])

    began = time.perf_counter()
    count = sum(DataLoader(Files(), 25, num_workers=workers, collate_fn=len))
    return count / (time.perf_counter() - began)


def simplecache(root, scratch):
    import fsspec

    fs = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=str(scratch))

    def read(name):
        with fs.open(f"{root}/{name}") as file:
            return file.read()

    return read


def disk_cache(root, scratch):
    import diskcache

    cache = diskcache.Cache(scratch, size_limit=1 << 40, eviction_policy="none")

    def read(name):
        if (data := cache.get(name)) is None:
            cache.set(name, data := (root / name).read_bytes())
        return data

    return read


def bare_loop(root, names, scratch, threads):
    """Threads that read each file and append it to a pack, and nothing else."""

    def work(pack):
        for name in order:
            source = os.open(f"{root}/{name}", os.O_RDONLY)
            os.write(pack, os.read(source, os.fstat(source).st_size))
            os.close(source)

    order, began = iter(shuffled(names)), time.perf_counter()
    packs = [os.open(scratch / str(number), os.O_WRONLY | os.O_CREAT) for number in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, packs))
    return len(names) / (time.perf_counter() - began)
