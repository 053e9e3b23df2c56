import io
import os
import random

import h5py
import numpy as np
import pytest
from nvidia.dali import Pipeline, fn

from ssdcache import Cache, Dataset
from tests.support.files import contents_of, flip_byte, shared, write
from tests.support.processes import cli_json, result, start, wait_until

SIZE = (30 << 20) + 123
BIG = contents_of(0, SIZE)


@pytest.fixture
def source(root, mount):
    return mount(write(root, {"big.tar.gz": BIG}))


@pytest.mark.quick
def test_a_range_is_served_without_the_whole_file(source):
    with Cache() as cache, cache.open(source.path / "big.tar.gz") as file:
        assert (file.seekable(), file.writable()) == (True, False)
        assert file.seek(-100, os.SEEK_END) == SIZE - 100
        assert (file.read(1000), file.read(1)) == (BIG[-100:], b"")
        assert source.counters()["bytes"] <= 4 << 20
        pick = random.Random(0)
        for _ in range(30):
            at, length = file.seek(pick.randrange(SIZE)), pick.choice([1, 9999, 9 << 20])
            assert file.read(length) == BIG[at : at + length]
        assert cache.local_path(source.path / "big.tar.gz").read_bytes() == BIG
    assert source.counters()["bytes"] < SIZE


@pytest.mark.quick
def test_small_files_open_read_only_too(root):
    with Cache().open(write(root, {"a": b"one\ntwo\n"}) / "a") as file:
        assert (list(file), file.seek(4), file.read()) == ([b"one\n", b"two\n"], 4, b"two\n")
        with pytest.raises(io.UnsupportedOperation):
            file.write(b"x")


@pytest.mark.quick
def test_an_open_file_never_mixes_versions(root):
    with Cache().open(write(root, {"big": BIG}) / "big") as file:
        assert file.read(10) == BIG[:10]
        write(root, {"big": BIG[::-1]})
        with pytest.raises(OSError, match=f"changed while it was being read: '{root}/big'"):
            file.read()


@pytest.mark.quick
def test_a_damaged_part_alone_is_fetched_again(source):
    cache = Cache()
    local = cache.local_path(source.path / "big.tar.gz")
    assert local.name.endswith(".tar.gz") and not local.is_symlink()
    flip_byte(local)
    source.counters()
    assert cache.local_path(source.path / "big.tar.gz").read_bytes() == BIG
    assert source.counters()["bytes"] == 4 << 20


def test_large_samples_are_prefetched_whole(source):
    data = Dataset(source.path)
    data.prefetch([0])
    wait_until(lambda: data.cache.stats()["bytes_fetched"] == SIZE)
    assert bytes(data[0][0]) == BIG and not data[0][0].flags.writeable
    assert source.counters()["bytes"] == SIZE


def test_ranks_that_stage_together_fetch_one_copy(source):
    code = "import sys, ssdcache; print(f'\"{ssdcache.Cache().local_path(sys.argv[1])}\"')"
    ranks = [start(code, source.path / "big.tar.gz") for _ in range(4)]
    assert len(set(map(result, ranks))) == 1
    assert source.counters()["bytes"] == SIZE


def test_staged_files_serve_other_libraries_and_are_kept_until_close(root, mount):
    np.save(root / "a.npy", np.arange(10))
    with h5py.File(root / "b.h5", "w") as file:
        file["x"] = np.arange(5)
    source = mount(write(root, {"empty": b""}))
    with Cache() as cache:
        cache.read(source.path / "a.npy")
        paths = cache.local_paths(
            source.path / name for name in ("a.npy", "b.h5", "empty", "a.npy")
        )
        cli_json("evict", "--all")
        assert [path.suffix for path in paths] == [".npy", ".h5", "", ".npy"]
        assert np.load(paths[0], mmap_mode="r")[7] == 7 and paths[2].read_bytes() == b""
        with h5py.File(paths[1]) as file:
            assert file["x"][4] == 4
        assert cache.read(source.path / "a.npy") == paths[0].read_bytes()
        assert source.counters()["opens"] == 3
    cli_json("evict", "--all")
    assert not any(path.exists() for path in paths)


def test_dalis_webdataset_reader_on_a_staged_path():
    def samples(path):
        with (pipe := Pipeline(90, 1, None)):
            pipe.set_outputs(*fn.readers.webdataset(paths=str(path), ext=["png", "cls"]))
        return [[np.array(sample).tobytes() for sample in output] for output in pipe.run()]

    with Cache() as cache:
        tar = shared("shards/webdataset-sample.tar")
        assert samples(cache.local_path(tar)) == samples(tar)


@pytest.mark.parametrize("first", ["prefetch", "read"])
def test_a_file_that_was_packed_gets_a_local_path_without_the_source(root, mount, cache_dir, first):
    source = mount(write(root, files := {f"{i}.jpg": contents_of(i, 1000) for i in range(20)}))
    paths = [source.path / name for name in files]
    with Cache() as cache:
        cache.prefetch(paths) if first == "prefetch" else list(map(cache.read, paths))
        wait_until(lambda: cache.stats()["fetches"] == 20)
        local = list(map(cache.local_path, paths))
        assert all(cache_dir in path.parents for path in local)
        assert [path.read_bytes() for path in local] == list(files.values())
    assert source.counters()["opens"] == 20


def test_a_hit_on_a_large_file_is_no_wait_for_the_source(source):
    data = Dataset(source.path)
    data[0]
    waited = data.cache.stats()["source_wait_s"]
    assert bytes(data[0][0]) == data.cache.open(source.path / "big.tar.gz").read() == BIG
    assert data.cache.local_path(source.path / "big.tar.gz").stat().st_size == SIZE
    assert data.cache.stats()["source_wait_s"] == waited > 0
