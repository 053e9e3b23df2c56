"""`ssdcache warm` beside the tools that people copy with. Each is timed as a whole process."""

import shlex
import subprocess
import sys

from benchmarks.ceiling import c_loop
from benchmarks.harness import names_in, seconds
from tests.support.slowfs import slow_mount

XARGS = "cd {0} && ls | (cd {1} && xargs mkdir) && "  # or the copies race to make the folders
XARGS += "find . -type f -print0 | xargs -0 -P100 -n120 cp --parents -t {1}"
TOOLS = {  # The serial ones copy one class of the twenty.
    "ssdcache warm": (shlex.quote(sys.executable) + " -m ssdcache warm {0} --cache-dir {1}", 1),
    "cp -r": ("cp -r {0}/class00 {1}", 20),
    "rsync -a": ("rsync -a {0}/class00 {1}", 20),
    "rclone, 128 transfers": ("rclone copy --config= --transfers 128 --checkers 128 {0} {1}", 1),
    "xargs -P100 cp": (XARGS, 1),
}


def _compare(bench, count, names):
    def timed(command, part):
        def run(scratch):
            line = command.format(*(shlex.quote(str(path)) for path in (mount.path, scratch)))
            taken = seconds(
                lambda: subprocess.run(line, shell=True, check=True, capture_output=True)
            )
            return {"files/s": count / part / taken}

        return run

    with slow_mount(local := bench.files(count, 16_000), 2) as mount:
        contenders = {name: timed(*TOOLS[name]) for name in names}
        ceiling = c_loop(bench, mount.path, names_in(local))
        contenders["ceiling: C loop"] = lambda scratch: {"files/s": ceiling(scratch)["files/s"]}
        bench.compare(f"{count:,} x 16 kB, 2 ms", contenders)


def tools(bench):
    _compare(bench, 12_000, TOOLS)


def more_files(bench):
    """Here Python's start counts for less."""
    _compare(bench, 48_000, ("ssdcache warm", "xargs -P100 cp"))


TABLES = [tools, more_files]
