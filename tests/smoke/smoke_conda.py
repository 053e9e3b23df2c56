"""The drop-ins beside the native readers, with only DALI installed. scripts/smoke-conda runs it."""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

SCRATCH = tempfile.TemporaryDirectory()  # before DALI is imported, which must not block the exit
ROOT = Path(SCRATCH.name, "data")
sys.path.append(str(Path(__file__).parents[2]))  # last, so that the installed ssdcache is used


def pipeline(reader, checkpoint=None, **order):
    from nvidia.dali import Pipeline, fn

    with (pipe := Pipeline(4, 1, None, seed=3, enable_checkpointing=True, checkpoint=checkpoint)):
        parallel = {"parallel": True} if "placement" in order else {}
        order |= {"random_shuffle": True, "shard_id": 1, "num_shards": 2}
        x, _ = reader(file_root=str(ROOT / "x"), seed=1, name="Reader", **order, **parallel)
        y, _ = reader(file_root=str(ROOT / "y"), seed=1, **order)
        z, _ = reader(file_root=str(ROOT / "y"), **order)
        pipe.set_outputs(x, y, z, fn.random.uniform())
    return pipe


def steps(pipe, count):
    return [
        [(one.as_array().tobytes(), one[0].source_info()) for one in pipe.run()]
        for _ in range(count)
    ]


def coco(reader, **order):
    from nvidia.dali import Pipeline

    images = [
        {"id": 50 - i, "file_name": f"a/{i:02}x.jpg", "width": 9, "height": 7} for i in range(30)
    ]
    shape = {"category_id": 4, "bbox": [1, 2, 3, 4], "iscrowd": 0}
    objects = [{"image_id": 50 - i, "segmentation": [[0, 0, i / 3, 2, 3, 6]]} for i in range(30)]
    annotations = {"images": images, "annotations": [shape | one for one in objects]}
    (ROOT / "x.json").write_text(json.dumps(annotations | {"categories": [{"id": 4}]}))
    order |= {"file_root": str(ROOT / "x"), "annotations_file": str(ROOT / "x.json")}
    with (pipe := Pipeline(4, 1, None)):
        outputs = {"ratio": True, "pixelwise_masks": True, "image_ids": True}
        pipe.set_outputs(*reader(shuffle_after_epoch=True, **outputs, **order))
    return steps(pipe, 20)


def webdataset(reader, others=(), **order):
    from nvidia.dali import Pipeline

    with tarfile.open(ROOT / "x.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(ROOT / "x", "x")
        for name in others:
            tar.add(ROOT / "x/a/00x.jpg", name)
    with (pipe := Pipeline(4, 1, None, seed=1)):
        pipe.set_outputs(reader(paths=str(ROOT / "x.tar"), ext="jpg", random_shuffle=True, **order))
    return steps(pipe, 30)


def main():
    from nvidia.dali import __version__, fn

    import ssdcache
    from tests.support.kept_outputs import check_kept_outputs

    os.environ["SSDCACHE_DIR"] = str(Path(SCRATCH.name, "cache"))
    for kind in "xy":
        (ROOT / kind / "a").mkdir(parents=True)
        for number in range(30):
            (ROOT / kind / f"a/{number:02}{kind}.jpg").write_bytes(bytes([number]) * 5000)
    assert ssdcache.Cache().read(ROOT / "x/a/07x.jpg") == bytes([7]) * 5000

    global kept  # a pipeline that is alive at exit
    for placement in (None, "native"):
        kept = pipeline(ssdcache.dali.readers.file, placement=placement)
        found, saved = steps(kept, 5), kept.checkpoint()
        rest = steps(pipeline(ssdcache.dali.readers.file, saved, placement=placement), 40)
        assert rest == steps(kept, 40)
        assert all(x[0] == y[0] for x, y, *_ in found + rest)
    native = pipeline(fn.readers.file)
    assert found + rest == steps(native, 45)
    assert kept.reader_meta("Reader") == native.reader_meta("Reader")
    assert coco(ssdcache.dali.readers.coco, placement="native") == coco(fn.readers.coco)
    ours = webdataset(ssdcache.dali.readers.webdataset, placement="native")
    assert ours == webdataset(fn.readers.webdataset)
    expected = webdataset(fn.readers.webdataset, ["x/.jpg"])  # hidden, but a sample for DALI
    with ssdcache.enable(ROOT):
        assert webdataset(fn.readers.webdataset, ["x/.jpg"]) == expected != ours
    check_kept_outputs(ROOT / "kept")  # this DALI hands on the very memory that it is fed
    print(f"The drop-ins work on DALI {__version__}.")


if __name__ == "__main__":
    main()
