"""The COCO drop-in, with the native reader as the oracle."""

import json
import random
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn, ops
from pycocotools import mask

import ssdcache
from ssdcache.dali import readers
from tests.support.archives import pack
from tests.support.files import contents_of, number_in, write
from tests.support.pipelines import built, examples, jobs

COUNT = 40


def annotations(count=COUNT, seed=0):
    """Ids have gaps and no order. Some images have no object, and some boxes are tiny."""
    pick, images, objects = random.Random(seed), [], []
    for number in pick.sample(range(count), count):
        size = {"height": pick.randint(8, 20), "width": pick.randint(8, 20)}
        images.append({"id": 7 * number + 3, "file_name": name_of(number), **size})
        for _ in range(pick.randint(1, 4) * (number % 5 != 4)):
            crowd, sides = pick.random() < 0.3, list(size.values())
            points = [
                [pick.randrange(80) / 10 for _ in range(2 * pick.randint(3, 5))] for _ in "ab"
            ]
            pixels = np.random.default_rng(number).integers(0, 2, sides, np.uint8)
            packed = mask.encode(np.asfortranarray(pixels))["counts"].decode()
            runs = {"size": sides, "counts": pick.choice([packed, [5, 9, pixels.size - 14]])}
            box = [pick.uniform(0, 4), 1, pick.choice([0.01, 2, 3.5, 4]), pick.uniform(1, 4)]
            objects.append(
                {"id": len(objects), "image_id": images[-1]["id"], "iscrowd": int(crowd)}
                | {"category_id": pick.choice([9, 2, 30]), "bbox": box}
                | {"segmentation": runs if crowd else points[: pick.randint(1, 2)]}
            )
    pick.shuffle(objects)
    return {"images": images, "annotations": objects, "categories": [{"id": i} for i in (9, 2, 30)]}


def name_of(number):
    return f"part{number % 2}/é{number}.jpg"


@pytest.fixture
def coco(root):
    files = {name_of(number): contents_of(number, 100 + number) for number in range(COUNT)}
    write(root, files | {"all.json": json.dumps(annotations()).encode()})
    return {"file_root": str(root), "annotations_file": str(root / "all.json")}


def samples(pipe, steps):
    """Return each sample's outputs. DALI leaves the mask of an image without objects unset."""
    found = []
    for outputs in (pipe.run() for _ in range(steps)):
        for sample in zip(*outputs):
            is_empty = not sample[2].shape()[0]
            found.append(
                [
                    (x.dtype, x.shape(), x.layout(), x.source_info())
                    + (() if is_empty and x.layout() else (np.array(x).tobytes(),))
                    for x in sample
                ]
            )
    return found


@st.composite
def choices(draw):
    switches = ["ltrb", "ratio", "skip_empty", "avoid_class_remapping", "image_ids"]
    chosen = dict.fromkeys(draw(st.sets(st.sampled_from(switches))), True)
    chosen |= draw(st.sampled_from([{}, {"polygon_masks": True}, {"pixelwise_masks": True}]))
    chosen |= draw(st.sampled_from([{}, {"size_threshold": 2.5}, {"include_iscrowd": False}]))
    some = list(map(name_of, (5, 4, 0, 5, 11, 12, 13, 1, 2, 3, 99)))
    return chosen | draw(st.sampled_from([{}, {}, {"images": some}]))


def test_native_placement_gives_the_native_batches(coco):
    cache = ssdcache.Cache()

    @examples(30)
    @given(jobs(), choices(), st.integers(0, 4))
    def check(job, chosen, stop):
        _, batch, _, order = job

        def history(reader, **more):
            def graph():
                before = fn.random.uniform()
                return (
                    *reader(name="R", **coco, **chosen, **order, **more),
                    before,
                    fn.random.normal(),
                )

            first = built(graph, batch, seed=3, enable_checkpointing=True)
            found = samples(first, stop)
            second = built(
                graph, batch, seed=3, enable_checkpointing=True, checkpoint=first.checkpoint()
            )
            return found, second.reader_meta("R"), samples(second, 8)

        ours = {"cache": cache, "placement": "native", "parallel": stop == 0}
        assert history(readers.coco, **ours) == history(fn.readers.coco)

    check()


