"""Shards and zips, beside loose files and the libraries that stream shards."""

import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from functools import partial

from nvidia.dali import fn

import ssdcache
from benchmarks import loaders
from benchmarks.harness import drop_from_page_cache, private_mb, seconds
from tests.support.archives import shards, wds2idx
from tests.support.slowfs import slow_mount

SHARDS, EACH, SIZE = 16, 500, 110_000
COUNT = SHARDS * EACH
WORKERS = 8


def _index(*archives):
    subprocess.run([sys.executable, "-m", "ssdcache", "index", *archives], check=True, stdout=2)


def _shards(bench):
    if not (folder := bench.work / "shards").exists():
        for path in shards(folder, SHARDS, EACH, SIZE):
            wds2idx(path)
    return folder


def _epoch(make):
    """Time a loader's epoch, from before the dataset is made."""
    began = time.perf_counter()
    count = sum(make())
    assert count == COUNT, count
    return count / (time.perf_counter() - began)


def _loader(data):
    import ssdcache.torch

    return ssdcache.torch.DataLoader(data, loaders.BATCH, shuffle=True, collate_fn=len)


def _webdataset(paths, cache_dir):
    import webdataset
    from torch.utils.data import DataLoader

    urls = [f"pipe:cat {path}" for path in paths]  # it caches no plain path
    data = webdataset.WebDataset(urls, shardshuffle=SHARDS, cache_dir=cache_dir).shuffle(1000)
    return DataLoader(data, 25, num_workers=WORKERS, collate_fn=len)


def _dali(reader, folder, **arguments):
    paths = sorted(map(str, folder.glob("*.tar")))
    indexes = [path.removesuffix("tar") + "idx" for path in paths]
    arguments |= {"ext": ["jpg", "cls"], "random_shuffle": True}
    return lambda: reader(paths=paths, index_paths=indexes, **arguments)


def _rates(bench, title, contenders):
    bench.compare(
        title, {name: lambda s, run=run: {"samples/s": run(s)} for name, run in contenders.items()}
    )


def cold(bench):
    import ssdcache.torch  # once, rather than inside each timing

    def from_cold(run, scratch):
        drop_from_page_cache(mount.path)  # or its first opens would free what the last one read
        return run(scratch)

    with slow_mount(_shards(bench), 2) as mount:
        paths, native = sorted(map(str, mount.path.glob("*.tar"))), fn.readers.webdataset
        contenders = {
            "ssdcache": lambda _: _epoch(lambda: _loader(ssdcache.WebDataset(paths))),
            "webdataset, its cache": lambda s: _epoch(lambda: _webdataset(paths, str(s))),
            "fn.readers.webdataset": lambda _: loaders.cold(_dali(native, mount.path), COUNT // 2),
        }
        contenders = {name: partial(from_cold, run) for name, run in contenders.items()}
        _rates(bench, "Epoch 1, 8,000 x 110 kB, 2 ms", contenders)


def warm(bench):
    import ssdcache.torch

    def second_epoch(reader):
        loaders.rate(pipe := loaders.pipeline(reader, then=fn.copy), COUNT)  # reads each byte
        return loaders.rate(pipe, 2 * COUNT)

    local, native = _shards(bench), fn.readers.webdataset
    with slow_mount(local, 2) as mount:
        contenders = {
            "ssdcache, DALI": lambda _: second_epoch(
                _dali(ssdcache.dali.readers.webdataset, mount.path)
            ),
            "fn.readers.webdataset, local copy, mmap on": lambda _: second_epoch(
                _dali(native, local)
            ),
            "fn.readers.webdataset, local copy, mmap off": lambda _: second_epoch(
                _dali(native, local, dont_use_mmap=True)
            ),
        }
        _rates(bench, "Later epochs, 8,000 x 110 kB", contenders)


def _first_batch(make):
    def watch():
        while time.sleep(0.02) or True:
            peaks.append(private_mb(os.getpid()))

    def take():
        kept.append(data := make())
        data.__getitems__(ssdcache.Schedule(data, loaders.BATCH).batch(0, 0))

    peaks, kept = [private_mb(os.getpid())], []
    threading.Thread(target=watch, daemon=True).start()
    taken = seconds(take)
    growth = {"peak MB": max(peaks) - peaks[0], "MB after": private_mb(os.getpid()) - peaks[0]}
    return {"s to the first batch": taken, **growth}


def _many_shards(bench, each):
    """A thousand links to one shard, each of which is opened and indexed on its own."""
    if not (folder := bench.work / f"thousand{each}").exists():
        (one,) = shards(bench.work / f"one{each}", 1, each, SIZE)
        _index(one)
        indexes = {"{}.idx": wds2idx(one), ".{}.tar.ssdindex": next(one.parent.glob(".*"))}
        for form, index in indexes.items():
            (below := folder / index.suffix[1:]).mkdir(parents=True)
            for name in map("{:04}".format, range(1000)):
                shutil.copy(index, below / form.format(name))
                os.link(one, below / f"{name}.tar")
    return folder


def thousand_shards(bench):
    def opening(kind):
        pattern = f"{mount.path}/{kind}/{{0000..0999}}.tar"
        return lambda _: _first_batch(lambda: ssdcache.WebDataset(pattern))

    with slow_mount(_many_shards(bench, 1280), 2) as mount:
        contenders = {"ssdcache index": opening("ssdindex"), "wds2idx": opening("idx")}
        bench.compare("1,000 shards of 1,280 samples, 2 ms", contenders)


def _million(bench):
    if not (folder := bench.work / "million").exists():
        folder.mkdir()
        with zipfile.ZipFile(folder / "all.zip", "w") as archive:
            for label in map("n{:08}".format, range(1000)):
                (below := folder / "all" / label).mkdir(parents=True)
                (one := folder / label).write_bytes(b"x" * 100)
                for name in map(f"{label}_{{}}.JPEG".format, range(1000)):
                    archive.writestr(f"{label}/{name}", b"x" * 100)
                    os.link(one, f"{below}/{name}")
    return folder


def million_members(bench):
    def opening(name):
        return lambda _: _first_batch(lambda: ssdcache.Dataset(mount.path / name))

    with slow_mount(bench.once(lambda _: _million(bench)), 2) as mount:
        contenders = {"a zip": opening("all.zip"), "loose files": opening("all")}
        bench.compare("1,000,000 samples, 2 ms", contenders)


TABLES = [cold, warm, thousand_shards, million_members]
