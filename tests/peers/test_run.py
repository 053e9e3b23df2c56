"""Unchanged scripts under `run` on several nodes: what the source sends, and what each sees."""

import contextlib
import os
import re
import signal
import socket
import zlib

import psutil
import pytest

from ssdcache._enable.fill.waits import SHARED_HOLD
from ssdcache._enable.notes import LONGEST, Note, What
from tests.support.files import contents_of, numbered, write
from tests.support.nodes import Nodes, cache_of, helpers_of, listening_ports
from tests.support.processes import CLI, fillers, finish, helpers, start, wait_until

MIB = 1 << 20

# It answers each line, an expression, with its value.
EVALUATES = """
    import json, mmap, os, sys, zlib
    from ssdcache._enable import board, state
    os.chdir(sys.argv[1])
    kept = {}

    def read(name, step=-1):
        with open(name, "rb") as file:
            return b"".join(iter(lambda: file.read(step), b""))

    def pread(name, starts, size):
        with open(name, "rb") as file:
            return b"".join(os.pread(file.fileno(), size, start) for start in starts)

    def fread(name):
        import numpy
        return numpy.fromfile(name, numpy.uint8)

    def mapped(name, access=mmap.ACCESS_READ):
        with open(name, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=access)

    def keep(name):
        kept[name] = mapped(name)

    def is_moved(name):
        address = f"{__import__('numpy').frombuffer(kept[name], 'u1').ctypes.data:x}-"
        return any(one.startswith(address) and "-file" in one for one in open("/proc/self/maps"))

    def sample(name):
        state.set_loading(True)
        try:
            return read(name).decode()
        except FileNotFoundError:
            return None
        finally:
            state.set_loading(False)

    def put(name, text, mode="w"):
        with open(name, mode) as file:
            file.write(text)

    def own_board():
        place = board.Place(os.path.realpath(os.environ["SSDCACHE_DIR"]), None, False)
        return board.Board(state.current.job.folder, place)

    def word(name):
        return own_board().words()[getattr(board, name)]

    while line := input():
        value = eval(line)
        is_bytes = isinstance(value, (bytes, mmap.mmap)) or hasattr(value, "dtype")
        print(json.dumps(zlib.crc32(value) if is_bytes else value), flush=True)
"""

TRAINS = """
    import json, os, sys, zlib
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    class Files(torch.utils.data.Dataset):
        def __init__(self, root):
            names = (os.path.join(at, name) for at, _, names in os.walk(root) for name in names)
            self.paths = sorted(names)

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            if index % 2:  # in C
                mapped = torch.from_file(self.paths[index], size=8000, dtype=torch.uint8)
                return zlib.crc32(mapped.numpy())
            with open(self.paths[index], "rb") as file:
                return zlib.crc32(file.read())

    data = Files(sys.argv[1] + "/samples")
    sampler = DistributedSampler(data, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    loader = DataLoader(data, 10, sampler=sampler)
    while line := input():
        if line.isdigit():
            sampler.set_epoch(int(line))
            found = [batch.tolist() for batch in loader]
        else:
            model = torch.load(f"{sys.argv[1]}/{line}", mmap=line == "mapped.pt")
            found = [zlib.crc32(tensor.numpy()) for tensor in model.values()]
        print(json.dumps(found), flush=True)
"""


def nodes_at(folder, count, code=EVALUATES, **options):
    return Nodes(count, code, folder, before=[*CLI, "run", "--root", folder, "--"], **options)


def met(nodes):
    wait_until(lambda: all(nodes.step("word('PEERS') == board.MET")), 120)
    wait_until(lambda: all(nodes.step("state.current.job.get('peers-filler') == b'\"\"'")), 120)
    return nodes


def filler_of(name):
    (found,) = (one for one in fillers() if one.environ()["SSDCACHE_DIR"] == str(cache_of(name)))
    return found