@pytest.mark.parametrize(
    ("order", "masks"),
    [
        ({}, "polygon_masks"),
        ({"placement": "none"}, "pixelwise_masks"),
        ({"random_shuffle": True}, "polygon_masks"),
        ({"shuffle_after_epoch": True}, "pixelwise_masks"),
        ({"shuffle_after_epoch": True, "placement": "none"}, "polygon_masks"),
    ],
)
def test_each_image_keeps_its_annotations_in_our_orders(coco, mount, order, masks):
    chosen = {masks: True, "image_ids": True, "ltrb": True}
    expected = samples(built(lambda: fn.readers.coco(**coco, **chosen)), COUNT // 4)
    source, cache = mount(coco["file_root"]), ssdcache.Cache()
    chosen |= {"file_root": source.path, "annotations_file": source.path / "all.json"}
    pipes = [
        built(lambda i=i: readers.coco(shard_id=i, num_shards=2, cache=cache, **chosen, **order))
        for i in (0, 1)
    ]
    for _ in range(2):
        found = [sample for pipe in pipes for sample in samples(pipe, COUNT // 8)]
        assert sorted(found, key=lambda sample: number_in(sample[0][-1])) == expected
    assert source.counters()["opens"] == COUNT + 1


@pytest.mark.parametrize("masks", ["polygon_masks", "pixelwise_masks"])
def test_preprocessed_annotations_are_the_native_files_and_can_be_read(coco, tmp_path, masks):
    chosen, saved = {masks: True, "image_ids": True}, []
    for reader in (fn.readers.coco, readers.coco):
        (folder := tmp_path / str(len(saved))).mkdir()
        more = {"save_preprocessed_annotations": True}
        more |= {"save_preprocessed_annotations_dir": str(folder), "skip_empty": True}
        expected = samples(built(lambda r=reader, m=more: r(**coco, **chosen, **m)), 8)
        saved.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert saved[0] == saved[1]
    chosen |= {"file_root": coco["file_root"], "preprocessed_annotations": str(folder)}
    for reader in (fn.readers.coco, readers.coco):
        assert samples(built(lambda r=reader: r(**chosen)), 8) == expected
    (folder / "original_ids.dat").unlink()
    with pytest.raises(ValueError, match="0 original_ids"):
        built(lambda: readers.coco(**chosen))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_class_with_old_arguments(coco):
    def history(kind):
        reader = kind(**coco, masks=True, save_img_ids=True)
        return samples(built(lambda: reader(name="Reader")), 10)

    assert history(readers.COCO) == history(ops.readers.COCO)


def test_unused_outputs_draw_no_warning(coco):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The external source")
        (ids,) = built(lambda: readers.coco(**coco, image_ids=True)[-1:]).run()
    assert ids.as_array().tolist() == [[3], [10], [17], [24]]


def test_annotations_as_people_save_them(coco, root):
    expected = samples(built(lambda: fn.readers.coco(**coco)), 10)
    text = json.dumps(annotations(), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (root / "all.json").write_text(text, "utf-8-sig")
    assert samples(built(lambda: readers.coco(**coco)), 10) == expected
    bare = {"images": [{"id": 1, "file_name": "./a b.jpg", "width": 2, "height": 3}]}
    write(root, {"a b.jpg": b"x", "all.json": json.dumps(bare).encode()})
    for masks in ({"polygon_masks": True}, {"pixelwise_masks": True}):
        ours, native = (
            built(lambda r=r, m=masks: r.coco(**coco, **m)) for r in (readers, fn.readers)
        )
        assert samples(ours, 1) == samples(native, 1)


def test_mistakes_are_named(coco, root):
    write(root, {"cut.json": (root / "all.json").read_bytes()[:500], "none.json": b"{}"})
    mistakes = [
        ({"annotations_file": root / "lost.json"}, r"lost\.json"),
        ({"annotations_file": root / "cut.json"}, r"DALI cannot use .*cut\.json"),
        ({"annotations_file": root / "none.json"}, r"(?s)none\.json.*No files found"),
        ({"annotations_file": None}, "either annotations_file or"),
        ({"annotations_file": None, "preprocessed_annotations": root}, r"filenames\.dat"),
        ({"file_root": None}, "Give file_root"),
        ({"polygon_masks": True, "pixelwise_masks": True}, "mutually exclusive"),
        ({"save_preprocessed_annotations": True}, "needs save_preprocessed_annotations_dir"),
    ]
    for arguments, message in mistakes:
        with pytest.raises((OSError, ValueError), match=message), Pipeline(1, 1, None):
            readers.coco(**coco | arguments)


def test_an_unchanged_script_gets_the_drop_in(coco, root, monkeypatch):
    def pipe():
        return built(
            lambda: fn.readers.coco(**coco, pixelwise_masks=True, shuffle_after_epoch=True)
        )

    expected = samples(pipe(), 20)
    monkeypatch.setattr("tempfile.tempdir", str(root))
    with ssdcache.enable(root):
        assert samples(swapped := pipe(), 20) == expected
        assert ssdcache.dali.reader(swapped).data.cache.stats()["hits"]


def test_images_and_annotations_inside_a_zip(coco, root, tmp_path):
    archive = pack(root, tmp_path / "coco.zip")
    inside = {"file_root": archive, "annotations_file": archive / "all.json"}
    expected = samples(built(lambda: fn.readers.coco(**coco)), 10)
    assert samples(built(lambda: readers.coco(**inside)), 10) == expected
