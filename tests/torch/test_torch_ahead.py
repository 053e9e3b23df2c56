"""The loader beside torch's: reading ahead must change nothing that a script can see."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import ssdcache
from ssdcache.torch import DataLoader, DistributedSampler
from tests.support.files import REPOSITORY, numbered
from tests.support.processes import free_port, result, start

COUNT = 24


class Noisy:
    """Draws as a random transform does, and notes which samples came unannounced."""

    def __init__(self):
        self.announced, self.surprises = set(), []

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.surprises += [index] * (index not in self.announced)
        return index, torch.rand(()).item(), random.random()

    def prefetch(self, indices):
        self.announced.update(indices)


class Lazy:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return (int(self.draw()) for _ in range(COUNT))


class Eager:
    def __iter__(self):
        return iter(torch.randperm(COUNT).view(-1, 4).tolist())


class Stateful:
    def __init__(self):
        self.order, self.given = list(range(COUNT)), 0

    def __iter__(self):
        random.shuffle(self.order)
        for index in self.order:
            self.given += 1
            yield index


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * COUNT, COUNT)},
    "lazy torch": lambda: {"sampler": Lazy(lambda: torch.randint(COUNT, ()))},
    "lazy random": lambda: {"sampler": Lazy(lambda: random.randrange(COUNT))},
    "lazy numpy": lambda: {"sampler": Lazy(lambda: np.random.randint(COUNT))},
    "eager": lambda: {"batch_sampler": Eager(), "batch_size": 1},
    "stateful": lambda: {"sampler": Stateful()},
}


def history(kind, sampler, workers):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    options = {"batch_size": 4, "num_workers": workers} | SAMPLERS[sampler]()
    loader, seen = kind(Noisy(), collate_fn=list, **options), []
    for steps in (2, None):  # the first epoch is cut short
        for batch in itertools.islice(loader, steps):
            seen.append((batch, torch.rand(()).item(), getattr(loader.sampler, "given", 0)))
    return seen, loader.dataset.surprises


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batches_and_draws_are_torchs(sampler, workers):
    ours, surprises = history(DataLoader, sampler, workers)
    assert ours == history(data.DataLoader, sampler, workers)[0]
    assert not surprises or sampler in ("lazy torch", "lazy random")


def test_an_order_that_cannot_be_foreseen_is_reported_once(warned):
    class Unforeseeable(Noisy):
        pass

    loader = DataLoader(Unforeseeable(), 2, **SAMPLERS["lazy torch"]())
    assert sum(1 for _ in loader) == COUNT // 2
    for _ in loader:
        pass
    (warning,) = warned()
    assert "Unforeseeable are not fetched ahead" in warning


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ours", [False, True])
def test_passes_under_way_at_once_do_not_disturb_each_other(ours, workers):
    def make():
        sampler = DistributedSampler(range(12), batch_size=2) if ours else None
        return DataLoader(range(12), 2, sampler=sampler, num_workers=workers, collate_fn=list)

    loader, resumed = make(), make()
    whole = list(loader)
    assert list(zip(loader, loader)) == list(zip(whole, whole))
    outer = iter(loader)
    next(outer), next(iter(loader)), next(outer)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(outer) == whole[2:]


def test_a_sampler_that_draws_at_once_resumes():
    first, second = (DataLoader(Noisy(), batch_sampler=Eager()) for _ in range(2))
    seen = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    seen += [batch for batch in second]  # noqa: C416 (list() would ask for a length)
    assert sorted(index for batch in seen for index in batch[0].tolist()) == list(range(COUNT))


def test_a_loader_that_0_1_0_pickled_goes_on():
    """It was DataLoader(range(12), 2, shuffle=True, collate_fn=list), after two steps."""
    loader, seen = pickle.loads((REPOSITORY / "tests/stored/loader-v1.pickle").read_bytes())
    loader.load_state_dict(loader.state_dict())
    assert sorted(itertools.chain(*seen, *loader)) == list(range(12))


@pytest.mark.parametrize("manifest", [np.arange(3), {"a": 1}, "list.json"])
def test_a_datasets_own_manifest_is_not_taken_for_ours(manifest):
    dataset = Noisy()
    dataset._manifest, dataset.fingerprint = manifest, "mine"
    assert "mine" in DataLoader(dataset).state_dict()["identity"].values()


def test_a_dataset_that_uses_no_cache_is_warned_of_once(root, warned):
    class Wrapper:
        inner = ssdcache.Dataset(numbered(root, 4))

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.inner[index][1]

    list(DataLoader(Wrapper()))
    assert not warned()
    loader = DataLoader(data.Subset(data.TensorDataset(torch.zeros(4)), [0, 1]))
    list(loader), list(loader)
    (warning,) = warned()
    assert "TensorDataset reads nothing through a cache" in warning


def test_under_accelerate_every_sample_comes_once_and_announced(root):
    code = """
        import json, sys, torch, ssdcache

        class Data(ssdcache.Dataset):
            announced = set()

            def __getitem__(self, index):
                assert index in self.announced
                return index

            def prefetch(self, indices):
                self.announced.update(indices)

        data = Data(sys.argv[1])
        sampler = ssdcache.torch.DistributedSampler(data, batch_size=4)
        loaders = [ssdcache.torch.DataLoader(data, 4, sampler=sampler)]
        loaders.append(ssdcache.torch.DataLoader(data, 4, shuffle=True))
        import accelerate
        accelerator, epochs = accelerate.Accelerator(cpu=True), []
        for loader in accelerator.prepare(*loaders):
            for epoch in range(2):
                data.announced.clear()
                seen = [accelerator.gather_for_metrics(batch) for batch in loader]
                epochs.append(torch.cat(seen).tolist())
                assert len(data.announced) <= 32
        accelerator.end_training()
        print(json.dumps(epochs))
    """
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    numbered(root, 61)
    ranks = [start(code, root, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    for epochs in map(result, ranks):
        assert list(map(sorted, epochs)) == [list(range(61))] * 4
        assert epochs[0] != epochs[1]
