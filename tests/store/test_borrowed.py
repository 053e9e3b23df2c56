"""What gives way to what, when a cache holds copies from other nodes."""

import os
import time

import pytest
from xxhash import xxh3_128_digest

from ssdcache._base.settings import resolve_settings
from ssdcache._store import layout, upkeep
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.packs import checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile
from tests.support.files import disk_use
from tests.support.processes import finish, start

CAP, SIZE = 4 << 20, 32_000
FITTING = 100  # files, with a few to spare


class Job:
    def __init__(self, cache_dir, has_peers=True, root=b"/data/"):
        self.warnings, self.run = [], layout.new_id()
        settings = resolve_settings(cache_dir, max_size=CAP)
        self.store = Store(settings, lambda _, text: self.warnings.append(text), self.run)
        self.store.has_peers = has_peers
        self.store.locks.hold(self.run)
        self.store.runs.protect(root)

    def add(self, use, prefix, count):
        """Return how many found room."""
        store = self.store
        for file in (file_named(prefix, number) for number in range(count)):
            if address := getattr(store, use).append([file])[0]:
                entry = Entry(0, SIZE, checksum(file.data)).stored_at(*address, PACKED, False)
                with store.index.writing():
                    store.index.put(file.key, entry)
            store.indexed()
        assert disk_use(store.folder.path) <= CAP
        return self.count(prefix, count)

    def count(self, prefix, count=2 * FITTING):
        keys = [file_named(prefix, number).key for number in range(count)]
        return sum(self.store.index.get(key).is_stored for key in keys)

    def end(self):
        assert not (self.warnings or upkeep.verify(self.store).damaged)
        self.store.close()
        self.store.locks.release(self.run)


def file_named(prefix, number):
    name = f"{prefix}{number}".encode()
    return NewFile(xxh3_128_digest(name), name, name.ljust(SIZE))


def test_a_live_job_gives_up_borrowed_copies_for_its_own_and_not_the_reverse(cache_dir):
    job = Job(cache_dir)
    assert job.add("borrowed", "/data/theirs", 2 * FITTING) > 0.9 * FITTING
    assert job.store.is_full and not (job.store.kept.is_full or job.store.space.lacked_room)
    assert job.add("kept", "/data/ours", FITTING) == FITTING
    job.end()
    job = Job(cache_dir)
    assert job.add("borrowed", "/data/more", FITTING) < 0.1 * FITTING
    assert job.count("/data/ours") == FITTING
    job.end()


@pytest.mark.parametrize("has_peers", [True, False])
def test_a_later_job_has_the_room_of_borrowed_copies_under_its_root(cache_dir, has_peers):
    (job := Job(cache_dir)).add("borrowed", "/data/theirs", 2 * FITTING)
    job.end()
    job = Job(cache_dir, has_peers)
    assert job.add("kept", "/data/ours", FITTING) == FITTING
    job.end()


def test_a_job_without_peers_keeps_the_borrowed_copies_that_it_has_read(cache_dir):
    count = (job := Job(cache_dir)).add("borrowed", "/data/theirs", 2 * FITTING)
    job.end()
    job = Job(cache_dir, has_peers=False)
    for number in range(count):
        job.store.packs.read(job.store.index.get(file_named("/data/theirs", number).key))
    job.add("kept", "/data/ours", FITTING)
    assert job.count("/data/theirs") == count
    job.end()


@pytest.mark.parametrize(
    ("use", "days", "gives_way"), [("kept", 0, False), ("kept", 8, True), ("borrowed", 0, True)]
)
def test_borrowing_takes_from_another_dataset_only_what_is_spare(cache_dir, use, days, gives_way):
    count = (job := Job(cache_dir, root=b"/old/")).add(use, "/old/", FITTING)
    job.end()
    for name in job.store.folder.names(layout.PACKS):
        os.utime(job.store.folder.at(name), (time.time() - days * 86400,) * 2)
    job = Job(cache_dir)
    assert (job.add("borrowed", "/data/", FITTING // 2) == FITTING // 2) == gives_way
    assert (job.count("/old/") < count) == gives_way
    job.end()


def test_a_borrowed_standalone_file_stays_while_it_is_in_use(cache_dir):
    job, file = Job(cache_dir), NewFile(bytes(16), b"/data/video.mp4", bytes(CAP // 2))
    whole = job.store.write_standalone(file, Entry(), is_borrowed=True)
    with job.store.index.writing():
        job.store.index.put(file.key, whole)
    assert job.add("kept", "/data/ours", FITTING) < FITTING // 2
    assert job.store.packs.exists(whole, file.name)
    job.end()
    job = Job(cache_dir)
    assert job.add("kept", "/data/more", FITTING // 2) == FITTING // 2
    assert not job.store.packs.exists(whole, file.name)
    job.end()


def test_room_is_awaited_from_a_borrowed_pack_whose_rows_are_not_yet_set(cache_dir, monkeypatch):
    code = """
        import sys
        from tests.store.test_borrowed import CAP, NewFile, Job
        store = Job(sys.argv[1]).store
        print(store.borrowed.append([NewFile(bytes(16), b"/data/a", bytes(CAP // 2))]), flush=True)
        sys.stdin.readline()
    """
    writer = start(code, cache_dir)
    assert "None" not in writer.stdout.readline()
    job, sleep = Job(cache_dir), time.sleep

    def let_it_finish(_):
        monkeypatch.setattr(time, "sleep", sleep)
        print(file=writer.stdin, flush=True)
        finish(writer)

    monkeypatch.setattr(time, "sleep", let_it_finish)
    assert job.store.kept.has_room_for(CAP // 2)
    job.end()
