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
from tests.test_dali_native import SHUFFLES, built


@pytest.fixture
def folders(root):
    for kind in ("image", "mask"):
        write(root / kind, {f"a/{i:03}_{kind}.png": contents_of(i, 9) for i in range(24)})
    return root / "image", root / "mask"


def pipeline(*folders, settings=None, **order):
    def graph():
        return [readers.file(file_root=folder, parallel=False, **order)[0] for folder in folders]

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


def test_two_pipelines_that_would_be_in_step_natively_are_warned_of(folders, warned):
    order = {"random_shuffle": True, "seed": 31}
    first, second = (pipeline(folder, **order) for folder in folders)
    assert numbers(first, 6) != numbers(second, 6)
    assert ['one pipeline, or give both placement="native"' in x for x in warned()] == [True]
    first, second = (pipeline(folder, placement="native", **order) for folder in folders)
    assert numbers(first, 6) == numbers(second, 6) and len(warned()) == 1


def test_a_dropped_pipeline_is_no_partner_even_before_it_is_collected(folders, warned):
    gc.disable()
    try:
        dropped = pipeline(folders[0], random_shuffle=True, seed=33)
        dropped.cycle = dropped
        del dropped
        assert numbers(pipeline(folders[1], random_shuffle=True, seed=33), 1) and not warned()
    finally:
        gc.enable()


def test_pipelines_that_are_not_a_pair_are_not_warned_of(folders, root, warned):
    smaller = write(root / "small", {f"a/{i}.png": b"x" for i in range(8)})
    train = pipeline(folders[0], random_shuffle=True, seed=32)
    others = [
        pipeline(smaller, random_shuffle=True, seed=32),
        pipeline(folders[0], random_shuffle=True, seed=32),
        pipeline(folders[1], seed=32),
        *(pipeline(folder, random_shuffle=True) for folder in folders),  # natively seeded by chance
    ]
    assert train and others and not warned()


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
