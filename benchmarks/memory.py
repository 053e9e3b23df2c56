"""The memory of the helper and of a reader."""

import os

import ssdcache
from benchmarks.harness import private_mb
from ssdcache._cache import runtime_of
from tests.support.slowfs import slow_mount


def peaks(bench):
    def measure(_):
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
            bench.compare("Peak private memory", {name: measure})


TABLES = [peaks]