def test_a_torch_script_takes_one_copy_of_its_samples_and_checkpoints(root, mount):
    import torch
    from torch.utils.data import DistributedSampler

    count, size = 800, 8000
    numbered(root / "samples", count, size)
    model = {f"layer{n}": torch.rand(1000 if n % 2 else 700_000) for n in range(20)}
    for name in ("read.pt", "mapped.pt"):
        torch.save(model, root / name)
    source = mount(root, 2)
    nodes = nodes_at(source.path, 4, TRAINS)
    for name in ("read.pt", "mapped.pt"):
        assert nodes.step(name) == [[zlib.crc32(one.numpy()) for one in model.values()]] * 4
        assert source.counters()["bytes"] <= 1.1 * (root / name).stat().st_size
    sums = [zlib.crc32(contents_of(index, size)) for index in range(count)]
    for epoch in range(5):
        for rank, batches in enumerate(nodes.step(epoch)):
            (sampler := DistributedSampler(sums, 4, rank)).set_epoch(epoch)
            order = [sums[index] for index in sampler]
            assert batches == [order[first : first + 10] for first in range(0, len(order), 10)]
    nodes.finish()
    assert source.counters()["bytes"] <= 1.05 * count * size


def test_what_every_node_reads_or_maps_at_once_is_sent_once(root, mount):
    size = 22 * MIB + 5
    ways = {
        "whole": "read({!r})",
        "in small steps": "read({!r}, 4096)",
        "in large steps": "read({!r}, 1 << 20)",
        "pread": f"pread({{!r}}, range(0, {size}, 100_000), 100_000)",
        "fread": "fread({!r})",
        "as numpy maps": "mapped({!r})",
        "as torch maps": "mapped({!r}, mmap.ACCESS_COPY)",
    }
    files = {way: contents_of(number, size) for number, way in enumerate(ways)}
    small = {f"{way}, small": contents_of(9, 3 * MIB) for way in ("whole", "as torch maps")}
    source = mount(write(root, files | small), 2)
    nodes = met(nodes_at(source.path, 4))
    copies = {}
    for name, data in (files | small).items():
        assert nodes.step(ways[name.partition(",")[0]].format(name)) == [zlib.crc32(data)] * 4
        copies[name] = source.counters()["bytes"] / len(data)
    assert nodes.step("[name for name in ('grpc', 'msgspec') if name in sys.modules]") == [[]] * 4
    assert not any("grpc" in one.path for one in filler_of("node0").memory_maps())
    assert len(helpers()) == 4
    lines = nodes.finish()
    assert max(copies.values()) <= 1.1, (copies, lines)
    # The nodes have one page cache, through which they would also take one copy without sharing.
    shares = [re.search(r"(\d+)% from other nodes, (\d+)% from the source", one) for one in lines]
    assert 250 < sum(int(one[1]) for one in shares) <= 310
    assert 90 <= sum(int(one[2]) for one in shares) < 130


def test_nodes_that_read_a_shard_in_turn_get_it_from_one_that_has_it(root, mount):
    data = contents_of(1, 20 * MIB)
    source = mount(write(root, {"shard": data}), 2)
    finish(
        start(
            f"open('{source.path}/shard', 'rb').read()",
            before=[*CLI, "run", "--root", source.path, "--"],
            env={"SSDCACHE_DIR": str(cache_of("node0"))},
        )
    )
    source.counters()
    nodes = met(nodes_at(source.path, 3))  # node 0's script does nothing
    starts = [part * 4 * MIB + 12345 for part in (3, 0, 4, 1)]
    records = b"".join(data[start : start + 70_000] for start in starts)
    assert nodes.step(f"pread('shard', {starts}, 70_000)", [1]) == [zlib.crc32(records)]
    assert nodes.step("mapped('shard')", [2]) == [zlib.crc32(data)]
    nodes.finish()
    assert source.counters()["bytes"] == 0


def test_nobody_waits_for_much_more_than_they_asked_for(root, mount):
    for name, size in {"header": 200 * MIB, "huge": SHARED_HOLD.unread + MIB}.items():
        with open(root / name, "wb") as file:
            file.truncate(size)
    source = mount(root, 2)
    nodes = met(nodes_at(source.path, 2))
    looks = "pread('header', [0, 5000, 100 << 20], 100) + mapped('huge')[:100]"
    assert nodes.step(f"[len({looks}), word('FETCHED')]", [0]) == [[400, 0]]
    nodes.finish()
    assert source.counters()["bytes"] < MIB


def test_without_room_or_a_filler_or_peers_the_source_is_read(root):
    files = {name: contents_of(number, 20 * MIB) for number, name in enumerate("abcd")}
    nodes = met(nodes_at(write(root, files), 2, by_node=[{"SSDCACHE_MAX_SIZE": "8MB"}]))

    def check(name, node):
        for way in ("read({!r})", "mapped({!r}, mmap.ACCESS_COPY)"):
            assert nodes.step(way.format(name), [node]) == [zlib.crc32(files[name])]

    check("a", 0)
    (filler := filler_of("node1")).send_signal(signal.SIGSTOP)
    check("b", 1)
    filler.kill()
    check("c", 1)
    nodes.tell("", [0])
    assert "no room" in finish(nodes.scripts[0])[1]
    for server in helpers_of("node0"):
        server.kill()
    check("d", 1)


