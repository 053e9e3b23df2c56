"""A mounted file's version holds its ctime, and direct reads survive a fork."""

import os
import random
import subprocess
import threading
import time

import pytest

from ssdcache import Cache, Dataset
from ssdcache._source import base
from ssdcache._source.posix import Posix
from tests.support.archives import tar_bytes, zip_bytes
from tests.support.files import LARGE, TICK, contents_of, rewrite_keeping_times, write
from tests.support.processes import CLI, finish, start
from tests.support.slowfs import slow_mount


def everything(source):
    with Cache() as cache:
        return [bytes(sample) for sample, _ in Dataset(source, cache=cache)]


@pytest.mark.quick
@pytest.mark.parametrize("size", [100, LARGE])
def test_a_rewrite_that_keeps_size_and_mtime_is_seen(root, size):
    write(root, {"a": contents_of(0, size)})
    assert everything(root) == [contents_of(0, size)]
    rewrite_keeping_times(root / "a", contents_of(1, size))
    assert everything(root) == [contents_of(1, size)]


@pytest.mark.quick
@pytest.mark.parametrize(("name", "pack"), [("x.tar", tar_bytes), ("x.zip", zip_bytes)])
def test_an_archive_that_is_rewritten_with_its_size_and_mtime_is_seen(root, name, pack):
    write(root, {name: pack({"a": b"old"})})
    assert everything(root / name) == [b"old"]
    rewrite_keeping_times(root / name, pack({"a": b"new"}))
    assert everything(root / name) == [b"new"]


def test_a_chmod_stops_no_reader_and_spoils_no_index(root, warned):
    members = {f"{n}": contents_of(n, 1000) for n in range(3)}
    write(root, {"x.tar": tar_bytes(members), "large": (large := contents_of(0, LARGE))})
    subprocess.run([*CLI, "index", root / "x.tar"], check=True, capture_output=True)
    with Cache() as cache, cache.open(root / "large") as file:
        data = Dataset(root / "x.tar", cache=cache)
        assert (bytes(data[0][0]), file.read(10)) == (members["0"], large[:10])
        time.sleep(TICK)
        for name in ("x.tar", "large"):
            (root / name).chmod(0o444)
        assert (bytes(data[1][0]), file.read()) == (members["1"], large[10:])
        cache.refresh()
        assert bytes(data[2][0]) == members["2"]
    assert not warned()


def test_a_version_tells_its_ctime():
    pick, now = random.Random(0), time.time_ns()
    for _ in range(1000):
        ctime = now - pick.randrange(-100, 8 * 365) * 86400 * 10**9 - pick.randrange(10**9)
        version = base.mounted_version(pick.randrange(1 << 40), pick.randrange(now), ctime)
        assert 0 <= ctime - base.ctime_in(version, now) < 300_000


@pytest.mark.parametrize(
    ("kind", "is_trusted"), [("juicefs", True), ("gcsfuse", False), ("x", False)]
)
def test_folder_times_are_trusted_only_where_they_are_known_to_be_kept(root, kind, is_trusted):
    with slow_mount(root, 0, kind=kind) as source:
        time.sleep(1.1)  # until the table of mounts is read again
        assert bool(Posix().folder_version(bytes(source.path))) == is_trusted


def test_members_and_ranges_are_right_while_another_thread_forks(root, mount):
    members = {f"{n:03}": contents_of(n, 6000) for n in range(96)}
    write(root, {"x.tar": tar_bytes(members), "large": (large := contents_of(0, LARGE))})
    source, cache, wrong = mount(root), Cache(), []
    cache.read(source.path / "x.tar/000")
    source.set(latency_us=20_000)

    def read(first):
        for number in range(first, len(members), 12):
            with cache.open(source.path / "large") as file:
                at = file.seek(number << 16)
                found = file.read(4096), cache.read(source.path / f"x.tar/{number:03}")
            if found != (large[at : at + 4096], members[f"{number:03}"]):
                wrong.append(number)

    threads = [threading.Thread(target=read, args=[first]) for first in range(12)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    assert not wrong and cache.stats()["misses"] >= len(members)


OPENERS = {
    "read": "import sys, ssdcache; ssdcache.Cache().read(sys.argv[1])",
    "open": "import os, sys, ssdcache\n"
    "with ssdcache.enable(os.path.dirname(sys.argv[1])): open(sys.argv[1], 'rb').read()",
}


@pytest.mark.parametrize(("opener", "native"), [("read", "0"), ("read", "1"), ("open", "1")])
def test_a_file_that_is_replaced_while_it_is_opened_keeps_its_own_version(
    root, mount, opener, native
):
    """This FUSE mount, like sshfs, answers `fstat` for whatever file has the path now."""
    source = mount(write(root, {"a": b"old", "next": b"new"}), 0)
    source.set(stall_every=1, stall_us=1_500_000)  # until its attributes have expired
    process = start(OPENERS[opener], source.path / "a", env={"SSDCACHE_NATIVE": native})
    while not source.peek("opens") and process.poll() is None:
        time.sleep(0.01)
    time.sleep(TICK)
    source.set(stall_every=0)
    (root / "next").rename(root / "a")
    finish(process)
    assert Cache().read(source.path / "a") == b"new"
