"""Each pass checks the source again: its folders, its large files and a sample of the rest."""

import os
import random
import time

import numpy as np
import pytest
import torch

import ssdcache
import ssdcache.torch
from ssdcache import Cache, Dataset
from ssdcache._cache import runtime_of
from ssdcache._recheck import check, questions
from ssdcache._transfer import health
from ssdcache._transfer.channel import Channel
from tests.support.archives import tar_bytes
from tests.support.files import LARGE, TICK, contents_of, rewrite_keeping_times, write
from tests.support.processes import finish, start
from tests.support.servers import s3_server, serving
from tests.support.slowfs import stopped

SETTLED = 0.15  # seconds, after which a folder's ctime is plainly older than a run
SAMPLE = 20


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(check, "SAMPLE", SAMPLE)


def tree(root, count, folders=10):
    files = {f"c{number % folders}/{number:04}": b"%04d" % number for number in range(count)}
    write(root, files)
    time.sleep(SETTLED)
    return files


def a_pass(data):
    runtime_of(data.cache).begin_pass()
    samples = data.__getitems__(range(len(data)))
    return {data.name(index): bytes(sample) for index, (sample, _) in enumerate(samples)}


def rename_over(path, contents):
    time.sleep(TICK)
    (new := path.with_name(".new")).write_bytes(contents)
    new.rename(path)


