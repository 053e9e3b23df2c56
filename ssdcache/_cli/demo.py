"""`ssdcache demo`."""

import glob
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from ssdcache._cache import Cache
from ssdcache._cli import output
from ssdcache._dataset import Dataset
from ssdcache._source.posix import SIMULATED_LATENCY, Delayed
from ssdcache.dali import readers

_MOST_IMAGES, _BATCH = 1000, 25


def run(folder: str | None, latency_ms: float) -> None:
    try:
        from nvidia.dali import fn
    except ImportError:
        raise ImportError("The demo needs DALI; install ssdcache[dali].") from None
    gpu = bool(glob.glob("/dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    with tempfile.TemporaryDirectory(prefix="ssdcache-demo-") as home:
        root = folder or _make_jpegs(os.path.join(home, "images"))
        latency = latency_ms / 1000
        with Cache(
            os.path.join(home, "cache"), storage_options={SIMULATED_LATENCY: latency}
        ) as cache:
            data = Dataset(root, file_filters=["*.jpg", "*.jpeg", "*.png"], cache=cache)
            names = [data.name(i) for i in range(0, len(data), -(-len(data) // _MOST_IMAGES))]
            steps, source = -(-len(names) // _BATCH), Delayed(latency)
            click.echo(
                f"Decoding {len(names):,} images on the {'GPU' if gpu else 'CPU'}. The network is "
                f"simulated: {latency_ms:g} ms for each of a file's three requests.\n"
            )

            def one_at_a_time(info: Any) -> Any:
                path = os.path.join(data.root, names[info.idx_in_epoch % len(names)])
                _, contents = source.read(os.fsencode(path), lambda _: True, False)
                return np.frombuffer(contents or b"", np.uint8)

            def cached() -> Any:
                return readers.file(file_root=root, files=names, random_shuffle=True, cache=cache)[
                    0
                ]

            def plain() -> Any:
                return fn.external_source(one_at_a_time, batch=False)

            ours, theirs = (_two_epochs(reader, steps, gpu) for reader in (cached, plain))
    rows = [
        ("images/s", "epoch 1", "epoch 2"),
        ("no cache, a file at a time", *(f"{rate:,.0f}" for rate in theirs)),
        ("ssdcache", *(f"{rate:,.0f}" for rate in ours)),
        ("speed-up", *(f"{a / b:.1f}x" for a, b in zip(ours, theirs))),
    ]
    click.echo("\n".join(output.table(rows)))


def _two_epochs(reader: Callable[[], Any], steps: int, gpu: bool) -> list[float]:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(_BATCH, min(8, len(os.sched_getaffinity(0))), 0 if gpu else None)
    with pipeline:
        images = fn.decoders.image(reader(), device="mixed" if gpu else "cpu")
        pipeline.set_outputs(fn.resize(images, size=(96, 96)))
    pipeline.build()
    rates = []
    for _ in range(2):
        began = time.perf_counter()
        for _ in range(steps):
            pipeline.run()
        rates.append(steps * _BATCH / (time.perf_counter() - began))
    return rates


def _make_jpegs(root: str) -> str:
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(_MOST_IMAGES):
        os.makedirs(folder := os.path.join(root, f"class{number % 10}"), exist_ok=True)
        colours = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
        colours.resize((256, 192)).save(os.path.join(folder, f"{number}.jpg"), quality=90)
    return root
