"""Eight ranks on one empty cache, bytes only, with their start-up and their end."""

import multiprocessing
import os
import time

import numpy as np
import psutil

import ssdcache
from benchmarks import loaders
from benchmarks.harness import names_in
from tests.support.slowfs import slow_mount

RANKS, IN_FLIGHT, BATCH = 8, 64, 250
FORK = multiprocessing.get_context("fork")


def _through_dataset(root, number, cache):
    data = ssdcache.Dataset(root, cache=cache)
    schedule = ssdcache.Schedule(data, BATCH, shard_id=number, num_shards=RANKS)
    batches = [schedule.batch(0, step) for step in range(len(schedule))]
    data.prefetch(np.concatenate(batches))
    return map(data.__getitems__, batches)


def _through_dali(root, number, cache):
    reader = loaders.ours(root, shard_id=number, num_shards=RANKS, cache=cache)
    return iter(loaders.pipeline(reader, BATCH).run, None)


def _ranks(through, root, count):
    def rank(number):
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number))
        os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
        with ssdcache.Cache(max_in_flight=RANKS * IN_FLIGHT) as cache:
            next(batches := through(root, number, cache))
            first[number] = time.perf_counter() - began
            for _ in range(count // RANKS // BATCH - 1):
                next(batches)
            del batches  # or DALI's workers would open the closed cache again

    first, began = FORK.RawArray("d", RANKS), time.perf_counter()
    loaders.run_all(FORK.Process(target=rank, args=(number,)) for number in range(RANKS))
    return {"s to the last first batch": max(first)}


def compare(bench, local, what):
    def timed(epoch, *arguments):
        psutil.cpu_percent()
        began = time.perf_counter()
        figures = epoch(*arguments)
        rate, busy = len(names) / (time.perf_counter() - began), psutil.cpu_percent()
        cost = busy / 100 * os.cpu_count() / rate * 1000
        return {"files/s": rate, "% of all cores": busy, "ms of CPU a file": cost, **figures}

    def bare(scratch):
        loaders.bare_loop(mount.path, names, scratch, RANKS, IN_FLIGHT)
        return {}

    names = names_in(local)
    with slow_mount(local, 2) as mount:
        for name, through in (("Dataset", _through_dataset), ("DALI", _through_dali)):
            contenders = {
                f"ssdcache, {name}": lambda _, t=through: timed(_ranks, t, mount.path, len(names)),
                "bare loop, 8 x 64 threads": lambda scratch: timed(bare, scratch),
            }
            bench.compare(f"Eight ranks on one cache, cold, {what}", contenders)


def small_files(bench):
    compare(bench, bench.files(48_000, 16_000), "48,000 x 16 kB")


TABLES = [small_files]
