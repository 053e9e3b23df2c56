"""Real damage to the cache, and real kills of the processes that use it."""

import contextlib
import os
import pickle
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from ssdcache import Cache, Dataset
from ssdcache._store import locks
from ssdcache._store.entry import UNREAD_AT
from tests.support.files import (
    contents_of,
    disk_use,
    flip_byte,
    largest_pack,
    numbered,
    write,
)
from tests.support.processes import (
    CLI,
    READER,
    cli_json,
    finish,
    helpers,
    result,
    run,
    small_disk,
    spawn,
    start,
    started_here,
    wait_until,
)
from tests.support.root import need_root


def read_all(data, size=1000, indices=None):
    indices = range(len(data)) if indices is None else indices
    for at in range(0, len(indices), 20):
        some = indices[at : at + 20]
        found = [bytes(sample) for sample, _ in data.__getitems__(some)]
        assert found == [contents_of(index, size) for index in some]


def junk(path, size=None):
    path.write_bytes(random.Random(0).randbytes(size or path.stat().st_size))


DAMAGE = {
    "flipped byte": lambda folder: flip_byte(largest_pack(folder)),
    "short pack": lambda folder: os.truncate(largest_pack(folder), 5000),
    "empty pack": lambda folder: os.truncate(largest_pack(folder), 0),
    "deleted pack": lambda folder: largest_pack(folder).unlink(),
    "junk index": lambda folder: junk(next(folder.rglob("index"))),
    "short index": lambda folder: junk(next(folder.rglob("index")), 999),
    "wiped": shutil.rmtree,
    "files wiped": lambda folder: [one.unlink() for one in folder.rglob("*") if one.is_file()],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("when", ["between runs", "mid-epoch"])
def test_damage_costs_one_warning_and_the_cache_fills_again(
    root, cache_dir, mount, warned, damage, mmap, when
):
    source = mount(numbered(root, 200))
    with Cache() as cache:
        read_all(Dataset(source.path, cache=cache))
    if when == "between runs":
        DAMAGE[damage](cache_dir)
    with Cache(mmap=mmap) as cache:
        data = Dataset(source.path, cache=cache)
        if when == "mid-epoch":
            read_all(data, indices=range(100))
            DAMAGE[damage](cache_dir)
        read_all(data)
        time.sleep(0.6 * (when == "mid-epoch"))  # an open pack serves on until it is found deleted
        read_all(data)
        source.counters()
        read_all(data)
        assert source.counters()["reads"] == 0
    is_a_new_cache = "wiped" in damage and when == "between runs"
    assert ["damaged" in text for text in warned()] == [True] * (not is_a_new_cache)
    assert cli_json("status")["bytes"] > 200_000


@pytest.mark.quick
def test_a_flipped_byte_costs_one_file(root, cache_dir, mount):
    source = mount(numbered(root, 50))
    with Cache() as cache:
        read_all(Dataset(source.path, cache=cache))
    flip_byte(largest_pack(cache_dir))
    source.counters()
    read_all(data := Dataset(source.path))
    assert source.counters()["reads"] == data.cache.stats()["repairs"] == 1


@pytest.mark.quick
@pytest.mark.parametrize("size", [None, 100])
def test_junk_in_every_file_at_once(root, cache_dir, size):
    run(READER, numbered(root, 100), 0, 1)
    for path in cache_dir.rglob("*"):
        if path.is_file():
            junk(path, size or path.stat().st_size or 10)
    assert run(READER, root, 0, 2)["hits"] == 100
    assert cli_json("status")["datasets"][0]["share_cached"] == 1


def test_a_pickle_planted_in_the_catalog_is_not_run(root, cache_dir, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for column, flag in (("value", "mode = 4"), ("key", "raw = 0")):
        Dataset(numbered(root, 4)).cache.close()
        database = sqlite3.connect(next(cache_dir.rglob("cache.db")), isolation_level=None)
        planted = database.execute(f"UPDATE Cache SET {column} = ?, {flag}", [pickle.dumps(Trap())])
        assert planted.rowcount == 1
        database.close()
        cli_json("status")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("fault", ["full", "read-only", "read-only and warm", "failing"])
def test_training_goes_on_from_the_source_when_the_ssd_cannot_be_written(root, tmp_path, fault):
    numbered(root, 500)
    with small_disk(tmp_path / "ssd", "40m") as disk:
        env, before = {"SSDCACHE_DIR": str(disk)}, []
        if fault == "read-only and warm":
            run(READER, root, 0, 1, env=env)
        if fault == "full":
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
        elif fault == "failing":  # every write past the first pages of a file is refused
            before = ["prlimit", "--fsize=400000"]
            env["SSDCACHE_MAX_SIZE"] = "100%"
        else:
            subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        _, errors = finish(start(READER, root, 0, 2, env=env, before=before))
    assert "Traceback" not in errors
    causes = {"full": "no more room|No space left", "failing": "Cannot write.*File too large"}
    assert re.search(causes.get(fault, "Cannot write.*Read-only file system"), errors)


@pytest.mark.quick
def test_io_errors_from_the_ssd(root, cache_dir, monkeypatch, warned):
    def broken(*_):
        raise OSError(5, "Input/output error")

    read_all(data := Dataset(numbered(root, 60)), indices=range(30))
    for call in ("ssdcache._base.libc.pwrite", "os.pwritev", "os.posix_fallocate"):
        monkeypatch.setattr(call, broken)
    read_all(data)
    assert ["Input/output error" in text for text in warned()] == [True]


TRAINER = """
    import sys, ssdcache
    from nvidia.dali import Pipeline
    from tests.support.files import contents_of, number_in
    pipe = Pipeline(20, 1, None)
    with pipe:
        pipe.set_outputs(*ssdcache.dali.readers.file(file_root=sys.argv[1], random_shuffle=True))
    pipe.run()
    print(flush=True)
    while True:
        for sample in pipe.run()[0].as_array():
            assert bytes(sample) == contents_of(number_in(sample), 4000)
"""


def test_twenty_kills_lose_nothing_finished_and_leak_nothing(root, cache_dir, mount):
    source, pick, count = mount(numbered(root, 4000, size=4000), 5), random.Random(0), 4000
    env, left_open = {"SSDCACHE_MAX_IN_FLIGHT": "8"}, 0
    for kill in range(20):
        earlier = set(cache_dir.rglob("*.open"))
        if kill % 4 == 3:
            job = spawn([*CLI, "warm", source.path, "--processes", pick.randint(1, 2)], env)
            time.sleep(pick.uniform(0.2, 0.8))
        else:
            (job := start(TRAINER, source.path, env=env)).stdout.readline()
            if kill % 2 == 0:  # it checks the files that it has before it writes any
                wait_until(lambda earlier=earlier: set(cache_dir.rglob("*.open")) - earlier)
            time.sleep(pick.uniform(0, 0.2))
        assert job.poll() is None, job.communicate()
        if kill % 2:
            pick.choice(started_here()).kill()
            time.sleep(0.05)
        else:  # all at once, as Slurm does, so that no survivor seals the pack
            for process in reversed(started_here()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        job.kill()
        wait_until(lambda: not started_here(), 10)
        assert "AssertionError" not in job.communicate()[1]
        left_open += any(cache_dir.rglob("*.open"))
    assert left_open >= 5  # kills that caught a pack being written
    assert source.counters()["reads"] > 200
    before = cli_json("status")["datasets"][0]["cached_files"]
    assert before > 100 and cli_json("verify")["damaged"] == 0
    run(READER, source.path, 0, 1)
    assert source.counters()["reads"] == count - before
    assert disk_use(cache_dir) < 1.25 * count * 4000
    in_memory = set(Path("/dev/shm").glob("*ssdcache*"))
    in_memory -= set(Path("/dev/shm").glob("ssdcache-job-*"))  # of other tests, under `run`
    assert not [*cache_dir.rglob("*.open"), *in_memory]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_goes_on_without_its_helper(root, mount, fault):
    source = mount(numbered(root, 1500), 5)
    with Cache(max_in_flight=32) as cache:
        (data := Dataset(source.path, cache=cache)).prefetch(range(1000))
        wait_until(lambda: cache.stats()["fetches"] > 100)
        helpers()[0].send_signal(fault)
        read_all(data, indices=range(1000))
        if fault == signal.SIGKILL:
            fetched = cache.stats()["fetches"]
            data.prefetch(range(1000, 1500))
            wait_until(lambda: cache.stats()["fetches"] >= fetched + 500)
    assert not helpers()


@pytest.mark.parametrize("lock", locks._BYTES)
def test_a_process_stopped_with_a_lock_blocks_nobody(root, lock):
    code = """
        import os, signal, sys, ssdcache
        store = (cache := ssdcache.Cache()).__ssdcache__.runtime.store
        with store.locks.exclusive(sys.argv[1], store.settings):
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    start(code, lock).stdout.readline()
    env = {"SSDCACHE_STALL_TIMEOUT": "5"}
    assert run(READER, numbered(root, 200), 0, 1, env=env)["bytes_read"] == 200_000


def test_a_process_stopped_while_it_writes_a_row_blocks_nobody(root):
    code = """
        import os, signal, ssdcache
        index = (cache := ssdcache.Cache()).__ssdcache__.runtime.store.index
        with index.writing():
            index.reserve(bytes(16))
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    start(code).stdout.readline()
    env = {"SSDCACHE_STALL_TIMEOUT": "5"}
    assert run(READER, numbered(root, 1000), 0, 2, env=env)["hits"] > 500


def test_an_index_that_appears_as_it_is_opened_can_be_written(root, monkeypatch, warned):
    first, second, opening = Cache(), Cache(), os.open

    def just_in_time(path, *arguments):
        if str(path).endswith("/index"):
            monkeypatch.setattr(os, "open", opening)
            first.read(root / "a")
        return opening(path, *arguments)

    write(root, {"a": b"1", "b": b"2"})
    monkeypatch.setattr(os, "open", just_in_time)
    second.__ssdcache__.runtime.store.index.refresh()
    assert second.read(root / "b") == second.read(root / "b") == b"2"
    assert second.stats()["hits"] == 1 and not warned()


def test_a_row_that_the_hook_marks_during_a_rebuild_stays_read(root, cache_dir, monkeypatch):
    def after_a_mark(*paths):
        with open(paths[1], "r+b", 0) as old:
            old.seek(old.read().index(keys[0]) + UNREAD_AT)
            old.write(b"\0")
        rename(*paths)

    (cache := Cache()).read(write(root, {"a": b"1"}) / "a")
    index, rename = cache.__ssdcache__.runtime.store.index, os.rename
    ((_, entry, _),) = [row for row in index.entries() if row[1].length == 1]
    with index.writing(), monkeypatch.context() as patch:
        for key in (keys := [b"a" * 16, b"b" * 16]):
            index.put(key, entry._replace(unread=1))
        patch.setattr(os, "rename", after_a_mark)
        index.rebuild()
    assert [index.get(key).unread for key in keys] == [0, 1]


def test_32_processes_open_an_empty_cache_at_once(root, tmp_path):
    code = """
        import multiprocessing, sys, ssdcache
        from tests.support.files import contents_of
        ssdcache.Dataset

        def job():
            barrier.wait()
            with ssdcache.Cache() as cache:
                found = [bytes(x) for x, _ in ssdcache.Dataset(sys.argv[1], cache=cache)]
            assert found == [contents_of(i, 1000) for i in range(20)]

        barrier = multiprocessing.Barrier(32)
        jobs = [multiprocessing.get_context("fork").Process(target=job) for _ in range(32)]
        [one.start() for one in jobs], [one.join() for one in jobs]
        print(sum(one.exitcode == 0 for one in jobs))
    """
    assert finish(start(code, numbered(root, 20))) == ("32\n", "")


@pytest.mark.parametrize("same_order", [True, False])
def test_eight_jobs_fetch_one_copy(root, mount, same_order):
    source = mount(numbered(root, 2000), 2)
    jobs = [start(READER, source.path, 0 if same_order else seed, 1) for seed in range(8)]
    assert [result(job)["bytes_read"] for job in jobs] == [2_000_000] * 8
    assert source.counters()["reads"] <= 1.1 * 2000


def test_no_row_is_lost_while_other_writers_make_the_index_grow(root, mount):
    for job in range(6):
        numbered(root / str(job), 1500, size=8)
    source = mount(root, 0)
    jobs = [start(READER, source.path / str(job), 0, 2) for job in range(6)]
    assert [result(job)["hits"] for job in jobs] == [1500] * 6
    assert cli_json("warm", source.path)["cached"] == 9000


AS_USER = """
    import json, os, sys, ssdcache
    try:
        with ssdcache.Cache(sys.argv[1]) as cache:
            print(json.dumps(eval(sys.argv[2])))
    except OSError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def as_user(uid, scratch, expression):
    before = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", sys.executable]
    process = spawn([*before, "-I", "-c", textwrap.dedent(AS_USER), scratch, expression], cwd="/")
    return result(process)


def test_two_users_share_a_scratch_path_but_no_data(public):
    need_root("another user")
    (scratch := public / "scratch").mkdir()
    scratch.chmod(0o1777)
    write(public, {"secret": b"mine", "scratch/notes.txt": b"not ours"})
    os.chown(public / "secret", 60001, 60001)
    (public / "secret").chmod(0o600)
    read = f"cache.read('{public}/secret').decode()"
    assert as_user(60001, scratch, read) == "mine"
    assert as_user(60002, scratch, read).startswith("PermissionError")
    assert as_user(60002, scratch, f"os.listdir('{scratch}/ssdcache-v1-60001')").startswith("Perm")
    as_user(60002, scratch, f"os.mkdir('{scratch}/ssdcache-v1-60003', 0o777)")
    as_user(60002, scratch, f"os.symlink('ssdcache-v1-60002', '{scratch}/ssdcache-v1-60004')")
    for uid in (60003, 60004):
        assert "not a folder that you own" in as_user(uid, scratch, "1")
    cli_json("evict", "--all", "--cache-dir", scratch)
    assert (scratch / "notes.txt").exists() and list(scratch.glob("ssdcache-v1-60001/packs/*"))


def test_an_unreadable_folder_is_an_error(public):
    need_root("another user")
    (scratch := public / "scratch").mkdir()
    os.chown(scratch, 60001, 60001)
    (numbered(public / "data", 8) / "c02").chmod(0o700)
    found = as_user(60001, scratch, f"len(ssdcache.Dataset('{public}/data', cache=cache))")
    assert found.startswith("PermissionError") and "data/c02" in found


COPYING = """
    import sys, time, ssdcache
    from nvidia.dali import Pipeline
    from tests.support.files import contents_of, number_in
    data = ssdcache.Dataset(sys.argv[1])
    if sys.argv[2] == "DALI":
        with (pipe := Pipeline(8, 1, None)):
            pipe.set_outputs(*ssdcache.dali.readers.file(file_root=data.root, cache=data.cache))
    if sys.argv[2] == "ImageFolder":
        folder = ssdcache.torch.ImageFolder(data.root, cache=data.cache)
        folder._decoded = lambda index, contents, label: bytes(contents)
    paths = [f"{data.root}/{data.name(i)}" for i in range(8)]
    read = {
        "read": lambda: map(data.cache.read, paths),
        "open": lambda: [data.cache.open(path).read() for path in paths],
        "DALI": lambda: pipe.run()[0].as_array(),
        "ImageFolder": lambda: folder.__getitems__(range(4)) + [folder[i] for i in range(4, 8)],
    }[sys.argv[2]]
    expected, until = [contents_of(i, 500_000) for i in range(8)], time.monotonic() + 3
    while time.monotonic() < until or data.cache.stats()["repairs"] < 20:
        assert list(map(bytes, read())) == expected
"""


@pytest.mark.parametrize("reader", ["read", "open", "DALI", "ImageFolder"])
def test_damage_in_the_very_moment_of_a_read(root, cache_dir, reader):
    job, pick = start(COPYING, numbered(root, 8, 500_000), reader), random.Random(0)
    while job.poll() is None:
        time.sleep(0.01)
        for pack in cache_dir.rglob("*.pack"):
            with contextlib.suppress(OSError, IndexError):
                flip_byte(pack, pick.random()) if pick.random() < 0.5 else os.truncate(pack, 0)
    finish(job)