class Files:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def read_plainly(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("door", ["enable", "loader"])
def test_a_loader_sees_whatever_is_edited_between_epochs(root, door, workers):
    names = list(tree(root / "v0", 12, 3))
    write(root, {"pool/target": b"0"})
    (root / "v0/link").symlink_to("../pool/target")
    (root / "current").symlink_to("v0")
    paths, pick = [root / "current" / name for name in (*names, "link")], random.Random(workers)

    def publish(_, contents):
        write(root / contents.decode(), dict.fromkeys((*names, "link"), contents))
        (root / "next").symlink_to(contents.decode())
        (root / "next").rename(root / "current")

    def through_the_link(_, contents):
        rewrite_keeping_times(root / "pool/target", contents)

    edits = [through_the_link, rewrite_keeping_times, rename_over, publish, lambda *_: None]
    with Cache() as cache, ssdcache.enable(root, cache=cache):
        if door == "enable":
            kind, read = torch.utils.data.DataLoader, read_plainly
        else:
            kind, read = ssdcache.torch.DataLoader, cache.read
        loader = kind(
            Files(paths, read),
            4,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=list,
        )
        for epoch, edit in enumerate(edits + pick.sample(edits, len(edits))):
            assert [one for batch in loader for one in batch] == in_a_child(read_plainly, paths)
            in_a_child(lambda path: edit(path, b"%04d" % (epoch + 100)), [pick.choice(paths[:-1])])  # noqa: B023
        assert cache.stats()["hits"]


def in_a_child(function, paths):
    """As another program would: the job neither serves its reads nor hears of its writes."""
    ours, theirs = torch.multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            with ssdcache._enable.state.unpatched():
                theirs.send(list(map(function, paths)))
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(pid, 0)
    return ours.recv()


def test_a_pass_costs_its_folders_and_the_sample_and_opens_nothing(root, mount, small_sample):
    files = tree(root, 600)
    data = Dataset((source := mount(root, 0)).path)
    assert a_pass(data) == files
    for _ in range(2):
        source.counters()
        assert a_pass(data) == files
        asked = source.counters()
        assert not asked["opens"] and 10 + SAMPLE <= asked["lookups"] <= 2 * (10 + SAMPLE) + 10


def test_a_changed_folder_has_its_files_checked_and_no_others(root, mount, small_sample):
    files = tree(root, 600, 30)
    data = Dataset((source := mount(root, 0)).path)
    assert a_pass(data) == files
    for name in ("c3/0003", "c4/0034"):  # before the folder has a history, and after
        rename_over(root / name, files[name] + b"+")
        files[name] += b"+"
        time.sleep(SETTLED)
        source.counters()
        assert a_pass(data) == files
        asked = source.counters()
        assert asked["opens"] == 1 and asked["lookups"] < 200
    (root / "c5/0005").unlink()
    with pytest.raises(FileNotFoundError, match="0005"):
        a_pass(data)


@pytest.mark.quick
@pytest.mark.parametrize("witness", ["latest", "large"])
def test_one_file_found_changed_in_place_has_all_checked(root, small_sample, witness):
    write(root, {"c0/large": contents_of(0, LARGE)})
    files = tree(root, 600)
    write(root, {"c0/latest": b"last"})
    time.sleep(SETTLED)
    files |= {name: (root / name).read_bytes() for name in ("c0/large", "c0/latest")}
    data = Dataset(root)
    assert a_pass(data) == files
    for name in (f"c0/{witness}", "c1/0001"):
        rewrite_keeping_times(root / name, new := files[name][::-1])
        files[name] = new
    assert a_pass(data) == files


def test_answers_that_are_late_are_still_awaited(root, mount, monkeypatch):
    files, source = tree(root, 4, 1), mount(root)
    data = Dataset(source.path)
    assert a_pass(data) == files
    time.sleep(TICK)
    (root / "c0/0002").write_bytes(b"late")
    monkeypatch.setattr(questions, "_PROMPTLY", 0.01)
    source.set(latency_us=100_000)
    assert a_pass(data) == files | {"c0/0002": b"late"}


def test_a_pause_of_our_own_has_no_file_asked_about_twice(root, mount, monkeypatch):
    def take(*arguments):
        replies = real(*arguments)
        time.sleep(0 if replies or not pauses else pauses.pop())
        return replies

    def prompt_answers(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Channel, "take", take)
            answered.append(len(found := questions.prompt_answers(*arguments)))
        return found

    files, source = tree(root, 4, 1), mount(root)
    data, real, pauses, answered = Dataset(source.path), Channel.take, [1.2], []
    assert a_pass(data) == files
    source.set(latency_us=100_000)
    monkeypatch.setattr(check, "prompt_answers", prompt_answers)
    assert a_pass(data) == files
    assert answered == [4] and not pauses


def test_the_draw_finds_any_file_in_time(root, small_sample):
    files = tree(root, 60)
    data = Dataset(root)
    assert a_pass(data) == files
    rewrite_keeping_times(root / "c0/0000", b"anew")
    assert any(a_pass(data)["c0/0000"] == b"anew" for _ in range(200))


def test_what_was_prefetched_into_a_full_cache_is_checked_too(root):
    files = {f"{number:03}": contents_of(number, 50_000) for number in range(200)}
    data = Dataset(write(root, files), cache=Cache(max_size="8M"))
    assert a_pass(data) == files
    fetched = data.cache.stats()["fetches"]
    reader = runtime_of(data.cache).reader
    refs = runtime_of(data.cache).resolver.refs([bytes(root / name) for name in files])
    index = next(number for number, ref in enumerate(refs) if not reader.entry(ref).is_stored)
    data.prefetch([index])
    while not reader.entry(refs[index]).is_stored:
        time.sleep(0.01)
    assert data.cache.stats()["fetches"] == fetched + 1
    rewrite_keeping_times(root / data.name(index), new := contents_of(999, 50_000))
    assert a_pass(data) == files | {data.name(index): new}


@pytest.mark.quick
def test_a_local_path_follows_a_file_that_is_renamed_over(root):
    with Cache() as cache:
        assert cache.local_path(write(root, {"a": b"old"}) / "a").read_bytes() == b"old"
        rename_over(root / "a", b"new")
        runtime_of(cache).begin_pass()
        assert cache.local_path(root / "a").read_bytes() == b"new"


@pytest.mark.quick
def test_a_replaced_archive_is_refused_and_a_chmod_is_not(root):
    write(root, {"x.tar": tar_bytes({"a": b"old"})})
    data = Dataset(root / "x.tar")
    assert a_pass(data) == {"a": b"old"}
    time.sleep(TICK)
    (root / "x.tar").chmod(0o444)
    assert a_pass(data) == {"a": b"old"}
    rename_over(root / "x.tar", tar_bytes({"a": b"new"}))
    with pytest.raises(OSError, match="Make the dataset again"):
        a_pass(data)
    assert a_pass(Dataset(root / "x.tar", cache=data.cache)) == {"a": b"new"}


def test_a_url_is_checked_too():
    def application(environ, respond):
        respond("200 OK", [("Content-Length", "3"), ("ETag", body.decode())])
        return [body] * (environ["REQUEST_METHOD"] == "GET")

    with serving(application) as server, Cache() as cache:
        for body in (b"old", b"old", b"new"):
            runtime_of(cache).begin_pass()
            assert cache.read(f"{server.url}/a") == body


def test_an_immutable_source_is_asked_nothing(root, mount):
    files = tree(root, 20)
    data = Dataset((source := mount(root, 0)).path, cache=Cache(immutable=True))
    assert a_pass(data) == files
    source.counters()
    assert a_pass(data) == files and not any(source.counters().values())


def test_a_pass_goes_on_in_an_outage_and_sees_changes_after_it(root, mount, monkeypatch, warned):
    monkeypatch.setattr(health, "SILENCE", 1.5)
    files = tree(root, 20)
    data = Dataset((source := mount(root, 0)).path)
    assert a_pass(data) == files
    rewrite_keeping_times(root / "c0/0000", b"anew")
    with stopped(source):
        assert a_pass(data) == files
    assert ["Cannot reach the source" in text for text in warned()] == [True]
    assert a_pass(data) == files | {"c0/0000": b"anew"}


RANK = """
    import sys, ssdcache
    from ssdcache._cache import runtime_of
    from ssdcache._recheck import check
    check.SAMPLE, check._GATHER_FOR = 100, float(sys.argv[2])
    data = ssdcache.Dataset(sys.argv[1])
    for _ in sys.stdin:
        runtime_of(data.cache).begin_pass()
        print(sum(len(one) > 4 for one, _ in data.__getitems__(range(len(data)))), flush=True)
"""


def ranks_of(count, *arguments):
    places = ({"RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count))
    return [start(RANK, *arguments, env=place) for place in places]


def new_files_seen_by(ranks):
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    return [int(rank.stdout.readline()) for rank in ranks]


def test_the_ranks_of_a_node_share_one_check(root, mount):
    tree(root, 600)
    ranks = ranks_of(4, (source := mount(root, 0)).path, 2)
    assert [new_files_seen_by([rank]) for rank in ranks[:1]] == [[0]]
    assert new_files_seen_by(ranks) == [0] * 4
    source.counters()
    assert new_files_seen_by(ranks) == [0] * 4
    assert 110 <= source.counters()["lookups"] < 2.5 * 110
    list(map(finish, ranks))


def test_a_rank_learns_of_a_change_that_another_has_found(root):
    tree(root, 600)
    write(root, {"c0/latest": b"last"})
    time.sleep(SETTLED)
    first, second = ranks = ranks_of(2, root, 0)
    assert new_files_seen_by(ranks) == [0, 0]
    write(root, {"c0/latest": b"longer", "c1/0001": b"longer"})
    with Cache() as cache:  # as a third rank, which reads only one of the two
        runtime = runtime_of(cache)
        runtime.state.since = runtime.state.started = 1
        cache.read(root / "c0/latest")
        runtime.begin_pass()
    assert new_files_seen_by([second]) == new_files_seen_by([first]) == [2]
    list(map(finish, ranks))


@pytest.mark.parametrize("parallel", [False, True])
def test_a_drop_in_sees_a_rewrite_once_dali_has_emptied_its_queues(root, parallel):
    from nvidia.dali import pipeline_def

    from ssdcache.dali import readers

    @pipeline_def(batch_size=2, num_threads=1, device_id=None, py_num_workers=2)
    def pipeline():
        return readers.file(file_root=str(root), file_filters="*", parallel=parallel)

    names, steps, queued = tree(root, 40, 2), 20, 6 if parallel else 2
    pipe = pipeline()
    pipe.build()
    for epoch in range(3):
        batches = [np.array(pipe.run()[0].as_array()) for _ in range(steps)]
        if epoch:
            assert {bytes(one) for batch in batches[queued:] for one in batch} == {b"new%d" % epoch}
        write(root, dict.fromkeys(names, b"new%d" % (epoch + 1)))


def test_a_new_listing_replaces_the_old_one_in_the_same_pack(root):
    with Cache() as cache:
        assert len(Dataset(write(root, {"a": b""}), cache=cache)) == 1
        write(root, {"b": b""})
        cache.refresh()
        assert [len(Dataset(root, cache=cache)) for _ in range(2)] == [2, 2]


def test_a_folder_of_an_object_store_is_checked_by_its_listing():
    with s3_server() as s3, Cache(storage_options=s3.options) as cache:
        for name in "abc":
            s3.put(f"train/{name}", b"old")
        data = Dataset(f"{s3.root}/train", cache=cache)
        assert a_pass(data) == dict.fromkeys("abc", b"old")
        s3.requests.clear()
        assert a_pass(data) == dict.fromkeys("abc", b"old") and set(s3.requests) == {"LIST"}
        s3.put("train/b", b"new")
        assert a_pass(data) == {"a": b"old", "b": b"new", "c": b"old"}
