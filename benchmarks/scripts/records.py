"""Records of large files, shuffled in torch's loader: `records.py FOLDER FORMAT`.

For each line of its input it runs an epoch, for at most that many seconds, and prints a report.
The first epoch includes opening the files.
"""

import importlib
import json
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

WINDOW = 8192  #: tokens


def tokens(_, folder):
    shards = [np.memmap(path, np.uint16, "r") for path in sorted(folder.iterdir())]
    each = len(shards[0]) // WINDOW
    return each * len(shards), lambda i: shards[i // each][i % each * WINDOW :][:WINDOW]


def arrow(datasets, folder):
    rows = datasets.load_from_disk(folder)
    return len(rows), lambda i: rows[i]["record"]


def lmdb(lmdb, folder):
    base = lmdb.open(str(folder), readonly=True, lock=False, readahead=False)

    def read(index):
        with base.begin() as reading:
            return reading.get(b"%08d" % index)

    return base.stat()["entries"], read


def hdf5(h5py, folder):
    records = h5py.File(folder / "records.h5", "r")["records"]
    return len(records), records.__getitem__


class Records(data.Dataset):
    def __init__(self, count, read):
        self.count, self.read = count, read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return zlib.crc32(self.read(index))


FORMATS = {"tokens": (tokens, "numpy"), "arrow": (arrow, "datasets")}
FORMATS |= {"lmdb": (lmdb, "lmdb"), "hdf5": (hdf5, "h5py")}
open_records, name = FORMATS[sys.argv[2]]
library, loader = importlib.import_module(name), None
torch.manual_seed(0)
for limit in map(float, sys.stdin):
    began = time.perf_counter()
    if loader is None:
        records = Records(*open_records(library, Path(sys.argv[1])))
        loader = data.DataLoader(records, 32, True, num_workers=4, persistent_workers=True)
    times, checksums = [], []
    for batch in loader:
        times.append(time.perf_counter() - began)
        checksums.append(zlib.crc32(batch.numpy()))
        if times[-1] > limit:
            break
    report = {"first": times[0], "seconds": times[-1], "share": len(times) / len(loader)}
    print(json.dumps(report | {"checksums": checksums}), flush=True)
