"""What Python's `open` gives a sample for a cached small file, beside the real thing."""

import contextlib
import io
import os
import random

import pytest

import ssdcache
from ssdcache._enable import state
from ssdcache._native import loops
from tests.support.files import write

FILES = {f"{n}": random.Random(n).randbytes(1 + 3000 * n) for n in range(8)}


@contextlib.contextmanager
def batch():
    state.set_loading(True)
    try:
        yield
    finally:
        state.set_loading(False)


@pytest.fixture
def cached(root):
    write(root, FILES)
    with ssdcache.Cache() as cache, ssdcache.enable(root, cache=cache):
        with batch():
            assert {name: (root / name).read_bytes() for name in FILES} == FILES
        yield root


def into(file, size):
    return file.readinto(buffer := bytearray(size)), buffer


def call(pick):
    size, offset = pick.choice([0, 1, 100, 9000, 30_000]), pick.choice([0, 7, -7, 50_000, 1 << 33])
    whence = pick.choice([0, 0, 1, 2, 2, os.SEEK_DATA, 9])
    usual = [
        *(lambda f: f.read(size), lambda f: f.read(), lambda f: into(f, size)),
        *(lambda f: f.seek(offset, whence), lambda f: f.tell(), lambda f: f.readline()),
        lambda f: (f.readable(), f.seekable(), f.writable(), f.isatty(), f.flush()),
        lambda f: (f.closed, f.mode, f.name, isinstance(f, io.IOBase)),
    ]
    rare = [lambda f: os.pread(f.fileno(), size, 3), lambda f: f.close(), lambda f: f.seek("x")]
    return pick.choice(usual * 4 + rare)


def outcome(function, file):
    try:
        return function(file)
    except (OSError, ValueError, TypeError) as error:
        return type(error), getattr(error, "errno", None)


@pytest.mark.parametrize("layer", [lambda file: file, lambda file: file.raw], ids=["top", "raw"])
def test_generated_calls_give_what_a_real_file_does(cached, layer):
    for seed in range(300):
        pick = random.Random(seed)
        path = f"{cached}/{pick.choice(list(FILES))}"
        with state.unpatched():
            real = open(path, "rb")  # noqa: SIM115
        with batch(), real, open(path, "rb") as ours:
            assert (type(real.raw), type(ours.raw)) == (io.FileIO, loops.SampleFile)
            for function in [call(pick) for _ in range(12)]:
                assert outcome(function, layer(ours)) == outcome(function, layer(real)), seed


def descriptors():
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def kept_since(before):
    opened = descriptors().items() - before.items()
    return [number for number, path in opened if path.endswith(("/index", ".pack"))]


def test_the_cache_stays_open_only_during_a_batch(cached):
    before = descriptors()
    with batch():
        (cached / "3").read_bytes()
        assert len(kept_since(before)) == 2
    assert not kept_since(before)


def test_a_script_may_take_over_the_descriptors_that_are_kept(cached, tmp_path):
    before = descriptors()
    with open(tmp_path / "own", "w+b", 0) as own:
        own.write(b"mine" * 100_000)
        with batch():
            (cached / "3").read_bytes()
            taken = [os.dup2(own.fileno(), number) for number in kept_since(before)]
            assert {name: (cached / name).read_bytes() for name in FILES} == FILES
    assert [os.pread(number, 4, 0) for number in taken] == [b"mine"] * 2
    for number in taken:
        os.close(number)
