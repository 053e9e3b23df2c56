import multiprocessing
import os
import pickle
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ssdcache
from ssdcache import Cache, Dataset, Schedule
from ssdcache._base import parse, scratch
from tests.support.files import contents_of, numbered, write
from tests.support.processes import cli_json, finish, helpers, run, small_disk, start, wait_until


@pytest.mark.quick
def test_importing_starts_nothing_and_loads_neither_dali_nor_torch():
    code = """
        import json, sys, threading, psutil, ssdcache
        ssdcache.Cache, ssdcache.Dataset, ssdcache.Schedule, ssdcache.dali.readers.file
        loaded = [name for name in sys.modules if name.startswith(("nvidia.dali", "torch"))]
        print(json.dumps([loaded, threading.active_count(), len(psutil.Process().children())]))
    """
    assert run(code) == [[], 1, 0]


def test_second_read_sends_the_source_nothing(root, mount):
    source = mount(write(root, {"a/1.bin": b"one"}))
    with Cache() as cache:
        assert cache.read(source.path / "a/1.bin") == b"one"
        assert source.counters()["opens"] == 1
        assert cache.read(str(source.path / "a/1.bin")) == b"one"
        assert not any(source.counters().values())


@pytest.mark.quick
def test_next_run_checks_each_file_once_and_reads_none(root, mount):
    source = mount(numbered(root, 50))
    for reads in (50, 0):
        with Cache() as cache:
            data = Dataset(source.path, cache=cache)
            for _ in range(2):
                assert [bytes(x) for x, _ in data] == [contents_of(i, 1000) for i in range(50)]
        counts = source.counters()
        assert (counts["opens"], counts["reads"]) == (50, reads)


def test_warm_immutable_run_sends_the_source_nothing(root, mount):
    source = mount(numbered(root, 20))
    list(Dataset(source.path))
    time.sleep(1.1)  # the mount's attributes expire, so that any lookup would show
    source.counters()
    with Cache(immutable=True) as cache:
        assert len(list(Dataset(source.path / "c01", cache=cache))) == 5
        assert cache.read(source.path / "c00/000000.jpg") == contents_of(0, 1000)
    assert not any(source.counters().values())


@pytest.mark.quick
@pytest.mark.parametrize("immutable", [False, True])
def test_refresh_sees_a_change(root, immutable):
    with Cache(immutable=immutable) as cache:
        assert cache.read(write(root, {"a": b"old"}) / "a") == b"old"
        write(root, {"a": b"new"})
        assert cache.read(root / "a") == b"old"
        cache.refresh()
        assert cache.read(root / "a") == b"new"


def test_a_file_is_shared_however_it_is_named(root, mount, tmp_path, monkeypatch):
    source = mount(numbered(root, 8))
    (tmp_path / "link").symlink_to(source.path)
    monkeypatch.chdir(tmp_path)
    cache = Cache()
    list(Dataset("link", cache=cache))
    list(Dataset(source.path / "c01", cache=cache))
    list(Dataset(files=[tmp_path / "link/c00/000000.jpg"], cache=cache))
    for name in ("link/c00/../c01/000002.jpg", f"file://{source.path}/c01/000002.jpg"):
        assert cache.read(name) == contents_of(2, 1000)
    assert source.counters()["opens"] == 8


def test_a_link_that_is_pointed_elsewhere_gives_the_new_files(root, tmp_path):
    write(root, {"v1/a": b"one", "v2/a": b"two"})
    for version, expected in (("v1", b"one"), ("v2", b"two")):
        os.utime(root / version / "a", (1000.5, 1000.5))
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(root / version)
        assert bytes(Dataset(tmp_path / "current")[0][0]) == expected


@pytest.mark.quick
def test_prefetch_fetches_in_the_background_and_skips_what_is_missing(root, mount):
    source = mount(numbered(root, 200))
    paths = sorted(source.path / path.relative_to(root) for path in root.rglob("*.jpg"))
    with Cache() as cache:
        cache.prefetch([source.path / "missing", *paths])
        wait_until(lambda: cache.stats()["fetches"] == 200)
        assert len(helpers()) == 1
        assert [cache.read(path) for path in paths] == [contents_of(i, 1000) for i in range(200)]
    assert source.counters()["opens"] == 200
    assert not helpers()


