"""Unchanged DALI scripts get the drop-ins, and the batches that they had."""

import json
import tarfile

import numpy as np
import pytest
from nvidia.dali import Pipeline, __version__, backend, fn, ops, pipeline_def

import ssdcache
from tests.support.files import images, write
from tests.support.processes import CLI, result, run, start

SCRIPT = """
    import hashlib, json, sys
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIClassificationIterator

    @pipeline_def(batch_size=4, num_threads=2, device_id=None, seed=5)
    def graph():
        jpegs, labels = fn.readers.file(
            file_root=sys.argv[1], random_shuffle=True, pad_last_batch=True, name="Reader"
        )
        crops = fn.resize(fn.decoders.image_random_crop(jpegs), size=(8, 8))
        return fn.flip(crops, horizontal=fn.random.coin_flip()), labels

    loader, digest = DALIClassificationIterator(graph(), reader_name="Reader"), hashlib.sha256()
    for _ in range(2):
        for (batch,) in loader:
            digest.update(batch["data"].numpy().tobytes() + batch["label"].numpy().tobytes())
    print(json.dumps(digest.hexdigest()))
"""

SETTINGS = {"batch_size": 4, "num_threads": 1, "device_id": None, "seed": 3}


def batches(pipe, steps=12):
    return [[np.array(x).tobytes() for out in pipe.run() for x in out] for _ in range(steps)]


def lines(capsys):
    return capsys.readouterr().err.splitlines()


def test_a_script_has_the_same_batches_and_reads_each_file_once(root, mount):
    source = mount(images(root, 42))
    ours = start(SCRIPT, source.path, before=[*CLI, "run", "--root", source.path, "--"])
    assert result(ours) == run(SCRIPT, root)
    counts = source.counters()
    assert counts["opens"] == 42
    assert counts["bytes"] == sum(path.stat().st_size for path in root.glob("*/*"))


def by_function(root):
    return *fn.readers.file(file_root=f"{root}/images", shuffle_after_epoch=True), noise()


def by_class(root):
    reader = ops.readers.File(file_root=f"{root}/images", shard_id=1, num_shards=3)
    return *reader(name="Reader"), noise()


def by_older_names(root):
    jpegs, _ = ops.FileReader(file_root=f"{root}/images", random_shuffle=True)()
    return jpegs, *fn.file_reader(file_root=f"{root}/images", random_shuffle=True), noise()


def by_list_elsewhere(root):
    names = [f"{path} 7\n" for path in sorted(root.glob("images/*/*"))]
    (listed := root.parent / "list.txt").write_text("".join(names))
    return fn.readers.file(file_list=str(listed), random_shuffle=True)


def paired_arrays(root):
    names = sorted(map(str, root.glob("arrays/*")))
    return [fn.readers.numpy(files=x, random_shuffle=True, seed=1) for x in (names, names[::-1])]


def with_a_branch(root):
    jpegs, labels = fn.readers.file(file_root=f"{root}/images", random_shuffle=True)
    if fn.random.coin_flip():
        labels = labels + 10
    return jpegs, labels


def coco(root):
    names = sorted(str(path.relative_to(root)) for path in root.glob("images/*/*"))
    listed = [
        {"id": i, "file_name": name, "width": 24, "height": 24} for i, name in enumerate(names)
    ]
    boxes = [{"image_id": i, "category_id": 1, "bbox": [0, 0, 1, i + 1]} for i in range(len(names))]
    text = json.dumps({"images": listed, "annotations": boxes, "categories": [{"id": 1}]})
    (file := root.parent / "coco.json").write_text(text)
    options = {"ratio": True, "image_ids": True, "shuffle_after_epoch": True}
    return *fn.readers.coco(file_root=str(root), annotations_file=str(file), **options), noise()


def webdataset(root):
    if not (path := root / "shard.tar").exists():
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
            for image in sorted(root.glob("images/*/*")):
                archive.add(image, image.name)
    return fn.readers.webdataset(paths=[str(path)], ext=["jpg"], random_shuffle=True), noise()


def noise():
    return fn.random.uniform()


def pipeline(graph, root, **options):
    def outputs():
        return tuple(graph(root))

    branches = graph is with_a_branch
    return pipeline_def(outputs, enable_conditionals=branches, **SETTINGS, **options)()


@pytest.fixture
def data(root):
    images(root / "images", 22)
    (root / "arrays").mkdir()
    for number in range(22):
        np.save(root / f"arrays/{number}.npy", np.arange(number + 1))
    return root


GRAPHS = (by_function, by_class, by_older_names, by_list_elsewhere, paired_arrays, with_a_branch)


