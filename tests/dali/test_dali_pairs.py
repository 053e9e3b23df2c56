"""Readers of parallel lists, such as images and their masks, stay in step."""

import gc
import io

import numpy as np
import pytest
from nvidia.dali import fn, types
from PIL import Image

import ssdcache
from ssdcache.dali import readers
from tests.support.files import contents_of, number_in, shared, write
from tests.support.pipelines import SHUFFLES, built


@pytest.fixture
def folders(root):
    for kind in ("image", "mask"):
        write(root / kind, {f"a/{i:03}_{kind}.png": contents_of(i, 9) for i in range(24)})
    return root / "image", root / "mask"


def pipeline(*folders, settings=None, parallel=False, **order):
    def graph():
        return [readers.file(file_root=one, parallel=parallel, **order)[0] for one in folders]

    pipe = built(graph, **settings or {})
    pipe.build()
    return pipe


def numbers(pipe, steps):
    batches = [[[number_in(np.array(x)) for x in one] for one in pipe.run()] for _ in range(steps)]
    return [[number for batch in output for number in batch] for output in zip(*batches)]


@pytest.mark.parametrize("shuffle", SHUFFLES[1:], ids=str)
def test_a_pair_takes_the_order_that_its_first_reader_has_alone(folders, shuffle, warned):
    for shard in range(2):
        order = {"shard_id": shard, "num_shards": 2, "seed": 30, **shuffle}
        (alone,) = numbers(pipeline(folders[0], **order), 9)
        assert numbers(pipeline(*folders, **order), 9) == [alone, alone]
    assert not warned()


@pytest.mark.parametrize("shuffle", SHUFFLES[1:], ids=str)
@pytest.mark.parametrize("parallel", [False, True])
def test_two_pipelines_take_the_order_that_the_first_has_alone(folders, shuffle, parallel, warned):
    order = {"shard_id": 1, "num_shards": 2, "seed": 31, "parallel": parallel, **shuffle}
    alone = [numbers(pipeline(folder, **order), 9) for folder in folders]
    assert alone[0] != alone[1]
    first, second = (pipeline(folder, **order) for folder in folders)
    assert numbers(second, 9) == numbers(first, 9) == alone[0] and not warned()


def test_two_pipelines_of_an_unchanged_script_stay_in_step_with_nearby(folders, root):
    def unchanged(folder):
        order = {"shard_id": 0, "num_shards": 2, "random_shuffle": True}
        return built(lambda: [fn.readers.file(file_root=str(folder), **order)[0]], seed=34)

    with ssdcache.enable(root, placement="nearby"):
        first, second = map(unchanged, folders)
        assert numbers(first, 9) == numbers(second, 9) and ssdcache.dali.reader(second)


def test_a_dropped_pipeline_is_no_partner_even_before_it_is_collected(folders):
    order = {"random_shuffle": True, "seed": 33}
    alone = numbers(pipeline(folders[1], **order), 6)
    gc.collect()
    gc.disable()
    try:
        dropped = pipeline(folders[0], **order)
        dropped.cycle = dropped
        del dropped
        assert numbers(pipeline(folders[1], **order), 6) == alone
    finally:
        gc.enable()


def test_a_pipeline_that_is_natively_in_step_with_no_other_keeps_its_order(folders):
    def beside_a_native_reader():
        order = {"file_root": str(folders[0]), "random_shuffle": True, "seed": 0}
        return readers.file(**order)[0], fn.readers.file(**order)[0]

    alone = numbers(pipeline(folders[1], random_shuffle=True, seed=0), 6)
    (mixed := built(beside_a_native_reader)).build()
    others = [
        mixed,
        pipeline(folders[0], random_shuffle=True, seed=32),
        pipeline(folders[0], random_shuffle=True, seed=0, placement="native"),
        pipeline(folders[0], seed=0),
        pipeline(folders[0], random_shuffle=True),  # natively seeded by chance
        ssdcache.Schedule(ssdcache.Dataset(folders[0]), 4, placement="fixed"),
    ]
    assert numbers(pipeline(folders[1], random_shuffle=True, seed=0), 6) == alone and others


def test_a_checkpoint_resumes_with_the_partner_that_it_was_saved_with(folders, warned):
    def resumed(folder, saved=None):
        settings = {"enable_checkpointing": True, "checkpoint": saved}
        order = {"shard_id": 0, "num_shards": 2, "random_shuffle": True, "seed": 35}
        return pipeline(folder, settings=settings, **order)

    def saved_and_rest(pipe):
        numbers(pipe, 2)
        return pipe.checkpoint(), numbers(pipe, 6)

    lone, lone_rest = saved_and_rest(resumed(folders[1]))
    first = resumed(folders[0])
    (images, rest), (masks, _) = map(saved_and_rest, (first, resumed(folders[1])))
    del first
    with pytest.raises(ValueError, match="Cannot resume: the shuffle that it is in step with"):
        resumed(folders[1], masks)
    first = resumed(folders[0], images)
    assert numbers(first, 6) == numbers(resumed(folders[1], masks), 6) == rest and not warned()
    assert numbers(resumed(folders[1], lone), 6) == lone_rest != rest
    assert ["the order that it was saved with" in line for line in warned()] == [True]


@pytest.mark.parametrize("shuffle", SHUFFLES[1:], ids=str)
def test_photographs_and_masks_on_two_shards_behind_a_slow_mount(root, tmp_path, mount, shuffle):
    def mask_of(pixels):
        return (pixels[::4, ::4, 1:2] > 127).astype(np.uint8)

    originals = sorted(shared("flowers").glob("*/*.jpg"))
    oracle = built(
        lambda: [fn.decoders.image(fn.readers.file(files=list(map(str, originals)))[0])], 1
    )
    for path in originals:
        Image.fromarray(mask_of(np.array(oracle.run()[0][0]))[..., 0]).save(
            mask := io.BytesIO(), "PNG"
        )
        name = f"{path.parent.name}/{path.stem}"
        write(root, {f"images/{name}.jpg": path.read_bytes(), f"masks/{name}.png": mask.getvalue()})
    source, seen = mount(root, 2), []

    def graph(**order):
        jpegs, _ = readers.file(file_root=source.path / "images", **order)
        pngs, _ = readers.file(file_root=source.path / "masks", **order)
        return fn.decoders.image(jpegs), fn.decoders.image(pngs, output_type=types.GRAY)

    for shard in range(2):  # each on a node of its own
        cache = ssdcache.Cache(tmp_path / f"node{shard}")
        order = {"shard_id": shard, "num_shards": 2, "cache": cache, **shuffle}
        pipe = built(lambda order=order: graph(**order), 10, seed=shard)
        for _ in range(len(originals) // 20):
            for image, mask in zip(*pipe.run()):
                assert np.array_equal(mask_of(np.array(image)), np.array(mask))
                seen.append(image.source_info())
    assert sorted(seen) == sorted(f"{path.parent.name}/{path.name}" for path in originals)
    if "random_shuffle" in shuffle:  # no file went to both nodes
        assert source.counters()["opens"] == 2 * len(originals)
