"""How many copies the source sends to a job of several nodes, counted at a real mount."""

import os
import signal
import zlib

import pytest

from tests.support.files import contents_of, numbered, write
from tests.support.nodes import SHUFFLED, Nodes, helpers_of
from tests.support.processes import wait_until

COUNT, SIZE = 1200, 8000

READS_ONE_FILE = """
    import json, sys, zlib, ssdcache
    cache = ssdcache.Cache()
    while way := input():
        data = cache.read(sys.argv[1]) if way == "read" else cache.open(sys.argv[1]).read()
        print(zlib.crc32(data), flush=True)
"""


@pytest.fixture
def source(root, mount):
    return mount(numbered(root, COUNT, SIZE), 2)


def copies(source):
    return source.counters()["bytes"] / (COUNT * SIZE)


def test_five_epochs_take_one_copy_and_a_second_job_none(source):
    nodes = Nodes(4, SHUFFLED, source.path)
    stats = [nodes.step(epoch + 1) for epoch in range(5)][-1]
    assert nodes.finish() == [""] * 4
    assert copies(source) <= 1.05
    for one in stats:
        assert one["bytes_from_peers"] == one["peer_hits"] * SIZE > one["bytes_fetched"]
        assert not one["grpc"]
    wait_until(lambda: not any(helpers_of(f"node{number}") for number in range(4)))
    assert not os.listdir(os.environ["SSDCACHE_PEER_DIR"])

    nodes = Nodes(4, SHUFFLED, source.path, names=["node2", "node0", "node3", "node1"])
    nodes.step("other"), nodes.step("another"), nodes.finish()
    assert copies(source) <= 0.05


def test_24_nodes_take_one_copy(source):
    nodes = Nodes(24, SHUFFLED, source.path)
    for epoch in range(5):
        nodes.step(epoch + 1)
    nodes.finish()
    assert copies(source) <= 1.1


@pytest.mark.quick
@pytest.mark.parametrize("way", ["read", "open"])
def test_a_file_that_all_read_at_once_is_sent_once(root, mount, way):
    source = mount(write(root, {"model": (data := contents_of(1, 50 << 20))}), 2)
    nodes = Nodes(4, READS_ONE_FILE, source.path / "model")
    assert nodes.step(way) == [zlib.crc32(data)] * 4
    nodes.finish()
    assert source.counters()["bytes"] <= 1.1 * len(data)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=lambda one: one.name)
def test_a_node_whose_helpers_are_lost_costs_little(source, sent):
    nodes = Nodes(4, SHUFFLED, source.path)
    nodes.step(1)
    for helper in helpers_of("node1"):
        helper.send_signal(sent)
    for epoch in range(2, 6):
        nodes.step(epoch)
    nodes.finish()
    assert copies(source) <= 1.4
