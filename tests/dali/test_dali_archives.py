"""The webdataset drop-in beside the native reader, and archives beside the same tree unpacked."""

import random
import tarfile

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn, ops, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

import ssdcache
from ssdcache.dali import readers
from tests.support.archives import pack, shard_members, shards, tar_bytes, wds2idx
from tests.support.files import contents_of, number_in, numbered, shared, write
from tests.support.pipelines import built, examples, jobs, listed, samples

ORDERS = [
    {},
    {"placement": "none"},
    {"random_shuffle": True},
    {"shuffle_after_epoch": True},
    {"shuffle_after_epoch": True, "placement": "none"},
]


@pytest.fixture
def uneven(root):
    """Shards of different lengths, whose samples lack or double some members."""
    pick, paths, number = random.Random(0), [], 0
    for shard, count in enumerate([9, 1, 14, 2, 7]):
        members = [("folder", None)]
        for _ in range(count):
            some = pick.sample(["jpg", "JPG", "png", "seg.png", "cls"], pick.randint(2, 5))
            for extension in ["txt"] if shard == 1 else some:
                data = pick.randbytes(8 * pick.randint(0, 90))
                members.append((f"{'./' * (shard == 2)}v1.0/{number}.{extension}", data))
            number += 1
        paths.append(str(write(root, {f"{shard}.tar": tar_bytes(members)}) / f"{shard}.tar"))
    return paths


@st.composite
def choices(draw):
    names = ["jpg", "jpg;png", "cls", "seg.png;JPG", "png"]
    ext = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))
    kinds = [types.UINT8, types.INT16, types.FLOAT, types.UINT64]
    dtypes = [draw(st.sampled_from(kinds)) for _ in ext]
    chosen = {"ext": ext, "case_sensitive_extensions": draw(st.booleans())}
    chosen |= {"missing_component_behavior": draw(st.sampled_from(["", "empty", "Skip"]))}
    return chosen | draw(st.sampled_from([{}, {"dtypes": dtypes}]))


def test_native_placement_gives_the_native_batches(uneven):
    cache, indexes = ssdcache.Cache(), [str(wds2idx(path, f"{path}.list")) for path in uneven]

    @examples(70)
    @given(jobs(), choices(), st.booleans(), st.booleans(), st.integers(0, 5))
    def check(job, chosen, is_indexed, both_shuffles, stop):
        _, batch, _, order = job
        chosen |= {"paths": uneven, "index_paths": indexes if is_indexed else None}
        order |= {"random_shuffle": True} if both_shuffles else {}

        def history(reader, **more):
            def graph():
                before, outputs = fn.random.uniform(), reader(name="R", **chosen, **order, **more)
                return *listed(outputs), *(
                    fn.reshape(x, shape=[1]) for x in (before, fn.random.normal())
                )

            first = built(graph, batch, seed=3, enable_checkpointing=bool(stop))
            found = [first.reader_meta("R"), samples(first, stop or 20)]
            if stop:
                saved = {"enable_checkpointing": True, "checkpoint": first.checkpoint()}
                found.append(samples(built(graph, batch, seed=3, **saved), 15))
            return found

        try:
            expected = history(fn.readers.webdataset)
        except RuntimeError as error:
            assume("number of input samples" not in str(error))
            raise
        ours = {"cache": cache, "placement": "native", "parallel": stop == 1}
        assert history(readers.webdataset, **ours) == expected

    check()


@pytest.mark.parametrize("order", [*ORDERS, {"shuffle_after_epoch": True, "random_shuffle": True}])
def test_our_orders_give_each_sample_once_and_fetch_only_its_outputs(root, mount, order):
    members = {
        f"{i}.{kind}": contents_of(i, 200_000 if kind == "mp4" else 700)
        for i in range(60)
        for kind in ("jpg", "mp4", "cls")
    }
    pairs = list(members.items())
    write(root, {f"{i}.tar": tar_bytes(pairs[60 * i : 60 * i + 60]) for i in range(3)})
    indexes = [wds2idx(root / f"{i}.tar") for i in range(3)]
    source, cache = mount(root), ssdcache.Cache()

    def loader(shard):
        place = {"shard_id": shard, "num_shards": 2, "name": "R", "cache": cache, **order}
        chosen = {"paths": f"{source.path}/{{0..2}}.tar", "index_paths": indexes}
        pipe = built(lambda: readers.webdataset(ext=["cls", "jpg"], **chosen, **place), seed=shard)
        policy = {"reader_name": "R", "last_batch_policy": LastBatchPolicy.PARTIAL}
        return DALIGenericIterator(pipe, ["cls", "jpg"], **policy)

    loaders, epochs = [loader(0), loader(1)], []
    for _ in range(2):
        batches = [one for each in loaders for (one,) in each]
        assert len(batches) == 16 and all(one["cls"].equal(one["jpg"]) for one in batches)
        epochs.append([number_in(row.numpy()) for one in batches for row in one["jpg"]])
        assert sorted(epochs[-1]) == list(range(60))
    assert (epochs[0] != epochs[1]) == any("shuffle" in name for name in order)
    assert source.counters()["bytes"] < 60 * 200_000 / 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_class_in_workers_with_long_names_and_a_relative_path(root, monkeypatch, method):
    names = [f"{'long' * 40 * (i % 2)}é {i}.{kind}" for i in range(8) for kind in ("a", "b")]
    write(root, {"s.tar": tar_bytes({name: name.encode() for name in names})})
    monkeypatch.chdir(root)

    def history(kind, **more):
        reader = kind(paths="./s.tar", ext=["b", "c", "a"], **more)
        return samples(built(reader, py_start_method=method), 8)

    assert history(readers.Webdataset, parallel=True) == history(ops.readers.Webdataset)


