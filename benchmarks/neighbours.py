"""Four nodes on one busy server, and a bystander who reads a file now and then."""

import multiprocessing
import statistics
import time

import numpy as np
import psutil

import ssdcache
from benchmarks.harness import names_in, seconds
from benchmarks.loaders import bare_loop
from tests.support.slowfs import slow_mount

NODES, REQUESTS_PER_S, SETTLING, SECONDS = 4, 1000, 6, 12
FORK = multiprocessing.get_context("fork")


def _ours(root, names, scratch):
    data = ssdcache.Dataset(root, files=names, cache=ssdcache.Cache(scratch))
    data.prefetch(order := np.random.default_rng(0).permutation(len(data)))
    for batch in np.array_split(order, len(order) // 50):
        data.__getitems__(batch)


def _fixed(root, names, scratch):
    bare_loop(root, names, scratch, threads=256)


def busy_server(bench):
    names = names_in(local := bench.files(12_000, 16_000))

    def run(read, scratch):
        with slow_mount(local, 2) as mount:
            mount.set(requests_per_s=REQUESTS_PER_S)
            nodes = []
            for number in range(NODES):
                (own := scratch / str(number)).mkdir()
                share = names[number :: NODES + 1]
                nodes.append(FORK.Process(target=read, args=(mount.path, share, own)))
                nodes[-1].start()
            others, early, late = iter(names[NODES :: NODES + 1]), [], []
            for waits, span in ((early, SETTLING), (late, SECONDS)):
                mount.counters()
                began = time.monotonic()
                while time.monotonic() < began + span:
                    waits.append(1000 * seconds((mount.path / next(others)).read_bytes))
                    time.sleep(0.1)
            counts = mount.counters()
            rate = (sum(counts.values()) - counts["bytes"]) / (time.monotonic() - began)
            for node in nodes:
                for process in [one := psutil.Process(node.pid), *one.children(recursive=True)]:
                    process.kill()
                node.join()
        return {
            "% of the server": 100 * rate / REQUESTS_PER_S,
            "bystander's median ms": statistics.median(late),
            "worst ms": max(late),
            f"worst ms in the first {SETTLING} s": max(early),
        }

    bench.compare(
        f"{NODES} nodes, {REQUESTS_PER_S:,} requests/s",
        {
            "ssdcache": lambda scratch: run(_ours, scratch),
            "256 threads a node": lambda scratch: run(_fixed, scratch),
        },
    )


TABLES = [busy_server]