def test_with_cores_to_spare_lanes_share_the_work_and_a_dead_one_is_replaced(
    root, mount, monkeypatch
):
    monkeypatch.setattr("ssdcache._prefetch.client.spare_cores", lambda: 16)
    source = mount(numbered(root, 1000))
    with Cache() as cache:
        (data := Dataset(source.path, cache=cache)).prefetch(range(500))
        wait_until(lambda: cache.stats()["fetches"] == 500)
        assert len(helpers()) == 4
        next(one for one in helpers() if one.ppid() != os.getpid()).kill()
        # What the old lanes had under way when they ended is fetched twice.
        wait_until(lambda: data.prefetch(range(1000)) or cache.stats()["fetches"] >= 1000)
        assert [bytes(x) for x, _ in data] == [contents_of(i, 1000) for i in range(1000)]
    assert cache.stats()["misses"] == 1000 and not helpers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGQUIT])
def test_a_signal_to_the_job_reaches_the_trainer_but_not_its_helper(root, number):
    code = """
        import os, signal, sys, time, ssdcache
        os.setpgrp()
        signal.signal(int(sys.argv[2]), lambda *_: None)
        (data := ssdcache.Dataset(sys.argv[1])).prefetch(range(50))
        while data.cache.stats()["fetches"] < 50:
            os.killpg(os.getpid(), int(sys.argv[2]))
            time.sleep(0.01)
    """
    assert finish(start(code, numbered(root, 50), int(number)), timeout=30) == ("", "")


