import mmap
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ssdcache import Cache, Dataset, Schedule
from ssdcache._cache import runtime_of
from ssdcache._fetch.ref import Ref
from ssdcache._store.entry import PACKED
from ssdcache._store.space import Space
from ssdcache._store.writer import NewFile
from tests.support.files import contents_of, disk_use, numbered, write
from tests.support.idle import wait_for_the_helper
from tests.support.processes import CLI, READER, result, run, small_disk, spawn, start, wait_until


def fill(folder, **settings):
    with Cache(**settings) as cache:
        data = Dataset(folder, cache=cache)
        data.__getitems__(range(len(data)))
        return cache.stats()


@pytest.mark.parametrize(("cap", "size"), [(3 << 20, 10_000), (20 << 20, 50_000), (2 << 20, 50)])
def test_the_cap_holds_at_every_moment_under_eight_writers(tmp_path, cache_dir, cap, size):
    roots = [numbered(tmp_path / f"data{i}", 300 if size > 50 else 1500, size) for i in range(4)]
    env = {"SSDCACHE_MAX_SIZE": str(cap)}
    jobs, most = [start(READER, roots[i % 4], i, 2, env=env) for i in range(8)], 0
    while any(job.poll() is None for job in jobs):
        most = max(most, disk_use(cache_dir))
    assert all(result(job)["bytes_read"] for job in jobs)
    assert cap / 3 < most <= cap


def test_by_default_a_tenth_of_the_disk_stays_free(root, tmp_path):
    with small_disk(tmp_path / "ssd", "20m") as disk:
        write(disk, {"other": bytes(5 << 20)})
        run(READER, numbered(root, 400, 50_000), 0, 1, env={"SSDCACHE_DIR": str(disk)})
        assert 2 << 20 <= shutil.disk_usage(disk).free < 6 << 20


@pytest.mark.parametrize("size", [3 << 20, 20 << 20])
def test_a_file_larger_than_the_cap_is_served_from_the_source(root, cache_dir, size):
    path = write(root, {"big.bin": contents_of(0, size), "small": b"s"}) / "big.bin"
    with Cache(max_size="2M") as cache:
        assert cache.read(path) == cache.open(path).read() == contents_of(0, size)
        assert cache.local_path(path) == path
        assert cache.read(root / "small") == cache.read(root / "small") == b"s"
        assert cache.stats()["hits"] == 1
    assert disk_use(cache_dir) < 2 << 20


def is_stored(store, key):
    store.index.refresh()
    entry = store.index.get(key)
    return entry.kind == PACKED or entry.unread


def give_the_helper_time(data, batch):
    runtime, deadline = runtime_of(data.cache), time.monotonic() + 1
    for ref in data._samples.refs(batch, runtime.resolver):
        while (
            not is_stored(runtime.store, ref.key(runtime.backends)) and time.monotonic() < deadline
        ):
            time.sleep(0.002)


def test_with_room_for_half_half_hits_and_the_rest_is_fetched_ahead(root, mount):
    source = mount(numbered(root, 2000, 20_000), 1)
    with Cache(max_size=23_000_000) as cache:
        data = Dataset(source.path, cache=cache)
        schedule = Schedule(data, 20)
        for epoch in range(3):
            before, batches = cache.stats(), [schedule.batch(epoch, i) for i in range(100)]
            source.counters()
            data.prefetch([index for batch in batches for index in batch])
            ready = 0
            for batch in batches:
                give_the_helper_time(data, batch if epoch else [])
                waited = cache.stats()["source_wait_s"]
                found = [bytes(sample) for sample, _ in data.__getitems__(batch)]
                assert found == [contents_of(int(index), 20_000) for index in batch]
                ready += cache.stats()["source_wait_s"] == waited
            if epoch:
                assert 850 < cache.stats()["hits"] - before["hits"] < 1150
                assert 850 < source.counters()["reads"] < 1200
                assert ready > 80


def test_what_is_fetched_ahead_waits_for_a_slow_reader(root, mount):
    source = mount(numbered(root, 2000, 20_000))
    data = Dataset(source.path, cache=Cache(max_size=23_000_000, max_in_flight=8))
    data.prefetch(range(2000))
    wait_until(lambda: source.peek("reads") > 1000)
    for index in range(20):
        wait_for_the_helper(data.cache)
        assert bytes(data[index][0]) == contents_of(index, 20_000)
    wait_for_the_helper(data.cache)
    assert source.peek("reads") < 1200


def test_the_last_of_the_room_takes_few_packs(root, cache_dir):
    fill(numbered(root, 1700, 20_000), max_size="32150K")
    assert sum(pack.stat().st_size < 45_000 for pack in cache_dir.rglob("packs/*.pack")) < 8


def test_a_full_cache_is_not_measured_again_for_each_file(root, monkeypatch):
    counts, recount = [], Space.recount
    monkeypatch.setattr(Space, "recount", lambda space: counts.append(1) or recount(space))
    assert fill(numbered(root, 1500, 5000), max_size="2M")["misses"] == 1500
    assert len(counts) < 300


def test_the_least_recently_used_goes_first_and_silently(tmp_path, warned):
    old, used, new = (numbered(tmp_path / name, 100, 30_000) for name in ("old", "used", "new"))
    for folder in (used, old, used, new):
        fill(folder, max_size="8M")
    assert [fill(folder, max_size="8M")["hits"] for folder in (new, used)] == [100, 100]
    assert fill(old, max_size="8M")["hits"] < 60
    assert not warned()


