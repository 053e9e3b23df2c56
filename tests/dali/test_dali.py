import inspect
import itertools
import os
import random
import signal
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from nvidia.dali import Pipeline, backend, fn, ops, pipeline_def
from nvidia.dali.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy

import ssdcache
from ssdcache._prefetch.rest import Rest
from ssdcache.dali import _tensors, readers
from tests.support.files import contents_of, images, number_in, numbered, shared, write
from tests.support.processes import finish, run, start, started_here, wait_until
from tests.support.root import need_root

BOTH = (fn.readers.file, readers.file)


def pipeline(reader, batch=4, settings=None, **arguments):
    pipe = Pipeline(batch, 1, None, **(settings or {}))
    with pipe:
        pipe.set_outputs(*reader(name="Reader", **arguments))
    return pipe


def batches(pipe, steps):
    outputs = (pipe.run() for _ in range(steps))
    return [
        [(np.array(x).tobytes(), np.array(y).tolist(), str(y.dtype)) for x, y in zip(*output)]
        for output in outputs
    ]


def numbers(pipe, steps):
    return [number_in(sample[0]) for batch in batches(pipe, steps) for sample in batch]


def iterate(iterator):
    return [[number_in(row.numpy()) for row in outputs[0]["data"]] for outputs in iterator]


def same_as_native(batch=3, **arguments):
    native, ours = (pipeline(reader, batch, **arguments) for reader in BOTH)
    assert ours.epoch_size("Reader") == native.epoch_size("Reader")
    assert ours.epoch_size() == native.epoch_size()
    steps = -(-native.epoch_size("Reader") // (arguments.get("num_shards", 1) * batch))
    steps *= 2 if arguments.get("stick_to_shard") else 1
    assert batches(ours, steps) == batches(native, steps)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(12))
def test_generated_trees_read_as_the_native_reader_reads_them(root, seed):
    pick = random.Random(seed)
    folders = ["a", "a-b", "B", "10", "2", ".hid", "é", "x y", "a/deep", "a/d.jpg", "."]
    stems = ["1", "10", "Z", "a b", "._x", "ü", "a"]
    endings = [".jpg", ".JPG", ".png", ".txt", ".wav", "", ".jpeg"]
    names = {
        f"{pick.choice(folders)}/{pick.choice(stems)}x{pick.choice(endings)}" for _ in range(90)
    }
    write(root, {name: pick.randbytes(pick.randint(1, 5000)) for name in sorted(names)})
    (root / "A-empty").mkdir()
    (root / "linked").symlink_to(root / "B")
    filters = [
        {},
        {"file_filters": ["*.jpg", "1*"]},
        {"file_filters": "[^a]*", "case_sensitive_filter": True},
        {"dir_filters": ["[ab]*", "?"]},
    ]
    shards = pick.randint(1, 3)
    place = {"shard_id": pick.randrange(shards), "num_shards": shards, "stick_to_shard": True}
    same_as_native(
        pick.randint(1, 7), file_root=str(root), pad_last_batch=True, **place, **filters[seed % 4]
    )


@pytest.mark.parametrize("method", ["fork", "spawn", None])
def test_batches_of_any_size_arrive_whole(root, method):
    pick = random.Random(0)
    sizes = [pick.choice([0, 1, 63, pick.randrange(3000 * (i + 1))]) for i in range(240)]
    files = {f"a/{i:03}.jpg": pick.randbytes(size) for i, size in enumerate(sizes)}
    pipe = pipeline(
        readers.file,
        12,
        {"py_start_method": method or "fork"},
        file_root=write(root, files),
        parallel=bool(method),
    )
    found = [sample[0] for batch in batches(pipe, 4 * 20) for sample in batch]
    assert found == 4 * list(files.values())


def test_lists_read_as_the_native_reader_reads_them(root, tmp_path, monkeypatch):
    write(root, {"a/1.jpg": b"1", "a/b c.jpg": b"2", "a/1.jpg 1": b"3", " lead.jpg": b"4"})
    lines = f"a/1.jpg 007\r\n\na/b c.jpg\t3  \na/1.jpg 1 2\n{root}/a/1.jpg 4\n../data/a/1.jpg 5"
    write(root, {"list": f" lead.jpg 9\n{lines}".encode()})
    same_as_native(file_list=str(root / "list"))
    same_as_native(file_root=str(root), file_list=str(write(tmp_path, {"l": lines.encode()}) / "l"))
    same_as_native(file_root=str(root), files=["a/b c.jpg", "a/1.jpg"], labels=[-1, 5], batch=1)
    monkeypatch.chdir(root)
    same_as_native(files=["a/b c.jpg", str(root / "a/1.jpg")], batch=2)


