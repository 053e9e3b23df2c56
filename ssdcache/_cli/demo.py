"""`ssdcache demo`."""

import glob
import io
import os
import random
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click
import numpy as np
from tqdm import tqdm

from ssdcache._cache import Cache
from ssdcache._dataset import Dataset
from ssdcache._source.posix import SIMULATED_LATENCY, Delayed
from ssdcache.dali import readers

T = TypeVar("T")

_FILES, _MOST_BYTES, _BATCH = 5000, 250_000_000, 50
_PICTURES = 100  # different ones, which are repeated
_PEER_THREADS = 8  # as many as a DataLoader usually has workers
_SECONDS = 1.0  # for an epoch in which every step costs the same: all but ssdcache's first
_NEAR = 0.7  # of the local copy's rate


class _Rates(NamedTuple):
    """Images a second, in each of two epochs."""

    serial: list[float]
    threads: list[float]
    cached: list[float]
    local: list[float]


def run(folder: str | None, latency_ms: float) -> None:
    try:
        import nvidia.dali  # noqa: F401
    except ImportError:
        raise ImportError("The demo needs DALI; install ssdcache[dali].") from None
    gpu = bool(glob.glob("/dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    cores = min(8, len(os.sched_getaffinity(0)))
    decoder = "the GPU" if gpu else f"{cores} CPU core{'s' * (cores > 1)}"
    _say(
        "Reading shuffled images through DALI. The network is simulated: a file costs three "
        f"requests of {latency_ms:g} ms. Figures are images a second, after DALI's start-up."
    )
    with tempfile.TemporaryDirectory(prefix="ssdcache-demo-") as home:
        pictures = _read_pictures(folder, home) if folder else _make_pictures()
        race = _Race(home, pictures, latency_ms / 1000, cores, gpu)
        loading, decoding = race.run(decode=False), race.run(decode=True)
    _say(_meaning(loading, decoding, decoder))
    _say("Next, measure your own storage, and then run your own script through the cache:")
    click.echo("  ssdcache doctor /your/data\n  ssdcache run --root /your/data -- python train.py")


class _Race:
    """Four ways to read the same files."""

    def __init__(
        self, home: str, pictures: list[bytes], latency: float, cores: int, gpu: bool
    ) -> None:
        self._home, self._latency, self._cores, self._gpu = home, latency, cores, gpu
        fitting = _MOST_BYTES * len(pictures) // max(1, sum(map(len, pictures)))
        self._names = [f"{number}.jpg" for number in range(max(_BATCH, min(_FILES, fitting)))]
        os.mkdir(root := os.path.join(home, "images"))
        for number, name in enumerate(_progress(self._names, "Writing images")):
            Path(root, name).write_bytes(pictures[number % len(pictures)])
        self._root = root

    def run(self, decode: bool) -> _Rates:
        from nvidia.dali import fn

        def row(label: str, reader: Callable[[], Any], is_cold: bool = False) -> list[float]:
            rates = self._two_epochs(label, reader, decode, is_cold)
            click.echo(f"  {label:<34}{rates[0]:>10,.0f}{rates[1]:>10,.0f}")
            return rates

        def uncached(label: str, threads: int) -> list[float]:
            with ThreadPoolExecutor(threads) as pool:
                return row(label, lambda: self._uncached(pool))

        title = "Loading and decoding" if decode else f"Loading {len(self._names):,} files"
        click.echo(f"{title:<36}{'epoch 1':>10}{'epoch 2':>10}")
        same: dict[str, Any] = {"file_root": self._root, "files": self._names}
        same["random_shuffle"] = True
        serial = uncached("no cache, one file at a time", 1)
        threads = uncached(f"no cache, {_PEER_THREADS} files at a time", _PEER_THREADS)
        with (
            tempfile.TemporaryDirectory(dir=self._home) as empty,
            Cache(empty, storage_options={SIMULATED_LATENCY: self._latency}) as cache,
        ):
            label = "ssdcache, empty at first"
            cached = row(label, lambda: readers.file(cache=cache, **same)[0], is_cold=True)
        local = row("local copy (the ceiling)", lambda: fn.readers.file(**same)[0])
        click.echo()
        return _Rates(serial, threads, cached, local)

    def _uncached(self, pool: ThreadPoolExecutor) -> Any:
        from nvidia.dali import fn

        source = Delayed(self._latency)

        def read(name: str) -> Any:
            path = os.fsencode(os.path.join(self._root, name))
            return np.frombuffer(source.read(path, lambda _: True, False)[1] or b"", np.uint8)

        return fn.external_source(lambda: list(pool.map(read, random.sample(self._names, _BATCH))))

    def _two_epochs(
        self, label: str, reader: Callable[[], Any], decode: bool, is_cold: bool
    ) -> list[float]:
        from nvidia.dali import Pipeline, fn

        gpu = decode and self._gpu
        pipeline = Pipeline(_BATCH, self._cores, 0 if gpu else None)
        with pipeline:
            output = reader()
            if decode:
                images = fn.decoders.image(output, device="mixed" if gpu else "cpu")
                output = fn.resize(images, size=(96, 96))
            pipeline.set_outputs(output)
        pipeline.build()
        if not is_cold:
            pipeline.run()  # filling DALI's queue would weigh too much in part of an epoch
        rates = []
        for epoch, is_whole in ((1, is_cold), (2, False)):
            steps = _progress(range(-(-len(self._names) // _BATCH)), f"  {label}, epoch {epoch}")
            began, done = time.perf_counter(), 0
            for _ in steps:
                pipeline.run()
                done += _BATCH
                if (elapsed := time.perf_counter() - began) > _SECONDS and not is_whole:
                    break
            rates.append(done / elapsed)
        return rates


def _meaning(loading: _Rates, decoding: _Rates, decoder: str) -> str:
    cold, warm = loading.cached
    text = (
        f"With an empty cache, ssdcache loaded {cold / max(loading.serial):.1f} times as fast as "
        f"one file at a time, which is how DALI's own reader works, and "
        f"{cold / max(loading.threads):.1f} times as fast as {_PEER_THREADS} at a time. Epoch 2 "
        f"came from the cache, at {warm / loading.local[1]:.0%} of a local copy's rate. "
        f"Decoding on {decoder} holds even a local copy to {max(decoding.local):,.0f} images a "
        "second"
    )
    if decoding.cached[0] >= _NEAR * max(decoding.local):
        return (
            f"{text}. ssdcache is near that from epoch 1 on, so here the decoder is the limit. "
            "The faster it is, the more of the gain in loading you keep."
        )
    first, second = (rate / max(decoding.local) for rate in decoding.cached)
    return f"{text}; ssdcache reached {first:.0%} of that in epoch 1, and {second:.0%} in epoch 2."


def _say(text: str) -> None:
    click.echo(textwrap.fill(text, 80) + "\n")


def _progress(items: Sequence[T], doing: str) -> Iterable[T]:
    return tqdm(items, doing, leave=False, disable=None, bar_format="{l_bar}{bar:20}|")


def _read_pictures(folder: str, home: str) -> list[bytes]:
    with Cache(os.path.join(home, "pictures")) as cache:
        data = Dataset(folder, file_filters=["*.jpg", "*.jpeg", "*.png"], cache=cache)
        chosen = range(0, len(data), -(-len(data) // _PICTURES))
        return [bytes(data[index][0]) for index in _progress(chosen, "Reading your images")]


def _make_pictures() -> list[bytes]:
    from PIL import Image

    generator, pictures = np.random.default_rng(0), []
    for _ in range(_PICTURES):
        colours = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8))
        colours.resize((256, 192)).save(picture := io.BytesIO(), "JPEG", quality=90)
        pictures.append(picture.getvalue())
    return pictures
