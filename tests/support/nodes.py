"""Playing the nodes of a job on the loopback, each with a cache of its own."""

import contextlib
import json
import os
from pathlib import Path

import psutil

from tests.support.processes import finish, free_port, start

# It reads a numbered tree in a shuffle of its own, checks every byte, and waits after each epoch.
SHUFFLED = """
    import json, os, random, sys, time, ssdcache
    from tests.support.files import contents_of
    data = ssdcache.Dataset(sys.argv[1])
    rank, world, longest = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 0
    while seed := input():
        order = list(range(len(data)))
        random.Random(seed).shuffle(order)
        data.prefetch(order := order[rank::world])
        for first in range(0, len(order), 10):
            batch, began = order[first : first + 10], time.monotonic()
            for index, (sample, _) in zip(batch, data.__getitems__(batch)):
                assert bytes(sample) == contents_of(index, len(sample)), index
            longest = max(longest, time.monotonic() - began)
        has_grpc = "grpc" in sys.modules
        print(json.dumps(data.cache.stats() | {"longest": longest, "grpc": has_grpc}), flush=True)
"""


def cache_of(name):
    return Path(os.environ["SSDCACHE_DIR"]).with_name(f"cache-{name}")


def launcher_variables(count, names=None):
    """Return each node's environment, as from torchrun with one rank on each."""
    port = free_port()
    return [
        {
            **dict.fromkeys(("RANK", "GROUP_RANK"), str(rank)),
            **{"WORLD_SIZE": str(count), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"},
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "SLURMD_NODENAME": name},
            "SSDCACHE_DIR": str(cache_of(name)),
        }
        for rank, name in enumerate(names or (f"node{rank}" for rank in range(count)))
    ]


class Nodes:
    """One script on each node. It answers each line of input with one of JSON, and ends at ""."""

    def __init__(self, count, code, *arguments, names=None, env=None, by_node=(), before=()):
        self.variables = [one | (env or {}) for one in launcher_variables(count, names)]
        for variables, more in zip(self.variables, by_node):
            variables |= more
        self.scripts = [start(code, *arguments, env=one, before=before) for one in self.variables]

    def tell(self, line, only=None):
        for script in self.scripts if only is None else [self.scripts[one] for one in only]:
            print(line, file=script.stdin, flush=True)

    def hear(self, only=None):
        scripts = self.scripts if only is None else [self.scripts[one] for one in only]
        return [json.loads(one.stdout.readline() or finish(one)) for one in scripts]

    def step(self, line, only=None):
        self.tell(line, only)
        return self.hear(only)

    def finish(self):
        """Return what each wrote to stderr."""
        self.tell("")
        return [finish(script)[1] for script in self.scripts]


def helpers_of(name, only_the_server=False):
    """Return a node's helpers, of which the node server is one."""
    found, word = [], "node-server" if only_the_server else "ssdcache._helper"
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if word in process.cmdline() and process.environ()["SSDCACHE_DIR"] == str(
                cache_of(name)
            ):
                found.append(process)
    return found


def listening_ports(process):
    connections = process.net_connections("inet")
    return [one.laddr for one in connections if one.status == psutil.CONN_LISTEN]
