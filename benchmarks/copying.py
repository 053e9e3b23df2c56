"""`ssdcache warm` beside the tools that people copy with. Each is timed as a whole process."""

import shlex
import subprocess
import sys

from benchmarks.harness import seconds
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


def tools(bench):
    count = 12_000

    def timed(command, part):
        def run(scratch):
            line = command.format(*(shlex.quote(str(path)) for path in (mount.path, scratch)))
            taken = seconds(
                lambda: subprocess.run(line, shell=True, check=True, capture_output=True)
            )
            return {"files/s": count / part / taken}

        return run

    with slow_mount(bench.files(count, 16_000), 2) as mount:
        contenders = {name: timed(*tool) for name, tool in TOOLS.items()}
        bench.compare(f"{count:,} x 16 kB, 2 ms", contenders)


TABLES = [tools]
