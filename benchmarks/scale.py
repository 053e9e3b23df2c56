"""Opening long lists of files."""

import multiprocessing
import os
import threading
import time

import ssdcache
from benchmarks.harness import private_mb, seconds

IMAGENET = 1_281_167


def _list(bench, count):
    if not (path := bench.work / f"list{count}.txt").exists():
        with open(path, "w") as file:
            file.writelines(
                f"n{(label := i * 1000 // count):08}/n{label:08}_{i}.JPEG {label}\n"
                for i in range(count)
            )
    return path


def lists(bench):
    def opening(path):
        def further_rank():
            taken.put(seconds(lambda: ssdcache.Dataset("/data", file_list=path)))

        def watch():
            while time.sleep(0.02) or True:
                peaks.append(private_mb(os.getpid()))

        fork, peaks = multiprocessing.get_context("fork"), [0]
        taken = fork.SimpleQueue()
        threading.Thread(target=watch, daemon=True).start()
        first = seconds(lambda: ssdcache.Dataset("/data", file_list=path))
        fork.Process(target=further_rank).start()
        return {"first rank, s": first, "further rank, s": taken.get(), "private MB": max(peaks)}

    short, long = _list(bench, IMAGENET), _list(bench, 10 * IMAGENET)
    contenders = {"12.8 M names": lambda _: opening(long), "1.28 M names": lambda _: opening(short)}
    bench.compare("Opening a list", contenders)


TABLES = [lists]
