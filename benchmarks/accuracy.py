"""Does the placement change what a model with BatchNorm learns?

Eight ranks are played in one process. Each normalises its own batch and their gradients are
averaged, and rank 0's running statistics are kept, all as under DistributedDataParallel.
"""

import statistics

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import ssdcache
from benchmarks.harness import table

RANKS, BATCH, EPOCHS, SEEDS = 8, 16, 12, 10


def _train(placement, seed):
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), test_size=0.3, random_state=0)
    train = torch.tensor(sorted(train, key=lambda index: labels[index]))  # as class folders are
    data = ssdcache.Dataset("/digits", files=[f"{labels[i]}/{i}.png" for i in train])
    options = {"seed": seed, "num_shards": RANKS, "placement": placement, "last_batch": "drop"}
    schedules = [ssdcache.Schedule(data, BATCH, shard_id=i, **options) for i in range(RANKS)]
    torch.manual_seed(seed)
    norms = nn.BatchNorm2d(16), nn.BatchNorm2d(32)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), norms[0], nn.ReLU(), nn.Conv2d(16, 32, 3), norms[1], nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for epoch in range(EPOCHS):
        for step in range(len(schedules[0])):
            optimizer.zero_grad()
            for rank, schedule in enumerate(schedules):
                for norm in norms:
                    norm.momentum = 0.0 if rank else 0.1
                batch = train[schedule.batch(epoch, step)]
                (
                    nn.functional.cross_entropy(model(images[batch]), labels[batch]) / RANKS
                ).backward()
            optimizer.step()
    return 100 * (model.eval()(images[test]).argmax(1) == labels[test]).float().mean().item()


def placements(bench):
    def scores(placement):
        torch.set_num_threads(1)
        return [_train(placement, seed) for seed in range(SEEDS)]

    rows = []
    for placement in ("none", "nearby", "fixed"):
        found = bench.once(lambda _, placement=placement: scores(placement))
        figures = statistics.mean(found), statistics.stdev(found), min(found), max(found)
        rows.append([placement, *(f"{figure:.2f}" for figure in figures)])
    table(["Placement", "mean accuracy, %", "standard deviation", "worst", "best"], rows)


TABLES = [placements]
