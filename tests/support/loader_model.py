"""Generating training runs, and running them with any loader."""

import itertools
import mmap
import os
import random
import subprocess
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import data

import ssdcache
from tests.support import samplers
from tests.support.files import write
from tests.support.resuming import Shuffled, seed_all, stored
from tests.support.samplers import BATCH_SAMPLERS, CHANGES, COUNT, NOT_FOR_WORKERS

EPOCHS, MOST_STEPS = 3, 12
NAMES = [f"{index // 8}/{index:02}" for index in range(COUNT)]
SAMPLERS = samplers.SAMPLERS | {
    "distributed": lambda pool: data.DistributedSampler(range(COUNT), 2, 1),  # its length is fixed
    "ours": lambda pool: ssdcache.torch.DistributedSampler(pool, 1, 0, batch_size=4),
    "ours, second of two": lambda pool: ssdcache.torch.DistributedSampler(pool, 2, 1, batch_size=4),
    "python's shuffle": lambda pool: Shuffled(random.shuffle),
    "numpy's shuffle": lambda pool: Shuffled(np.random.shuffle),
}
#: The others draw between the steps from a generator that training shares, or keep a state.
RESUMABLE = [*samplers.KNOWN, *(name for name in SAMPLERS if name not in samplers.SAMPLERS)]


def in_place(path, new):
    with open(path, "r+b") as file:
        file.write(new)


def mapped(path, new):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[: len(new)] = new


def through_a_link(path, new):
    (link := path.parents[2] / "link").symlink_to(path)
    link.write_bytes(new)
    link.unlink()


def by_a_program(*command):
    def edit(path, new):
        (spare := path.parents[2] / "spare").write_bytes(new)
        os.utime(spare, ns=(0, path.stat().st_mtime_ns))
        subprocess.run([*command, spare, path], check=True)

    return edit


EDITS = {
    "in place": in_place,
    "longer": lambda path, new: path.write_bytes(new * 2),
    "mapped": mapped,
    "through a link": through_a_link,
    "cp -p": by_a_program("cp", "-p"),
    "mv": by_a_program("mv"),
    "rm": lambda path, new: subprocess.run(["rm", path], check=True),
}


@dataclass
class Case:
    sampler: str
    batch_size: int | None
    drop_last: bool
    workers: int
    is_persistent: bool
    is_composite: bool
    steps: list[int]  #: after how many each epoch is cut short, unless it ends first
    changes: dict[tuple[int, int], str]  #: by epoch and step
    edits: list[dict[int, str]]  #: after each epoch, by file
    resumes: set[tuple[int, int]]  #: by epoch and step. Step -1 is before the epoch


def generate(seed):
    """Even seeds take each sampler in turn, and odd ones each that can be resumed."""
    rng, resumes = random.Random(seed), seed % 2
    names = RESUMABLE if resumes else [*SAMPLERS, *BATCH_SAMPLERS]
    name = names[seed // 2 % len(names)]
    workers = 0 if name in NOT_FOR_WORKERS else rng.choice([0, 0, 0, 0, 0, 1, 2])
    places = list(itertools.product(range(EPOCHS), range(-1, 6)))
    changed = [] if resumes else rng.sample(places, rng.randrange(5))
    return Case(
        sampler=name,
        batch_size=(size := rng.choice([4, 4, 4, 7, None])),
        drop_last=bool(size) and rng.random() < 0.3,
        workers=workers,
        is_persistent=bool(workers) and rng.random() < 0.5,
        is_composite=rng.random() < 0.3,
        steps=[rng.choice([2, MOST_STEPS, MOST_STEPS, MOST_STEPS]) for _ in range(EPOCHS)],
        changes={place: rng.choice(list(CHANGES)) for place in changed},
        edits=[
            {index: rng.choice(list(EDITS)) for index in rng.sample(range(COUNT), rng.randrange(5))}
            for _ in range(EPOCHS - 1)
        ],
        resumes=set(rng.sample(places, 4 * resumes)),
    )


class Files:
    """It reads with `open`, and draws as a random transform does."""

    def __init__(self, paths, is_noisy):
        self.paths, self.is_noisy = paths, is_noisy

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if isinstance(index, list | tuple):  # an index, and what to do with its sample
            return [self[index[0]], index[1]]
        try:
            text = self.read(int(index)).decode()
        except FileNotFoundError:
            text = None
        return [int(index), text, *(draws() if self.is_noisy else ())]

    def read(self, index):
        return self.paths[index].read_bytes()


def draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


def make_loader(case, kind, files, pool):
    dataset = files
    if case.is_composite and case.sampler != "pairs":
        halves = range(COUNT // 2), range(COUNT - 1, COUNT // 2 - 1, -1)
        dataset = data.ConcatDataset([data.Subset(files, half) for half in halves])
    if case.sampler in BATCH_SAMPLERS:
        options = {"batch_sampler": BATCH_SAMPLERS[case.sampler]()}
    else:
        options = {"sampler": SAMPLERS[case.sampler](pool)}
        options |= {"batch_size": case.batch_size, "drop_last": case.drop_last}
    options |= {"num_workers": case.workers, "persistent_workers": case.is_persistent}
    return kind(dataset, collate_fn=list, **options)


def restarted(loader, make):
    """Do what a new process would: make a loader, then load a checkpoint, with the generators."""
    state = stored(loader.state_dict())
    torchs, pythons, numpys = torch.get_rng_state(), random.getstate(), np.random.get_state()
    seed_all(99)
    (loader := make()).load_state_dict(state)
    torch.set_rng_state(torchs), random.setstate(pythons), np.random.set_state(numpys)
    return loader


def contents(name, epoch):
    return f"{name} as of epoch {epoch}".encode()


def new_files(folder):
    return write(folder / "data", {name: contents(name, 0) for name in NAMES})


def train(case, top, kind=data.DataLoader, reader=Files):
    """Return all that a script sees, and its dataset. Only our loader is broken off."""

    def make():
        return make_loader(case, kind, files, pool)

    def begin():
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        return iter(loader)

    # No checkpoint holds a worker's generators.
    files = reader([top / name for name in NAMES], not (case.workers and case.resumes))
    resumes = case.resumes if hasattr(kind, "state_dict") else ()
    seed_all(0)
    pool, seen, is_over = list(range(COUNT)), [], True
    loader = make()
    for epoch in range(EPOCHS):
        if change := case.changes.get((epoch, -1)):
            CHANGES[change](loader, pool)
        # Only `set_epoch` can tell a loader that an epoch which was cut short is not to go on.
        if (epoch, -1) in resumes and (is_over or hasattr(loader.sampler, "set_epoch")):
            loader = restarted(loader, make)
        batches, is_over = begin(), True
        for step in range(case.steps[epoch]):
            if change := case.changes.get((epoch, step)):
                CHANGES[change](loader, pool)
            try:
                batch = next(batches)
            except StopIteration:
                break
            except LookupError as error:  # a sampler has failed, or gone past the last sample
                batch = type(error).__name__
            seen.append([epoch, step, batch, draws()])
            if (epoch, step) in resumes:
                loader = restarted(loader, make)
                if step + 1 == len(loader):
                    break
                batches = begin()
        else:
            is_over = False
        del batches
        for index, edit in case.edits[epoch].items() if epoch < EPOCHS - 1 else ():
            path, new = files.paths[index], contents(NAMES[index], epoch + 1)
            EDITS[edit](path, new) if path.exists() else path.write_bytes(new)
    return seen, files
