"""A script that knows nothing of ssdcache: `library_readers.py LIBRARY=FOLDER...`.

It reads all of each folder with that library, and prints a list of digests for each: one a batch.
"""

import bisect
import functools
import hashlib
import itertools
import json
import sqlite3
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils import data


def files_in(folder, pattern="*"):
    return sorted(map(str, Path(folder).glob(pattern)))


def shuffled(dataset, workers):
    order = torch.Generator().manual_seed(0)
    return data.DataLoader(dataset, 2, True, num_workers=workers, generator=order)


class Files(data.Dataset):
    """A sample is a file."""

    def __init__(self, folder, read):
        self.paths, self.read = files_in(folder), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


class Records(data.Dataset):
    """A sample is a record of a shard. The shards are opened once, and the workers inherit them."""

    def __init__(self, folder, open_shard):
        counts, self.readers = zip(*map(open_shard, files_in(folder)))
        self.starts = [0, *itertools.accumulate(counts)]

    def __len__(self):
        return self.starts[-1]

    def __getitem__(self, index):
        shard = bisect.bisect(self.starts, index) - 1
        return self.readers[shard](index - self.starts[shard])


def by_file(read, workers=0):
    return lambda folder: shuffled(Files(folder, read), workers)


def by_record(open_shard, workers=0):
    return lambda folder: shuffled(Records(folder, open_shard), workers)


def python(path):
    with open(path, "rb") as file:
        return file.read()


def memmap(path):
    tokens = np.memmap(path, np.uint16, "r").reshape(-1, 24_576)
    return len(tokens), lambda row: np.array(tokens[row])


def load_from_disk(folder):
    import datasets

    parts = map(datasets.load_from_disk, files_in(folder))
    return shuffled(datasets.concatenate_datasets(list(parts)), workers=2)


def from_pretrained(folder):
    from transformers import BertModel

    return (BertModel.from_pretrained(path).state_dict() for path in files_in(folder))


def safetensors(path):
    from safetensors.torch import load_file

    return load_file(path)


def parquet(path):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path)["image"].to_pylist()


def torch_mmap(path):
    images = torch.load(path, mmap=True)
    return len(images), images.__getitem__


def torchcodec(path):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path)[:]


def torchaudio(path):
    import torchaudio

    return torchaudio.load(path)


def soundfile(path):
    import soundfile

    return soundfile.read(path, dtype="int16")


def decord(path):
    import decord

    video = decord.VideoReader(path, num_threads=1)
    return video.get_batch(range(len(video))).asnumpy()


def imread(path):
    import cv2

    return cv2.imread(path)


def video_capture(path):
    import cv2

    video, frames = cv2.VideoCapture(path), []
    while video.grab():
        frames.append(video.retrieve()[1])
    return np.stack(frames)


def pyav(path):
    import av

    with av.open(path) as file:
        return np.stack([frame.to_ndarray() for frame in file.decode(video=0)])


def rasterio(path):
    import rasterio

    with rasterio.open(path) as file:
        return file.read(), file.crs.to_epsg()


def netcdf(path):
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return file["images"][:].data


def h5py(path):
    import h5py

    images = h5py.File(path, "r")["images"]
    return len(images), images.__getitem__


def lmdb(path):
    import lmdb

    base = lmdb.open(path, readonly=True, lock=False, readahead=False)

    def read(row):
        with base.begin() as reading:
            return reading.get(b"%d" % row)

    return base.stat()["entries"], read


def sqlite(path):
    base = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    (count,) = base.execute("select count(*) from images").fetchone()
    query = "select image from images where number = ?"
    return count, lambda row: base.execute(query, [row]).fetchone()


def array_record(folder):
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    return shuffled(ArrayRecordDataSource(files_in(folder)), workers=0)


def dali_epoch(reader):
    from nvidia.dali import Pipeline

    with (pipe := Pipeline(2, 1, None, seed=0)):
        pipe.set_outputs(reader(name="Reader", random_shuffle=True, initial_fill=8))
    pipe.build()
    for _ in range(0, pipe.epoch_size("Reader"), 2):
        yield pipe.run()[0].as_array()


def dali_tfrecord(folder):
    from nvidia.dali import fn, tfrecord

    files = {"path": files_in(folder, "*.tfrecord"), "index_path": files_in(folder, "*.idx")}
    features = {"image": tfrecord.FixedLenFeature((), tfrecord.string, "")}
    return dali_epoch(lambda **how: fn.readers.tfrecord(**files, features=features, **how)["image"])


def dali_video(folder):
    from nvidia.dali import fn

    clips = {"filenames": files_in(folder), "sequence_length": 4, "device": "cpu"}
    return dali_epoch(functools.partial(fn.experimental.readers.video, **clips))


#: For each library, what gives the batches of a folder.
READERS = {
    "open": by_file(python),
    "memmap": by_record(memmap, workers=2),
    "load_from_disk": load_from_disk,
    "from_pretrained": from_pretrained,
    "safetensors": by_file(safetensors),
    "parquet": by_file(parquet),
    "torch_mmap": by_record(torch_mmap, workers=2),
    "torchcodec": by_file(torchcodec),
    "torchaudio": by_file(torchaudio),
    "soundfile": by_file(soundfile, workers=2),
    "decord": by_file(decord),
    "imread": by_file(imread),
    "video_capture": by_file(video_capture, workers=2),
    "pyav": by_file(pyav),
    "rasterio": by_file(rasterio, workers=2),
    "netcdf4": by_file(netcdf),
    "netcdf3": by_file(netcdf),
    "h5py": by_record(h5py, workers=2),
    "lmdb": by_record(lmdb, workers=2),
    "sqlite": by_record(sqlite),
    "array_record": array_record,
    "dali_tfrecord": dali_tfrecord,
    "dali_video": dali_video,
}


def digest(batch):
    if isinstance(batch, list | tuple | dict):
        parts = batch.values() if isinstance(batch, dict) else batch
        batch = "".join(map(digest, parts)).encode()
    return hashlib.sha256(np.asarray(batch).tobytes()).hexdigest()


def epochs(arguments):
    for library, _, folder in (argument.partition("=") for argument in arguments):
        yield map(digest, READERS[library](folder))


if __name__ == "__main__":
    print(json.dumps([list(epoch) for epoch in epochs(sys.argv[1:])]))
