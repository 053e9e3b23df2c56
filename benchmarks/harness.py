"""Alternating runs, each in a new process with an empty scratch folder."""

import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ssdcache._runtime import close_all


def _call(function, scratch):
    os.environ["SSDCACHE_DIR"] = str(scratch)
    try:
        return function(scratch)
    finally:
        close_all()


_running = None


def _call_running(scratch):
    return _call(_running, scratch)


class Bench:
    def __init__(self, work, options):
        self.work, self.options = work, options

    def files(self, count, size, make=None, suffix="jpg"):
        """Return a tree of files in 20 classes, which is made once."""
        root = self.work / f"{count}x{size}{suffix}"
        for number in range(0 if root.exists() else count):
            (folder := root / f"class{number % 20:02}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number:07}.{suffix}").write_bytes(
                make(number) if make else os.urandom(size)
            )
        return root

    def photographs(self, count):
        """Return a tree in which those of --photos are repeated."""
        photos = [path.read_bytes() for path in sorted(self.options.photos.glob("*/*.jpg"))]
        return self.files(count, 0, lambda number: photos[number % len(photos)])

    def once(self, function):
        global _running
        _running, scratch = function, self.work / "scratch"  # inherited, so it need not pickle
        scratch.mkdir()
        os.sync()
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                return process.submit(_call_running, scratch).result()
        finally:
            shutil.rmtree(scratch)

    def compare(self, title, contenders):
        """Print each contender's figures, and the first one's ratio to each of the others.

        A contender takes the scratch folder and returns {unit: figure}. A ratio is taken within
        each round, and the table has its median and range.
        """
        rounds = [
            {name: self.once(function) for name, function in contenders.items()}
            for _ in range(self.options.runs)
        ]
        ours = next(iter(contenders))
        units = list(dict.fromkeys(unit for figures in rounds[0].values() for unit in figures))
        rows = []
        for name in contenders:
            rows.append([name])
            for unit in units:
                found = [one[name][unit] for one in rounds if unit in one[name]]
                rows[-1].append(spread(found) if found else "")
                if len(contenders) > 1:
                    both = found and name != ours and unit in rounds[0][ours]
                    ratios = [one[ours][unit] / one[name][unit] for one in rounds if both]
                    rows[-1].append(spread(ratios) if ratios else "")
        heading = [title] + [c for u in units for c in (u, "ratio")[: min(2, len(contenders))]]
        table(heading, rows)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(values):
    median = number(statistics.median(values))
    return f"{median} ({number(min(values))} to {number(max(values))})" if values[1:] else median


def table(heading, rows):
    for row in ((), heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, row)) + " |" if row else "", flush=True)


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in Path(root).glob("*/*"))


def drop_from_page_cache(*folders):
    os.sync()
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def private_mb(pid):
    """A process's anonymous memory. Mapped packs are the page cache's, and are left out."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("RssAnon")), 0) / 1000
