"""Eight readers under random faults, with every read compared with the source.

The cache is on a small disk of its own, with room for about two thirds of the data. Readers 0 and
1 are never killed, so their memory and descriptors show any leak. Four read loose files, one feeds
them to DALI, one reads a tar, one a zip, and one runs an unchanged script under `ssdcache run`,
which also maps a large file.
Two of the four never refresh, and so rely on the check of each pass.

The source is a FUSE mount for `soak.fuse`, and Linux's NFS in a virtual machine for `soak.nfs`.
"""

import contextlib
import errno
import functools
import io
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

import psutil

import ssdcache
from benchmarks import loaders
from benchmarks.harness import private_mb, table
from ssdcache._cache import runtime_of
from tests.support import nfsvm
from tests.support.files import contents_of, flip_byte, number_in, numbered
from tests.support.processes import CLI, small_disk
from tests.support.slowfs import slow_mount

COUNT, MEMBERS, SIZE, READERS, CAP = 2400, 300, 20_000, 8, "48M"
CLASSES, BATCH = 4, 120  # DALI's batch is large enough to be copied in two threads
ARCHIVES = COUNT  # where their version is, among the files'
SOURCE_ERRORS = COUNT + 1  # there too: it grows when they begin and when they end
SCRIPT = """
import json, mmap, sys, pathlib, torch
from tests.support.files import contents_of, number_in
paths = sorted(pathlib.Path(sys.argv[1]).glob("*/*.jpg"))
with open(f"{sys.argv[1]}/../tokens", "rb") as file:
    tokens = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
version = number_in(tokens[:20_000]) // 2400

def is_right(index):
    at = index % 1000 * 20_000
    return tokens[at : at + 20_000] == contents_of(index % 1000 + 2400 * version, 20_000)

class Files:
    def __len__(self):
        return len(paths)

    def __getitem__(self, index):
        found = paths[index].read_bytes()
        is_whole = found == contents_of(number_in(found), 20_000)
        return index, number_in(found), is_whole and is_right(index)

loader = torch.utils.data.DataLoader(Files(), 30, shuffle=True, num_workers=1, collate_fn=list)
for _ in range(2):
    for batch in loader:
        print(json.dumps(batch), flush=True)
"""
READS, WRONG, ERRORS = range(3)
_IN_THE_GUEST = "SOAK_IN_THE_GUEST"
FORK = multiprocessing.get_context("fork")


def _version(index, number):
    return contents_of(index + COUNT * number, SIZE)


def _write_archives(folder, version):
    with tarfile.open(folder / ".tar", "w") as tar, zipfile.ZipFile(folder / ".zip", "w") as zip_:
        for index in range(MEMBERS):
            info, data = tarfile.TarInfo(f"c/{index:04}.jpg"), _version(index, version)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
            zip_.writestr(info.name, data, zipfile.ZIP_DEFLATED * (index % 2))
    (folder / ".tokens").write_bytes(b"".join(_version(at, version) for at in range(1000)))
    (folder / ".tokens").rename(folder / "tokens")
    for suffix in (".tar", ".zip"):
        (folder / suffix).rename(folder / f"all{suffix}")


def _archive_reader(path, number, counts, settled):
    """Every member of one dataset must be of one version of the archive."""
    cache = ssdcache.Cache(max_size=CAP, mmap=False)
    while True:
        oldest, first = settled[ARCHIVES], None
        cache.refresh()
        try:
            data = ssdcache.Dataset(path, cache=cache)
            data.prefetch(order := random.Random().sample(range(MEMBERS), MEMBERS))
            for index in order:
                found = bytes(data[index][0])
                first = number_in(found) // COUNT if first is None else first
                is_stale = first < oldest and not cache.stats()["unchecked"]
                counts[3 * number + WRONG] += found != _version(index, first) or is_stale
                counts[3 * number + READS] += 1
        except OSError as error:
            time.sleep(1.5)  # until a replacement that is under way has been counted
            if error.errno != errno.ESTALE or settled[ARCHIVES] == oldest:
                counts[3 * number + ERRORS] += 1
                print(f"reader {number}: {error}", flush=True)


