"""Files that are fetched and read many at a time, and those among them that are not usual.

Every test holds on the Python path too.
"""

import contextlib
import errno
import os
import random
import time

import numpy as np
import pytest

from ssdcache import Cache, Dataset
from ssdcache._cache import runtime_of
from ssdcache._fetch.ref import whole_files
from ssdcache._read.hits import Joined
from ssdcache._run.counters import Tally
from ssdcache._store.packs import Packs
from ssdcache._store.writer import parse_names, read_names, write_all
from tests.support.files import contents_of, flip_byte, largest_pack, numbered, write


@pytest.fixture
def runtime():
    with Cache() as cache:
        yield runtime_of(cache)


def refs_in(source, names):
    return whole_files(bytes(source.path / name) for name in names)


def some_files(root, count, size=1000):
    files = {f"{n:04}": contents_of(n, size + n % 70) for n in range(count)}
    write(root, files)
    return files


def fetcher_of(runtime, refs):
    (fetcher := runtime.reader.fetcher()).todo.extend(map(runtime.reader.request, refs))
    return fetcher


def claimants(runtime, refs):
    return {runtime.reader.entry(ref).claimant for ref in refs} - {0}


def read_joined(runtime, refs):
    found = runtime.reader.read_joined(
        refs, lambda size: np.empty(size, np.uint8), Packs.copies, Tally()
    )
    if isinstance(found, Joined):
        found = np.split(found.data, found.sizes.cumsum()[:-1])
    return list(map(bytes, found))


def test_unusual_files_among_many_get_their_own_outcomes(root, mount, runtime):
    files = some_files(root, 300) | {"empty": b"", "large": contents_of(1, 9 << 20)}
    source = mount(write(root, files))
    runtime.store.index.grow_for(1000)
    names = [*list(files)[:150], "gone", "0007", *list(files)[150:]]
    requests = list(fetcher_of(runtime, refs := refs_in(source, names)).run())
    outcomes = {os.path.basename(one.ref.location).decode(): one for one in requests}
    assert outcomes["gone"].error.errno == errno.ENOENT
    assert bytes(outcomes["large"].data) == files["large"]
    assert len(requests) == len(names)
    assert not claimants(runtime, refs)
    assert read_joined(runtime, refs_in(source, files)) == list(files.values())
    size = sum(map(len, files.values()))
    assert source.counters()["bytes"] == runtime.stats()["bytes_fetched"] == size


@pytest.mark.parametrize("max_size", [None, "600K", "1"])
@pytest.mark.parametrize("is_joined", [True, False])
def test_a_cold_batch_is_fetched_once_whether_or_not_it_fits(root, mount, max_size, is_joined):
    files, source = some_files(root, 400, 3000), mount(root)
    with Cache(max_size=max_size) as cache:
        runtime, refs = runtime_of(cache), refs_in(source, files)
        found = read_joined(runtime, refs) if is_joined else map(bytes, runtime.reader.read(refs))
        assert list(found) == list(files.values())
        assert source.counters()["opens"] == 400
        assert [cache.stats()[name] for name in ("hits", "misses", "fetches")] == [0, 400, 400]


def test_rows_survive_the_growth_of_the_index_and_names_are_written_once(root, mount, runtime):
    files, source = some_files(root, 2500, 10), mount(root)
    list(fetcher_of(runtime, refs := refs_in(source, files)).run())
    packs = {runtime.reader.entry(ref).pack for ref in refs}
    listed = [one for pack in packs for one in parse_names(read_names(runtime.store.folder, pack))]
    assert sorted(name for _, _, name in listed) == [ref.location for ref in refs]
    assert read_joined(runtime, refs) == list(files.values())
    assert source.counters()["opens"] == 2500


def test_a_fetch_is_counted_before_others_can_read_it(root, mount, runtime, monkeypatch):
    @contextlib.contextmanager
    def writing():
        with real():
            yield
        stored = sum(runtime.reader.entry(ref).is_stored for ref in refs)
        uncounted.append(stored - runtime.stats()["fetches"])

    files, source, real = some_files(root, 100), mount(root), runtime.store.index.writing
    refs, uncounted = refs_in(source, files), []
    runtime.store.index.grow_for(1000)
    monkeypatch.setattr(runtime.store.index, "writing", writing)
    list(fetcher_of(runtime, refs).run())
    assert max(uncounted) == 0 and runtime.stats()["fetches"] == 100


