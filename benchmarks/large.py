"""Staging large files."""

import os
import subprocess

import ssdcache
from benchmarks.harness import seconds
from tests.support.slowfs import slow_mount


def _mounted(bench, megabytes, latency_ms):
    (folder := bench.work / f"large{megabytes}").mkdir()
    with open(folder / "data.tar", "wb") as file:
        file.writelines([os.urandom(10**6)] * megabytes)
    return slow_mount(folder, latency_ms)


def speed(bench):
    with _mounted(bench, 150, 10) as mount:
        path = mount.path / "data.tar"
        contenders = {
            "cache.local_path": lambda _: {
                "MB/s": 150 / seconds(ssdcache.Cache().local_path, path)
            },
            "cp": lambda to: {"MB/s": 150 / seconds(subprocess.check_call, ["cp", path, to])},
        }
        bench.compare("A 150 MB file, 10 ms", contenders)


TABLES = [speed]
