"""How busy a consumer stays that takes 400 samples every 0.224 s."""

import os
import time

import ssdcache
from benchmarks import loaders
from benchmarks.harness import private_mb
from ssdcache._cache import runtime_of
from tests.support.slowfs import slow_mount

COUNT, BATCH, STEP = 24_000, 400, 0.224


def _epoch(reader, steps=COUNT // BATCH):
    began = time.perf_counter()
    pipe = loaders.pipeline(reader, BATCH)
    pipe.run()
    first = time.perf_counter()
    for _ in range(steps - 1):
        time.sleep(STEP)
        pipe.run()
    busy = 100 * STEP * (steps - 1) / (time.perf_counter() - first)
    return {"% busy after the first batch": busy, "s to the first batch": first - began}


def busy(bench):
    def second_run(_):
        with ssdcache.Cache() as cache:
            loaders.cold(loaders.ours(root, cache=cache), COUNT)
        return _epoch(loaders.ours(root))

    with slow_mount(bench.files(COUNT, 16_000), 2) as mount:
        root = mount.path
        contenders = {
            "ssdcache, cold": lambda _: _epoch(loaders.ours(root)),
            "ssdcache, cold, parallel=True": lambda _: _epoch(loaders.ours(root, parallel=True)),
            "ssdcache, a second run that checks each file": second_run,
            "fn.readers.file": lambda _: _epoch(loaders.native(root), 4),
        }
        bench.compare("24,000 x 16 kB, 2 ms", contenders)


def memory(bench):
    def peaks(_):
        data = ssdcache.Dataset(mount.path)
        schedule, state = ssdcache.Schedule(data, batch), runtime_of(data.cache).state
        before, reader, helper = private_mb(os.getpid()), 0, 0
        for epoch in range(2):
            batches = [schedule.batch(epoch, step) for step in range(len(schedule))]
            data.prefetch([index for one in batches for index in one])
            for one in batches:
                data.__getitems__(one)
                reader = max(reader, private_mb(os.getpid()) - before)
                helper = max(helper, private_mb(state.helper or os.getpid()))
        return {"helper, MB": helper, "a reader's growth, MB": reader}

    for count, size, batch in ((8000, 110_000, 200), (320, 3_000_000, 8)):
        with slow_mount(bench.files(count, size), 2) as mount:
            name = f"{size // 1000:,} kB files, batch {batch}"
            bench.compare("Peak private memory", {name: peaks})


TABLES = [busy, memory]
