"""Fetching ahead is bounded, goes on when the cache is full, and fetches nothing twice."""

import itertools
import os
import signal
import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nvidia.dali import Pipeline

from ssdcache import Cache, Dataset
from ssdcache._cache import runtime_of
from ssdcache._run.counters import BYTES_FETCHED
from ssdcache.dali import readers
from ssdcache.torch import DataLoader, DistributedSampler
from tests.support.files import number_in, numbered
from tests.support.idle import wait_for_the_helper
from tests.support.processes import helpers, result, start, wait_until
from tests.support.slowfs import slow_mount

MB = 1 << 20


def hollow(root, count, size):
    """Like `numbered`, with files that are mostly holes."""
    for path in numbered(root, count, 8).rglob("*.jpg"):
        with path.open("r+b") as file:
            file.truncate(size)
    return root


def numbers(batch):
    return [number_in(sample) for sample, _ in batch]


def sent_in_the_end(source, cache):
    wait_for_the_helper(cache)
    return source.peek("bytes")


def loader_on(source, cache, batch_size, **options):
    data = Dataset(source, cache=cache)
    sampler = DistributedSampler(data, batch_size=batch_size)
    return DataLoader(data, batch_size, sampler=sampler, collate_fn=numbers, **options)


def late_in(batches, cache):
    """Return how many files a slow consumer has to ask the source for by itself."""
    state = runtime_of(cache).state
    before = state.late
    for _ in batches:
        wait_for_the_helper(cache)
    return state.late - before


@pytest.mark.parametrize(
    ("way", "size", "batch_size"),
    [("torch", MB, 16), ("torch", 20 * MB, 1), ("dali", MB, 16), ("dali's order", MB, 16)],
)
def test_a_reader_that_stops_after_two_batches_has_cost_little(root, mount, way, size, batch_size):
    source, cache = mount(hollow(root, 1000, size), 0), Cache()
    if way == "torch":
        step = iter(loader_on(source.path, cache, batch_size)).__next__
    else:
        placement = "native" if way == "dali's order" else "nearby"
        with (pipe := Pipeline(batch_size, 1, None, prefetch_queue_depth=1)):
            options = {"placement": placement, "parallel": False, "cache": cache}
            pipe.set_outputs(*readers.file(file_root=str(source.path), **options))
        step = pipe.run
    step(), step()
    wait_until(lambda: source.peek("bytes") > 100e6)
    assert sent_in_the_end(source, cache) < 250e6


def test_the_look_ahead_grows_with_what_is_read_and_a_plain_prefetch_has_no_bound(root, mount):
    source, cache = mount(hollow(root, 500, MB), 0), Cache()
    batches = iter(loader := loader_on(source.path, cache, 16))
    list(itertools.islice(batches, 10))
    wait_until(lambda: source.peek("bytes") > 320 * MB)
    assert sent_in_the_end(source, cache) < 350 * MB
    loader.dataset.prefetch(range(500))
    wait_until(lambda: source.peek("bytes") == 500 * MB)


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_pass_that_is_left_does_not_stop_fetching_ahead_for_the_next(root, mount, is_dropped):
    for name in ("train", "val"):
        hollow(root / name, 800, 50_000)
    source, cache = mount(root, 0), Cache(max_size="20M")
    check = iter(loader_on(source.path / "val", cache, 8))
    next(check), next(check)
    wait_until(lambda: source.peek("bytes") > 16e6)
    sent = sent_in_the_end(source, cache)
    if is_dropped:
        del check
    assert late_in(loader_on(source.path / "train", cache, 8), cache) < 400  # of 800
    assert source.peek("bytes") - sent < 1.05 * 800 * 50_000
    if not is_dropped:
        assert late_in(check, cache) < 200  # of about 450 that did not fit


def test_a_helper_that_fell_behind_fetches_nothing_twice_after_the_index_is_rebuilt(root, mount):
    source, cache = mount(hollow(root, 1000, 50_000), 0), Cache(max_size="20M")
    runtime, batches = runtime_of(cache), iter(loader_on(source.path, cache, 8))
    late_in(itertools.islice(batches, 70), cache)
    os.kill(runtime.state.helper, signal.SIGSTOP)
    try:
        list(itertools.islice(batches, 10))
        with runtime.store.index.writing():
            runtime.store.index.rebuild()
    finally:
        os.kill(runtime.state.helper, signal.SIGCONT)
    assert late_in(batches, cache) < 180  # of 360
    assert source.peek("bytes") < 1.03 * 1000 * 50_000  # with the start of the next epoch


