"""A training script that knows nothing of ssdcache. It maps a large file, and prints its reads."""

import json
import mmap
import pathlib
import sys

import torch
from source import SIZE, TOKENS, identify  # not by its package, which imports ssdcache


class Files:
    def __init__(self, root):
        self.paths = sorted(root.glob("*/*.jpg"))
        with open(root.parent / "tokens", "rb") as file:
            self.tokens = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.first = identify(self.tokens[:SIZE])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        at = index % TOKENS * SIZE
        found = identify(self.paths[index].read_bytes())
        return index, found, identify(self.tokens[at : at + SIZE]), self.first[1]


files = Files(pathlib.Path(sys.argv[1]))
loader = torch.utils.data.DataLoader(files, 30, shuffle=True, num_workers=1, collate_fn=list)
for _ in range(2):
    for batch in loader:
        print(json.dumps(batch), flush=True)
