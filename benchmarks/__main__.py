"""python -m benchmarks [NAME...]: run benchmarks and print their tables. Needs root."""

import argparse
import compileall
import importlib
import os
import tempfile
import warnings
from pathlib import Path

import ssdcache
from benchmarks.harness import Bench

USUAL = ("unchanged", "open_files", "cold", "ceiling", "warm", "archives", "copying", "large")
USUAL += ("neighbours", "memory", "scale")
ON_REQUEST = ("guesses", "sweep", "peers", "accuracy", "soak", "gpu", "dlio")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names",
    nargs="*",
    default=USUAL,
    help=f"of {', '.join(USUAL)} (the default) and {', '.join(ON_REQUEST)}; or NAME.TABLE",
)
parser.add_argument("--runs", type=int, default=3, help="how often each contender runs")
parser.add_argument("--work", default="/var/tmp", help="a folder on the SSD")
parser.add_argument("--photos", type=Path, help="a folder of JPEGs for each class")
parser.add_argument("--minutes", type=float, default=10, help="for soak")
parser.add_argument("--loaders", nargs="+", help="for guesses: only these")
parser.add_argument("--accelerators", type=int, nargs="+", default=[1], help="for dlio")
parser.add_argument("--megabytes", type=int, default=200, help="for open_files: a dataset's size")
parser.add_argument(
    "--links", type=int, nargs="+", default=[100, 0], help="for open_files: MB/s, or 0 for no limit"
)
options = parser.parse_args()
warnings.filterwarnings("ignore", "This DataLoader will create")
# A script under `run` imports ssdcache before its own folder is on its path.
search = [str(Path(ssdcache.__path__[0]).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search))
compileall.compile_dir(ssdcache.__path__[0], quiet=1)  # as pip does, for runs from a checkout

with tempfile.TemporaryDirectory(prefix="ssdcache-bench-", dir=options.work) as work:
    bench = Bench(Path(work), options)
    for name, _, part in (name.partition(".") for name in options.names):
        for table in importlib.import_module(f"benchmarks.{name}").TABLES:
            if part in ("", table.__name__):
                table(bench)
