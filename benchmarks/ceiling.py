"""A cold epoch and its CPU, beside a C loop that only reads, hashes and appends."""

import subprocess
import time
from pathlib import Path

import psutil

from benchmarks import loaders
from benchmarks.harness import names_in
from tests.support.slowfs import slow_mount

COUNT, BATCH, THREADS = 24_000, 100, 128


def c_loop(bench, root, names, threads=THREADS):
    """Return a contender that runs native_fill.c."""
    if not (binary := bench.work / "native_fill").exists():
        source = Path(__file__).with_name("native_fill.c")
        subprocess.run(
            ["cc", "-O2", "-march=native", source, "-o", binary, "-lpthread"], check=True
        )

    def run(scratch):
        order = "\n".join(loaders.shuffled(names))
        printed = subprocess.check_output(
            [binary, root, scratch, str(threads)], input=order.encode()
        )
        return dict(zip(("files/s", "ms of CPU a file"), map(float, printed.split())))

    return run


def _through_dali(root, count):
    """Timed from the pipeline's definition. The CPU is that of the trainer and all it started."""
    began, busy = time.perf_counter(), time.process_time()
    pipe = loaders.pipeline(loaders.ours(root), BATCH)
    loaders.rate(pipe, count)
    taken, busy = time.perf_counter() - began, time.process_time() - busy
    busy += sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return {"files/s": count / taken, "ms of CPU a file": busy / count * 1000}


def small_files(bench):
    names = names_in(local := bench.files(COUNT, 16_000))
    with slow_mount(local, 2) as mount:
        contenders = {
            "ssdcache, DALI": lambda _: _through_dali(mount.path, COUNT),
            f"C loop, {THREADS} threads": c_loop(bench, mount.path, names),
        }
        bench.compare(f"Epoch 1, {COUNT:,} x 16 kB, 2 ms", contenders)


TABLES = [small_files]
