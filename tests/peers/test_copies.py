"""How many copies the source sends to a job of several nodes, counted at a real mount."""

import itertools
import os
import signal
import zipfile
import zlib

import pytest

import ssdcache
from tests.support.archives import tar_bytes, zip_bytes
from tests.support.files import LARGE, contents_of, numbered, write
from tests.support.nodes import OBEYS, SHUFFLED, Nodes, crcs, helpers_of, some_files
from tests.support.processes import wait_until
from tests.support.servers import serving_files

COUNT, SIZE = 1200, 8000

READS_ONE_FILE = """
    import json, sys, zlib, ssdcache
    cache = ssdcache.Cache()
    while way := input():
        data = cache.read(sys.argv[1]) if way == "read" else cache.open(sys.argv[1]).read()
        print(zlib.crc32(data), flush=True)
"""

NEARBY = """
    import json, sys, ssdcache
    from tests.support.files import contents_of
    data = ssdcache.Dataset(sys.argv[1])
    schedule = ssdcache.Schedule(data, 100, placement="nearby")
    while epoch := input():
        batches = [schedule.batch(int(epoch), step) for step in range(len(schedule))]
        for batch in batches:
            for index, (sample, _) in zip(batch, data.__getitems__(batch)):
                assert bytes(sample) == contents_of(int(index), len(sample)), index
        print(json.dumps(data.cache.stats()), flush=True)
"""

# The native reader, which reads the server's own folder, gives the batches to expect.
DALI = """
    import json, os, sys, ssdcache.dali
    from nvidia.dali import fn
    from tests.support.pipelines import built, steps
    order = dict(shard_id=int(os.environ["RANK"]), num_shards=4, shuffle_after_epoch=True, seed=1)
    ours = ssdcache.dali.readers.file
    pipes = [
        built(lambda: ours(file_root=sys.argv[1], placement="native", **order), 50),
        built(lambda: fn.readers.file(file_root=sys.argv[2], **order), 50),
    ]
    pipes[0].build()
    while count := input():
        for _ in range(int(count)):
            for got, expected in zip(*(pipe.run() for pipe in pipes)):
                assert (got.as_array() == expected.as_array()).all()
        print(json.dumps(ssdcache._order.schedule.has_dealt_by_home()), flush=True)
"""


@pytest.fixture
def source(root, mount):
    return mount(numbered(root, COUNT, SIZE), 2)


def copies(source):
    return source.counters()["bytes"] / (COUNT * SIZE)


def test_five_epochs_take_one_copy_and_a_second_job_none(source):
    nodes = Nodes(4, SHUFFLED, source.path).meet()
    stats = [nodes.step(epoch + 1) for epoch in range(5)][-1]
    assert not any("Traceback" in said for said in nodes.finish())
    assert copies(source) <= 1.05
    for one in stats:
        assert one["bytes_from_peers"] == one["peer_hits"] * SIZE > one["bytes_fetched"]
        assert not one["grpc"]
    wait_until(lambda: not any(helpers_of(f"node{number}") for number in range(4)))
    assert not os.listdir(os.environ["SSDCACHE_PEER_DIR"])

    nodes = Nodes(4, SHUFFLED, source.path, names=["node2", "node0", "node3", "node1"]).meet()
    nodes.step("other"), nodes.step("another"), nodes.finish()
    assert copies(source) <= 0.05


def test_24_nodes_take_one_copy(source):
    nodes = Nodes(24, SHUFFLED, source.path).meet()  # which fails if a handshake crashes a server
    for epoch in range(5):
        nodes.step(epoch + 1)
    nodes.finish()
    assert copies(source) <= 1.1


@pytest.mark.quick
@pytest.mark.parametrize("way", ["read", "open"])
def test_a_file_that_all_read_at_once_is_sent_once(root, mount, way):
    source = mount(write(root, {"model": (data := contents_of(1, 50 << 20))}), 2)
    nodes = Nodes(4, READS_ONE_FILE, source.path / "model").meet()
    assert nodes.step(way) == [zlib.crc32(data)] * 4
    nodes.finish()
    assert source.counters()["bytes"] <= 1.1 * len(data)


def test_members_parts_and_urls_are_each_sent_once(root, mount):
    small = {f"c/{number:03}.jpg": contents_of(number, 50_000) for number in range(100)}
    large = {f"c/{number}.jpg": contents_of(number, LARGE) for number in range(2)}
    archives = {
        "small.tar": (small, tar_bytes(small)),
        "stored.zip": (small, zip_bytes(small)),
        "deflated.zip": (small, zip_bytes(small, zipfile.ZIP_DEFLATED)),
        "large.tar": (large, tar_bytes(large)),
        "large.zip": (large, zip_bytes(large)),
    }
    source = mount(write(root, {name: data for name, (_, data) in archives.items()}))
    nodes = Nodes(2, OBEYS).meet()
    for name, (members, data) in archives.items():
        path = str(source.path / name)
        source.counters()
        len(ssdcache.Dataset(path))
        one_scan = source.counters()["bytes"]
        nodes.step(f"len(ssdcache.Dataset({path!r}, cache=cache))")
        assert source.counters()["bytes"] <= 1.5 * one_scan, name
        assert nodes.step(f"samples({path!r})") == [list(map(zlib.crc32, members.values()))] * 2
        assert source.counters()["bytes"] <= 1.1 * len(data), name

    paths = some_files(root / "web")
    with serving_files(root) as server:
        urls = [one.replace(str(root), server.url) for one in paths]
        assert nodes.step(f"read({urls})") == [crcs(paths)] * 2
        assert (
            nodes.step(f"read([{server.url + '/large.tar'!r}])") == [crcs([root / "large.tar"])] * 2
        )
    fetched = sum(one["bytes_from_peers"] for one in nodes.step("cache.stats()"))
    assert server.requests.count("GET") <= 1.1 * len(paths) + 10 and fetched
    nodes.finish()


def test_urls_are_shared_by_a_later_cache_with_storage_options(root):
    def has_shared():
        paths = some_files(root / str(next(folders)))
        urls = [one.replace(str(root), server.url) for one in paths]
        assert nodes.step(f"read({urls}, later)") == [crcs(paths)] * 2
        return all(stats["peer_hits"] for stats in nodes.step("later.stats()"))

    nodes, folders = Nodes(2, OBEYS).meet(), itertools.count()
    nodes.step("(later := ssdcache.Cache(storage_options={'headers': {'X-Team': 'a'}}))")
    with serving_files(root) as server:
        wait_until(has_shared, 100)
    nodes.finish()


def test_under_nearby_little_crosses_between_nodes(source):
    nodes = Nodes(2, NEARBY, source.path).meet()
    stats = [nodes.step(epoch) for epoch in range(5)][-1]
    nodes.finish()
    assert sum(one["bytes_from_peers"] for one in stats) <= 5 * COUNT * SIZE / 5
    assert copies(source) <= 1.05


def test_dali_in_its_own_order_takes_one_copy(root, source):
    nodes = Nodes(4, DALI, source.path, root).meet()
    dealt_by_home = [nodes.step(COUNT // 4 // 50) for _ in range(5)][-1]
    nodes.finish()
    assert copies(source) <= 1.05 and not any(dealt_by_home)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=lambda one: one.name)
def test_a_node_whose_helpers_are_lost_costs_little(source, sent):
    nodes = Nodes(4, SHUFFLED, source.path).meet()
    nodes.step(1)
    for helper in helpers_of("node1"):
        helper.send_signal(sent)
    for epoch in range(2, 6):
        nodes.step(epoch)
    nodes.finish()
    assert copies(source) <= 1.4