@pytest.mark.filterwarnings("ignore:The external source node")
@pytest.mark.parametrize("graph", [*GRAPHS, coco, webdataset])
def test_each_spelling_is_swapped_and_can_still_be_serialized(data, graph, capsys):
    expected = batches(pipeline(graph, data))
    with ssdcache.Cache() as cache, ssdcache.enable(data, cache=cache):
        pipe = pipeline(graph, data)
        assert batches(pipe) == expected
        assert cache.stats()["hits"] + cache.stats()["misses"] >= 48 and not lines(capsys)
        for one in (pipe, pipeline(graph, data)):
            assert batches(Pipeline.deserialize(one.serialize())) == expected
        assert lines(capsys) == [
            "ssdcache: A serialized DALI pipeline stays native, without prefetching."
        ]


def test_a_reader_without_a_drop_in_stays_native_and_in_step(root, capsys):
    def graph(root):
        frames = fn.readers.sequence(file_root=str(root), sequence_length=1, random_shuffle=True)
        return frames, *fn.readers.file(file_root=str(root), random_shuffle=True)

    expected = batches(pipeline(graph, images(root, 10)))
    with ssdcache.enable(root):
        assert batches(pipeline(graph, root)) == batches(pipeline(graph, root)) == expected
        assert lines(capsys) == [
            "ssdcache: DALI's Sequence reader stays native, without prefetching, "
            "since it has no drop-in."
        ]


@pytest.mark.parametrize("lacking", ["_checkpoint", "_graph_out", "HasRandomSeedArg"])
def test_a_dali_with_other_internals_stays_native(data, monkeypatch, capsys, lacking):
    def older():
        """While the graph is defined, it lacks something, as DALI 1.28 lacks checkpoints."""
        with (pipe := Pipeline(**SETTINGS)), monkeypatch.context() as patch:
            patch.delattr(pipe if hasattr(pipe, lacking) else backend.OpSchema, lacking)
            outputs = by_function(data)
        pipe.set_outputs(*outputs)
        return pipe

    expected = batches(older())
    with ssdcache.enable(data):
        assert type(pipe := older()) is Pipeline and batches(pipe) == expected
        assert lines(capsys) == [
            "ssdcache: DALI's File reader stays native, without prefetching, "
            "since the internals of DALI "
            f"{__version__} differ from those of 1.53 and 2.4."
        ]


def test_files_elsewhere_and_errors_are_left_to_dali(data, tmp_path, capsys):
    def outcome():
        with pytest.raises(RuntimeError) as error:
            batches(pipeline(lambda root: fn.readers.file(file_root=f"{root}/absent"), data))
        return str(error.value).splitlines()[-1]

    expected = outcome()
    with ssdcache.enable(data):
        assert outcome() == expected
    with ssdcache.Cache() as cache, ssdcache.enable(write(tmp_path / "b", {"c": b""}), cache=cache):
        assert type(pipe := pipeline(by_function, data)) is Pipeline and batches(pipe)
        assert not cache.stats()["misses"]


def test_checkpoints_from_with_and_without_it_resume(data, capsys):
    def resumed(saved):
        return pipeline(by_function, data, enable_checkpointing=True, checkpoint=saved)

    def saved_and_rest():
        batches(pipe := resumed(None), 7)
        return pipe.checkpoint(), batches(pipe)

    plain, expected = saved_and_rest()
    with ssdcache.enable(data):
        ours, rest = saved_and_rest()
        assert rest == batches(resumed(ours)) == expected and not lines(capsys)
        assert batches(resumed(plain)) == expected
        assert "checkpoint that was saved without ssdcache" in lines(capsys)[0]


def test_nearby_gives_the_drop_ins_own_order(data):
    def shard(reader, number):
        options = {"shuffle_after_epoch": True, "shard_id": number, "num_shards": 2}
        return batches(pipeline(lambda root: reader(file_root=root, **options), f"{data}/images"))

    ours = [shard(ssdcache.dali.readers.file, number) for number in range(2)]
    assert ours[0] != shard(fn.readers.file, 0)
    with ssdcache.enable(data, placement="nearby"):
        assert [shard(fn.readers.file, number) for number in range(2)] == ours


def test_a_worker_leaves_the_trainers_dropped_pipelines_alone(root):
    code = """
        import gc, os, sys, ssdcache.dali.readers
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=2, num_threads=2, device_id=None)
        def graph():
            return tuple(fn.readers.file(file_root=sys.argv[1]))

        gc.disable()
        dropped = graph()
        dropped.run()
        dropped.cycle = dropped
        del dropped
        os.register_at_fork(after_in_child=gc.collect)
        with ssdcache.enable(sys.argv[1]):
            print(len(graph().run()[0]))
    """
    assert run(code, images(root, 4)) == 2