def test_a_live_job_keeps_its_data_even_before_it_reads_it(tmp_path):
    own, other = (numbered(tmp_path / name, 100, 30_000) for name in ("own", "other"))
    fill(own, max_size="5M")
    data = Dataset(own, cache=Cache(max_size="5M"))
    run(READER, other, 0, 1, env={"SSDCACHE_MAX_SIZE": "5M"})
    list(data)
    assert data.cache.stats()["misses"] == 0


@pytest.mark.parametrize(
    ("cap", "nodes", "buckets"), [("4G", 1, 256), ("4G", 4, 64), ("40M", 1, 32)]
)
def test_the_index_is_sized_once_for_the_nodes_share(
    root, cache_dir, monkeypatch, cap, nodes, buckets
):
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 2,
        "WORLD_SIZE": 2 * nodes,
    }.items():
        monkeypatch.setenv(name, str(value))
    with Cache(max_size=cap) as cache:
        data = Dataset(numbered(root, 4000, size=8), cache=cache)
        assert bytes(data[0][0]) == contents_of(0, 8)
        data.prefetch([1])
        wait_until(lambda: cache.stats()["fetches"] == 2)
        (index,) = cache_dir.rglob("index")
        assert index.stat().st_size == buckets * 4096
        assert bytes(data[0][0]) == contents_of(0, 8) and cache.stats()["fetches"] == 2


def test_a_view_outlives_the_names_of_a_pack_whose_writer_died(root, cache_dir):
    fill(numbered(root, 20, 30_000))
    with Cache() as cache:
        views = list(Dataset(root, cache=cache))
    for names in list(cache_dir.rglob("*.names")):
        names.unlink()
        names.with_suffix(".open").touch()
    Cache().close()
    assert not list(cache_dir.rglob("*.pack"))
    assert [bytes(view) for view, _ in views] == [contents_of(i, 30_000) for i in range(20)]


def test_a_view_outlives_the_eviction_of_its_pack(tmp_path, cache_dir):
    fill(first := numbered(tmp_path / "first", 100, 30_000))
    with Cache() as cache:
        views = list(Dataset(first, cache=cache))
    Cache(max_size="1M").close()
    assert disk_use(cache_dir) <= 1 << 20
    assert [bytes(view) for view, _ in views] == [contents_of(i, 30_000) for i in range(100)]


def test_bytes_of_replaced_files_are_reclaimed_and_the_others_kept(root, cache_dir):
    fill(numbered(root, 100, 50_000))
    for version in range(1, 8):
        for path in sorted(root.rglob("*.jpg"))[:70]:
            path.write_bytes(contents_of(version, 50_000))
        write(root, {"large": contents_of(version, 9 << 20)})
        assert fill(root)["hits"] == 30
    assert disk_use(cache_dir) < 1.4 * (100 * 50_000 + (9 << 20))


def test_a_long_job_makes_room_from_its_own_replaced_files(root):
    with Cache(max_size="8M") as cache:
        for version in range(6):
            write(root, {str(i): contents_of(version, 30_000) for i in range(100)})
            cache.refresh()
            data = Dataset(root, cache=cache)
            list(data)
            hits = cache.stats()["hits"]
            assert {bytes(sample) for sample, _ in data} == {contents_of(version, 30_000)}
            assert cache.stats()["hits"] == hits + 100


def test_a_prefetch_that_is_never_read_does_not_block_the_next(tmp_path):
    cache = Cache(max_size="8M")
    skipped, wanted = (Dataset(numbered(tmp_path / n, 600, 20_000), cache=cache) for n in "ab")
    skipped.prefetch(range(600))
    wait_until(lambda: cache.stats()["fetches"] > 350)
    wanted.prefetch(range(600))
    for index in range(600):
        assert bytes(wanted[index][0]) == contents_of(index, 20_000)
    assert cache.stats()["fetches"] < 1500


def test_a_full_pack_is_held_until_every_thread_has_indexed_its_files():
    cache = Cache()
    store = cache.__ssdcache__.runtime.store
    ((pack, _),) = store.kept.append([NewFile(bytes(16), b"/a", b"not yet in the index")])

    def fill_the_pack():
        assert store.kept.append([NewFile(bytes([1] * 16), b"/b", bytes(5 << 20))])[0][0] != pack
        store.kept.indexed()

    with ThreadPoolExecutor() as other:
        other.submit(fill_the_pack).result()
    assert store.locks.is_held(pack)
    store.kept.indexed()
    assert not store.locks.is_held(pack)


def test_warm_goes_on_after_a_passing_lack_of_room(root, tmp_path, mount):
    source = mount(numbered(root, 2000, 5000))
    with small_disk(tmp_path / "ssd", "40m") as disk:
        write(disk, {"other": bytes(35 << 20)})
        job = spawn([*CLI, "warm", source.path, "--json", "--processes=1", "--cache-dir", disk])
        assert any("no more room" in line for line in job.stderr)
        (disk / "other").unlink()
        found = result(job)
    assert (found["fetched"], found["did_not_fit"]) == (2000, 0)


def test_a_pack_that_is_sealed_as_it_is_opened_is_not_taken_for_damaged(root, monkeypatch, warned):
    (writer := Cache()).read(path := write(root, {"a": b"one"}) / "a")
    reader, mapping = Cache(immutable=True), mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *a, **k: writer.close() or mapping(*a, **k))
    runtime = runtime_of(reader)
    assert bytes(runtime.store.packs.read(runtime.reader.entry(Ref(bytes(path))))) == b"one"
    assert not warned()
