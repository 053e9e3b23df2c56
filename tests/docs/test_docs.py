"""The code in the README and the docs runs."""

import json
import re

import numpy as np
import PIL.Image
import pytest
from nvidia.dali import Pipeline, fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIClassificationIterator

import ssdcache
from tests.support.archives import shards, tar_bytes, zip_bytes
from tests.support.files import images, write
from tests.support.pages import PAGES, blocks


def test_the_one_line_change(root):
    def labels(sign):
        @pipeline_def(batch_size=8, num_threads=1, device_id=None)
        def graph():
            names = {"fn": fn, "ssdcache": ssdcache, "root": str(root)}
            exec(next(line[1:] for line in diff.splitlines() if line[0] == sign), names)
            return names["labels"]

        return sorted(graph().run()[0].as_array().ravel())

    (diff,) = blocks("README.md", "diff")
    images(root, 8)
    assert labels("+") == labels("-") == [0] * 4 + [1] * 4


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_classes_for_pytorch(root):
    names = {"root": images(root, 8), "transform": np.array, "ssdcache": ssdcache}
    exec(*blocks("docs/migrating.md#PyTorch", "python"), names)
    assert [tuple(batch.shape) for batch, _ in names["loader"]] == [(8, 24, 24, 3)]


def test_the_recipe_for_a_corrupt_file(root, capsys):
    @pipeline_def(batch_size=4, num_threads=1, device_id=None)
    def graph():
        jpegs, labels = ssdcache.dali.readers.file(file_root=root, name="Reader")
        return fn.decoders.image(jpegs), labels

    write(images(root, 40), {"c1/0021.jpg": b"junk"})
    loader = DALIClassificationIterator(pipe := graph(), reader_name="Reader")
    names = {"loader": loader, "pipe": pipe, "root": root, "ssdcache": ssdcache, "PIL": PIL}
    exec(*blocks("docs/diagnosing.md#Which file is corrupt.", "python"), names)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["c1/0021.jpg"]


def test_the_coco_and_webdataset_drop_ins(root):
    (both,) = blocks("docs/migrating.md#DALI", "python")
    image = {"id": 1, "file_name": "1.jpg", "width": 2, "height": 2}
    write(root, {"instances_train2017.json": json.dumps({"images": [image]}).encode()})
    write(root, {"train2017.zip": zip_bytes({"train2017/1.jpg": b"image"})})
    shards(root, 4, 1)
    with (pipe := Pipeline(4, 1, None)):
        exec(both, names := {"root": root, "ssdcache": ssdcache})
        pipe.set_outputs(names["images"], names["classes"])
    found, classes = (sorted(one.as_array().tobytes()) for one in pipe.run())
    assert found == sorted(b"image" * 4) and classes == sorted(b"0123")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        x.partition("#") for x in re.findall(r"\]\((.*?)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_examples_for_archives(root):
    shards(root, 4, 2)
    write(root, {"train.tar": tar_bytes({"a/1": b"1"})})
    write(root, {"coco.zip": zip_bytes({"val2017/9.jpg": b"9"})})
    names = {"root": root, "ssdcache": ssdcache}
    for block in blocks("docs/sources.md#Archives", "python"):
        exec(block, names)
    assert (names["train"].classes, names["val"].name(0), names["jpeg"]) == (["a"], "9.jpg", b"9")
    assert list(names["sample"]) == ["__key__", "cls", "jpg"]
    assert [len(batch["jpg"]) for batch in names["loader"]] == [4, 4]