def test_an_unchanged_script_gets_the_drop_in(uneven, root, monkeypatch):
    def pipe():
        chosen = {"paths": uneven, "ext": ["jpg", "cls"], "shuffle_after_epoch": True}
        return built(lambda: fn.readers.webdataset(**chosen))

    expected = samples(pipe(), 20)
    monkeypatch.setattr("tempfile.tempdir", str(root))
    with ssdcache.enable(root):
        assert samples(swapped := pipe(), 20) == expected
        assert ssdcache.dali.reader(swapped).data.cache.stats()["hits"]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_a_later_job_finds_what_a_dataset_has_cached_unless_its_shard_is_new(root, mount, form):
    def read(reader):
        chosen = {"paths": sorted(map(str, source.path.glob("*.tar"))), "ext": ["jpg", "cls"]}
        return samples(built(lambda: reader(**chosen)), 5)

    first, _ = shards(root, 2, 10, form=form)
    source = mount(root)
    with ssdcache.Cache() as cache:
        data = ssdcache.WebDataset(source.path, cache=cache)
        assert len(data.__getitems__(range(20))) == 20
    source.counters()
    found = read(readers.webdataset)
    assert source.counters()["bytes"] == 0
    assert found == read(fn.readers.webdataset)

    first.write_bytes(tar_bytes(shard_members(range(100, 110)), form))  # at the same offsets
    source.forget_attributes()
    assert found != read(readers.webdataset) == read(fn.readers.webdataset)


def test_a_real_shard():
    def history(reader, **more):
        chosen = {"paths": str(shared("shards/webdataset-sample.tar")), "ext": ["png", "cls"]}
        return samples(built(lambda: reader(random_shuffle=True, seed=2, **chosen, **more)), 50)

    found = history(readers.webdataset, placement="native")
    assert found == history(fn.readers.webdataset) and all(x[2] and y[2] for x, y in found)


def test_mistakes_are_named(root):
    (path,) = shards(root, 1, 4, size=1001)
    mistakes = [
        ({"missing_component_behavior": "error", "ext": ["jpg", "png"]}, "'0000000' in .* lacks"),
        ({"missing_component_behavior": "skip", "ext": "png"}, "No sample was found"),
        ({"missing_component_behavior": "drop"}, "use one of 'empty'"),
        ({"dtypes": types.INT32}, r"train-0000\.tar has 1001 bytes .* int32"),
        ({"dtypes": [types.UINT8] * 2}, "1 extensions but 2 dtypes"),
        ({"dtypes": types.BOOL}, "use DALI's types UINT8"),
        ({"ext": []}, "at least one extension"),
        ({"index_paths": [wds2idx(path)] * 2}, "1 shards but 2 index"),
        ({"paths": root / "lost.tar"}, r"lost\.tar"),
        ({"shuffle_after_epoch": True, "stick_to_shard": True}, "cannot go with"),
    ]
    for arguments, message in mistakes:
        with pytest.raises((OSError, ValueError), match=message), Pipeline(1, 1, None):
            readers.webdataset(**{"paths": path, "ext": "jpg"} | arguments)


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize("kind", ["file", "numpy"])
def test_an_archive_reads_as_the_same_tree_unpacked(root, tmp_path, kind, suffix):
    numbered(root / "train", 23)
    for number, path in enumerate(sorted(root.rglob("*.jpg"))):
        np.save(path.with_suffix(".npy"), np.arange(6 * number, dtype=np.int16).reshape(2, -1))
    np.save(root / "train/top.npy", np.ones((3, 2), np.int16).T)
    archive, cache = pack(root, tmp_path / f"all.{suffix}"), ssdcache.Cache()

    def history(module, top, **order):
        order |= {"file_root": f"{top}/train", "shard_id": 1, "num_shards": 2, "seed": 1}
        return samples(built(lambda: listed(getattr(module, kind)(**order))), 10)

    for number, order in enumerate(ORDERS):
        found = history(readers, archive, cache=cache, parallel=number == 3, **order)
        assert found == history(readers, root, cache=cache, **order)
        if "placement" not in order:
            found = history(readers, archive, cache=cache, placement="native", **order)
            assert found == history(fn.readers, root, **order)
