"""A cache with too little room costs no more than having none. Bytes are counted at the source."""

import os
import random

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ssdcache import Cache, enable
from tests.support.files import contents_of, disk_use, flip_byte, largest_pack, numbered, write
from tests.support.processes import cli_json, result, start
from tests.support.slowfs import slow_mount

KB, MB = 1 << 10, 1 << 20
BIG = contents_of(0, 24 * MB + 123)
SIZES = {"small": 600 * KB, "medium": 5 * MB + 1, "large": len(BIG)}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("shelf"), {n: BIG[:size] for n, size in SIZES.items()})
    with slow_mount(folder, 0) as source:
        yield source


@pytest.fixture
def source(shelf):
    shelf.counters()
    return shelf


def reads_of(pattern, size, length, epoch):
    """Return an epoch's reads, as offsets and lengths. None reads a byte twice."""
    pick, starts = random.Random(epoch), range(0, size, length)
    if pattern == "header":
        return [(0, min(length, 5000))]
    if pattern == "footer first":
        return [(size - 8, 8), *((at, length) for at in starts[: len(starts) // 3][:200])]
    if pattern == "in a row":
        first = pick.randrange(len(starts))
        return [(at, length) for at in starts[first:][:300]]
    if pattern == "the same records":
        pick = random.Random(0)
    chosen = pick.sample(starts, min(60, -(-len(starts) // 2)))
    return [(at, length) for at in random.Random(epoch).sample(chosen, len(chosen))]


def cost(source, opener, name, reads):
    source.counters()
    with opener(source.path / name) as file:
        for at, length in reads:
            file.seek(at)
            assert file.read(length) == BIG[at : min(at + length, SIZES[name])]
    return source.counters()["bytes"]


@settings(max_examples=40)
@example("12M", "large", "other records", 1000)
@example("100K", "medium", "header", 100)
@example("100K", "large", "in a row", 3000)
@given(
    st.sampled_from(["100K", "2M", "12M", "1G"]),
    st.sampled_from(list(SIZES)),
    st.sampled_from(["header", "footer first", "in a row", "the same records", "other records"]),
    st.sampled_from([100, 3000, 4096, 50_000, 700_000, 6 * MB]),
)
def test_an_open_file_never_costs_more_than_with_no_cache(
    shelf, tmp_path_factory, cap, name, pattern, length
):
    folder = tmp_path_factory.mktemp("cache")
    for epoch in range(3):
        reads = reads_of(pattern, SIZES[name], length, epoch)
        with Cache(folder, max_size=cap) as cache:
            ours = cost(shelf, cache.open, name, reads)
        if epoch:
            assert ours <= 1.1 * cost(shelf, lambda path: open(path, "rb"), name, reads)  # noqa: SIM115
            assert not (ours and cap == "1G" and pattern in ("header", "the same records"))


def test_hdf5_keeps_what_fits_of_a_file_that_is_larger_than_the_cap(root, mount):
    rows = np.random.default_rng(0).integers(0, 256, (600, 30_000), np.uint8)
    with h5py.File(root / "a.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(1, 30_000))
    source = mount(root, 0)

    def epoch(opener, seed):
        with opener(source.path / "a.h5") as raw, h5py.File(raw) as file:
            for index in np.random.default_rng(seed).permutation(600):
                assert (file["x"][index] == rows[index]).all()
        return source.counters()["bytes"]

    plain = epoch(lambda path: open(path, "rb"), 0)  # noqa: SIM115
    with Cache(max_size="13M") as cache:
        first, second = epoch(cache.open, 0), epoch(cache.open, 1)
    assert first < 1.1 * plain and second < 0.6 * plain


@pytest.mark.parametrize("length", [10_000, 2 * MB])
@pytest.mark.parametrize("half", ["first", "second", "every other record"])
def test_a_reader_of_half_a_file_fetches_and_keeps_about_half(source, cache_dir, half, length):
    starts = range(0, len(BIG), length)
    if half == "every other record":
        reads = [(at, 20 * length) for at in starts[::40]] if length < MB else None
        reads = reads or [(at, length) for at in starts[:-1:2]]
    else:
        middle = len(starts) // 2
        reads = [(at, length) for at in (starts[:middle] if half == "first" else starts[middle:])]
    with Cache() as cache:
        assert cost(source, cache.open, "large", reads) < 0.7 * len(BIG)
        assert not cost(source, cache.open, "large", reads)
    assert disk_use(cache_dir) < 0.7 * len(BIG)


def test_without_room_an_unchanged_scripts_reads_cost_what_they_do_without_us(source):
    def sent():
        return cost(source, lambda path: open(path, "rb"), "large", reads)

    reads = [(at, 100_000) for at in range(0, len(BIG), 1_000_000)]
    plain = sent()
    with Cache(max_size="100K") as cache, enable(source.path, cache=cache):
        assert sent() < 1.05 * plain


def test_the_parts_that_fit_of_a_file_that_is_read_whole_are_kept(source):
    with Cache(max_size="20M") as cache:
        for _ in range(2):
            source.counters()
            assert cache.read(source.path / "large") == BIG
    assert source.counters()["bytes"] <= 12 * MB + 123


@pytest.mark.parametrize("way", ["read", "local_path"])
def test_what_was_read_of_an_open_file_is_not_fetched_again(source, way):
    with Cache() as cache:
        spent = cost(source, cache.open, "large", [(5000, 100), (3 * MB, 7 * MB), (20 * MB, 1)])
        found = getattr(cache, way)(source.path / "large")
        assert (found if way == "read" else found.read_bytes()) == BIG
    assert spent + source.counters()["bytes"] == len(BIG)


@pytest.mark.parametrize("staged", [False, True])
def test_damage_to_what_an_open_file_has_read_before_is_not_served(source, cache_dir, staged):
    reads = [(at, 100_000) for at in range(0, len(BIG), 100_000)]
    with Cache() as cache:
        path = cache.local_path(source.path / "large") if staged else None
        cost(source, cache.open, "large", reads)
        assert not cost(source, cache.open, "large", reads)
        flip_byte(path or largest_pack(cache_dir), 0.1)
        assert 0 < cost(source, cache.open, "large", reads) <= 4 * MB


def test_blocks_belong_to_one_version_and_go_with_their_file(root):
    for contents in (BIG[: 9 * MB], BIG[-9 * MB :]):
        path = write(root, {"big": contents}) / "big"
        with Cache() as cache, cache.open(path) as file:
            assert file.read(70_000) == contents[:70_000]
    path.unlink()
    with Cache(immutable=True) as cache:
        assert cache.open(path).read(70_000) == contents[:70_000]
    assert not cli_json("verify")["damaged"]
    assert cli_json("evict", path)["bytes_freed"] > 140_000
    with pytest.raises(FileNotFoundError):
        Cache(immutable=True).open(path)


def test_ranks_that_read_the_same_ranges_fetch_them_once(source):
    code = """
        import sys, ssdcache
        file = ssdcache.Cache().open(sys.argv[1])
        print(sum(len(file.read(64 << 10)) for at in range(40) if file.seek(at << 19) >= 0))
    """
    assert {result(rank) for rank in [start(code, source.path / "large") for _ in "abc"]} == {
        40 * 64 * KB
    }
    assert source.counters()["bytes"] == 40 * 64 * KB


@pytest.mark.parametrize("name", SIZES)
def test_a_local_path_without_room_is_not_fetched_as_well_as_read(source, name):
    for _ in range(2):
        source.counters()
        with Cache(max_size="500K") as cache:
            assert cache.local_path(source.path / name).read_bytes() == BIG[: SIZES[name]]
    assert source.counters()["bytes"] == SIZES[name]


def test_evicting_local_files_does_not_look_at_them_all_for_each_new_one(tmp_path, monkeypatch):
    old, new = (
        sorted(numbered(tmp_path / name, count, 100).rglob("*.jpg"))
        for name, count in (("old", 1500), ("new", 200))
    )
    with Cache(max_size="12M") as cache:
        assert cache.local_paths(old)[-1] == old[-1]  # the cache is full
    calls, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda *a, **k: calls.append(1) or lstat(*a, **k))
    with Cache(max_size="12M") as cache:
        assert not set(map(cache.local_path, new)) & set(new)
    assert len(calls) < 300 * len(new)