@pytest.mark.quick
def test_every_native_argument_is_taken(root):
    for name in filter(lambda name: not name.islower(), readers.__all__):
        native = set(backend.GetSchema(f"readers__{name}").GetArgumentNames())
        assert native <= set(inspect.signature(getattr(readers, name.lower())).parameters)
    with pytest.raises(TypeError, match="shard"):
        pipeline(readers.file, file_root=root, shard=1)


def test_a_reader_without_a_drop_in_names_the_alternatives():
    native = {*dir(fn.readers), *dir(ops.readers), *dir(fn.experimental.readers)}
    for name in {name for name in native if name[0] != "_"} - {
        "hidden",
        *dir(readers),
    }:
        with pytest.raises(AttributeError, match=f"no drop-in for {name}, only for coco.*Instead"):
            getattr(readers, name)
    assert not hasattr(readers, "other")


@pytest.mark.parametrize("dont_use_mmap", [False, True])
def test_flowers_decode_the_same_and_only_the_first_epoch_reaches_the_source(
    mount, cache_dir, dont_use_mmap
):
    def decoded(reader, folder, **arguments):
        def graph(**more):
            jpegs, labels = reader(file_root=str(folder), dont_use_mmap=dont_use_mmap, **more)
            return fn.decoders.image(jpegs), labels

        return pipeline(graph, 10, **arguments)

    source = mount(shared("flowers"), 2)
    expected = batches(decoded(fn.readers.file, shared("flowers")), 10)
    ours = decoded(readers.file, source.path, cache=ssdcache.Cache())
    assert batches(ours, 10) == expected
    assert source.counters()["opens"] == 100
    assert batches(ours, 10) == expected
    sent = source.counters()
    assert sent.pop("lookups") < 2 * 110 and not any(sent.values())  # the checks of each pass
    pids = [os.getpid(), *(one.pid for one in started_here())]
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids).splitlines()
    assert any(str(cache_dir) in line and ".pack" in line for line in maps) != dont_use_mmap
    assert not any(str(source.path) in line for line in maps)


@pytest.mark.parametrize("policy", LastBatchPolicy)
@pytest.mark.parametrize(
    ("count", "shards", "batch"), [(10, 1, 4), (9, 2, 2), (13, 3, 4), (8, 2, 2)]
)
@pytest.mark.parametrize("pad", [True, False])
def test_stock_iterators_in_every_epoch(root, policy, count, shards, batch, pad):
    def epochs(reader, shard, **arguments):
        arguments |= {"file_root": str(root), "shard_id": shard, "num_shards": shards}
        pipe = pipeline(reader, batch, **arguments)
        iterator = DALIClassificationIterator(pipe, reader_name="Reader", last_batch_policy=policy)
        return [(len(iterator), iterate(iterator)) for _ in range(3)]

    numbered(root, count)
    ours = [
        epochs(readers.file, i, shuffle_after_epoch=True, pad_last_batch=pad) for i in range(shards)
    ]
    for shard, found in enumerate(ours):
        steps, native = epochs(fn.readers.file, shard, pad_last_batch=True, stick_to_shard=True)[0]
        schedule = ssdcache.Schedule(
            ssdcache.Dataset(root), batch, shard_id=shard, num_shards=shards, last_batch="partial"
        )
        for epoch, (length, got) in enumerate(found):
            assert (length, list(map(len, got))) == (steps, list(map(len, native)))
            for step, one in enumerate(got):
                real = schedule.batch(epoch, step).tolist()
                assert one[: len(real)] == real


def test_random_shuffle_keeps_shards_apart_when_ranks_are_seeded_differently(root):
    numbered(root, 24)
    place = {"file_root": root, "random_shuffle": True, "num_shards": 2}
    pipes = [pipeline(readers.file, 4, {"seed": 12 + i}, shard_id=i, **place) for i in (0, 1)]
    first, second = ([numbers(pipe, 3) for pipe in pipes] for _ in range(2))
    assert sorted(first[0] + first[1]) == list(range(24))
    assert first != second and list(map(sorted, first)) == list(map(sorted, second))


