"""What the soak does to its readers, their cache and their source."""

import contextlib
import errno
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.soak.ledger import ARCHIVES, OUTAGES, SOURCE_ERRORS
from benchmarks.soak.source import CAP, COUNT, contents, write_archives
from tests.support.files import flip_byte
from tests.support.processes import CLI


class Faults:
    """`local` is the server's folder, and `mounted` the same through the mount.

    Each public method is a fault, and may return what it has harmed, for the journal.
    """

    CALM = 0.5  #: seconds between faults
    _ATTRIBUTES_EXPIRE = 0.0  # seconds, for which the mount may hide a change

    def __init__(self, local, mounted, disk, readers, settled):
        self.local, self.mounted, self.disk = local, mounted, disk
        self.readers, self.settled = readers, settled
        self.pick, self.names = random.Random(0), sorted(local.rglob("*.jpg"))

    def _file(self, pattern):
        return self.pick.choice(list(self.disk.glob(f"*/*/{pattern}")))

    def _pause(self):
        time.sleep(self.pick.uniform(0.05, 1))

    def kill_a_reader(self):
        (reader := self.pick.choice(self.readers[2:])).kill()
        return f"reader {self.readers.index(reader)}"

    def kill_a_helper(self):
        self.pick.choice(_helpers(self.readers)).kill()

    def kill_a_filler(self):
        ours = (one for one in psutil.process_iter() if "ssdcache._enable.fill" in one.cmdline())
        self.pick.choice([one for one in ours if str(self.disk) in one.cmdline()[-1]]).kill()

    def kill_warm(self):
        command = [*CLI, "warm", self.mounted / "files", "--max-size", CAP]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as warm:
            self._pause()
            warm.kill()

    def stop_a_process(self):
        pid = self.pick.choice([*self.readers, *_helpers(self.readers)]).pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self.pick.uniform(0.1, 4))
        os.kill(pid, signal.SIGCONT)
        return f"process {pid}"

    def flip_a_byte(self):
        flip_byte(self._file("*/*.pack"), self.pick.random())

    def shorten_a_pack(self):
        os.truncate(self._file("packs/*.pack"), self.pick.randrange(100_000))

    def delete_a_pack(self):
        self._file("*/*.pack").unlink()

    def junk_the_index_or_catalog(self):
        path = self._file(self.pick.choice(["index", "catalog/cache.db"]))
        path.write_bytes(self.pick.randbytes(self.pick.choice([999, path.stat().st_size])))
        return path.name

    def wipe_the_cache(self):
        shutil.rmtree(self._file(""), ignore_errors=True)

    def fill_the_disk(self):
        with contextlib.suppress(OSError), open(self.disk / "filler", "wb") as filler:
            filler.writelines([bytes(1 << 20)] * 200)
        self._pause()
        (self.disk / "filler").unlink()

    def replace_files(self):
        chosen = self.pick.sample(range(COUNT), 50)
        for index in chosen:
            (new := self.local / ".new").write_bytes(contents(index, self.settled[index] + 1))
            new.rename(self.names[index])
        time.sleep(self._ATTRIBUTES_EXPIRE)
        for index in chosen:
            self.settled[index] += 1
        return sorted(chosen)

    def replace_archives(self):
        write_archives(self.local, self.settled[ARCHIVES] + 1)
        time.sleep(self._ATTRIBUTES_EXPIRE)
        self.settled[ARCHIVES] += 1


class FuseFaults(Faults):
    _ATTRIBUTES_EXPIRE = 1.1

    def __init__(self, mount, *arguments):
        super().__init__(*arguments)
        self.mount = mount

    def source_errors(self):
        code = self.pick.choice([errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
        self.settled[SOURCE_ERRORS] += 1
        self.mount.set(fail_every=3, fail_errno=code)
        self._pause()
        self.mount.set(fail_every=0)
        self.settled[SOURCE_ERRORS] += 1

    def hung_reads(self):
        self.mount.set(stall_every=100, stall_us=6_000_000)
        self._pause()
        self.mount.set(stall_every=0)


class PeerFaults(FuseFaults):
    def kill_a_node_server(self):
        (server := self.pick.choice(node_servers(self.disk))).kill()
        return f"process {server.pid}"

    def stop_a_node_server(self):
        """For long enough, at times, that its node starts another and the others give up on it."""
        (server := self.pick.choice(node_servers(self.disk))).suspend()
        time.sleep(self.pick.uniform(0.1, 6))
        server.resume()
        return f"process {server.pid}"

    def remove_the_cards(self):
        shutil.rmtree(os.environ["SSDCACHE_PEER_DIR"], ignore_errors=True)


class NfsFaults(Faults):
    CALM = 5  # the guest is slow, and its readers must get somewhere

    def restart_the_server(self):
        self.settled[OUTAGES] += 1
        subprocess.run(["/usr/sbin/rpc.nfsd", "0"], check=True)
        self._pause()
        subprocess.run(["/usr/sbin/rpc.nfsd", "--grace-time", "10", "8"], check=True)
        self.settled[OUTAGES] += 1

    def slow_the_link(self):
        tc = ["/sbin/tc", "qdisc", "replace", "dev", "lo", "root", "netem", "limit", "100000"]
        subprocess.run([*tc, "delay", "20ms"], check=True)
        time.sleep(self.pick.uniform(1, 4))
        subprocess.run([*tc, "delay", "0ms"], check=True)

    def drop_the_kernels_caches(self):
        Path("/proc/sys/vm/drop_caches").write_text("2")


def node_servers(disk):
    """They outlast the readers that start them."""
    found = psutil.process_iter(["cmdline", "environ"])
    return [
        one
        for one in found
        if "node-server" in (one.info["cmdline"] or ())
        and (one.info["environ"] or {}).get("SSDCACHE_DIR", "").startswith(f"{disk}/")
    ]


def _helpers(readers):
    found = (one for reader in readers for one in psutil.Process(reader.pid).children(True))
    return [one for one in found if "ssdcache._helper" in one.cmdline()]
