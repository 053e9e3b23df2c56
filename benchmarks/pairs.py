"""What it costs to read masks beside the images, and to follow DALI's own order."""

import io
import time

import numpy as np
from nvidia.dali import Pipeline, fn, types
from PIL import Image

import ssdcache
from benchmarks import loaders
from tests.support.slowfs import slow_mount

COUNT, BATCH, SHARDS = 4000, 50, 2


def _photographs_and_masks(bench):
    """Repeat the photographs of --photos, or else make noise of a photograph's size."""
    paths = sorted(bench.options.photos.glob("*/*.jpg"))[:100] if bench.options.photos else []
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    jpegs = [path.read_bytes() for path in paths] or [_encoded(Image.fromarray(noise), "JPEG")]
    grey = (Image.open(io.BytesIO(jpeg)).convert("L") for jpeg in jpegs)
    pngs = [_encoded(one.point(lambda level: 255 * (level > 127)), "PNG") for one in grey]
    return (
        bench.files(COUNT, "photos.", lambda number: jpegs[number % len(jpegs)]),
        bench.files(COUNT, "masks.", lambda number: pngs[number % len(pngs)], "png"),
    )


def _encoded(image, kind):
    image.save(buffer := io.BytesIO(), kind, icc_profile=None)
    return buffer.getvalue()


def _first_epoch(roots, decode, **order):
    """Time one shard's epoch from the definition of its pipeline."""
    began = time.perf_counter()
    order |= {"shuffle_after_epoch": True, "shard_id": 0, "num_shards": SHARDS}
    with (pipe := Pipeline(BATCH, 2, None)):
        outputs = []
        for root, kind in zip(roots, (types.RGB, types.GRAY)):
            data, _ = ssdcache.dali.readers.file(file_root=root, **order)
            outputs.append(fn.decoders.image(data, output_type=kind) if decode else data)
        pipe.set_outputs(*outputs)
    loaders.rate(pipe, COUNT // SHARDS)
    rate = COUNT // SHARDS / (time.perf_counter() - began)
    return {"samples/s": rate, "files/s": rate * len(roots)}


def pairs(bench):
    local = _photographs_and_masks(bench)
    with slow_mount(bench.work, 2) as mount:
        both = [mount.path / root.name for root in local]
        for decode in (False, True):
            bench.compare(
                f"Epoch 1, one of 2 shards of 4,000, 2 ms, {'decoded' if decode else 'bytes'}",
                {
                    "images and masks": lambda _, d=decode: _first_epoch(both, d),
                    "images alone": lambda _, d=decode: _first_epoch(both[:1], d),
                    'images and masks, placement="native"': lambda _, d=decode: _first_epoch(
                        both, d, placement="native"
                    ),
                },
            )


TABLES = [pairs]
