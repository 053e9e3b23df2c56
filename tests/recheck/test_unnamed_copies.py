"""A pass sees a change although its copy is another job's, is on its way, or has lost its name."""

import os
import random
import shutil
import threading
import time

import pytest

from ssdcache import Cache, Dataset
from ssdcache._cache import runtime_of
from ssdcache._recheck import check
from ssdcache._store.entry import OVERFLOWED
from ssdcache._store.writer import PackWriter
from tests.recheck.test_passes import SETTLED, rename_over, tree
from tests.support.files import contents_of, rewrite_keeping_times, write

each_change = pytest.mark.parametrize("change", [rename_over, rewrite_keeping_times])


def a_pass(cache, root, names):
    runtime_of(cache).begin_pass()
    return {name: cache.read(root / name) for name in names}


def entry_of(cache, path):
    runtime = runtime_of(cache)
    return runtime.reader.entry(runtime.resolver.refs([bytes(path)])[0])


def each(pattern, harm):
    return lambda folder: list(map(harm, list(folder.glob(pattern))))


def overwrite(make):
    return lambda path: path.write_bytes(make(path.stat().st_size))


DAMAGE = {
    "no names": each("*/packs/*.names", os.unlink),
    "half the names": each(
        "*/packs/*.names", lambda one: os.truncate(one, one.stat().st_size // 2)
    ),
    "zeroed names": each("*/packs/*.names", overwrite(bytes)),
    "junk names": each("*/packs/*.names", overwrite(random.Random(0).randbytes)),
    "no runs": each("*/runs/*", os.unlink),
    "empty pins": each("*/runs/*.pins", overwrite(lambda _: b"")),
    "junk index": each("*/index", overwrite(random.Random(0).randbytes)),
    "wipe": each("*", shutil.rmtree),
}


@each_change
@pytest.mark.parametrize("passes_before", [1, 2])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_change_is_seen_after_damage(root, cache_dir, damage, passes_before, change):
    files = tree(root, 20, 2)
    with Cache() as earlier:
        a_pass(earlier, root, files)
    with Cache() as cache:
        for _ in range(passes_before):
            assert a_pass(cache, root, files) == files
        DAMAGE[damage](cache_dir)
        with Cache() as other:
            a_pass(other, root, files)
        for new in (b"anew", b"more"):
            change(root / "c1/0019", new)
            assert a_pass(cache, root, files) == files | {"c1/0019": new}


def test_a_pack_that_has_lost_its_names_costs_one_pass(root, cache_dir):
    files = tree(root, 20, 2)
    with Cache() as earlier:
        a_pass(earlier, root, files)
    DAMAGE["zeroed names"](cache_dir)
    with Cache() as cache:
        for _ in range(3):
            since = runtime_of(cache).state.since
            assert a_pass(cache, root, files) == files
        assert runtime_of(cache).state.since == since


@each_change
@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("was_cached", [False, True])
def test_what_only_another_job_has_read_is_checked(root, cache_dir, was_cached, has_ended, change):
    first, second = files = tree(root, 2, 1)
    other = Cache()
    if was_cached:  # by a job that began long ago, and checks it again after ours has begun
        for name in files:  # each in a pack of its own
            other.read(root / name)
            other.close()
        other.read(root / second)
        runtime = runtime_of(other)
        runtime.monitor._started -= 100
        runtime.monitor.tick(last=True)
        each("*/packs/*", lambda path: os.utime(path, (time.time() - 50,) * 2))(cache_dir)
    with Cache() as cache:
        a_pass(cache, root, [first])
        other.refresh()
        other.read(root / second)
        if has_ended:
            other.close()
        change(root / second, b"anew")
        assert a_pass(cache, root, files)[second] == b"anew"


def test_the_files_of_another_job_are_not_checked(root, mount):
    files, source = tree(root, 100, 2), mount(root, 0)
    with Cache() as cache, Cache() as other:
        a_pass(cache, source.path, ["c0/0000"])
        a_pass(other, source.path, [name for name in files if name.startswith("c1")])
        source.counters()
        runtime_of(cache).begin_pass()
        assert source.counters()["lookups"] < 10


def test_a_rename_is_seen_past_the_overflow_pack_of_another_job(root):
    files = {f"{number:03}": contents_of(number, 50_000) for number in range(200)}
    theirs = Dataset(write(root, files), cache=Cache(max_size="8M"))
    with Cache(max_size="8M") as cache:
        a_pass(cache, root, files)
        name = next(name for name in files if not entry_of(cache, root / name).is_stored)
        theirs.prefetch([int(name)])
        while entry_of(cache, root / name).kind != OVERFLOWED:
            time.sleep(0.01)
        time.sleep(SETTLED)
        rename_over(root / name, b"anew")
        assert a_pass(cache, root, [name]) == {name: b"anew"}


@pytest.mark.parametrize("stored", ["during the check", "after the check"])
def test_a_rename_is_seen_past_old_bytes_that_were_on_their_way(root, monkeypatch, stored):
    first, second = tree(root, 2, 1)
    has_come, may_go = threading.Event(), threading.Event()
    append, compare_files = PackWriter.append, check.Check._compare_files

    def late_append(writer, files):
        if threading.current_thread() is thread:
            has_come.set()
            may_go.wait()
        return append(writer, files)

    def store():
        may_go.set()
        thread.join()

    with Cache() as cache, Cache() as other:
        for one in (cache, other):
            a_pass(one, root, [first])
        thread = threading.Thread(target=other.read, args=[root / second])
        monkeypatch.setattr(PackWriter, "append", late_append)
        if stored == "during the check":
            monkeypatch.setattr(
                check.Check, "_compare_files", lambda *a: store() or compare_files(*a)
            )
        thread.start()
        has_come.wait()
        time.sleep(SETTLED)
        rename_over(root / second, b"anew")
        runtime_of(cache).begin_pass()
        store()
        assert cache.read(root / second) == b"anew"


@each_change
def test_a_change_is_seen_in_a_pack_that_is_rewritten_during_the_check(root, monkeypatch, change):
    files, steady_since = tree(root, 4, 1), check.Check._steady_since
    with Cache() as earlier:
        a_pass(earlier, root, files)

    def after_a_move(*arguments):
        reclaimer = runtime_of(cache).store.reclaimer
        list(map(reclaimer.move_out, reclaimer.inventory()))
        return steady_since(*arguments)

    with Cache() as cache:
        a_pass(cache, root, files)
        change(root / "c0/0000", b"anew")
        monkeypatch.setattr(check.Check, "_steady_since", after_a_move)
        assert a_pass(cache, root, files) == files | {"c0/0000": b"anew"}
