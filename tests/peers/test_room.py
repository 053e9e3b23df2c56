"""Small caches add up: a node keeps its own share first, and others' files only in spare room."""

import itertools
import os
import time
import zipfile

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import ssdcache
from ssdcache._cache import runtime_of
from ssdcache._fetch.commit import Committer
from ssdcache._fetch.ref import Ref
from ssdcache._peers import digest
from ssdcache._source.archives.members import Member
from ssdcache._source.source import Backends
from ssdcache._store.entry import PART_SIZE
from ssdcache._store.packs import checksum
from ssdcache._transfer.asks import Reply
from ssdcache._transfer.wire import Want
from tests.support.archives import pack
from tests.support.files import contents_of, disk_use, numbered
from tests.support.nodes import SHUFFLED, Nodes, cache_of


def evenly_loaded(wants):
    """Name four nodes whose shares are even, as any would be with a dataset of real size."""
    _, hashes = digest.keys_of(wants, Backends({}, 1))
    for attempt in itertools.count():
        names = [f"node{attempt}-{number}" for number in range(4)]
        seeds = [xxh3_64_intdigest(os.fsencode(f"{name}\0{cache_of(name)}")) for name in names]
        if np.bincount(digest.ranks(hashes, seeds).argmax(1)).max() <= 0.26 * len(wants):
            return names


def check_that_thirds_add_up(source, dataset, total, names):
    def copies_in(epochs, names):
        nodes = Nodes(4, SHUFFLED, dataset, names=names, env={"SSDCACHE_MAX_SIZE": str(total // 3)})
        for epoch in epochs:
            nodes.step(epoch)
            assert max(disk_use(cache_of(name)) for name in names) <= total // 3
        assert nodes.finish() == [""] * 4  # none is warned that it is full
        return source.counters()["bytes"] / total

    assert copies_in("12345", names) <= 1.1
    assert copies_in("6", names[::-1]) <= 0.05


@pytest.mark.parametrize(
    ("count", "size"), [(1200, 32_000), (36, 3 * PART_SIZE)], ids=["small", "large"]
)
def test_four_nodes_with_room_for_a_third_hold_all_the_files(root, mount, count, size):
    source = mount(numbered(root, count, size), 2)
    paths = [os.fsencode(source.path / path.relative_to(root)) for path in root.rglob("*.jpg")]
    parts = [Want(path, start=at, length=1) for path in paths for at in range(0, size, PART_SIZE)]
    check_that_thirds_add_up(source, source.path, count * size, evenly_loaded(parts))


def test_four_nodes_with_room_for_a_third_hold_all_the_members(root, mount, tmp_path):
    root.mkdir(exist_ok=True)
    pack(numbered(tmp_path / "tree", 320, 200_000), root / "all.zip", "-0")
    path = (source := mount(root, 2)).path / "all.zip"
    with zipfile.ZipFile(root / "all.zip") as archive:
        offsets = [one.header_offset for one in archive.infolist() if not one.is_dir()]
    members = [Member(offset, 0, 0, 0, 0) for offset in offsets]
    names = evenly_loaded([Want(os.fsencode(path), member=member) for member in members])
    check_that_thirds_add_up(source, path, 320 * 200_000, names)


def commit(runtime, request, data, checked=1):
    """Store a reply with a peer's bytes, or without any as from a check at the source."""
    committer = Committer(runtime.store, runtime.state, runtime.counters)
    found = len(data or b""), 1, checksum(data or b""), data
    replies = [Reply(0, None, checked, 0, *found, is_from_peer=bool(data), is_borrowed=bool(data))]
    entries = committer.write([request], replies)
    with runtime.store.index.writing():
        committer.index([request], replies, entries)
    runtime.store.indexed()
    return runtime.store.index.get(request.key)


def test_a_copy_without_room_tells_the_prefetcher_when_it_was_had():
    with ssdcache.Cache(max_size=1 << 20) as cache:
        runtime, began = runtime_of(cache), time.time_ns()
        row = commit(runtime, runtime.reader.request(Ref(b"/data/a")), bytes(2 << 20))
    assert not row.is_stored
    assert row.checked >= began


def test_a_copy_that_is_evicted_while_it_is_checked_stays_gone():
    with ssdcache.Cache(max_size=4 << 20) as cache:
        store = (runtime := runtime_of(cache)).store
        store.has_peers, request = True, runtime.reader.request(Ref(b"/data/a"))
        request.known = commit(runtime, request, bytes(2 << 20))
        assert request.known.is_stored
        assert store.kept.has_room_for(2 << 20)
        assert not commit(runtime, request, None, time.time_ns()).is_stored


def test_an_archive_that_lies_in_packs_gives_its_members_and_a_local_path(root, mount, tmp_path):
    root.mkdir(exist_ok=True)
    pack(numbered(tmp_path / "tree", 12, 1 << 20), root / "all.zip", "-0")
    path = (source := mount(root, 0)).path / "all.zip"
    with ssdcache.Cache() as cache:
        runtime_of(cache).store.has_peers = True
        whole = cache.read(path)
        assert not runtime_of(cache).reader.entry(Ref(bytes(path))).is_standalone
        source.counters()
        assert cache.read(path / "c01/000003.jpg") == contents_of(3, 1 << 20)
        assert cache.local_path(path).read_bytes() == whole == (root / "all.zip").read_bytes()
    assert source.counters()["bytes"] < 1 << 19
