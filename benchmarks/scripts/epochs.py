"""A dataset that reads bytes, in torch's loader: `epochs.py FOLDER EPOCHS WORKERS`."""

import json
import sys
import time
from pathlib import Path

from torch.utils import data


class Files(data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).glob("*/*")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return file.read()


began, rates = time.perf_counter(), []  # the first epoch includes the listing
workers = int(sys.argv[3])
loader = data.DataLoader(Files(sys.argv[1]), 100, shuffle=True, num_workers=workers, collate_fn=len)
for _ in range(int(sys.argv[2])):
    rates.append(sum(loader) / (time.perf_counter() - began))
    began = time.perf_counter()
print(json.dumps({"rates": rates}))
