"""Read 4 kB at 160 places in a folder's shards: `look.py FOLDER read|mapping`. Prints seconds."""

import json
import mmap
import os
import random
import sys
import time
import zlib
from pathlib import Path

paths, draw, checksum = sorted(Path(sys.argv[1]).iterdir()), random.Random(0), 0
began = time.perf_counter()
for path in paths:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        is_mapped = sys.argv[2] == "mapping"
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if is_mapped else file as shard:
            for _ in range(160 // len(paths)):
                shard.seek(draw.randrange(size - 4096))
                checksum = zlib.crc32(shard.read(4096), checksum)
print(json.dumps({"seconds": time.perf_counter() - began, "checksums": [checksum]}))
