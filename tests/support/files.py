"""Making and inspecting files."""

import contextlib
import io
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

REPOSITORY = Path(__file__).parents[2]


def shared(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not beside this checkout")
    return path


def write(root, files):
    for name, contents in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    return Path(root)


def contents_of(number, size):
    return number.to_bytes(4, "little") + random.Random(number).randbytes(size - 4)


def number_in(sample):
    return int.from_bytes(bytes(sample[:4]), "little")


def numbered(root, count, size=1000, classes=4):
    """Write files that start with their own index in sorted order."""
    name = "c{:02}/{:06}.jpg".format
    return write(root, {name(i * classes // count, i): contents_of(i, size) for i in range(count)})


def image_bytes(seed, kind="JPEG", side=24):
    colours = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(colours).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def images(root, count, classes=2):
    return write(root, {f"c{i % classes}/{i:04}.jpg": image_bytes(i) for i in range(count)})


def disk_use(folder):
    """Count as `du` does. Names are taken first, so a file and its successor never both count."""
    paths = [os.path.join(at, name) for at, more, files in os.walk(folder) for name in more + files]
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            sizes[status.st_ino] = max(status.st_size, 512 * status.st_blocks)
    return sum(sizes.values())


def largest_pack(cache_dir):
    return max(Path(cache_dir).rglob("*.pack"), key=lambda pack: pack.stat().st_size)


def flip_byte(path, share=0.5):
    with open(path, "r+b") as file:
        file.seek(at := int(os.fstat(file.fileno()).st_size * share))
        byte = file.read(1)
        file.seek(at)
        file.write(bytes([byte[0] ^ 0xFF]))


LARGE = 9 << 20
TICK = 0.02  # of the kernel's clock for file times


def rewrite_keeping_times(path, contents):
    before = path.stat()
    time.sleep(TICK)
    path.write_bytes(contents)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
