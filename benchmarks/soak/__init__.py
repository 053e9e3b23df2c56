"""Eight readers under random faults, with every read compared with the source.

The cache is on a small disk of its own, with room for about two thirds of the data. Readers 0 and
1 are never killed, so their memory and descriptors show any leak. Four read loose files, one feeds
them to DALI, one reads a tar, one a zip, and one runs an unchanged script under `ssdcache run`,
which also maps a large file.
Two of the four never refresh, and so rely on the check of each pass.

If anything goes wrong, the journal is printed: each fault, wrong read and error, with its time.

The source is a FUSE mount for `soak.fuse`, and Linux's NFS in a virtual machine for `soak.nfs`.
`soak.peers` spreads the readers over three nodes on the loopback, each with a cache of its own.
"""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.harness import private_mb, table
from benchmarks.soak import source
from benchmarks.soak.faults import FuseFaults, NfsFaults, PeerFaults, node_servers
from benchmarks.soak.ledger import FORK, OUTCOMES, Ledger
from benchmarks.soak.readers import READERS, read
from tests.support import nfsvm
from tests.support.nodes import launcher_variables
from tests.support.processes import small_disk
from tests.support.slowfs import slow_mount

_IN_THE_GUEST = "SOAK_IN_THE_GUEST"


def fuse(bench):
    local = source.make(bench.work / "soak")
    with slow_mount(local, 1) as mount:
        _soak(bench, local, mount.path, functools.partial(FuseFaults, mount))


def peers(bench):
    local = source.make(bench.work / "soak")
    os.environ["SSDCACHE_PEER_DIR"] = str(bench.work / "peers")
    os.environ["SSDCACHE_PEER_ADDRESS"] = "127.0.0.1"
    with slow_mount(local, 1) as mount:
        _soak(bench, local, mount.path, functools.partial(PeerFaults, mount), nodes=3)


def nfs(bench):
    if not os.environ.get(_IN_THE_GUEST):
        command = [sys.executable, "-m", "benchmarks", "soak.nfs", "--work", "/local"]
        command += ["--minutes", str(bench.options.minutes)]
        subprocess.run(
            [sys.executable, nfsvm.__file__, *command],
            check=True,
            env=os.environ | {_IN_THE_GUEST: "1"},
        )
    else:
        _soak(bench, source.make(Path("/export/soak")), Path("/nfs/soak"), NfsFaults)


def _soak(bench, local, mounted, make_faults, nodes=1):
    ledger = Ledger(bench.work / "journal", len(READERS))
    counts = ledger.counts
    with small_disk(bench.work / "ssd", f"{128 * nodes}m") as disk:
        os.environ["SSDCACHE_DIR"] = str(disk / "cache-node0")
        places = launcher_variables(nodes) if nodes > 1 else [{}]

        def start(number):
            reader = FORK.Process(
                target=read, args=(mounted, ledger, number, places[number % nodes])
            )
            reader.start()
            ledger.note(f"reader {number} is process {reader.pid}")
            return reader

        readers = list(map(start, range(len(READERS))))
        faults = make_faults(local, mounted, disk, readers, ledger.settled)
        kinds = [name for name in dir(type(faults)) if name[0].islower()]
        done, deaths, rows, began = Counter(), 0, [], time.monotonic()
        while len(rows) < 10:
            kind, at = faults.pick.choice(kinds), ledger.clock(time.time_ns())
            with contextlib.suppress(OSError, IndexError, psutil.Error):  # nothing there to harm
                harmed = getattr(faults, kind)()
                ledger.note(f"{kind}, from {at}: {harmed or 'done'}")
                done[kind] += 1
            time.sleep(faults.CALM)
            for number, reader in enumerate(readers):
                if not reader.is_alive():
                    if reader.exitcode != -signal.SIGKILL:
                        deaths += 1
                        ledger.note(f"reader {number} ended with {reader.exitcode}")
                    readers[number] = start(number)
            if (minutes := (time.monotonic() - began) / 60) > bench.options.minutes * (
                len(rows) + 1
            ) / 10:
                kept = [psutil.Process(reader.pid) for reader in readers[:2]]
                totals = (f"{sum(counts[outcome]):,}" for outcome in OUTCOMES)
                memory = ", ".join(f"{private_mb(one.pid):.0f}" for one in kept)
                descriptors = ", ".join(str(one.num_fds()) for one in kept)
                rows.append([f"{minutes:.0f}", done.total(), *totals, deaths, memory, descriptors])
        for reader in readers:
            for process in [one := psutil.Process(reader.pid), *one.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for server in node_servers(disk):
            server.kill()
    wrong = sum(counts["wrong"])
    if wrong or deaths or any(counts["errors"]):
        print(ledger.journal.read_text())
    table(["Minute", "faults", *OUTCOMES, "deaths", "private MB", "descriptors"], rows)
    table(["Fault", "times"], sorted(done.items()))
    table(["Reader", "of", *OUTCOMES], zip(itertools.count(), READERS, *counts.values()))
    if nodes > 1:
        print(f"Readers 0 and 1 got {sum(ledger.peer_hits[:2]):,} files from other nodes.")
        assert any(ledger.peer_hits)
    assert not wrong and not deaths and all(counts["reads"])


TABLES = [fuse, peers, nfs]