@pytest.mark.quick
def test_round_robin(root):
    place = {"file_root": numbered(root, 8), "shard_id": 1, "num_shards": 2}
    assert numbers(pipeline(readers.file, placement="none", **place), 1) == [1, 3, 5, 7]


@pytest.mark.parametrize(("shards", "workers"), [(2, 10), (10, 2)])
def test_5000_files_exactly_once_whatever_the_workers(root, shards, workers):
    place = {"file_root": numbered(root, 5000, size=8), "num_shards": shards}
    seen = []
    for shard in range(shards):
        settings = {"py_num_workers": workers}
        pipe = pipeline(
            readers.file, 50, settings, shard_id=shard, shuffle_after_epoch=True, **place
        )
        seen += numbers(pipe, 100 // shards)
    assert sorted(seen) == list(range(5000))


@pytest.mark.parametrize(
    ("settings", "parallel", "has_workers"),
    [
        ({}, True, True),
        ({}, False, False),
        ({}, None, False),
        ({"py_num_workers": 2}, None, True),
        ({"py_start_method": "spawn"}, True, True),
        ({"exec_async": False, "exec_pipelined": False}, True, False),
        ({"exec_async": False, "prefetch_queue_depth": 1}, True, False),
        ({"prefetch_queue_depth": {"cpu_size": 3, "gpu_size": 2}}, True, False),
        ({"py_num_workers": 0}, True, False),
    ],
)
def test_executors_and_start_methods(root, settings, parallel, has_workers):
    pipe = pipeline(readers.file, 4, settings, file_root=numbered(root, 12), parallel=parallel)
    assert numbers(pipe, 6) == list(range(12)) * 2
    assert bool(pipe._py_pool) == has_workers


def test_eight_pipelines_start_one_process(root, monkeypatch):
    monkeypatch.setattr("ssdcache._prefetch.client.spare_cores", lambda: 2)
    place = {"file_root": numbered(root, 64), "num_shards": 8, "shuffle_after_epoch": True}
    pipes = [pipeline(readers.file, shard_id=shard, **place) for shard in range(8)]
    assert sorted(number for pipe in pipes for number in numbers(pipe, 2)) == list(range(64))
    assert len(wait_until(started_here)) == 1


def test_large_batches_get_workers_while_the_process_has_cores_for_them(root, monkeypatch):
    monkeypatch.setattr("ssdcache.dali._parallel.spare_cores", lambda: 12)
    monkeypatch.setattr("ssdcache.dali._parallel._started", weakref.WeakKeyDictionary())
    numbered(root, 4, size=3 << 20)

    def workers(batch):
        (pipe := pipeline(readers.file, batch, file_root=root)).build()
        kept.append(pipe)
        return len(pipe._py_pool.pids()) if pipe._py_pool else 0

    kept = []
    assert [workers(batch) for batch in (12, 4, 12, 12)] == [4, 0, 2, 0]
    assert numbers(kept[0], 1) == [0, 1, 2, 3] * 3
    del kept[0]
    assert workers(12) == 4


@pytest.mark.parametrize("parallel", [True, False])
def test_batches_are_the_same_without_dalis_function_for_a_whole_one(root, monkeypatch, parallel):
    assert _tensors._batch_functions()
    monkeypatch.setattr(_tensors, "_batch_functions", lambda: None)
    pipe = pipeline(readers.file, file_root=numbered(root, 8), parallel=parallel)
    assert batches(pipe, 8) == batches(pipeline(fn.readers.file, file_root=str(root)), 8)


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("batch", [1, 4])
def test_outputs_that_are_kept_stay_right(root, parallel, batch):
    arguments = {"file_root": numbered(root, 80, classes=80), "dont_use_mmap": True}
    pipe = pipeline(readers.file, batch, parallel=parallel, **arguments)
    kept = list(DALIClassificationIterator(pipe, reader_name="Reader"))
    assert [int(label) for (one,) in kept for label in one["label"]] == list(range(80))
    found = [bytes(row.numpy()) for (one,) in kept for row in one["data"]]
    assert found == [contents_of(i, 1000) for i in range(80)]


def test_a_pipeline_built_after_cuda_has_started_reads_in_process(root, monkeypatch):
    train, validation = (
        pipeline(readers.file, file_root=numbered(root, 8), parallel=True) for _ in range(2)
    )
    train.build()
    monkeypatch.setattr("nvidia.dali.backend.IsDriverInitialized", lambda: True)
    assert numbers(validation, 2) == numbers(train, 2) == list(range(8))
    assert train._py_pool and not validation._py_pool


def test_conditionals_and_the_ops_spelling(root):
    outside = readers.File(files=sorted(numbered(root, 8).rglob("*.jpg")), labels=[-1] * 8)

    @pipeline_def(batch_size=4, num_threads=1, device_id=None, enable_conditionals=True)
    def graph():
        data, labels = readers.file(file_root=root, name="Reader")
        same, others = outside(name="Other")
        if labels[0] > 0:  # noqa: SIM108
            chosen = labels
        else:
            chosen = others
        return data, same, chosen

    pipe = graph()
    data, same, chosen = (output.as_array() for output in pipe.run())
    assert np.array_equal(data, same) and chosen.ravel().tolist() == [-1, -1, 1, 1]
    assert set(pipe.reader_meta()) == {"Reader", "Other"}


@pytest.mark.parametrize("parallel", [True, False])
def test_a_hand_written_pipeline_ends_each_epoch(root, mount, parallel):
    source = mount(numbered(root, 100))
    data = ssdcache.Dataset(source.path)
    schedule = ssdcache.Schedule(data, 32, last_batch="partial")
    callback = ssdcache.dali.Source(data, schedule)
    options = {"num_outputs": 2, "batch": True, "batch_info": True, "parallel": parallel}
    pipe = pipeline(lambda name: fn.external_source(callback, **options), 32)
    for epoch in range(2):
        for step in range(4):
            assert numbers(pipe, 1) == schedule.batch(epoch, step).tolist()
        with pytest.raises(StopIteration):
            pipe.run()
        pipe.reset()
    assert source.counters()["opens"] == 100


def test_fetching_ahead_wakes_from_its_rest_when_a_reader_needs_the_source(root, mount):
    source, cache = mount(numbered(root, 400)), ssdcache.Cache()
    pipe = pipeline(readers.file, 10, file_root=source.path, cache=cache)
    numbers(pipe, 200)
    assert ssdcache.dali.reader(pipe)._rest.has_begun
    cache.refresh()
    numbers(pipe, 1)
    wait_until(lambda: cache.stats()["checks"] >= 400)


def test_rare_misses_end_few_rests_and_a_long_quiet_still_begins_one():
    counters, rest, woken = Mock(), Rest(10, 1000), 0
    for step in range(5000):
        counters.total.return_value, was_resting = step // 100, rest.has_begun
        rest.add_step(counters, read_the_disk=False)
        woken += was_resting and not rest.has_begun
    assert woken == 4  # after 10, 20, 40 and 80 quiet steps
    for _ in range(160):
        rest.add_step(counters, read_the_disk=False)
    assert rest.has_begun


def test_fetching_runs_on_across_the_end_of_an_epoch(root):
    data = ssdcache.Dataset(numbered(root, 400))
    schedule = ssdcache.Schedule(data, 10, shard_id=0, num_shards=8, placement="none")
    options = {"num_outputs": 2, "batch": True, "batch_info": True}
    pipe = pipeline(
        lambda name: fn.external_source(ssdcache.dali.Source(data, schedule), **options), 10
    )
    numbers(pipe, 5)
    two_epochs = {i for epoch in (0, 1) for step in range(5) for i in schedule.batch(epoch, step)}
    wait_until(lambda: data.cache.stats()["fetches"] >= len(two_epochs))
    assert data.cache.stats()["fetches"] < 200


@pytest.mark.parametrize("stop", [0, 2, 4, 9])
def test_checkpoints_resume_at_any_step_more_than_once(root, stop):
    def iterator(seed, checkpoint=None):
        settings = {"enable_checkpointing": True, "checkpoint": checkpoint, "seed": seed}
        pipe = pipeline(
            readers.file, 4, settings, file_root=root, random_shuffle=True, start_epoch=3
        )
        return DALIClassificationIterator(pipe, reader_name="Reader", auto_reset=True)

    def take(source, steps):
        return iterate(itertools.islice(itertools.chain.from_iterable([source] * 9), steps))

    numbered(root, 15)
    expected, first = take(iterator(1), stop + 8), iterator(1)
    found = take(first, stop)
    second = iterator(2, first.checkpoints()[0])
    found += take(second, 3)
    (saved,) = second.checkpoints()
    assert found + take(iterator(3, saved), 5) == expected
    write(root, {"c00/new.jpg": b"new"})
    with pytest.raises(ValueError, match="list of files"):
        iterator(1, saved)


def test_start_epoch(root):
    arguments = {"file_root": numbered(root, 12), "shuffle_after_epoch": True}
    later = pipeline(readers.file, start_epoch=2, **arguments)
    assert numbers(later, 6) == numbers(pipeline(readers.file, **arguments), 12)[24:]


def test_errors_name_the_path_also_from_a_worker(root):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        pipeline(readers.file, file_root=root / "nowhere")
    with pytest.raises(ValueError, match=f"No files found in the subfolders of {root}"):
        pipeline(readers.file, file_root=write(root, {"flat.jpg": b"x"}))
    with pytest.raises(ValueError, match=f"more shards .* in {root}"):
        pipeline(readers.file, file_root=numbered(root, 4), num_shards=5)
    pipes = [pipeline(readers.file, file_root=root, parallel=one) for one in (True, None)]
    (root / "c02/000002.jpg").unlink()
    for pipe in pipes:
        with pytest.raises(Exception, match=f"No such file or directory: '{root}/c02/000002.jpg'"):
            pipe.run()


@pytest.mark.parametrize("iterator", [False, True])
def test_a_failing_batch_can_be_traced_to_its_files(root, iterator):
    def graph(**arguments):
        jpegs, labels = readers.file(**arguments)
        return fn.decoders.image(jpegs), labels

    write(images(root, 40), {"c1/0021.jpg": b"junk"})
    pipe = pipeline(graph, file_root=root, random_shuffle=True)
    with pytest.raises(RuntimeError):
        list(DALIClassificationIterator(pipe, reader_name="Reader")) if iterator else batches(
            pipe, 10
        )
    names = ssdcache.dali.batch_names(pipe)
    assert len(names) == 4 and "c1/0021.jpg" in names


TRAINER = """
    import sys, time, ssdcache
    from nvidia.dali import Pipeline
    if __name__ == "__main__":
        pipe = Pipeline(64, 1, None, py_num_workers=3, py_start_method=sys.argv[2])
        with pipe:
            pipe.set_outputs(*ssdcache.dali.readers.file(file_root=sys.argv[1]))
        pipe.run()
        print(0, flush=True)
        time.sleep(float(sys.argv[3]))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_nothing_outlives_a_killed_trainer(root, method):
    trainer = start(TRAINER, numbered(root, 100), method, 100)
    trainer.stdout.readline()
    wait_until(lambda: len(started_here()) >= 5)
    trainer.send_signal(signal.SIGKILL)
    wait_until(lambda: not started_here(), 10)


def test_a_clean_exit_is_silent(root):
    assert finish(start(TRAINER, numbered(root, 100), "fork", 0)) == ("0\n", "")
    assert not started_here()


def test_a_small_dev_shm_is_warned_of(root):
    need_root("a small /dev/shm")
    numbered(root, 64, size=200_000)
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=20m x /dev/shm; exec "$@"', "sh"]
    _, errors = start(TRAINER, root, "fork", 0, before=small).communicate(timeout=100)
    assert errors.count("/dev/shm has") == 1


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_mixed_decoding_with_cuda_started_first(root, method):
    code = """
        import sys, torch, ssdcache
        from nvidia.dali import Pipeline, fn
        from nvidia.dali.plugin.pytorch import DALIClassificationIterator

        def epochs(reader):
            pipe = Pipeline(10, 2, 0, py_start_method=sys.argv[2])
            with pipe:
                jpegs, labels = reader(file_root=sys.argv[1], name="Reader")
                pipe.set_outputs(fn.decoders.image(jpegs, device="mixed"), labels.gpu())
            loader = DALIClassificationIterator(pipe, reader_name="Reader")
            return [one[key] for _ in range(2) for (one,) in loader for key in ("data", "label")]

        if __name__ == "__main__":
            torch.zeros(1, device="cuda")
            pairs = zip(epochs(ssdcache.dali.readers.file), epochs(fn.readers.file), strict=True)
            print(sum(a.is_cuda and torch.equal(a, b) for a, b in pairs))
    """
    assert run(code, images(root, 100), method) == 40
