"""Long lists, large indexes and wide jobs."""

import multiprocessing
import os
import random
import resource
import sqlite3
import statistics
import threading
import time

from xxhash import xxh3_64_intdigest, xxh3_128_digest

import ssdcache
from benchmarks.harness import private_mb, seconds
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.writer import NewFile

IMAGENET = 1_281_167


def _list(bench, count):
    if not (path := bench.work / f"list{count}.txt").exists():
        with open(path, "w") as file:
            file.writelines(
                f"n{(label := i * 1000 // count):08}/n{label:08}_{i}.JPEG {label}\n"
                for i in range(count)
            )
    return path


def lists(bench):
    def opening(path):
        def further_rank():
            taken.put(seconds(lambda: ssdcache.Dataset("/data", file_list=path)))

        def watch():
            while time.sleep(0.02) or True:
                peaks.append(private_mb(os.getpid()))

        fork, peaks = multiprocessing.get_context("fork"), [0]
        taken = fork.SimpleQueue()
        threading.Thread(target=watch, daemon=True).start()
        first = seconds(lambda: ssdcache.Dataset("/data", file_list=path))
        fork.Process(target=further_rank).start()
        return {"first rank, s": first, "further rank, s": taken.get(), "private MB": max(peaks)}

    short, long = _list(bench, IMAGENET), _list(bench, 10 * IMAGENET)
    contenders = {"12.8 M names": lambda _: opening(long), "1.28 M names": lambda _: opening(short)}
    bench.compare("Opening a list", contenders)


def _keys(numbers):
    return [xxh3_128_digest(b"%d" % number) for number in numbers]


def _costs(count, fill, hit):
    """Return the median cost of a sample, in batches of 200, once `count` are stored."""
    for start in range(0, count, 20_000):
        fill(_keys(range(start, start + 20_000)))
    os.sync()
    batches = [_keys(random.sample(range(count), 200)) for _ in range(200)]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    hits = [seconds(hit, keys) for keys in batches]
    pages = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) / 8
    print(f"{count:,} entries: 40,000 hits read {pages:,.0f} pages from the disk")
    again = [seconds(hit, keys) for keys in batches]
    fills = [seconds(fill, _keys(range(at, at + 200))) for at in range(count, count + 20_000, 200)]
    times = {"hit, µs": hits, "again, from the page cache": again, "fill, µs": fills}
    return {name: statistics.median(some) * 5000 for name, some in times.items()}


def _store(count):
    def fill(keys):
        places = store.kept.append([NewFile(key, b"/data/name", data) for key in keys])
        with store.index.writing():
            for key, (pack, offset) in zip(keys, places):
                store.index.put(key, Entry(pack, 64, checksum, 1, 1, offset, kind=PACKED))
        store.kept.indexed()

    def hit(keys):
        assert all(store.packs.read(store.index.get(key, os.pread)) is not None for key in keys)

    cache, data = ssdcache.Cache(), bytes(64)
    store, checksum = cache.__ssdcache__.runtime.store, xxh3_64_intdigest(data)
    return _costs(count, fill, hit)


def _sqlite(count, scratch):
    """The rows alone, with no bytes to write or read."""

    def fill(keys):
        with table:
            table.executemany("INSERT INTO t VALUES (?, ?, 1, 1, ?, ?)", ((k, *big) for k in keys))

    def hit(keys):
        marks = ",".join("?" * len(keys))
        assert len(table.execute(f"SELECT * FROM t WHERE key IN ({marks})", keys).fetchall()) == 200

    table, big = sqlite3.connect(scratch / "index"), [1 << 60] * 3
    table.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA cache_size = -64000;"
        "CREATE TABLE t (key BLOB PRIMARY KEY, pack, at, length, sum, version) WITHOUT ROWID"
    )
    return _costs(count, fill, hit)


def entries(bench):
    contenders = {
        "10 M entries": lambda _: _store(10_000_000),
        "100,000 entries": lambda _: _store(100_000),
        "SQLite, 1.28 M rows": lambda scratch: _sqlite(1_280_000, scratch),
    }
    bench.compare("The store, 64-byte samples", contenders)


def order(bench):
    def step(_):
        data = ssdcache.Dataset("/data", file_list=_list(bench, IMAGENET))
        schedule = ssdcache.Schedule(data, 256, shard_id=100, num_shards=192)
        times = [seconds(schedule.batch, epoch, epoch % 26) for epoch in range(200)]
        return {"ms a step": 1000 * statistics.median(times)}

    bench.compare("The order, at a global batch of 49,152", {"nearby": step})


TABLES = [lists, entries, order]