def _dali_reader(root, number, counts, settled):
    """An epoch must have each sample once, with its own label."""
    cache = ssdcache.Cache(max_size=CAP)
    while True:
        oldest, seen = settled[:], set()
        cache.refresh()
        try:
            pipe = loaders.pipeline(loaders.ours(root, cache=cache), BATCH)
            for samples, labels in (pipe.run() for _ in range(COUNT // BATCH)):
                for sample, (label,) in zip(samples.as_array(), labels.as_array()):
                    version, index = divmod(number_in(found := bytes(sample)), COUNT)
                    is_stale = version < oldest[index] and not cache.stats()["unchecked"]
                    is_amiss = index in seen or int(label) != index * CLASSES // COUNT or is_stale
                    counts[3 * number + WRONG] += found != _version(index, version) or is_amiss
                    counts[3 * number + READS] += 1
                    seen.add(index)
        except (OSError, RuntimeError) as error:
            counts[3 * number + ERRORS] += 1
            print(f"reader {number}: {error}", flush=True)


def _script_reader(root, number, counts, settled):
    command = [*CLI, "run", "--root", root.parent, "--max-size", CAP, "--"]
    command += [sys.executable, "-c", SCRIPT]
    while True:
        oldest, stale = settled[:], 0
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen([*command, root], stdout=subprocess.PIPE, stderr=log) as script:
                for line in script.stdout:
                    for index, found, is_whole in json.loads(line):
                        stale += found // COUNT < oldest[index]
                        counts[3 * number + WRONG] += found % COUNT != index or not is_whole
                        counts[3 * number + READS] += 1
            log.seek(0)
            said = log.read()
        counts[3 * number + WRONG] += stale * ("Cannot reach" not in said)
        # A page of a mapping that the source fails to send is a bus error, as it is without us.
        is_the_sources = settled[SOURCE_ERRORS] > oldest[SOURCE_ERRORS] and "Bus error" in said
        if script.returncode not in (0, -signal.SIGKILL) and not is_the_sources:
            counts[3 * number + ERRORS] += 1
            print(f"reader {number}: {said[-2000:]}", flush=True)


def _reader(top, number, counts, settled):
    logging.disable(logging.WARNING)
    read, name = {
        4: (_dali_reader, "files"),
        5: (_archive_reader, "all.tar"),
        6: (_archive_reader, "all.zip"),
        7: (_script_reader, "files"),
    }.get(number, (_file_reader, "files"))
    read(top / name, number, counts, settled)


def _file_reader(root, number, counts, settled):
    cache = ssdcache.Cache(max_size=CAP, mmap=number % 2 == 0)
    while True:
        oldest = settled[:]  # no read of this pass may be older than these versions
        try:
            runtime_of(cache).begin_pass() if number in (1, 2) else cache.refresh()
            data = ssdcache.Dataset(root, cache=cache)
            order = random.Random().sample(range(COUNT), 1500)
            data.prefetch(order)
            for batch in (order[at : at + 30] for at in range(0, len(order), 30)):
                for index in batch:
                    found = (
                        bytes(data[index][0]) if number % 2 else cache.read(root / data.name(index))
                    )
                    version = int.from_bytes(found[:4], "little") // COUNT
                    is_stale = version < oldest[index] and not cache.stats()["unchecked"]
                    counts[3 * number + WRONG] += found != _version(index, version) or is_stale
                    counts[3 * number + READS] += 1
        except OSError as error:
            counts[3 * number + ERRORS] += 1
            print(f"reader {number}: {error}", flush=True)


class Faults:
    """`local` is the server's folder, and `mounted` the same through the mount."""

    CALM = 0.5  #: seconds between faults
    _ATTRIBUTES_EXPIRE = 0.0  # seconds, for which the mount may hide a change

    def __init__(self, local, mounted, disk, readers, settled):
        self.local, self.mounted, self.disk = local, mounted, disk
        self.readers, self.settled = readers, settled
        self.pick, self.names = random.Random(0), sorted(local.rglob("*.jpg"))

    def _file(self, pattern):
        return self.pick.choice(list(self.disk.glob(f"*/{pattern}")))

    def _pause(self):
        time.sleep(self.pick.uniform(0.05, 1))

    def kill_a_reader(self):
        self.pick.choice(self.readers[2:]).kill()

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

    def flip_a_byte(self):
        flip_byte(self._file("*/*.pack"), self.pick.random())

    def shorten_a_pack(self):
        os.truncate(self._file("packs/*.pack"), self.pick.randrange(100_000))

    def delete_a_pack(self):
        self._file("*/*.pack").unlink()

    def junk_the_index_or_catalog(self):
        path = self._file(self.pick.choice(["index", "catalog/cache.db"]))
        path.write_bytes(self.pick.randbytes(self.pick.choice([999, path.stat().st_size])))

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
            (new := self.local / ".new").write_bytes(_version(index, self.settled[index] + 1))
            new.rename(self.names[index])
        time.sleep(self._ATTRIBUTES_EXPIRE)
        for index in chosen:
            self.settled[index] += 1

    def replace_archives(self):
        _write_archives(self.local, self.settled[ARCHIVES] + 1)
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


class NfsFaults(Faults):
    CALM = 5  # the guest is slow, and its readers must get somewhere

    def restart_the_server(self):
        subprocess.run(["/usr/sbin/rpc.nfsd", "0"], check=True)
        self._pause()
        subprocess.run(["/usr/sbin/rpc.nfsd", "--grace-time", "10", "8"], check=True)

    def slow_the_link(self):
        tc = ["/sbin/tc", "qdisc", "replace", "dev", "lo", "root", "netem", "limit", "100000"]
        subprocess.run([*tc, "delay", "20ms"], check=True)
        time.sleep(self.pick.uniform(1, 4))
        subprocess.run([*tc, "delay", "0ms"], check=True)

    def drop_the_kernels_caches(self):
        Path("/proc/sys/vm/drop_caches").write_text("2")


def _helpers(readers):
    found = (one for reader in readers for one in psutil.Process(reader.pid).children(True))
    return [one for one in found if "ssdcache._helper" in one.cmdline()]


def fuse(bench):
    local = _make_source(bench.work / "soak")
    with slow_mount(local, 1) as mount:
        _soak(bench, local, mount.path, functools.partial(FuseFaults, mount))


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
        _soak(bench, _make_source(Path("/export/soak")), Path("/nfs/soak"), NfsFaults)


def _make_source(folder):
    numbered(folder / "files", COUNT, SIZE, CLASSES)
    _write_archives(folder, 0)
    return folder


def _soak(bench, local, mounted, make_faults):
    counts, settled = FORK.RawArray("q", 3 * READERS), FORK.RawArray("q", COUNT + 2)
    with small_disk(bench.work / "ssd", "128m") as disk:

        def start(number):
            reader = FORK.Process(target=_reader, args=(mounted, number, counts, settled))
            reader.start()
            return reader

        os.environ["SSDCACHE_DIR"] = str(disk)
        readers = list(map(start, range(READERS)))
        faults = make_faults(local, mounted, disk, readers, settled)
        kinds = [name for name in dir(type(faults)) if name[0].islower()]
        done, deaths, rows, began = Counter(), 0, [], time.monotonic()
        while len(rows) < 10:
            kind = faults.pick.choice(kinds)
            with contextlib.suppress(OSError, IndexError, psutil.Error):  # nothing there to harm
                getattr(faults, kind)()
                done[kind] += 1
            time.sleep(faults.CALM)
            for number, reader in enumerate(readers):
                if not reader.is_alive():
                    if reader.exitcode != -signal.SIGKILL:
                        deaths += 1
                        print(f"reader {number} ended with {reader.exitcode} after {kind}")
                    readers[number] = start(number)
            if (minutes := (time.monotonic() - began) / 60) > bench.options.minutes * (
                len(rows) + 1
            ) / 10:
                kept = [psutil.Process(reader.pid) for reader in readers[:2]]
                totals = (f"{sum(counts[what::3]):,}" for what in (READS, WRONG, ERRORS))
                memory = ", ".join(f"{private_mb(one.pid):.0f}" for one in kept)
                descriptors = ", ".join(str(one.num_fds()) for one in kept)
                rows.append([f"{minutes:.0f}", done.total(), *totals, deaths, memory, descriptors])
        for reader in readers:
            for process in [one := psutil.Process(reader.pid), *one.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    columns = ("faults", "reads", "wrong", "errors", "deaths", "private MB", "descriptors")
    table(["Minute", *columns], rows)
    table(["Fault", "times"], sorted(done.items()))
    table(["Reader", "reads", "wrong"], zip(range(READERS), counts[READS::3], counts[WRONG::3]))
    assert not sum(counts[WRONG::3]) and not deaths and all(counts[READS::3])


TABLES = [fuse, nfs]
