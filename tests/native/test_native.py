"""The C extension against the Python that it stands in for."""

import errno
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from ssdcache import Cache, Dataset, _native
from ssdcache._cache import runtime_of
from ssdcache._recheck.watched import Watched
from ssdcache._source.posix import Posix
from ssdcache._source.source import mounted_key
from ssdcache._store.entry import NOTHING, Entry
from ssdcache._store.writer import name_record
from tests.support.files import contents_of, numbered, write
from tests.support.processes import finish, start

pytestmark = pytest.mark.quick

loops = _native.loops


def test_it_was_built():
    assert not _native.WHY_MISSING, "run scripts/build-native"


def random_entry(generator):
    bits = (64, 64, 64, 64, 64, 32, 32, 32, 2, 32, 1)
    return Entry(*map(generator.getrandbits, bits))


@pytest.mark.parametrize("seed", range(4))
def test_rows_are_written_and_found_alike_even_when_damaged(cache_dir, monkeypatch, seed):
    monkeypatch.setattr(_native, "IS_USED", True)
    generator, cache = random.Random(seed), Cache()
    index = runtime_of(cache).store.index
    index.grow_for(600)
    keys = [generator.randbytes(16) for _ in range(600)]
    entries = [random_entry(generator) for _ in range(400)]
    with index.writing():
        slots = index.claim(keys[:300], [0] * 300, 7, 8)
        assert {index.get(key)._replace(crc=0) for key in keys[:300]} == {NOTHING.claimed_by(7, 8)}
        assert index.claim(keys[:300], [0] * 300, 9, 10) == [-1] * 300
        assert index.put_at(keys[:200], entries[:200], slots[:200]) == slots[:200]
        assert index.put_at(keys[:2], entries[:2], [-1, slots[1] + (1 << 48)]) == [-1, -1]
        for key, entry in zip(keys[200:], entries[200:]):
            index.put(key, entry)
    assert [index.get(key)._replace(crc=0) for key in keys[:400]] == [
        entry._replace(crc=0) for entry in entries
    ]
    with index.writing():
        crcs = [index.get(key).crc for key in keys[300:400]]
        assert min(index.claim(keys[300:400], crcs, 11, 12)) >= 0
    assert [index.get(key)._replace(crc=0) for key in keys[300:400]] == [
        (entry if entry.is_stored else NOTHING).claimed_by(11, 12) for entry in entries[300:]
    ]
    [path] = cache_dir.rglob("index")
    with open(path, "r+b", buffering=0) as file:
        for _ in range(4):
            assert list(zip(*index.find_all(keys))) == (found := list(map(index.find, keys)))
            rows = index.rows(keys)
            assert rows["slot"].tolist() == [slot for _, slot in found]
            for name in set(rows.dtype.names) - {"slot"}:
                column = rows[name].astype(np.uint64).tolist()
                assert column == [getattr(entry, name) for entry, _ in found]
            for _ in range(50):
                file.seek(generator.randrange(path.stat().st_size))
                file.write(generator.randbytes(1))
        file.truncate(path.stat().st_size // 2)
    assert index.find_all(keys)[0] == list(map(index.get, keys))


@pytest.mark.parametrize("step", [7, 4001])  # with the second, a batch takes two threads
def test_hits_are_copied_end_to_end_unless_one_is_damaged(root, monkeypatch, step):
    monkeypatch.setattr(_native, "IS_USED", True)
    files = {f"{n:02}": random.Random(n).randbytes(n * step) for n in range(40)}
    runtime = runtime_of(cache := Cache())
    refs = runtime.resolver.refs([bytes(write(root, files) / name) for name in files])
    runtime.reader.read(refs)
    rows, wanted = runtime.store.index.rows(runtime.reader.keys_of(refs)), b"".join(files.values())
    are_fresh, has_unread, size, kinds = loops.survey(rows, 0, time.time_ns())
    assert (are_fresh, has_unread, size) == (True, False, len(wanted))
    assert not loops.survey(rows, int(rows["checked"].min()) + 1, time.time_ns())[0]
    assert not loops.survey(rows, 0, int(rows["checked"].max()) - 1)[0]
    memory = np.zeros(size, np.uint8)

    def copy(rows, memory):
        return runtime.store.packs.copy_joined(rows, kinds, memory)

    for _ in range(2):  # the pack is closed, and then open
        assert copy(rows, memory) and memory.tobytes() == wanted
    assert not copy(rows, memory[:-1])
    for byte in (16, 24, 31, 32, 56, 59):  # of its pack, length, checksum and offset
        damaged = bytearray(rows.data.cast("B"))
        damaged[20 * rows.itemsize + byte] ^= 0x80
        assert not copy(np.frombuffer(damaged, rows.dtype), memory)
    cache.close()


def taken(port, count):
    results, give_up = {}, time.monotonic() + 60
    while len(results) < count and time.monotonic() < give_up:
        results |= {ticket: rest for ticket, *rest in port.take(1)}
    return results


def test_each_kind_of_file_has_its_outcome(root):
    write(root, {"empty": b"", "small": b"abc", "long": contents_of(1, 300_000), "d/f": b""})
    os.mkfifo(root / "fifo")
    (root / "link").symlink_to("small")
    names = ["empty", "small", "long", "gone", "small/below", "d", "fifo", "link"]
    port = (crew := loops.Crew(0.01)).port()
    for way in itertools.product(range(3), (False, True)):
        files = [(n, bytes(root / name), 300_000) for n, name in enumerate(names)]
        port.submit([*files, (8, bytes(root / "long"), 10)], {root.stat().st_dev: way}, False)
        crew.set_width(3)
        results = taken(port, 9)
        outcomes = [results[n][0] for n in range(9)]
        assert outcomes == [0, 0, 0, errno.ENOENT, errno.ENOTDIR, -2, -2, -2, 0]
        for n, name in enumerate(names[:3]):
            stat, data = Posix().read(bytes(root / name), bool, False)
            assert results[n][3:] == [*stat, xxh3_64_intdigest(data), data]
        assert results[8][3:] == [*results[2][3:5], 0, None]
    with pytest.raises(ValueError, match="null"):
        port.submit([(0, b"/a", 1), (1, b"/a\0b", 1)], {}, True)
    assert crew.load() == (0, 0)


@pytest.mark.parametrize("age", [0, 1, 5, -5, 3_000_000_000])
def test_an_mtime_in_whole_seconds_gives_the_same_version(root, age):
    path = bytes(write(root, {"a": b"abc"}) / "a")
    os.utime(path, (0, int(time.time()) - age))
    port = (crew := loops.Crew(0.01)).port()
    port.submit([(1, path, 10)], {}, True)
    crew.set_width(1)
    version = taken(port, 1)[1][4]
    assert version == Posix().read(path, bool, False)[0].version != 0


def test_threads_share_a_crew_and_abandon_their_ports(root):
    paths = [bytes(path) for path in sorted(numbered(root, 100).glob("*/*"))]
    crew, wrong = loops.Crew(0.001), []

    def work(seed):
        generator = random.Random(seed)
        for _ in range(60):
            port, numbers = crew.port(), generator.sample(range(100), 20)
            port.submit([(n, paths[n], 1000) for n in numbers], {}, True)
            crew.set_width(generator.randint(1, 12))
            port.cancel(numbers.pop())
            port.running(), port.wake(), port.gather(generator.randrange(30), 0.001)
            if generator.random() < 0.7:
                got = {n: bytes(result[6]) for n, result in taken(port, 19).items()}
                wrong.extend([seed] * (got != {n: contents_of(n, 1000) for n in numbers}))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and not crew.load()[0]


def test_a_child_leaves_its_parents_crew_alone(root, mount):
    path = bytes(mount(write(root, {"a": b"abc"}), 100).path / "a")
    port = (crew := loops.Crew(0.01)).port()
    port.submit([(1, path, 10)], {}, True)
    crew.set_width(1)
    if not (child := os.fork()):
        is_idle = (port.take(0.5), crew.load()) == ([], (0, 0))
        del port, crew
        os._exit(not is_idle)
    assert os.waitpid(child, 0)[1] == 0
    assert taken(port, 1)[1][6] == b"abc"


@pytest.mark.parametrize("writer", ["0", "1"])
def test_a_cache_from_one_path_serves_the_other(root, mount, monkeypatch, writer):
    source = mount(numbered(root, 50))
    script = "import sys, ssdcache; list(ssdcache.Dataset(sys.argv[1]))"
    finish(start(script, source.path, env={_native.SWITCH: writer}))
    assert source.counters()["bytes"] == 50_000
    monkeypatch.setattr(_native, "IS_USED", writer == "0")
    samples = Dataset(source.path).__getitems__(range(50))
    assert [bytes(sample) for sample, _ in samples] == [contents_of(n, 1000) for n in range(50)]
    assert source.counters()["bytes"] == 0


def test_a_python_without_the_gil_does_not_load_it(root):
    """scripts/smoke-conda runs a real one."""
    script = """
        import sys
        sys._is_gil_enabled = lambda: False
        import ssdcache
        assert len(list(ssdcache.Dataset(sys.argv[1]))) == 5
        assert "ssdcache._native._loops" not in sys.modules
    """
    finish(start(script, numbered(root, 5)))


def test_a_glibc_without_the_newer_functions_will_do(root):
    """scripts/smoke-conda runs on a real one."""
    script = """
        import ctypes, sys
        def lookup(library, name, real=ctypes.CDLL.__getitem__):
            if name in ("memfd_create", "statx", "getdents64"):
                raise AttributeError(name)
            return real(library, name)
        ctypes.CDLL.__getitem__ = lookup
        import ssdcache
        assert [len(sample) for sample, _ in ssdcache.Dataset(sys.argv[1])] == [1000] * 5
    """
    finish(start(script, numbered(root, 5)))


@pytest.mark.parametrize("seed", range(20))
def test_a_packs_names_are_parsed_alike_even_when_damaged(monkeypatch, seed):
    def parsed(is_native):
        monkeypatch.setattr(_native, "IS_USED", is_native)
        watched = Watched(runtime.reader, runtime.store, runtime.state, 0)
        found, folders = watched._parse(5, bytes(names), 100), list(watched.folders)
        rows = found[["at", "key", "pack", "sort"]].tolist()
        return sorted(zip(rows, (folders[number] for number in found["folder"]))), watched._parsed

    pick, runtime = random.Random(seed), runtime_of(cache := Cache())
    paths = [b"/%d/a b%d%s" % (n % 7, n, pick.choice([b"", b"/", b"/.."])) for n in range(50)]
    keys = [mounted_key(path) if pick.random() < 0.8 else bytes(16) for path in paths]
    names = bytearray(b"".join(map(name_record, keys, range(50), paths)))
    for _ in range(seed % 8):
        names[pick.randrange(len(names))] = pick.choice(b"\0 /x")
    del names[len(names) - pick.choice([0, 1, 5, 30]) :]
    assert parsed(True) == parsed(False) and len(parsed(True)[0]) > 20
    cache.close()
