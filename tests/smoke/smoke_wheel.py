"""An unchanged script under `ssdcache run`, from a wheel: `smoke_wheel.py FOLDER`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from ssdcache._native import loops

# Pillow opens its files in Python, and OpenCV in C.
SCRIPT = """
import sys, zlib, cv2, numpy, torch
from torchvision import datasets
def both(path):
    return numpy.stack([numpy.array(datasets.folder.pil_loader(path)), cv2.imread(path)])
torch.manual_seed(0)
data = datasets.ImageFolder(sys.argv[1], loader=both)
for _ in range(2):
    for images, labels in torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=2):
        print(zlib.crc32(images.numpy().tobytes()), labels.tolist())
"""


def main(scratch):
    assert loops.__file__.startswith(sys.argv[1]) and not shutil.which("cc")
    for number in range(64):
        (folder := scratch / "data" / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    def job(*before):
        command = [*before, sys.executable, "-c", SCRIPT, scratch / "data"]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert not ended.returncode, ended.stderr
        return ended.stdout, ended.stderr

    os.environ["SSDCACHE_DIR"] = str(scratch)
    run = [sys.executable, "-m", "ssdcache", "run", "--root", scratch / "data", "--"]
    (plain, _), (first, _), (second, last_line) = job(), job(*run), job(*run)
    assert plain == first == second and len(plain.splitlines()) == 16
    assert "100% from the SSD" in last_line and "C extension" not in last_line, last_line
    print("The wheel works.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
