"""Scripts with no line changed, under `ssdcache run`."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.slowfs import slow_mount

SCRIPTS = Path(__file__).with_name("scripts")


def under_run(root):
    return [sys.executable, "-m", "ssdcache", "run", "--root", root, "--"]


def output_of(*command):
    """Return a command's last line, which is JSON."""
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert not ended.returncode, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


@contextlib.contextmanager
def rclone_mount(source, scratch):
    """rclone's FUSE mount with its full cache, set never to list or check anything twice."""
    (point := scratch / "mount").mkdir()
    options = ["--vfs-cache-mode=full", f"--cache-dir={scratch}/rclone", "--read-only"]
    options += ["--dir-cache-time=24h", "--attr-timeout=24h", "--vfs-fast-fingerprint"]
    options += ["--no-checksum", "--config=/dev/null", "--quiet"]
    server = subprocess.Popen(["rclone", "mount", source, point, *options])
    try:
        while not os.path.ismount(point):
            assert server.poll() is None, "rclone could not mount"
            time.sleep(0.02)
        yield point
    finally:
        subprocess.run(["umount", "-lc", point], capture_output=True)
        server.kill()
        server.wait()


def _rates(*command):
    rates = output_of(*command)["rates"]
    return {f"epoch {number}, files/s": rate for number, rate in enumerate(rates, 1)}


def small_files(bench):
    def epochs(root, workers, *before, count=3):
        return _rates(*before, sys.executable, SCRIPTS / "epochs.py", root, count, workers)

    def through_rclone(scratch):
        with rclone_mount(mount.path, scratch) as point:
            return epochs(point, 8, count=2)

    for count, workers in ((12_000, 8), (12_000, 0), (48_000, 8), (48_000, 0)):
        with slow_mount(local := bench.files(count, 16_000), 2) as mount:
            root = mount.path
            contenders = {
                "`ssdcache run`": lambda _, r=root, w=workers: epochs(r, w, *under_run(r)),
                "A local copy": lambda _, r=local, w=workers: epochs(r, w),
            }
            if (count, workers) == (12_000, 8):
                contenders["No cache"] = lambda _: epochs(mount.path, 8, count=1)
                contenders["`rclone mount`, full cache"] = through_rclone
            bench.compare(f"{count:,} x 16 kB, 2 ms, {workers} workers", contenders)


def photographs(bench):
    """Needs --photos."""

    def epochs(root, *before, count=2):
        return _rates(*before, sys.executable, SCRIPTS / "photographs.py", root, count)

    if bench.options.photos:
        with slow_mount(local := bench.photographs(6000), 2) as mount:
            contenders = {
                "`ssdcache run`": lambda _: epochs(mount.path, *under_run(mount.path)),
                "A local copy": lambda _: epochs(local),
                "No cache": lambda _: epochs(mount.path, count=1),
            }
            bench.compare("6,000 photographs, 2 ms, 8 workers", contenders)


def resnet(bench):
    """Needs --photos. Without a GPU it is only a rehearsal, with a few small batches."""

    def train(root, *before):
        report = output_of(*before, sys.executable, SCRIPTS / "resnet.py", root, 2)
        (expected := bench.work / "digests").touch()  # every run must have the same batches
        digests = str(report["digests"])
        assert expected.read_text() in ("", digests)
        expected.write_text(digests)
        rates = {f"epoch {n}, images/s": rate for n, rate in enumerate(report["rates"], 1)}
        print(root, report, file=sys.stderr)  # progress, since a round takes minutes
        return rates | {"listing, s": report["listing"]}

    if not bench.options.photos:
        return
    local = bench.photographs(30_720 if os.path.exists("/dev/nvidiactl") else 100)
    with slow_mount(local, 2) as mount:
        contenders = {
            "`ssdcache run`": lambda _: train(mount.path, *under_run(mount.path)),
            "A local copy": lambda _: train(local),
        }
        bench.compare("torchvision's ResNet-50", contenders)


TABLES = [small_files, photographs, resnet]
