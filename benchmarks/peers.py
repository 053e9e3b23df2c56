"""Four nodes on the loopback run an unchanged script in its own shuffle, with and without peers."""

import os
import time

from tests.support.nodes import Nodes, helpers_of
from tests.support.processes import CLI
from tests.support.slowfs import slow_mount

NODES, SIZE, EPOCHS = 4, 110_000, 5

SCRIPT = """
    import glob, json, os, sys, torch
    from torch.utils.data import DataLoader, DistributedSampler

    class Files:
        names = sorted(glob.glob(sys.argv[1] + "/*/*"))
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            with open(self.names[index], "rb") as file:
                return len(file.read())

    sampler = DistributedSampler(Files(), int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    loader = DataLoader(Files(), 64, sampler=sampler, num_workers=2, persistent_workers=True)
    while epoch := input():
        sampler.set_epoch(int(epoch))
        assert sum(map(len, loader)) == len(sampler)
        cache = sys.modules["ssdcache._enable.state"].current.cache  # only to report
        print(cache.stats()["bytes_from_peers"], flush=True)
"""


def _cpu(only_the_servers):
    found = (one for node in range(NODES) for one in helpers_of(f"node{node}", only_the_servers))
    return sum(one.cpu_times().user + one.cpu_times().system for one in found)


def _job(mount, total, switch, scratch):
    os.environ.update(SSDCACHE_DIR=str(scratch / "cache"), SSDCACHE_PEER_DIR=str(scratch / "peers"))
    os.environ.update(SSDCACHE_PEER_ADDRESS="127.0.0.1", SSDCACHE_PEERS=switch)
    mount.counters()
    nodes = Nodes(NODES, SCRIPT, mount.path, before=[*CLI, "run", f"--root={mount.path}", "--"])
    moved, before, began = sum(nodes.step(0)), [_cpu(True), _cpu(False)], time.perf_counter()
    moved = [sum(nodes.step(epoch)) for epoch in range(1, EPOCHS)][-1] - moved
    figures = {"epochs/s, 2 to 5": (EPOCHS - 1) / (time.perf_counter() - began)}
    figures["copies"] = mount.counters()["bytes"] / total
    if moved:
        figures["s of CPU a GB: node servers"] = (_cpu(True) - before[0]) / moved * 1e9
        figures["with the helpers"] = (_cpu(False) - before[1]) / moved * 1e9
    nodes.finish()
    while any(helpers_of(f"node{node}") for node in range(NODES)):
        time.sleep(0.1)
    return figures


def _compare(bench, bytes_per_s, title):
    count = 1500 * os.cpu_count()
    with slow_mount(bench.files(count, SIZE), 2) as mount:
        mount.set(bytes_per_s=bytes_per_s)
        contenders = {
            name: lambda scratch, switch=switch: _job(mount, count * SIZE, switch, scratch)
            for name, switch in (("With peers", "1"), ("Each node alone", "0"))
        }
        bench.compare(f"{NODES} nodes, {count:,} x 110 kB, 2 ms, {title}", contenders)


def limited(bench):
    _compare(bench, 200_000_000, "200 MB/s")


def unlimited(bench):
    _compare(bench, 0, "no limit")


TABLES = [limited, unlimited]