@pytest.mark.quick
def test_threads_share_one_fetch(root, mount):
    source = mount(numbered(root, 40), 2)
    data = Dataset(source.path)
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda i: bytes(data[i // 8][0]), range(320)))
    assert found == [contents_of(i // 8, 1000) for i in range(320)]
    assert source.counters()["opens"] == 40


@pytest.mark.parametrize("mmap", [True, False])
def test_the_mmap_toggle_is_real(root, cache_dir, mmap):
    data = Dataset(numbered(root, 8), cache=Cache(mmap=mmap))
    samples = [*data, *data]
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert any(str(cache_dir) in line and line.endswith(".pack") for line in maps) == mmap
    assert not any(str(root) in line for line in maps)
    for sample, label in samples:
        assert (sample.dtype, sample.ndim, sample.flags.writeable) == (np.uint8, 1, False)
        assert type(label) is int


def _child(data, schedule, results):
    results.put([bytes(data[index][0]) for index in schedule.batch(0, 0)])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_objects_cross_to_other_processes_in_the_same_run(root, mount, method):
    source = mount(numbered(root, 2000, size=8))
    data = Dataset(source.path)
    schedule = Schedule(data, 10)
    data.prefetch(schedule.batch(0, 0))
    expected = [bytes(data[index][0]) for index in schedule.batch(0, 0)]
    assert all(len(pickle.dumps(one)) < 2000 for one in (data.cache, data, schedule))
    context = multiprocessing.get_context(method)
    child = context.Process(target=_child, args=(data, schedule, results := context.Queue()))
    child.start()
    assert results.get(timeout=60) == expected
    child.join()
    assert source.counters()["opens"] == 10
    assert data.cache.stats()["hits"] == 10


@pytest.mark.parametrize("wiped", [False, True])
def test_a_pickle_opens_after_its_run_or_its_cache_has_gone(root, tmp_path, cache_dir, wiped):
    data = Dataset(numbered(root, 8))
    (tmp_path / "saved").write_bytes(pickle.dumps(data))
    shutil.rmtree(cache_dir) if wiped else data.cache.close()
    code = "import pickle, sys; print(list(map(int, pickle.load(open(sys.argv[1], 'rb'))[5][0])))"
    assert bytes(run(code, tmp_path / "saved")) == contents_of(5, 1000)


def test_a_closed_cache_opens_again(root):
    with Cache() as cache:
        data = Dataset(numbered(root, 4), cache=cache)
    cache.close()
    assert bytes(data[3][0]) == contents_of(3, 1000)


def test_a_forgotten_cache_ends_its_helper(root):
    cache = Cache()
    cache.prefetch([write(root, {"a": b"1"}) / "a"])
    wait_until(helpers)
    del cache
    wait_until(lambda: not helpers())


def test_errors_name_the_path(root):
    cache = Cache()
    os.mkfifo(root / "pipe")
    for name, kind in (("gone", FileNotFoundError), ("", IsADirectoryError), ("pipe", OSError)):
        with pytest.raises(kind, match=str(root / name)):
            cache.read(root / name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("500G", 500 << 30),
        ("1.5TiB", 3 << 39),
        (" 2 gb ", 2 * 10**9),
        ("80%", 0.8),
        ("4096", 4096),
        (1e9, 10**9),
    ],
)
def test_sizes(text, expected):
    assert parse.size_or_share(text, "size") == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("MAX_SIZE", size) for size in ("lots", "-1", "0", "120%", "1,5G", "0.8")),
        ("MMAP", "maybe"),
        ("IMMUTABLE", "2"),
        ("MAX_IN_FLIGHT", "0"),
        ("STALL_WARNING", "soon"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"SSDCACHE_{name}", value)
    with pytest.raises(ValueError, match=f"SSDCACHE_{name} is '{value}'"):
        Cache()


def test_an_argument_beats_the_environment(monkeypatch, root):
    monkeypatch.setenv("SSDCACHE_IMMUTABLE", "on")
    Cache().read(write(root, {"a": b"old"}) / "a")
    write(root, {"a": b"new"})
    assert (Cache().read(root / "a"), Cache(immutable=False).read(root / "a")) == (b"old", b"new")


def test_the_default_is_local_scratch_and_is_logged_once(root, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("SLURM_TMPDIR", str(root))
    monkeypatch.delenv("SSDCACHE_DIR")
    ssdcache.Cache(), ssdcache.Cache()
    (folder,) = root.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert caplog.text.count(f"Caching in {root}") == 1


def test_a_network_mount_is_never_the_default(root, tmp_path, mount, monkeypatch):
    monkeypatch.setenv("SLURM_TMPDIR", str(mount(root).path))
    monkeypatch.setenv("LOCAL_SCRATCH", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: True)  # the slow mount is read-only
    assert scratch.default_directory() == str(tmp_path)


def test_a_network_mount_and_a_ram_disk_get_warnings(root, tmp_path, mount, warned):
    Cache(mount(root).path)
    with small_disk(tmp_path / "ram", "8m") as disk:
        Cache(disk).close()
    assert "network file system" in warned()[0]
    assert "RAM disk" in warned()[-1]


def test_two_lists_of_one_root_keep_their_manifests(root, tmp_path):
    names = sorted(str(path.relative_to(root)) for path in numbered(root, 8).rglob("*.jpg"))
    code = """
        import pickle, sys, ssdcache
        with ssdcache.Cache() as cache:
            data = ssdcache.Dataset(sys.argv[1], files=sys.argv[3:], cache=cache)
            pickle.dump(data, open(sys.argv[2], "wb"))
    """
    for name, files in (("train", names[:6]), ("val", names[6:])):
        finish(start(code, root, tmp_path / name, *files))
    both = [pickle.loads((tmp_path / name).read_bytes()) for name in ("train", "val")]
    assert (
        list(map(len, both)) == [one["files"] for one in cli_json("status")["datasets"]] == [6, 2]
    )


def test_a_stray_rank_does_not_concern_a_cache(root, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with Cache() as cache:
        Dataset(numbered(root, 4), cache=cache).prefetch(range(4))
        wait_until(lambda: cache.stats()["fetches"] == 4)
    assert cli_json("report", "-o", root / "report.html")["rank"] == 0