def test_a_fetch_is_counted_once_though_its_row_is_refused(root, mount, runtime, monkeypatch):
    files, source, index = some_files(root, 100), mount(root), runtime.store.index
    index.grow_for(1000)
    monkeypatch.setattr(index, "put_at", lambda keys, *_: [-1] * len(keys))
    monkeypatch.setattr(index, "put", lambda *_: False)
    assert len(list(fetcher_of(runtime, refs_in(source, files)).run())) == 100
    counted = source.counters()
    assert runtime.stats()["fetches"] == counted["opens"] == 100
    assert runtime.stats()["bytes_fetched"] == counted["bytes"]


def test_a_file_that_hangs_among_many_is_asked_for_again(root, mount, runtime):
    files, source = some_files(root, 100), mount(root)
    source.set(stall_every=60, stall_us=200_000_000)
    assert read_joined(runtime, refs_in(source, files)) == list(files.values())
    assert source.counters()["opens"] == 101


def test_giving_up_ends_the_claims(root, mount, runtime):
    files, source = some_files(root, 40), mount(root, 200)
    runtime.store.index.grow_for(1000)
    (fetcher := fetcher_of(runtime, refs := refs_in(source, files))).step()
    assert claimants(runtime, refs) == {os.getpid()}
    fetcher.close()
    assert not claimants(runtime, refs)


def test_a_damaged_sample_of_a_batch_is_fetched_again_alone(root, mount, runtime, cache_dir):
    files, source = some_files(root, 50), mount(root)
    read_joined(runtime, refs := refs_in(source, files))
    runtime.store.kept.close()
    flip_byte(largest_pack(cache_dir), 0)
    source.counters()
    assert read_joined(runtime, refs) == list(files.values())
    assert source.counters()["opens"] == runtime.stats()["repairs"] == 1


def test_a_batch_of_an_earlier_run_is_checked(root, mount):
    files, source = some_files(root, 50), mount(root)
    with Cache() as cache:
        read_joined(runtime_of(cache), refs_in(source, files))
    files["0020"] = b"changed"
    write(root, {"0020": b"changed"})
    time.sleep(1.1)  # for the mount's attributes to expire
    source.counters()
    with Cache() as cache:
        assert read_joined(runtime_of(cache), refs_in(source, files)) == list(files.values())
        assert (source.counters()["bytes"], cache.stats()["misses"]) == (7, 1)


def test_what_was_prefetched_is_a_miss_once(root, mount):
    source = mount(numbered(root, 600))
    data = Dataset(source.path)
    data.prefetch(range(600))
    runtime, give_up = runtime_of(data.cache), time.monotonic() + 60
    refs = data._samples.refs(np.arange(600), runtime.resolver)
    while not all(runtime.reader.entry(ref).is_stored for ref in refs):
        assert time.monotonic() < give_up
        time.sleep(0.05)
    for hits in (0, 600):
        assert read_joined(runtime, refs) == [contents_of(n, 1000) for n in range(600)]
        assert (data.cache.stats()["hits"], data.cache.stats()["misses"]) == (hits, 600)
    assert source.counters()["opens"] == 600


def test_a_process_that_may_fork_never_reads_directly(root, mount, runtime):
    device = mount(root).path.stat().st_dev
    time.sleep(1)  # for the table of mounts to be read again
    assert not runtime.backends.posix.native_plan().ways[device][1]


@pytest.mark.parametrize("seed", range(4))
def test_buffers_of_any_size_are_written_in_order(tmp_path, seed):
    generator = random.Random(seed)
    sizes = [0] * 1500 + [1] * 1500 + [60_000] * 20 + [256 << 10, (256 << 10) + 1, 700_000]
    buffers = list(map(generator.randbytes, generator.sample(sizes, len(sizes) - seed)))
    with open(tmp_path / "pack", "w+b") as file:
        write_all(file.fileno(), buffers, 5)
        assert file.read() == bytes(5) + b"".join(buffers)
