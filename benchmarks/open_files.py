"""Large files that scripts and their libraries open for themselves, under `ssdcache run`."""

import functools
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.harness import seconds
from benchmarks.unchanged import SCRIPTS, output_of, under_run
from tests.support.file_model import sides
from tests.support.slowfs import slow_mount

RECORD = 64_000  #: bytes
LATENCY_MS = 2
UNCACHED_SECONDS = 3  #: with no cache, an epoch is timed for this long at most

IMPORTS_TORCH = (
    "import time; at = time.perf_counter(); import torch; print(time.perf_counter() - at)"
)

# The best of many short turns, since a run is compared with another process.
OPENS = """
import ctypes, os, pathlib, sys, timeit
name, path, encoded = sys.argv[1], pathlib.Path(sys.argv[1]), os.fsencode(sys.argv[1])
library = ctypes.CDLL(sys.argv[2])
calls = "open(name, 'rb').close()", "open(path, 'rb').close()", "os.close(os.open(name, 0))"
calls += ("library.via_close(library.via_open(encoded, 0))",)
timers = [timeit.Timer(call, globals=globals()) for call in calls]
print([min(turns) / 100 for turns in zip(*([t.timeit(100) for t in timers] for _ in range(100)))])
"""


def _compare(bench, title, local, measure):
    """`measure(folder, command's prefix, mount)` returns figures, and checksums of the data."""

    def contender(folder, before, source):
        def figures(_):
            found, checksums = measure(folder, before, source)
            shorter, longer = sorted((checksums, json.loads(expected.read_text())), key=len)
            assert shorter == longer[: len(shorter)], "the contenders read different bytes"
            expected.write_text(json.dumps(longer))
            return found

        return figures

    (expected := bench.work / "checksums").write_text("[]")
    for link in bench.options.links:
        with slow_mount(local, LATENCY_MS) as mount:
            mount.set(bytes_per_s=link * 10**6)
            contenders = {
                "`ssdcache run`": contender(mount.path, under_run(mount.path), mount),
                "No cache": contender(mount.path, [], mount),
                "A local copy": contender(local, [], None),
            }
            speed = f"{link} MB/s" if link else "unlimited"
            bench.compare(f"{title}, {LATENCY_MS} ms, {speed}", contenders)


def _sent(mount, unit):
    return {unit: mount.counters()["bytes"] / 1e6} if mount else {}


def look(bench):
    def measure(how, folder, before, mount):
        _sent(mount, "earlier")
        began = time.perf_counter()
        report = output_of(*before, sys.executable, SCRIPTS / "look.py", folder, how)
        figures = {"s to read": report["seconds"], "s in all": time.perf_counter() - began}
        return figures | _sent(mount, "MB sent"), report["checksums"]

    (local := bench.work / "shards").mkdir()
    for number in range(8):
        with open(local / f"{number}.bin", "wb") as file:
            file.writelines([os.urandom(10**6)] * bench.options.megabytes)
    for how in ("read", "mapping"):
        title = f"160 x 4 kB of 8 x {bench.options.megabytes} MB, by {how}"
        _compare(bench, title, local, functools.partial(measure, how))


def _epochs(bench, kind, title, write):
    def measure(folder, before, mount):
        command = [*before, sys.executable, SCRIPTS / "records.py", folder, kind]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        script, figures, checksums = subprocess.Popen(command, text=True, **pipes), {}, []
        limits = [UNCACHED_SECONDS] if mount and not before else ["inf", "inf"]
        for number, limit in enumerate(limits, 1):
            for path in folder.iterdir() if mount else ():
                path.open("rb").close()  # the mount's pages go, as with more data than memory
            _sent(mount, "earlier")
            print(limit, file=script.stdin, flush=True)
            line = script.stdout.readline()
            assert line, script.communicate()[1]
            report = json.loads(line)
            checksums += report["checksums"]
            figures.setdefault("s to the first batch", report["first"])
            megabytes = report["share"] * records.size / 1e6
            figures[f"epoch {number}, MB/s"] = megabytes / report["seconds"]
            figures |= _sent(mount if before else None, f"epoch {number}, MB sent")
        errors = script.communicate()[1]
        assert not script.returncode, errors
        return figures, checksums

    os.environ["HF_HUB_OFFLINE"] = "1"
    count = bench.options.megabytes * 10**6 // RECORD // 4 * 4
    records = np.random.default_rng(0).integers(0, 256, (count, RECORD), np.uint8)
    (local := bench.work / kind).mkdir()
    bench.once(lambda _: write(local, records))  # so that no library's threads are in this process
    _compare(bench, f"{title} of {bench.options.megabytes} MB", local, measure)


def tokens(bench):
    def write(folder, records):
        for number, shard in enumerate(np.split(records, 4)):
            shard.tofile(folder / f"{number}.bin")

    _epochs(bench, "tokens", "Four mapped token shards", write)


def arrow(bench):
    def write(folder, records):
        import datasets

        datasets.disable_progress_bars()
        rows = datasets.Dataset.from_dict({"record": list(map(bytes, records))})
        rows.save_to_disk(folder, num_shards=2)

    _epochs(bench, "arrow", "An Arrow dataset", write)


def lmdb(bench):
    def write(folder, records):
        import lmdb

        base = lmdb.open(str(folder), map_size=4 * records.size, lock=False)
        with base, base.begin(write=True) as change:
            for number, record in enumerate(records):
                change.put(b"%08d" % number, record)

    _epochs(bench, "lmdb", "An LMDB", write)


def hdf5(bench):
    def write(folder, records):
        import h5py

        with h5py.File(folder / "records.h5", "w") as file:
            file.create_dataset("records", data=records, chunks=(1, RECORD))

    _epochs(bench, "hdf5", "One HDF5 file", write)


def overhead(bench):
    def in_turns(count, measure, *arguments):
        """Return the figures under `run`, and those without."""
        turns = [
            [measure(*before, sys.executable, "-c", *arguments) for before in (run, [])]
            for _ in range(count)
        ]
        return np.array(turns).swapaxes(0, 1)

    def added(_):
        ours, plain = in_turns(9, functools.partial(seconds, output_of), "print(0)")
        figures = {"Python, ms": 1e3 * statistics.median(ours - plain)}
        ours, plain = in_turns(3, output_of, IMPORTS_TORCH).min(axis=1)
        figures["import torch, ms"] = 1e3 * (ours - plain)
        ours, plain = in_turns(5, output_of, OPENS, __file__, bench.work / "c64.so").min(axis=1)
        units = "open(str), µs", "open(Path), µs", "os.open, µs", "open in C, µs"
        return figures | dict(zip(units, 1e6 * (ours - plain)))

    sides.build(bench.work)
    (root := bench.work / "unused").mkdir()
    run = under_run(root)
    bench.compare("Outside the roots", {"What `run` adds": added})


TABLES = [look, tokens, arrow, lmdb, hdf5, overhead]