def test_a_job_on_one_node_starts_nothing_for_peers(root):
    nodes = nodes_at(write(root, {"a": (data := contents_of(1, 9 * MIB))}), 1)
    assert nodes.step("put('new', 'text')") == [None] and not fillers()
    assert nodes.step("read('a')") == [zlib.crc32(data)]
    wait_until(lambda: nodes.step("word('FETCHED')") == [len(data)], 120)
    for process in (filler_of("node0"), psutil.Process(nodes.scripts[0].pid)):
        assert not any(re.search("grpc|msgspec", one.path) for one in process.memory_maps())
        assert not listening_ports(process)
    assert not helpers()
    nodes.finish()


CHANGES = {
    "rewritten": ("put('rewritten', 'new', 'r+')", "new"),
    "renamed": ("put('draft', 'new') or os.replace('draft', 'renamed')", "new"),
    "deleted": ("os.remove('deleted')", None),
    "folder/moved": ("os.rename('folder', 'elsewhere')", None),
    "link": ("put('../outside', 'new', 'r+')", "new"),
}


@pytest.mark.parametrize("native", ["1", "0"])
def test_a_sample_on_another_node_sees_what_the_job_has_changed(root, native):
    write(root, dict.fromkeys((*(CHANGES.keys() - {"link"}), "../outside", "later"), b"old"))
    (root / "link").symlink_to(root.with_name("outside"))
    nodes = met(nodes_at(root, 2, env={"SSDCACHE_NATIVE": native}))
    for name in (*CHANGES, "later"):
        assert nodes.step(f"sample({name!r})") == ["old"] * 2
    for name, (change, expected) in CHANGES.items():
        nodes.step(change, [0])
        assert nodes.step(f"sample({name!r})") == [expected] * 2, name

    for server in helpers_of("node1", only_the_server=True):  # which must learn it on its return
        server.send_signal(signal.SIGSTOP)
    nodes.step("put('later', 'new')", [0])
    wait_until(lambda: nodes.step("sample('later')", [1]) == ["new"], 120)
    server.kill()
    nodes.finish()


def test_a_mapping_on_another_node_sees_what_the_job_has_changed(root):
    old = {name: contents_of(n, 9 * MIB) for n, name in enumerate(("rewritten", "replaced"))}
    nodes = met(nodes_at(write(root, old), 2))
    assert nodes.step("[keep(name) or is_moved(name) for name in os.listdir()]") == [[True] * 2] * 2
    nodes.step("put('rewritten', 'new', 'r+')", [0])
    nodes.step("put('draft', 'new') or os.replace('draft', 'replaced')", [0])
    new = b"new" + old["rewritten"][3:]
    assert nodes.step("is_moved('rewritten')") == [False] * 2
    for look, data in {
        "kept['rewritten']": new,
        "read('rewritten')": new,
        "kept['replaced']": old["replaced"],
        "mapped('replaced')": b"new",
    }.items():
        assert nodes.step(look) == [zlib.crc32(data)] * 2, look
    nodes.finish()


def test_a_writer_waits_for_neither_new_files_nor_those_that_the_nodes_know_of(root):
    nodes = met(nodes_at(write(root, {"log": b"old"}), 2))
    nodes.step("put('log', 'first', 'a')", [0])
    nodes.step("kept.update(dict.fromkeys(map(str, range(300))))")
    address = nodes.step("own_board().socket")[0]
    os.unlink(address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:  # in the filler's place
        listener.bind(address), listener.listen(1000), listener.setblocking(False)
        writes = "put('draft', n) or os.replace('draft', n) or put('log', n, 'a')"
        nodes.step(f"[{writes} for n in kept]", [0])
        heard = []
        with contextlib.suppress(BlockingIOError):
            while True:
                with listener.accept()[0] as line:
                    heard.append(Note.decode(line.recv(LONGEST)))
    assert set(heard) == {Note(What.TELL, part=0)}
    told = "sum(state.current.is_written(os.path.realpath(name)) for name in kept)"
    wait_until(lambda: nodes.step(told) == [300] * 2, 120)
    nodes.finish()
