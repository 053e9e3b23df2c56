"""Datasets for `library_readers`, each written by its format's own library.

`library_data.py FOLDER...`, where a folder is `SIZE/LIBRARY`.
"""

import contextlib
import sqlite3
import sys
from pathlib import Path

import numpy as np

from ssdcache._store.entry import LARGEST_PACKED

SIDE = 128
IMAGE_BYTES = SIDE * SIDE * 3
#: How many files, and how many images in each. Noise does not compress, so the size is known.
#: The small files outnumber those that a loader's workers read ahead by themselves.
SHAPES = {"small": (20, 4), "large": (1, 5 * LARGEST_PACKED // 4 // IMAGE_BYTES)}


def rows(images):
    return [image.tobytes() for image in images]


def raw(stem, images):
    images.tofile(f"{stem}.bin")


def arrow(stem, images):
    from datasets import Dataset

    Dataset.from_dict({"image": rows(images)}).save_to_disk(stem)


def model(stem, images):
    from transformers import BertConfig, BertModel

    width, one = 16, {"num_hidden_layers": 1, "num_attention_heads": 1}
    words = images.size // (4 * width)
    config = BertConfig(vocab_size=words, hidden_size=width, intermediate_size=width, **one)
    BertModel(config).save_pretrained(stem)


def safetensors(stem, images):
    from safetensors.numpy import save_file

    save_file({"images": images}, f"{stem}.safetensors")


def parquet(stem, images):
    import pyarrow.parquet

    table = pyarrow.table({"image": rows(images)})
    pyarrow.parquet.write_table(table, f"{stem}.parquet", row_group_size=32)


def checkpoint(stem, images):
    import torch

    torch.save(torch.from_numpy(images), f"{stem}.pt")


def video(stem, images):
    import av

    with av.open(f"{stem}.mp4", "w") as file:
        finest = {"qmin": "1", "qmax": "1"}
        stream = file.add_stream("mjpeg", 25, finest, width=SIDE, height=SIDE, pix_fmt="yuvj444p")
        for planes in images.reshape(-1, 3, SIDE, SIDE):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuvj444p")))
        file.mux(stream.encode())


def picture(stem, images):
    import cv2

    assert cv2.imwrite(f"{stem}.png", images.reshape(-1, SIDE, 3))


def sound(stem, images):
    import soundfile

    soundfile.write(f"{stem}.wav", images.ravel().view(np.int16), 16_000)


def geotiff(stem, images):
    import rasterio

    bands = images.reshape(3, -1, SIDE)
    shape = dict(zip(("count", "height", "width"), bands.shape))
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 0)}
    with rasterio.open(f"{stem}.tif", "w", dtype="uint8", **shape, **place) as file:
        file.write(bands)


def netcdf(stem, images, kind="NETCDF4"):
    import netCDF4

    with netCDF4.Dataset(f"{stem}.nc", "w", format=kind) as file:
        axes = [file.createDimension(*axis) for axis in zip("tyxc", images.shape)]
        file.createVariable("images", "i1", axes)[:] = images.view(np.int8)


def hdf5(stem, images):
    import h5py

    with h5py.File(f"{stem}.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(1, *images.shape[1:]))


def lmdb(stem, images):
    import lmdb

    with lmdb.open(stem, map_size=1 << 30, lock=False) as base, base.begin(write=True) as change:
        for number, row in enumerate(rows(images)):
            change.put(b"%d" % number, row)


def sqlite(stem, images):
    with contextlib.closing(sqlite3.connect(f"{stem}.db")) as base, base:
        base.execute("create table images (number integer primary key, image blob)")
        base.executemany("insert into images values (?, ?)", enumerate(rows(images)))


def array_record(stem, images):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(f"{stem}.array_record", "group_size:1")
    for row in rows(images):
        writer.write(row)
    writer.close()


def tfrecord(stem, images):
    from tfrecord import TFRecordWriter
    from tfrecord.tools.tfrecord2idx import create_index

    writer = TFRecordWriter(f"{stem}.tfrecord")
    for row in rows(images):
        writer.write({"image": (row, "byte")})
    writer.close()
    create_index(f"{stem}.tfrecord", f"{stem}.idx")


WRITERS = {
    "open": raw,
    "memmap": raw,
    "load_from_disk": arrow,
    "from_pretrained": model,
    "safetensors": safetensors,
    "parquet": parquet,
    "torch_mmap": checkpoint,
    **dict.fromkeys(("torchcodec", "decord", "video_capture", "pyav", "dali_video"), video),
    **dict.fromkeys(("torchaudio", "soundfile"), sound),
    "imread": picture,
    "rasterio": geotiff,
    "netcdf4": netcdf,
    "netcdf3": lambda stem, images: netcdf(stem, images, "NETCDF3_CLASSIC"),
    "h5py": hdf5,
    "lmdb": lmdb,
    "sqlite": sqlite,
    "array_record": array_record,
    "dali_tfrecord": tfrecord,
}

if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        folder.mkdir(parents=True, exist_ok=True)
        files, count = SHAPES[folder.parent.name]
        for number in range(files):
            noise = np.random.default_rng(number).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)
            WRITERS[folder.name](f"{folder}/{number:02}", noise)
