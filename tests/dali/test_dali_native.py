"""The drop-ins beside the native readers, which are the oracle."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

import ssdcache
from ssdcache.dali import readers
from tests.support.files import images, number_in, numbered, write
from tests.support.pipelines import MOST, built, examples, jobs, steps
from tests.support.processes import finish, start, wait_until


@pytest.fixture
def cases(root):
    """Parallel lists of arrays. Both of a case's files end in its number."""
    for number, kind in itertools.product(range(MOST), "xy"):
        np.save(root / f"case_{number:03}_{kind}.npy", np.array([number], np.uint8))
    return root


def define(module, kind, root, count, suffix, **arguments):
    files = [f"case_{number:03}_{suffix}.npy" for number in range(count)]
    node = getattr(module, kind)(file_root=str(root), files=files, **arguments)
    return node[0][-1:] if kind == "file" else node


def test_native_placement_gives_the_native_batches(cases):
    cache = ssdcache.Cache()

    @examples(120)
    @given(
        jobs(),
        st.lists(st.integers(0, 12), max_size=2),
        st.sampled_from([None, *LastBatchPolicy]),
        st.sampled_from(["ours", "ours first", "ours last"]),
        st.integers(0, 5),
    )
    def check(job, stops, policy, mix, chance):
        count, batch, kinds, order = job
        # DALI's iterator refuses to drop a shard's only batch.
        assume(policy != LastBatchPolicy.DROP or count // order["num_shards"] >= batch)
        ours = {"cache": cache, "parallel": chance == 0}
        if mix == "ours" or len(kinds) == 1:
            replaced = [(readers, ours | {"placement": "native"})] * 2
        else:
            replaced = [(readers, ours), (fn.readers, {})][:: 1 if mix == "ours first" else -1]

        def history(modules):
            def graph():
                nodes = [
                    define(module, kind, cases, count, suffix, name=suffix, **order, **more)
                    for (module, more), kind, suffix in zip(modules, kinds, "xy")
                ]
                # Random operators before, between and after the readers draw default seeds too.
                first, *rest = (fn.random.uniform(seed=seed) for seed in (None, 3, None, None))
                return first, rest[0], nodes[0], rest[1], *nodes[1:], rest[2]

            seen, saved = [], None
            for length in [*stops, 25]:
                pipe = built(
                    graph, batch, seed=9, enable_checkpointing=bool(stops), checkpoint=saved
                )
                seen += [pipe.reader_meta("x"), pipe.epoch_size()]
                if policy is None:
                    seen += steps(pipe, length)
                    saved = stops and pipe.checkpoint()
                    continue
                keys = list("abcdef"[: 4 + len(kinds)])
                loader = DALIGenericIterator(pipe, keys, reader_name="x", last_batch_policy=policy)
                ends = (itertools.chain(loader, [[{}]]) for _ in range(length))
                for (one,) in itertools.islice(itertools.chain.from_iterable(ends), length):
                    seen.append((len(loader), {key: x.tolist() for key, x in one.items()}))
                saved = stops and loader.checkpoints()[0]
            return seen

        assert history(replaced) == history([(fn.readers, {})] * 2)

    check()


def test_labels_may_go_unused_in_the_first_pipelines_of_a_process(cases):
    script = """
import sys, ssdcache
from nvidia.dali import Pipeline
for _ in range(4):
    with (pipe := Pipeline(1, 1, None)):
        names = {"file_root": sys.argv[1], "files": ["case_007_x.npy"]}
        pipe.set_outputs(ssdcache.dali.readers.file(**names, placement="native")[0])
    print(pipe.run()[0].as_array()[0, -1])
"""
    assert finish(start(script, cases))[0].split() == ["7"] * 4


def test_our_own_orders_keep_the_native_invariants(cases):
    """An epoch holds what the native one does, in as many steps, and pairs are paired."""
    cache = ssdcache.Cache()

    @examples(30)
    @given(jobs(), st.integers(0, 9))
    def check(job, stop):
        count, batch, kinds, order = job
        shards = order["num_shards"]
        length = -(-count // (shards * batch))

        def pipe(module, shard, saved=None, **more):
            arguments = order | more | {"shard_id": shard, "pad_last_batch": True}

            def graph():
                return [
                    define(module, kind, cases, count, suffix, name=suffix, **arguments)
                    for kind, suffix in zip(kinds, "xy")
                ]

            return built(graph, batch, seed=shard, enable_checkpointing=True, checkpoint=saved)

        ours, native, more = [], [], {"cache": cache, "parallel": False}
        for shard in range(shards):
            first, oracle = pipe(readers, shard, **more), pipe(fn.readers, shard)
            assert first.epoch_size() == oracle.epoch_size()
            found = steps(first, stop)
            resumed = pipe(readers, shard, first.checkpoint(), **more)
            found += (rest := steps(resumed, 2 * length))
            assert rest == steps(first, 2 * length)
            assert all(outputs[0] == outputs[-1] for outputs in found)
            ours.append(found)
            native.append(steps(oracle, 2 * length))
        for epoch in (slice(length), slice(length, 2 * length)):
            mine, theirs = (
                {number for shard in run for outputs in shard[epoch] for number in outputs[0]}
                for run in (ours, native)
            )
            assert mine == theirs == set(range(count))

    check()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_native_order_runs_on_when_another_source_ends_its_epoch(cases, method):
    def history(module, **more):
        def graph():
            ending = fn.external_source([np.zeros((4, 1))] * 3, cycle="raise")
            return define(module, "numpy", cases, 30, "x", random_shuffle=True, **more), ending

        pipe, seen = built(graph, seed=1, py_start_method=method), []
        for _ in range(4):
            seen += steps(pipe, 3)
            with pytest.raises(StopIteration):
                pipe.run()
            pipe.reset()
        return seen

    assert history(readers, placement="native", parallel=True) == history(fn.readers)


@pytest.mark.parametrize("conditionals", [False, True])
def test_random_regions_of_interest_get_their_native_seeds(root, conditionals):
    for number in range(9):
        np.save(root / f"{number}.npy", np.arange(50) + 100 * number)

    @pipeline_def(
        batch_size=1, num_threads=1, device_id=None, seed=4, enable_conditionals=conditionals
    )
    def graph(reader, more):
        start = fn.random.uniform(range=[0, 0.4], shape=[1])
        end = fn.random.uniform(range=[30, 50], shape=[1], dtype=types.INT32)
        region = {"rel_roi_start": start, "roi_end": end, "roi_axes": [0]}
        return reader(
            file_root=str(root), random_shuffle=True, **region, **more
        ), fn.random.normal()

    ours = graph(readers.numpy, {"placement": "native"})
    assert steps(ours, 12) == steps(graph(fn.readers.numpy, {}), 12)


def test_native_order_is_fetched_ahead_and_once(root, mount):
    source = mount(numbered(root, 300))
    order = {"file_root": source.path, "random_shuffle": True, "placement": "native"}
    pipe = built(lambda: readers.file(**order), 10)
    found = [number_in(np.array(x)) for x in pipe.run()[0]]
    assert [int(name[4:10]) for name in ssdcache.dali.batch_names(pipe)] == found
    wait_until(lambda: ssdcache.dali.reader(pipe).data.cache.stats()["fetches"] == 300)
    steps(pipe, 60)
    assert source.counters()["opens"] == 300


def test_what_native_order_cannot_do_is_refused(cases):
    def pipe(saved=None, **more):
        def graph():
            return [define(readers, "numpy", cases, 9, "x", parallel=False, **more)]

        return built(graph, enable_checkpointing=True, checkpoint=saved)

    with pytest.raises(ValueError, match="Resume from a checkpoint"):
        pipe(placement="native", start_epoch=1)
    with pytest.raises(ValueError, match="'none', 'native'"):
        pipe(placement="dali")
    for before, after in itertools.permutations([None, "native"]):
        with pytest.raises(ValueError, match=r"Cannot resume: .*native"):
            pipe(pipe(placement=before).checkpoint(), placement=after).build()


def test_a_checkpoint_of_our_own_order_beside_a_native_reader_resumes_in_step(cases, warned):
    def pipe(saved=None, **more):
        def graph():
            order = {"random_shuffle": True, "seed": 1}
            ours = define(readers, "numpy", cases, 18, "x", **order, **more)
            return ours, define(fn.readers, "numpy", cases, 18, "y", **order)

        return built(graph, enable_checkpointing=True, checkpoint=saved)

    apart = pipe(placement="fixed")  # as a released version ran, even without the argument
    assert any(x != y for x, y in steps(apart, 7))
    assert ["leave those arguments out" in line for line in warned()] == [True]
    assert all(x == y for x, y in steps(pipe(apart.checkpoint()), 9))


def names_given(reader, settings=None, **arguments):
    def graph():
        node = reader(**arguments)
        data = node[0] if isinstance(node, list | tuple) else node
        return data, fn.get_property(data, key="source_info")

    data, texts = built(graph, 6, **settings or {}).run()
    return [(x.source_info(), np.array(text).tobytes()) for x, text in zip(data, texts)]


@pytest.mark.parametrize("kind", ["file", "numpy"])
def test_source_info_is_the_native_text(root, kind, monkeypatch):
    names = ["a/1.npy", "b/é 2.npy", f"b/{'long' * 60}.npy", "top.npy"]
    write(root, dict.fromkeys(names, b""))
    for name in names:
        np.save(root / name, np.zeros(3))
    monkeypatch.chdir(root)
    spellings = [
        names,
        [f"{root}/{name}" for name in names],
        [f"./{name}" for name in names],
        [names[0], f"{root}/{names[1]}", "a/../top.npy", "a//1.npy"],
    ]
    ways = [{"file_root": str(root)} | ({"file_filters": "*.npy"} if kind == "file" else {})]
    for number, spelt in enumerate(spellings):
        lines = "".join(f"{name}{' 1' * (kind == 'file')}\n" for name in spelt)
        (root / f"{number}.txt").write_text(lines)
        ways += [{"files": spelt}, {"file_list": f"{root}/{number}.txt"}]
    ways.append({"file_root": str(root), "files": names})
    if kind == "numpy":
        ways.append({"files": names, "roi_start": [1]})
    for number, way in enumerate(ways):
        expected = names_given(getattr(fn.readers, kind), **way)
        assert all(text for _, text in expected)
        assert names_given(getattr(readers, kind), parallel=number % 2, **way) == expected


def test_source_info_outlasts_decoding(root):
    def decoded(reader):
        return lambda: fn.decoders.image(reader(file_root=os.fspath(root))[0])

    images(root, 6)
    assert names_given(decoded(readers.file)) == names_given(decoded(fn.readers.file))


def test_source_info_is_refused_where_it_cannot_be_set(root, monkeypatch):
    monkeypatch.setattr("ssdcache.dali._tensors._setter", lambda: None)
    with pytest.raises(RuntimeError, match="batch_names"):
        names_given(readers.file, file_root=numbered(root, 6))
    assert steps(built(lambda: readers.file(file_root=root)), 1)[0][1] == [0, 0, 1, 2]
