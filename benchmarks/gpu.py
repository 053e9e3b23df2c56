"""Photographs repeated to 100,000 files, at 2 ms, decoded on the GPU. Needs torchvision."""

import itertools
import time

from nvidia.dali import fn, types

from benchmarks import loaders
from benchmarks.harness import names_in
from tests.support.slowfs import slow_mount

COUNT, BATCH = 100_000, 256


def _decode(jpegs):
    images = fn.decoders.image_random_crop(jpegs, device="mixed")
    images = fn.resize(images, size=(224, 224))
    return fn.crop_mirror_normalize(images, dtype=types.FLOAT16, output_layout="HWC", std=255.0)


ON_GPU = {"batch": BATCH, "then": _decode, "threads": 8, "device": 0}


def training(bench):
    def train(reader):
        import torch
        import torchvision
        from nvidia.dali.plugin.pytorch import DALIClassificationIterator

        def step(images, labels):
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(images.permute(0, 3, 1, 2))
                torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.backends.cudnn.benchmark = True
        model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        for _ in range(10):  # so that neither epoch holds cuDNN's tuning or nvJPEG's loading
            step(torch.rand(BATCH, 224, 224, 3).half().cuda(), torch.zeros(BATCH).long().cuda())
        loaders.rate(loaders.pipeline(loaders.native(bench.options.photos), **ON_GPU), BATCH)
        torch.cuda.synchronize()
        marks = [time.perf_counter()]  # CUDA has started, as in NVIDIA's own example
        pipe = loaders.pipeline(reader, **ON_GPU)
        loader = DALIClassificationIterator(pipe, reader_name="Reader")
        marks.append(time.perf_counter())
        for _ in range(2):
            for (batch,) in loader:
                step(batch["data"], batch["label"].cuda(non_blocking=True).squeeze(1).long())
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
        set_up, first, second = (end - start for start, end in itertools.pairwise(marks))
        return {
            "s to the first batch": set_up,
            "epoch 2, images/s": COUNT / second,
            "epoch 1 over epoch 2": first / second,
            "with that set-up": (set_up + first) / second,
        }

    with slow_mount(local := bench.photographs(COUNT), 2) as mount:
        options = {"name": "Reader", "pad_last_batch": True}
        contenders = {
            "ssdcache": lambda _: train(loaders.ours(mount.path, **options)),
            "fn.readers.file, local copy": lambda _: train(loaders.native(local, **options)),
        }
        bench.compare("ResNet-50", contenders)


def no_model(bench):
    def epochs(reader, **settings):
        pipe = loaders.pipeline(reader, **ON_GPU, **settings)
        return {
            "cold, images/s": loaders.rate(pipe, COUNT),
            "warm, images/s": loaders.rate(pipe, COUNT),
        }

    def on_the_mount(reader, steps, **settings):
        pipe = loaders.pipeline(reader, **ON_GPU, **settings)
        loaders.rate(pipe, BATCH)
        return {"cold, images/s": loaders.rate(pipe, steps * BATCH)}

    def local_copy(**arguments):
        pipe = loaders.pipeline(loaders.native(local, **arguments), **ON_GPU)
        loaders.rate(pipe, 20 * BATCH)
        return {"warm, images/s": loaders.rate(pipe, COUNT // 2)}

    with slow_mount(local := bench.photographs(COUNT), 2) as mount:
        root, names = mount.path, names_in(local)
        contenders = {
            "ssdcache": lambda _: epochs(loaders.ours(root)),
            "fn.readers.file": lambda _: on_the_mount(loaders.native(root), 2),
            "write-through callback, 8 workers": lambda scratch: on_the_mount(
                loaders.write_through(root, names, scratch), 12, py_num_workers=8
            ),
            "fn.readers.file, local copy, mmap on": lambda _: local_copy(),
            "fn.readers.file, local copy, mmap off": lambda _: local_copy(dont_use_mmap=True),
        }
        bench.compare("No model", contenders)


TABLES = [training, no_model]