def test_large_files_are_fetched_ahead_when_the_cache_is_full(root, mount):
    source, cache = mount(hollow(root, 36, 9 * MB), 0), Cache(max_size="200M")
    loader = loader_on(source.path, cache, 1)
    assert sorted(itertools.chain(*loader)) == list(range(36))
    loader.sampler.set_epoch(1)
    source.counters()
    own = runtime_of(cache).counters.row
    before = own[BYTES_FETCHED]
    for _ in loader:
        sent = sent_in_the_end(source, cache)
    assert 15 * 9 * MB < sent < 20 * 9 * MB
    assert own[BYTES_FETCHED] - before < sent / 4  # the helper fetched the rest


@pytest.fixture(scope="module")
def shelves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelves")
    for size, count in SHELVES.items():
        hollow(folder / str(size), count, size)
    with slow_mount(folder, 0.5) as source:
        yield source


SHELVES = {30_000: 600, 700_000: 120, 9 * MB: 12}


@settings(max_examples=3)
@example(30_000, 3, "ours", 2)
@example(9 * MB, 1.2, "shuffle", 0)
@example(700_000, 30, "ours", 0)
@given(
    st.sampled_from(list(SHELVES)),
    st.sampled_from([1.2, 3, 30]),
    st.sampled_from(["ours", "shuffle", "in order"]),
    st.sampled_from([0, 2]),
)
def test_a_later_epoch_fetches_little_more_than_what_does_not_fit(
    shelves, tmp_path_factory, size, times_the_cap, order, workers
):
    count = SHELVES[size]
    cap = int(count * size / times_the_cap)
    with Cache(tmp_path_factory.mktemp("cache"), max_size=cap) as cache:
        options = {"num_workers": workers, "collate_fn": numbers}
        data = Dataset(shelves.path / str(size), cache=cache)
        if order == "ours":
            options["sampler"] = sampler = DistributedSampler(data, batch_size=4)
        loader = DataLoader(data, 4, shuffle=order == "shuffle", **options)
        for epoch in range(3):
            if order == "ours":
                sampler.set_epoch(epoch)
            if epoch == 1:
                shelves.counters()
            seen = [index for batch in loader if not time.sleep(0.002) for index in batch]
            assert sorted(seen) == list(range(count))
        sent = shelves.counters()["bytes"] / 2
        packs = runtime_of(cache).store.reclaimer.inventory(idle=False)
        must = count * size - sum(pack.size for pack in packs)
    assert sent <= min(1.1 * count * size, 1.1 * must + cap / 14)


@pytest.mark.parametrize(("size", "count"), [(9 * MB, 4), (MB, 12)])
def test_a_slow_link_is_not_asked_twice_by_anyone(root, mount, size, count):
    source = mount(hollow(root, count, size), 0)
    source.set(bytes_per_s=size * count // (15 if size > MB else 6))
    code = """
        import sys, ssdcache
        data = ssdcache.Dataset(sys.argv[1])
        print(len(data.__getitems__(range(len(data)))))
    """
    assert [result(rank) for rank in [start(code, source.path) for _ in "ab"]] == [count] * 2
    wait_until(lambda: not helpers())
    assert source.peek("bytes") == size * count


@pytest.mark.parametrize(("size", "count"), [(300_000, 1000), (9 * MB, 100)])
def test_files_of_which_little_is_read_stop_being_fetched_ahead(root, mount, size, count):
    source, cache = mount(hollow(root, count, size), 0), Cache(max_size=size * count // 8)
    paths = sorted(source.path.rglob("*.jpg"))

    class Headers:
        def __len__(self):
            return count

        def __getitem__(self, index):
            with cache.open(paths[index]) as file:
                return number_in(file.read(4096))

        def prefetch(self, indices):
            cache.prefetch(paths[index] for index in indices)

    loader = DataLoader(Headers(), 1 if size > MB else 8, shuffle=True, collate_fn=list)
    for _ in range(2):
        source.counters()
        seen = []
        for step, batch in enumerate(loader):
            seen += batch
            if step % 10 == 0:  # or a helper without a core would still be filling the cache later
                wait_for_the_helper(cache)
        assert sorted(seen) == list(range(count))
        sent = sent_in_the_end(source, cache)
    assert sent <= 1.1 * count * 16384  # what a mount sends for a header
