"""The cache against a dictionary, with kills and damage among the steps."""

import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from xxhash import xxh3_128_digest

from ssdcache import Cache
from ssdcache._base.settings import resolve_settings
from ssdcache._store import upkeep
from ssdcache._store.store import Store
from tests.support.files import disk_use, flip_byte

CAP = 12 << 20
NAMES = st.integers(0, 11).map("f{}.bin".format)
SIZES = st.sampled_from([0, 1, 64, 5000, 300_000, 2 << 20, (8 << 20) + 1])


class Model(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.folder, self.files, self.writes = self.home / "cache", {}, 0
        self.cache = Cache(self.folder, max_size=CAP)

    def teardown(self):
        self.cache.close()
        shutil.rmtree(self.home)

    def pick(self, number):
        return self.home / (name := sorted(self.files)[number % len(self.files)]), self.files[name]

    @rule(name=NAMES, size=SIZES)
    def write(self, name, size):
        self.writes += 1
        self.files[name] = random.Random(self.writes).randbytes(size)
        (self.home / name).write_bytes(self.files[name])
        os.utime(self.home / name, ns=(1, self.writes))
        self.cache.refresh()

    @precondition(lambda self: self.files)
    @rule(number=st.integers(0, 99), how=st.sampled_from(["read", "open", "local_path"]))
    def read(self, number, how):
        path, expected = self.pick(number)
        if how == "read":
            assert self.cache.read(path) == expected
        elif how == "open":
            with self.cache.open(path) as file:
                assert file.read()[file.seek(len(expected) // 3) :] == file.read()
                assert file.seek(0) == 0 and file.read() == expected
        else:
            assert self.cache.local_path(path).read_bytes() == expected

    @rule(mmap=st.booleans())
    def restart(self, mmap):
        self.cache.close()
        self.cache = Cache(self.folder, max_size=CAP, mmap=mmap)

    @rule(milliseconds=st.integers(0, 30))
    def kill_a_writer(self, milliseconds):
        if not (pid := os.fork()):
            try:
                cache = Cache(self.folder, max_size=CAP)
                for name in self.files:
                    cache.read(self.home / name)
            finally:
                os._exit(0)
        time.sleep(milliseconds / 1000)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    @rule(
        number=st.integers(0, 99),
        how=st.sampled_from(["flip", "cut", "delete"]),
        at=st.floats(0, 0.99),
    )
    def damage(self, number, how, at):
        patterns = ("*/packs/*", "*/index", "*/usage", "*/throttle", "*/lock")
        paths = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
        path = paths[number % len(paths)] if paths else None
        if path and how == "delete":
            path.unlink()
        elif path and (size := path.stat().st_size):
            flip_byte(path, at) if how == "flip" else os.truncate(path, int(size * at))

    @rule()
    def wipe(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    @rule(evict=st.booleans())
    def tend(self, evict):
        store = Store(resolve_settings(self.folder, max_size=CAP), lambda *_: None)
        upkeep.evict(store, [], 0) if evict else upkeep.verify(store)
        assert evict or not upkeep.verify(store).damaged

    @invariant()
    def the_cap_holds(self):
        assert disk_use(self.folder) <= CAP


TestModel = Model.TestCase
TestModel.settings = settings(max_examples=40, stateful_step_count=40)


def test_verify_drops_a_row_whose_key_is_damaged(root, cache_dir):
    with Cache() as cache:
        (root / "a").write_bytes(b"abc")
        cache.read(root / "a")
    [index] = cache_dir.rglob("index")
    rows = index.read_bytes()
    flip_byte(index, (rows.index(xxh3_128_digest(bytes(root / "a"))) + 0.5) / len(rows))
    store = Store(resolve_settings(cache_dir), lambda *_: None)
    assert [upkeep.verify(store).damaged for _ in range(2)] == [1, 0]
