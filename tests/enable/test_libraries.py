"""Real libraries, most of which open their files in C, in scripts that know nothing of ssdcache."""

import contextlib
import sys
import time
from typing import NamedTuple

import pytest

from ssdcache import Cache
from ssdcache._cache import runtime_of
from ssdcache._predict.need import Need
from ssdcache._run.counters import MISSES, Counters
from ssdcache._run.memory import RunMemory
from ssdcache._source.source import mounted_key
from ssdcache._store.entry import LARGEST_PACKED
from tests.support.library_data import SHAPES, WRITERS
from tests.support.processes import CLI, finish, result, run, spawn, start, wait_until
from tests.support.slowfs import SlowMount

# The libraries of a group share their jobs, since importing torch takes longer than they do.
GROUPS = {
    "models": ("from_pretrained", "safetensors", "torch_mmap"),
    "tables": ("load_from_disk", "parquet", "lmdb", "sqlite", "array_record"),
    "arrays": ("open", "memmap", "h5py", "netcdf3", "netcdf4", "rasterio"),
    "media": ("torchcodec", "torchaudio", "decord", "imread", "video_capture", "pyav", "soundfile"),
    "dali": ("dali_tfrecord", "dali_video"),
}
assert sorted(sum(GROUPS.values(), ())) == sorted(WRITERS)

READ = [sys.executable, "-m", "tests.support.library_readers"]
SECOND_JOBS_SHARE = 0.05  #: of a dataset's bytes, the most that the source may send again

# Its first epochs, on local files, load the libraries and give the plain batches.
ENABLES_LATE = """
    import json, sys, ssdcache
    from tests.support.library_readers import epochs
    local, mounted = sys.argv[1::2], sys.argv[2::2]
    plain = [list(epoch) for epoch in epochs(local)]
    with ssdcache.enable(*(argument.partition("=")[2] for argument in mounted)):
        ours = [list(epoch) for epoch in epochs(mounted)]
    print(json.dumps([plain, ours]))
"""

STANDS_AT_ITS_FIRST_BATCH = """
    import json, sys
    from tests.support.library_readers import epochs
    begun = [(next(epoch), epoch) for epoch in epochs(sys.argv[1:])]
    print(flush=True), input()
    print(json.dumps([[first, *rest] for first, rest in begun]))
"""


class Data(NamedTuple):
    name: str
    size: int
    source: SlowMount
    local: str  #: the script's argument for the files themselves
    mounted: str  #: and for the mount


@pytest.fixture
def datasets(root, mount, tmp_path, monkeypatch):
    """Write each library's files in each size, and give every dataset a mount of its own."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def make(libraries, sizes=SHAPES):
        folders = [root / size / library for library in libraries for size in sizes]
        for folder in folders:
            folder.mkdir(parents=True)
        sources = list(map(mount, folders))
        finish(spawn([sys.executable, "-m", "tests.support.library_data", *folders]))
        return list(map(describe, folders, sources))

    return make


def describe(folder, source):
    library, kind = folder.name, folder.parent.name
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    assert (max(sizes) > LARGEST_PACKED) == (kind == "large"), folder
    arguments = f"{library}={folder}", f"{library}={source.path}"
    return Data(f"{library}, {kind}", sum(sizes), source, *arguments)


def under_run(all_data):
    return [*CLI, "run", *(f"--root={data.source.path}" for data in all_data), "--"]


def shares_sent(all_data):
    """Return the share of each dataset's bytes that the source has sent since the last call."""
    return {data.name: data.source.counters()["bytes"] / data.size for data in all_data}


def over(limit, shares):
    return {name: round(share, 3) for name, share in shares.items() if share > limit}


def changed(all_data, plain, ours):
    return [
        data.name for data, one, other in zip(all_data, plain, ours, strict=True) if one != other
    ]


@pytest.mark.parametrize("libraries", GROUPS.values(), ids="-".join)
def test_batches_are_equal_and_a_second_job_spares_the_source(datasets, libraries):
    def job(*before):
        batches = result(spawn([*before, *READ, *(data.mounted for data in all_data)]))
        return batches, shares_sent(all_data)

    all_data = datasets(libraries)
    plain, sent = job()
    assert min(sent.values()) > 0.8, sent  # or the mount would be a cache itself
    assert all(0 < len(batches) == len(set(batches)) for batches in plain)
    for _ in range(2):
        ours, sent = job(*under_run(all_data))
        assert not changed(all_data, plain, ours)
    assert not over(SECOND_JOBS_SHARE, sent)


def test_enable_reaches_libraries_that_are_already_in_use(datasets):
    all_data = datasets(("parquet", "sqlite", "torch_mmap", "rasterio", "soundfile"))
    for _ in range(2):
        plain, ours = run(ENABLES_LATE, *(x for one in all_data for x in (one.local, one.mounted)))
        assert not changed(all_data, plain, ours)
        sent = shares_sent(all_data)
    assert not over(SECOND_JOBS_SHARE, sent)


def test_small_files_opened_in_c_are_fetched_ahead_like_pythons(datasets):
    def not_fetched():
        with Cache() as cache:
            index = runtime_of(cache).store.index
            return [path for path in paths if not index.get(mounted_key(bytes(path))).is_kept]

    # By open, by fopen and by mapping; with workers and without.
    all_data = datasets(("open", "imread", "parquet", "rasterio", "safetensors"), ["small"])
    plain = result(spawn([*READ, *(data.local for data in all_data)]))
    arguments = [data.mounted for data in all_data]
    paths = [path for data in all_data for path in data.source.path.iterdir()]
    script = start(STANDS_AT_ITS_FIRST_BATCH, *arguments, before=under_run(all_data))
    assert script.stdout.readline(), finish(script)
    with contextlib.suppress(AssertionError):
        wait_until(lambda: time.sleep(0.2) or not not_fetched())
    assert not not_fetched()
    # Half of the files may come twice, since workers read them before anything is fetched ahead.
    assert not over(1.7, shares_sent(all_data))
    print(file=script.stdin, flush=True)
    assert not changed(all_data, plain, result(script))
    assert not over(0.25, shares_sent(all_data))  # ignoring what was fetched would take 0.5


def test_a_miss_in_c_shows_that_the_next_such_dataset_may_have_new_files():
    class Files:
        pass

    counters, job = Counters(RunMemory.create(0)), Files()
    assert Need(counters, job, [Files()]).is_felt
    counters.row[MISSES] += 1  # the hook's, which no fetch goes with
    assert Need(counters, job, [Files()]).is_felt
    assert not Need(counters, job, [Files()]).is_felt
