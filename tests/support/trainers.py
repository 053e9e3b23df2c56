"""Scripts that know nothing of ssdcache: `trainers.py ROOT OUT MOUNT_CONTROL CASE...`.

Each case reads its own folder of the root for two epochs. It reports a digest of its batches and of
the random generators afterwards, and what the slow mount has served meanwhile.
"""

import hashlib
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data

OPENS, BYTES = 9, 11  # words of the slow mount's control file


def pillow(path):
    return np.array(Image.open(path))


def opencv(path):
    import cv2

    return cv2.imread(path)


def vision(path):
    import torchvision

    return torchvision.io.decode_image(path)


def sound(path):
    import soundfile

    return soundfile.read(path)[0]


def hdf5(path):
    import h5py

    with h5py.File(path, "r") as file:
        return file["x"][:]


def video(path):
    import av

    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def descriptor(path):
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
        return np.frombuffer(file.read(), np.uint8).copy()


#: For each library: its files' suffix, and how a script reads one.
LIBRARIES = {
    "pillow": ("png", pillow),
    "opencv": ("png", opencv),
    "vision": ("png", vision),
    "sound": ("wav", sound),
    "hdf5": ("h5", hdf5),
    "video": ("mp4", video),
    "descriptor": ("npy", descriptor),
    "pathlib": ("npy", lambda path: np.array(list(Path(path).read_bytes()))),
    "numpy": ("npy", np.load),
    "mapped": ("npy", lambda path: np.array(np.load(path, mmap_mode="r"))),
    "fromfile": ("npy", lambda path: np.fromfile(path, np.uint8)),
    "torch": ("pt", torch.load),
}


class Pairs(data.Dataset):
    """An image and a mask under unrelated names, with random draws from every generator."""

    def __init__(self, folder, library="pillow"):
        self.images, self.masks = (sorted(Path(folder, kind).iterdir()) for kind in "ab")
        self.library, self.calls = library, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.calls += 1
        read, noise = LIBRARIES[self.library][1], random.random() + np.random.rand()
        image = read(str(self.images[index]))
        return image, read(str(self.masks[index])), torch.rand(1) + noise, self.calls, index


class Stream(data.IterableDataset):
    def __init__(self, folder):
        self.pairs = Pairs(folder)

    def __iter__(self):
        return (self.pairs[index] for index in range(len(self.pairs)))


def loader(dataset, **options):
    return data.DataLoader(dataset, 4, **{"shuffle": True} | options)


def augmented():
    from torchvision import transforms

    return transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])


def image_folder(folder):
    from torchvision.datasets import ImageFolder

    return loader(ImageFolder(folder, augmented()), num_workers=2)


def coco(folder):
    from torchvision.datasets import CocoDetection

    dataset = CocoDetection(folder, f"{folder}/annotations.json", augmented())
    return loader(dataset, num_workers=1, collate_fn=list)


def timm(folder):
    from timm.data import create_dataset, create_loader

    options = {"is_training": True, "use_prefetcher": False, "num_workers": 2}
    return create_loader(create_dataset("", folder), (3, 8, 8), 4, **options)


def hugging_face(folder):
    from datasets import load_dataset

    dataset = load_dataset("imagefolder", data_dir=folder, split="train")
    return loader(dataset.with_format("torch"), num_workers=1)


def started_by(method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    return lambda folder: loader(Pairs(folder), **options)


def shared_generator(folder):
    """Its sampler draws between the samples' draws, so it cannot simply be read ahead."""
    dataset = data.ConcatDataset([data.Subset(Pairs(folder), range(i, 48, 2)) for i in (0, 1)])
    sampler = data.RandomSampler(dataset, generator=torch.default_generator)
    return loader(dataset, shuffle=None, sampler=sampler)


CASES = {
    **{name: lambda folder, name=name: loader(Pairs(folder, name)) for name in LIBRARIES},
    **{method: started_by(method) for method in ("fork", "spawn", "forkserver")},
    **{case.__name__: case for case in (image_folder, coco, timm, hugging_face, shared_generator)},
    "iterable": lambda folder: loader(Stream(folder), shuffle=None, num_workers=1),
}


def served():
    """Return the opens and bytes that the slow mount has counted."""
    words = memoryview(Path(sys.argv[3]).read_bytes()).cast("q")
    return np.array([words[OPENS], words[BYTES]])


def fingerprint(value):
    if isinstance(value, list | tuple | dict):
        return [*map(fingerprint, value.items() if isinstance(value, dict) else value)]
    return hashlib.sha256(np.array(value).tobytes()).hexdigest()


def generators():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def seed():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)


def wait_for(start, opens):
    """Return how many files the source has opened, once that is enough or it has had its time."""
    import time

    deadline = time.monotonic() + 20
    while (served() - start)[0] < opens and time.monotonic() < deadline:
        time.sleep(0.01)
    return int((served() - start)[0])


def two_epochs(name):
    batches = CASES[name](f"{sys.argv[1]}/{name}")
    seed()
    seen, traffic, ahead = [], [], None
    for _ in range(2):
        start = served()
        for batch in batches:
            seen.append(fingerprint(batch))
            if ahead is None:
                ahead = wait_for(start, json.loads(os.environ["AHEAD"]).get(name, 0))
        traffic.append((served() - start).tolist())
    return {"batches": [seen, generators()], "traffic": traffic, "ahead": ahead}


def lightning(folder):
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            record(batch)
            return self.weight * batch[2].mean()

        def on_train_epoch_end(self):
            torch.distributed.barrier()
            marks.append(served())
            torch.distributed.barrier()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(Model(), loader(Pairs(folder), num_workers=1))


def accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    batches = accelerator.prepare(loader(Pairs(folder)))
    for _ in range(2):
        for batch in batches:
            record(batch)
        torch.distributed.barrier()
        marks.append(served())
        torch.distributed.barrier()


def record(batch):
    if not indices:
        ahead.append(wait_for(marks[0], json.loads(os.environ["AHEAD"]).get("ranks", 0)))
    seen.append(fingerprint(batch))
    indices.extend(batch[4].tolist())


def on_two_ranks(framework):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    for log in (seen, indices, marks, ahead):
        log.clear()
    marks.append(served())
    torch.distributed.barrier()
    seed()
    framework(f"{sys.argv[1]}/{framework.__name__}")
    found = {"batches": [seen[:], generators()], "indices": indices[:], "ahead": ahead[0]}
    return found | {"traffic": np.diff(marks, axis=0).tolist()}


seen, indices, marks, ahead = [], [], [], []

if __name__ == "__main__":
    frameworks = {"lightning": lightning, "accelerate": accelerate}
    report = {
        name: on_two_ranks(frameworks[name]) if name in frameworks else two_epochs(name)
        for name in sys.argv[4:]
    }
    Path(f"{sys.argv[2]}.{os.environ.get('RANK', 0)}").write_text(json.dumps(report))
