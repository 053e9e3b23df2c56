"""`ssdcache demo`."""

import glob
import io
import os
import shutil
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import click
import numpy as np
from tqdm import tqdm

from ssdcache._cache import Cache
from ssdcache._dataset import Dataset
from ssdcache._source.posix import SIMULATED_LATENCY, Delayed
from ssdcache.dali import readers

T = TypeVar("T")

_MOST_LOADED, _MOST_DECODED, _BATCH = 5000, 1000, 50
_PEER_THREADS = 8  # as many as a DataLoader usually has workers
_PEER_SECONDS = 1.0  # without a cache every step costs the same, so part of an epoch will do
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
        root = folder or _make_jpegs(os.path.join(home, "images"))
        with Cache(os.path.join(home, "listing")) as cache:
            data = Dataset(root, file_filters=["*.jpg", "*.jpeg", "*.png"], cache=cache)
            names = [data.name(i) for i in _spread(range(len(data)), _MOST_LOADED)]
        race = _Race(home, data.root, names, latency_ms / 1000, cores, gpu)
        loading = race.run(f"Loading {len(names):,} files", names, decode=False)
        fewer = _spread(names, _MOST_DECODED)
        decoding = race.run(f"Loading and decoding {len(fewer):,}", fewer, decode=True)
    _say(_meaning(loading, decoding, decoder))
    _say("Next, measure your own storage, and then run your own script through the cache:")
    click.echo("  ssdcache doctor /your/data\n  ssdcache run --root /your/data -- python train.py")


class _Race:
    """Four ways to read the same files."""

    def __init__(
        self, home: str, root: str, names: Sequence[str], latency: float, cores: int, gpu: bool
    ) -> None:
        self._home, self._root, self._latency = home, root, latency
        self._cores, self._gpu = cores, gpu
        self._copy = os.path.join(home, "copy")
        for name in _progress(names, "Making a local copy"):
            os.makedirs(os.path.dirname(target := os.path.join(self._copy, name)), exist_ok=True)
            shutil.copyfile(os.path.join(root, name), target)

    def run(self, title: str, names: Sequence[str], decode: bool) -> _Rates:
        from nvidia.dali import fn

        def row(label: str, reader: Callable[[], Any], seconds: float = float("inf")) -> Any:
            rates = self._two_epochs(label, reader, len(names), decode, seconds)
            click.echo(f"  {label:<34}{rates[0]:>10,.0f}{rates[1]:>10,.0f}")
            return rates

        def uncached(label: str, threads: int) -> Any:
            with ThreadPoolExecutor(threads) as pool:
                return row(label, lambda: self._uncached(names, pool), _PEER_SECONDS)

        click.echo(f"{title:<36}{'epoch 1':>10}{'epoch 2':>10}")
        listed: dict[str, Any] = {"files": list(names), "random_shuffle": True}
        serial = uncached("no cache, one file at a time", 1)
        threads = uncached(f"no cache, {_PEER_THREADS} files at a time", _PEER_THREADS)
        empty = tempfile.mkdtemp(dir=self._home)
        with Cache(empty, storage_options={SIMULATED_LATENCY: self._latency}) as cache:
            cached = row(
                "ssdcache, empty at first",
                lambda: readers.file(file_root=self._root, cache=cache, **listed)[0],
            )
        local = row(
            "local copy (the ceiling)", lambda: fn.readers.file(file_root=self._copy, **listed)[0]
        )
        click.echo()
        return _Rates(serial, threads, cached, local)

    def _uncached(self, names: Sequence[str], pool: ThreadPoolExecutor) -> Any:
        from nvidia.dali import fn

        source, random = Delayed(self._latency), np.random.default_rng(0)

        def read(index: int) -> Any:
            path = os.fsencode(os.path.join(self._root, names[index]))
            return np.frombuffer(source.read(path, lambda _: True, False)[1] or b"", np.uint8)

        return fn.external_source(
            lambda: list(pool.map(read, random.integers(len(names), size=_BATCH).tolist()))
        )

    def _two_epochs(
        self, label: str, reader: Callable[[], Any], count: int, decode: bool, seconds: float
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
        rates = []
        for epoch in (1, 2):
            steps = _progress(range(-(-count // _BATCH)), f"  {label}, epoch {epoch}")
            began, done = time.perf_counter(), 0
            for _ in steps:
                pipeline.run()
                done += _BATCH
                if (elapsed := time.perf_counter() - began) > seconds:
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
        return f"{text}. Epoch 1 is already near that, so epoch 2 has little left to gain."
    first, second = (rate / max(decoding.local) for rate in decoding.cached)
    return f"{text}; ssdcache reached {first:.0%} of that in epoch 1, and {second:.0%} in epoch 2."


def _say(text: str) -> None:
    click.echo(textwrap.fill(text, 80) + "\n")


def _progress(items: Sequence[T], doing: str) -> Iterable[T]:
    return tqdm(items, doing, leave=False, disable=None, bar_format="{l_bar}{bar:20}|")


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most)]


def _make_jpegs(root: str) -> str:
    from PIL import Image

    random, pictures = np.random.default_rng(0), []
    for _ in range(100):
        colours = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
        colours.resize((256, 192)).save(picture := io.BytesIO(), "JPEG", quality=90)
        pictures.append(picture.getvalue())
    for number in _progress(range(_MOST_LOADED), "Making images"):
        os.makedirs(folder := os.path.join(root, f"class{number % 10}"), exist_ok=True)
        with open(os.path.join(folder, f"{number}.jpg"), "wb") as file:
            file.write(pictures[number % len(pictures)])
    return root
