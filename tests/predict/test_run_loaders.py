"""Fetching ahead for datasets that cannot name their files, however they behave."""

import contextlib
import ctypes
import fcntl
import json
import multiprocessing.connection
import os
import random
import threading
import time

import cv2
import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import ssdcache
from ssdcache._enable import state
from ssdcache._enable.summary import summary
from ssdcache._predict import dry_run
from tests.support.files import contents_of, number_in, numbered, write
from tests.support.processes import wait_until

COUNT = 40


class Files(data.Dataset):
    def __init__(self, folder):
        self.folder, self.paths = folder, sorted(folder.glob("c*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return number_in(self.paths[index].read_bytes())


class Indirect(Files):
    """The first file holds the name of the second."""

    def __getitem__(self, index):
        name = json.loads((self.folder / f"notes/{index}.json").read_text())
        return number_in((self.folder / name).read_bytes())


class Forgiving(Files):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except:  # noqa: E722
            return -1


class Memoizing(Files):
    def __init__(self, folder):
        super().__init__(folder)
        self.kept = {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = super().__getitem__(index)
        return self.kept[index]


class SharedHeader(Files):
    def __getitem__(self, index):
        return len((self.folder / "notes/0.json").read_text()) + super().__getitem__(index)


class Batched(Files):
    def __getitems__(self, indices):
        return [Files.__getitem__(self, index) for index in indices]

    def __getitem__(self, index):
        raise NotImplementedError


class Logging(Files):
    """It writes before it reads."""

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            print(index, file=file)
        return super().__getitem__(index)


class AtRandom(Files):
    def __getitem__(self, index):
        return super().__getitem__(random.randrange(len(self)))


@pytest.fixture
def source(root, mount):
    names = [str(path.relative_to(root)) for path in sorted(numbered(root, COUNT).glob("*/*"))]
    write(root, {f"notes/{i}.json": json.dumps(names[~i]).encode() for i in range(COUNT)})
    return mount(root)


def epoch(dataset, at_the_first_batch=lambda: None, **options):
    random.seed(0), torch.manual_seed(0)
    seen = []
    for batch in data.DataLoader(dataset, 2, **{"shuffle": True} | options):
        if not seen:
            at_the_first_batch()
        seen += batch.tolist()
    return seen


@pytest.mark.parametrize("kind", [Indirect, Forgiving, Memoizing, SharedHeader, Batched])
def test_an_awkward_dataset_is_fetched_ahead_undisturbed(root, source, kind, capsys):
    def all_have_come():
        wait_until(lambda: source.peek("opens") >= files)

    files = COUNT + {Indirect: COUNT, SharedHeader: 1}.get(kind, 0)
    with ssdcache.enable(source.path):
        seen = epoch(kind(source.path), all_have_come)
    assert seen == epoch(kind(root))
    assert source.peek("opens") == files and "foreseen" not in capsys.readouterr().err


def said(reason):
    job = ssdcache._enable.state.current.job
    return lambda: wait_until(lambda: reason in summary(job.all, []), 10)


def test_names_drawn_at_random_cost_no_sample_and_are_reported(root, source):
    expected = epoch(AtRandom(root))
    with ssdcache.enable(source.path):
        reason = "Samples of AtRandom could not be foreseen: the names of 1 of a sample's 1 files"
        assert epoch(AtRandom(source.path), said(reason)) == expected


def test_a_dataset_that_writes_does_so_once_a_sample(source, tmp_path):
    (dataset := Logging(source.path)).log = tmp_path / "log"
    with ssdcache.enable(source.path):
        seen = epoch(dataset, lambda: wait_until(lambda: source.peek("opens") == COUNT))
    assert list(map(int, dataset.log.read_text().split())) == seen


def test_a_dataset_that_needs_a_lock_file_is_reported(source, tmp_path):
    class Locking(Files):
        def __getitem__(self, index):
            os.close(os.open(tmp_path / "lock", os.O_CREAT))
            return super().__getitem__(index)

    with ssdcache.enable(source.path):
        seen = epoch(Locking(source.path), said("which may not write, raised OSError"))
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize("kind", [data.DataLoader, ssdcache.torch.DataLoader])
def test_a_dataset_that_its_worker_sets_up_is_fetched_ahead(source, kind):
    def set_up(number):
        own = data.get_worker_info().dataset
        own.paths = [own.folder / json.loads(note.read_text()) for note in own.paths]

    (dataset := Files(source.path)).paths = [source.path / f"notes/{i}.json" for i in range(20)]
    with ssdcache.enable(source.path):
        batches = iter(kind(dataset, num_workers=1, worker_init_fn=set_up))
        wait_until(lambda: source.peek("opens") == 40)
        assert torch.cat(list(batches)).tolist() == list(range(39, 19, -1))


def test_data_outside_the_roots_is_pointed_out(root, tmp_path, capsys):
    dataset = Files(numbered(tmp_path / "other", 20, classes=1))
    with ssdcache.enable(root):
        epoch(dataset, said("open no file of their own"))
    assert f"A loader opened files in {tmp_path}/other/c00/" in capsys.readouterr().err


@pytest.mark.quick
def test_a_datasets_own_prefetch_wins(source):
    class Own(Files):
        def prefetch(self, indices):
            told.extend(indices)

    def only_the_batch_was_read():
        assert (len(told), source.peek("opens")) == (COUNT, 2)

    told = []
    with ssdcache.enable(source.path):
        assert epoch(Own(source.path), only_the_batch_was_read) == told


@pytest.mark.quick
def test_our_loader_fetches_ahead_for_a_plain_dataset_without_a_warning(source, warned):
    with ssdcache.enable(source.path):
        batches = iter(ssdcache.torch.DataLoader(Files(source.path), 2))
        assert next(batches).tolist() == [0, 1]
        wait_until(lambda: source.peek("opens") == COUNT)
    assert not warned()


def test_a_sample_that_a_worker_rewrites_reads_back_new(root):
    class Rewriting(Files):
        def __getitem__(self, index):
            number = super().__getitem__(index)
            self.paths[index].write_bytes(contents_of(number + 100, 1000))
            return number

    dataset = Rewriting(numbered(root, 8))
    with ssdcache.enable(root):
        epochs = [sorted(epoch(dataset, num_workers=2)) for _ in range(3)]
    assert epochs == [list(range(start, start + 8)) for start in (0, 100, 200)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_nearby_keeps_torchs_lengths_and_returns_samples_to_their_rank(drop_last, root):
    def shares(number):
        found = []
        for rank in range(2):
            sampler = data.DistributedSampler(range(1001), 2, rank, drop_last=drop_last)
            sampler.set_epoch(number)
            found.append([x.tolist() for x in data.DataLoader(range(1001), 32, sampler=sampler)])
        return found

    def lengths(ranks):
        return [list(map(len, batches)) for batches in ranks]

    def returning(first, second):
        return len(np.intersect1d(np.concatenate(first[0]), np.concatenate(second[0]))) / 500

    plain = shares(0), shares(1)
    with ssdcache.enable(root, placement="nearby"):
        ours = shares(0), shares(1)
    for one, theirs in zip(ours, plain):
        assert lengths(one) == lengths(theirs)
        assert len(set(np.concatenate(one[0] + one[1]))) == 1001 - drop_last
    assert ours[0] != ours[1] and returning(*plain) < 0.6 < 0.85 < returning(*ours)


@pytest.mark.quick
def test_no_dry_run_outlives_its_pass(source):
    def children():
        found, me = set(), psutil.Process()
        for child in me.children():
            with contextlib.suppress(psutil.Error):
                found |= {child.pid} if child.cmdline() == me.cmdline() else set()
        return found

    before = children()
    with ssdcache.enable(source.path):
        epoch(Files(source.path))
        next(iter(data.DataLoader(Files(source.path))))
        wait_until(lambda: children() <= before, 10)


@pytest.mark.parametrize("has_own_cache", [False, True])
def test_a_dry_run_that_lags_past_the_end_asks_nothing_of_the_source(
    source, tmp_path, has_own_cache
):
    class Lagging(Files):
        def __getitem__(self, index):
            if os.getpid() != trainer:
                wait_until((tmp_path / "ended").exists)
            return super().__getitem__(index)

    trainer, before = os.getpid(), set(threading.enumerate())
    with ssdcache.enable(source.path, cache=ssdcache.Cache() if has_own_cache else None):
        epoch(Lagging(source.path))
        (client,) = {one for one in threading.enumerate() if "dry-run" in one.name} - before
    (tmp_path / "ended").touch()
    client.join(30)
    assert source.counters()["opens"] == COUNT and not client.is_alive()


def test_the_dry_run_rests_on_cached_data_and_wakes_at_the_first_miss(source, monkeypatch):
    def prefetch(self, paths):
        told.extend(paths)
        real(self, paths)

    told, real = [], ssdcache.Cache.prefetch
    monkeypatch.setattr(ssdcache.Cache, "prefetch", prefetch)
    monkeypatch.setattr("ssdcache._predict.need._QUIET_SAMPLES", 512)
    monkeypatch.setattr("ssdcache._predict.ahead.SAMPLES_AHEAD", 256)
    order = [0] * 3000 + list(range(1, COUNT))
    with ssdcache.enable(source.path):
        ssdcache._enable.state.current.cache.read(source.path / "c00/000000.jpg")
        for (number,) in data.DataLoader(Files(source.path), sampler=order, collate_fn=list):
            if number == 1:
                time.sleep(0.01)  # the counters are looked at only so often
            if number == 2:
                assert len(told) < 2000
                wait_until(lambda: source.peek("opens") == COUNT)


@pytest.fixture
def forks(monkeypatch):
    def fork():
        made.append(1)
        return real()

    made, real = [], os.fork
    monkeypatch.setattr(os, "fork", fork)
    return made


class Backwards:
    def __iter__(self):
        return reversed(range(COUNT))


@pytest.mark.parametrize("sampler", [None, Backwards()], ids=["torch's", "own"])
def test_passes_over_cached_data_do_not_fork(source, forks, sampler):
    def one_pass(dataset):
        forks.clear()
        assert len(epoch(dataset, shuffle=False, sampler=sampler)) == COUNT
        return len(forks)

    with ssdcache.enable(source.path):
        assert one_pass(kept := Files(source.path))
        assert [one_pass(kept) for _ in range(2)] == [0, 0]
        one_pass(Files(source.path))  # it might have held other files
        assert [one_pass(Files(source.path)) for _ in range(2)] == [0, 0]


def test_another_dataset_of_the_same_type_and_length_is_fetched_ahead_from_its_start(source):
    with ssdcache.enable(source.path):
        for end in (10, 20, 30):
            dataset = Files(source.path)
            dataset.paths = dataset.paths[end - 10 : end]
            epoch(dataset, lambda end=end: wait_until(lambda: source.peek("opens") == end))


@pytest.mark.parametrize("wrap", [list, lambda order: (index for index in order)])
def test_a_later_pass_fetches_ahead_after_a_miss_and_the_next_from_its_start(source, forks, wrap):
    def one_pass(start, steps_unaided):
        order = wrap(range(start, start + 10))
        for step, _ in enumerate(data.DataLoader(dataset, sampler=order)):
            time.sleep(0.01)  # the counters are looked at only so often
            if step == steps_unaided:
                wait_until(lambda: source.peek("opens") == start + 10)

    dataset = Files(source.path)
    with ssdcache.enable(source.path):
        one_pass(0, 0), one_pass(10, 1), one_pass(20, 0)


def test_the_dry_run_ends_when_it_has_named_the_last_file(source):
    def has_ended():
        return not {one for one in threading.enumerate() if "dry-run" in one.name} - before

    before = set(threading.enumerate())
    with ssdcache.enable(source.path):
        epoch(Files(source.path), lambda: wait_until(has_ended))


def test_a_pass_that_a_short_lived_thread_began_is_fetched_ahead(source, monkeypatch):
    monkeypatch.setattr("ssdcache._predict.ahead.SAMPLES_AHEAD", 8)
    monkeypatch.setattr("ssdcache._predict.ahead._ANNOUNCED_AT_ONCE", 1)
    with ssdcache.enable(source.path):
        batches = iter(data.DataLoader(Files(source.path)))
        (thread := threading.Thread(target=next, args=[batches])).start()
        thread.join()
        wait_until(lambda: source.peek("opens") > 8)
        for _ in range(COUNT - 4):
            next(batches)
        wait_until(lambda: source.peek("opens") == COUNT)


def test_a_sample_that_is_stopped_inside_a_lock_holds_up_nobody(source, tmp_path):
    class Locking(Files):
        def __getitem__(self, index):
            fcntl.flock(lock := open(tmp_path / "lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
            self.left_open = lock
            number = super().__getitem__(index)
            lock.close()
            return number

    (tmp_path / "lock").touch()
    with ssdcache.enable(source.path):
        seen = epoch(
            Locking(source.path), lambda: wait_until(lambda: source.peek("opens") == COUNT)
        )
    assert sorted(seen) == list(range(COUNT))


def test_a_dry_run_of_pythons_own_opens_traces_nothing(source, monkeypatch):
    """From Python 3.12, that would cost each sample up to a millisecond."""
    monkeypatch.setattr(dry_run, "_stop_the_caller", lambda: os._exit(1))
    with ssdcache.enable(source.path):
        seen = epoch(Files(source.path), lambda: wait_until(lambda: source.peek("opens") >= COUNT))
    assert sorted(seen) == list(range(COUNT))


def in_c_unless_stopped(path):
    """Stand for a library in C, from which an exception of ours cannot come out."""
    if state.spy:
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(state.spy.for_a_library)(str(path))
    return cv2.imread(str(path))


@pytest.mark.parametrize("read", [lambda path: cv2.imread(str(path)), in_c_unless_stopped])
def test_a_dataset_that_drops_unreadable_samples_is_fetched_ahead(root, mount, read):
    class Dropping(Files):
        def __getitem__(self, index):
            with guard:
                try:
                    return int(read(self.paths[index])[0, 0, 0])
                except Exception:
                    del self.paths[index]
            return self[index % len(self)]

    (root / "c").mkdir()
    for number in range(COUNT):
        cv2.imwrite(f"{root}/c/{number:02}.png", np.full((4, 4, 3), number, np.uint8))
    source, guard = mount(root), threading.Lock()
    with ssdcache.enable(source.path):
        seen = epoch(
            Dropping(source.path), lambda: wait_until(lambda: source.peek("opens") >= COUNT)
        )
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize("where", ["subset", "sampler", "own sampler", "batches"])
def test_indices_in_a_tensor_travel_without_it_and_stay_tensors(source, monkeypatch, where):
    class NeedsTensors(Files):
        def __getitem__(self, index):
            return super().__getitem__(index.item())

    def note(self, message):
        sizes.append(len(message))
        assert len(message) < 100 * COUNT
        send(self, message)

    sizes, send = [], multiprocessing.connection.Connection.send_bytes
    monkeypatch.setattr(multiprocessing.connection.Connection, "send_bytes", note)
    dataset, order = NeedsTensors(source.path), torch.arange(100_000)[:COUNT]
    with ssdcache.enable(source.path):
        batches = iter(
            {
                "subset": data.DataLoader(data.Subset(dataset, order)),
                "sampler": data.DataLoader(dataset, sampler=order),
                "own sampler": data.DataLoader(dataset, sampler=iter(order)),
                "batches": data.DataLoader(dataset, batch_sampler=order.view(-1, 1)),
            }[where]
        )
        seen = [next(batches) for _ in range(2)]
        while source.peek("opens") < COUNT and not sizes:  # the sampler's copy was slow to start
            seen.append(next(batches))
        wait_until(lambda: source.peek("opens") == COUNT)
        assert torch.cat([*seen, *batches]).tolist() == list(range(COUNT)) and sizes
