"""Loaders that tell neither their order nor their files, and a walk of a tree, behind 10 ms."""

import json
import multiprocessing
import os
import subprocess
import sys

from tests.support import unforeseeable
from tests.support.processes import CLI
from tests.support.slowfs import slow_mount

LOADERS = ("iterable", "triplets", "exists", "monai", "lhotse", "grain", "webdataset")
FILES, SIDE, WORKERS, CLASSES = 6000, 448, 4, 1000
SECONDS_WITH_NO_CACHE = "6"

LISTING = """
import json, sys, time
from torchvision.datasets import ImageFolder
began = time.perf_counter()
samples = len(ImageFolder(sys.argv[1]))
print(json.dumps({"s": time.perf_counter() - began, "samples": samples}))
"""


def _job(root, arguments, is_cached, longest):
    before = [*CLI, "run", f"--root={root}", "--"] * is_cached
    command = [*before, sys.executable, *arguments(root, longest)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


def _contenders(backing, mount, arguments):
    def rate(root, is_cached, longest="inf"):
        mount.forget_attributes()
        found = _job(root, arguments, is_cached, longest)
        digests.extend([found.get("digest")] * (longest == "inf"))
        assert len(set(digests)) == 1, "the batches differ"
        return found["samples"] / found["s"]

    units, digests = ("first job, samples/s", "second job"), multiprocessing.Manager().list()
    return {
        "ssdcache": lambda _: {unit: rate(mount.path, True) for unit in units},
        "No cache": lambda _: dict.fromkeys(units, rate(mount.path, False, SECONDS_WITH_NO_CACHE)),
        "Local copy": lambda _: dict.fromkeys(units, rate(backing, False)),
    }


def loaders(bench):
    for name in bench.options.loaders or LOADERS:
        unforeseeable.make(root := bench.work / "unforeseeable", name, FILES, SIDE)

        def arguments(root, longest, name=name):
            return "-m", unforeseeable.__name__, root, longest, str(WORKERS), name

        with slow_mount(root, 10) as mount:
            bench.compare(f"{name}, 10 ms", _contenders(root, mount, arguments))


def listing(bench):
    root = bench.work / "classes"
    for number in range(10 * CLASSES):
        (folder := root / f"n{number % CLASSES:04}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").touch()
    with slow_mount(root, 10) as mount:
        contenders = _contenders(root, mount, lambda root, _: ("-c", LISTING, root))
        bench.compare(f"ImageFolder, {CLASSES:,} classes, 10 ms", contenders)


TABLES = [loaders, listing]
