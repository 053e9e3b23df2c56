"""What the two examples share: starting the ranks, and the training loop."""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from torch import nn

import ssdcache


def launch(train):
    parser = argparse.ArgumentParser()
    parser.add_argument("data", help="a folder of images for each class")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--spawn", type=int, metavar="N", help="start N ranks with mp.spawn")
    options = parser.parse_args()
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # on several nodes, set it to the first
    os.environ.setdefault("MASTER_PORT", "29500")
    if options.spawn:
        torch.multiprocessing.spawn(_rank, (options.spawn, train, options), options.spawn)
    else:
        _rank(*ssdcache.ranks()[:2], train, options)


def _rank(rank, world_size, train, options):
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if gpu else "gloo", rank=rank, world_size=world_size)
    place = ssdcache.ranks()  # the shard follows place.rank, and the GPU place.device
    if gpu:
        torch.cuda.set_device(place.device)
    train(options, place)
    dist.destroy_process_group()


def fit(batches, classes, cache, options, place):
    device = torch.device("cuda", place.device) if torch.cuda.is_available() else "cpu"
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, classes)).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(options.epochs):
        totals = torch.zeros(2, device=device)
        for images, labels in batches(epoch):
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals[0] += len(labels)
            totals[1] += len(labels) * loss.detach()
        dist.all_reduce(totals)
        if place.rank == 0:
            samples, loss = totals.tolist()
            print(
                f"epoch {epoch}: {samples:.0f} samples on {place.world_size} ranks, "
                f"loss {loss / samples:.3f}, {cache.stats()['hit_rate']:.0%} hits so far"
            )
