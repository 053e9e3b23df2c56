"""A run on a Python without the GIL, or on an old glibc. scripts/smoke-conda makes those."""

import os
import platform
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ssdcache
from ssdcache import _native
from ssdcache._enable import state


def read_as_samples(scratch, contents):
    """The extension's raw file derives from Python's own, whose layout is not public."""
    with ssdcache.enable(scratch / "data", cache=ssdcache.Cache(scratch / "cache")):
        state.set_loading(True)
        for number in [*range(1, 20)] * 2:
            file = open(f"{scratch}/data/{number:03}", "rb")  # noqa: SIM115 (some are only dropped)
            assert file.read(7) + file.read() == contents[number]
            if number % 2:
                assert os.pread(file.fileno(), 7, 0) == contents[number][:7]
        assert isinstance(file.raw, _native.loops.SampleFile)
        state.set_loading(False)


def main(scratch):
    pick = random.Random(0)
    contents = [pick.randbytes(size) for size in (*range(0, 30_000, 100), 9 << 20)]
    (root := scratch / "data").mkdir()
    for number, data in enumerate(contents):
        (root / f"{number:03}").write_bytes(data)
    with ssdcache.Cache(scratch / "cache") as cache, ThreadPoolExecutor(8) as threads:
        data = ssdcache.Dataset(root, cache=cache)
        data.prefetch(range(len(data)))
        for _ in range(2):
            assert list(threads.map(lambda i: bytes(data[i][0]), range(len(data)))) == contents
        assert cache.stats()["hits"]
    if _native.IS_USED:
        read_as_samples(scratch, contents)
    if "no-gil" in sys.argv:
        assert not sys._is_gil_enabled()
    if "old-glibc" in sys.argv:
        assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.17"
    print(f"It works on Python {platform.python_version()}: {sys.argv[1]}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
