"""The two fetchers, driven directly, with the requests counted at a real mount."""

import errno
import os
import time

import pytest

from ssdcache import Cache
from ssdcache._cache import runtime_of
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, PartRequest
from ssdcache._prefetch.feeds import Clock, FeedBatch, LaneContext, Prefetches
from ssdcache._prefetch.fetcher import AheadFetcher
from ssdcache._prefetch.overflow import Overflow
from ssdcache._source.base import ChangedError
from ssdcache._store.entry import NOTHING, PART_SIZE
from tests.support.files import contents_of, write

pytestmark = pytest.mark.quick

LARGE = contents_of(1, 9 << 20)


@pytest.fixture
def source(root, mount):
    return mount(write(root, {"small": b"0123456789", "large": LARGE}))


@pytest.fixture
def runtime():
    with Cache() as cache:
        yield runtime_of(cache)


def ref(source, name):
    return Ref(bytes(source.path / name))


def ahead(runtime, refs):
    fetcher = AheadFetcher(
        runtime.context, 64 << 20, Overflow(runtime.store, runtime.state, 1), list
    )
    around = LaneContext(runtime.resolver, runtime.reader, runtime.counters, Clock(), 0, 1)
    feed, finished = Prefetches(around), []
    fetcher.add(FeedBatch(refs, runtime.reader.keys_of(refs), feed, 0, 0))
    while fetcher.can_go_on() or fetcher:
        finished += fetcher.step()
    return finished


def claim(runtime, request, pid):
    with runtime.store.index.writing():
        runtime.store.index.put(request.key, NOTHING.claimed_by(pid, int(time.time())))


def test_each_request_gets_its_bytes_or_its_error_once(source, runtime):
    requests = [runtime.reader.request(ref(source, name)) for name in ("small", "gone", "large")]
    assert sorted(runtime.reader.fetcher().run(requests), key=requests.index) == requests
    small, gone, large = requests
    assert (bytes(small.data), bytes(large.data)) == (b"0123456789", LARGE)
    assert gone.error.errno == errno.ENOENT
    assert not any(runtime.store.index.get(request.key).claimant for request in requests)


def test_what_was_fetched_ahead_is_not_loaded_and_is_a_miss_once(source, runtime):
    refs = [ref(source, name) for name in ("small", "large")]
    finished = ahead(runtime, refs)
    assert [request.entry.is_kept for request in finished] == [True, True]
    assert finished[1].data is None and source.counters()["bytes"] == 10 + len(LARGE)
    runtime.reader.read(refs[:1]), runtime.reader.read(refs[:1])
    assert (runtime.stats()["misses"], runtime.stats()["hits"]) == (1, 1)
    assert not source.counters()["opens"]


def test_a_live_claim_is_awaited_on_demand_and_left_alone_ahead(source, runtime):
    request = runtime.reader.request(ref(source, "small"))
    claim(runtime, request, os.getppid())
    ahead(runtime, [request.ref])
    (fetcher := runtime.reader.fetcher()).todo.append(request)
    assert not [done for _ in range(20) for done in fetcher.step()]
    assert not source.counters()["opens"]
    claim(runtime, request, 1 << 30)  # nobody has this pid
    assert [bytes(done.data) for done in fetcher.run()] == [b"0123456789"]


def test_giving_up_ends_the_claims(source, runtime):
    source.set(latency_us=200_000)
    request = runtime.reader.request(ref(source, "small"))
    (fetcher := runtime.reader.fetcher()).todo.append(request)
    fetcher.step()
    assert runtime.store.index.get(request.key).claimant == os.getpid()
    fetcher.close()
    assert not runtime.store.index.get(request.key).claimant


@pytest.mark.parametrize("length", [4096, PART_SIZE])
def test_a_range_is_fetched_and_cached_alone_and_keeps_its_version(root, source, runtime, length):
    runtime.reader.fetch([whole := runtime.reader.request(ref(source, "large"), Goal.OPEN)])
    source.counters()
    for _ in range(2):
        runtime.reader.fetch([part := PartRequest(whole, PART_SIZE, PART_SIZE + length)])
        assert bytes(part.data) == LARGE[PART_SIZE:][:length]
    assert source.counters()["bytes"] == length
    write(root, {"large": LARGE[::-1]})
    with pytest.raises(ChangedError):
        runtime.reader.fetch([PartRequest(whole, 0, 4096)])
