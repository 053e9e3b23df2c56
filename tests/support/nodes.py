"""Playing the nodes of a job on the loopback, each with a cache of its own."""

import contextlib
import json
import os
import time
import zlib
from pathlib import Path

import psutil

from tests.support.files import contents_of, write
from tests.support.processes import finish, free_port, start, wait_until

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

# It evaluates each line. `read` gives each file's CRC, or the name of its error.
OBEYS = """
    import json, os, sys, zlib, ssdcache
    from concurrent.futures import ThreadPoolExecutor
    from ssdcache._cache import runtime_of
    from ssdcache._fetch.ref import Ref
    cache = ssdcache.Cache()

    def read(paths, through=None):
        def one(path):
            try:
                return zlib.crc32((through or cache).read(path))
            except OSError as error:
                return type(error).__name__
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(one, paths))

    def samples(archive):
        data = ssdcache.Dataset(archive, cache=cache)
        return [zlib.crc32(sample) for sample, _ in data.__getitems__(range(len(data)))]

    def rows(paths):
        runtime_of(cache).store.refresh(now=True)
        return [runtime_of(cache).reader.entry(Ref(path.encode())) for path in paths]

    while line := input():
        print(json.dumps(eval(line), default=repr), flush=True)
"""


def crcs(paths):
    """Return what `read` must give, without ssdcache."""
    return [
        zlib.crc32(Path(one).read_bytes()) if Path(one).exists() else "FileNotFoundError"
        for one in paths
    ]


def some_files(folder, first=0, count=24, size=2000):
    """Write enough files that each of two nodes owns some, and return their paths."""
    files = {f"{number}.jpg": contents_of(first + number, size) for number in range(count)}
    return [str(write(folder, {name: data}) / name) for name, data in files.items()]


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

    def __init__(
        self, count, code, *arguments, names=None, env=None, by_node=(), before=(), only=None
    ):
        """Start them, or `only` some."""
        self.variables = [one | (env or {}) for one in launcher_variables(count, names)]
        for variables, more in zip(self.variables, by_node):
            variables |= more
        self._start = lambda variables: start(code, *arguments, env=variables, before=before)
        self.scripts = [None] * count
        for number in range(count) if only is None else only:
            self.start(number)

    def start(self, number):
        self.scripts[number] = self._start(self.variables[number])

    def meet(self):
        """Wait until each has called all the others, so that none is late on a busy machine."""

        def have_met():
            names = (one["SLURMD_NODENAME"] for one in self.variables)
            with contextlib.suppress(psutil.Error):
                servers = [one for name in names for one in helpers_of(name, True)]
                ports = {one.port for server in servers for one in listening_ports(server)}
                calls = [
                    {one.raddr.port for one in server.net_connections() if one.raddr} & ports
                    for server in servers
                ]
                return sum(len(one) >= len(self.scripts) - 1 for one in calls) >= len(self.scripts)

        wait_until(lambda: time.sleep(len(self.scripts) / 20) or have_met(), 200)
        return self

    def ask(self, number, expression):
        return self.step(expression, [number])[0]

    def peer_hits(self, number):
        return self.ask(number, "cache.stats()")["peer_hits"]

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
        running = [at for at, one in enumerate(self.scripts) if one and one.returncode is None]
        self.tell("", running)
        return [finish(self.scripts[number])[1] for number in running]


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
