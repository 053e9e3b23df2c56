"""A run that is resumed from any step gives the rest of the unbroken one."""

import itertools
import json

import pytest
import torch
from torch.utils import data

from ssdcache.torch import DataLoader
from tests.support.files import REPOSITORY
from tests.support.resuming import (
    BATCH,
    EPOCHS,
    ORDERS,
    STEPS,
    Indices,
    make_loader,
    seed_all,
    stored,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = {
    "no workers": {},
    "a worker": {"num_workers": 1},
    "a persistent worker": {"num_workers": 1, "persistent_workers": True},
}


def train(loader, first=0):
    """Return the batches, and a checkpoint from each step and from each epoch's end."""
    seen, saves = [], []
    for epoch in range(first, EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(batch.tolist())
            torch.rand(())  # as dropout does
            saves.append((len(seen), epoch, stored(loader.state_dict())))
        saves.append((len(seen), epoch + 1, stored(loader.state_dict())))
    return seen, saves


@pytest.mark.parametrize(
    ("order", "workers"),
    [
        *itertools.product(ORDERS, ["no workers"]),
        *itertools.product(["ours", "self-counting", "generator"], ["a worker"]),
        ("shuffle", "a persistent worker"),
    ],
)
def test_a_plain_loop_resumes_from_every_step(order, workers):
    seed_all(0)
    whole, saves = train(make_loader(order, **WORKERS[workers]))
    for step, own_epoch, state in saves[: 2 * (STEPS + 1)]:
        firsts = {step // STEPS, state["epoch"] + state["finished"]}
        if "sampler" in ORDERS[order]() and hasattr(ORDERS[order]()["sampler"], "set_epoch"):
            firsts |= {own_epoch, state["epoch"]}  # it says which epoch the script means
        for first in firsts:
            seed_all(1)
            loader = make_loader(order, **WORKERS[workers])
            loader.load_state_dict(state)
            assert train(loader, first)[0] == whole[step:], (step, first)


@pytest.mark.parametrize("order", ORDERS)
def test_a_run_may_be_broken_off_after_every_step(order):
    seed_all(0)
    whole, saves = train(make_loader(order))
    state = saves[0][2]
    for step in range(1, len(whole)):
        seed_all(step)
        for _ in range(2):  # also before it has taken one
            (loader := make_loader(order)).load_state_dict(state)
            state = stored(loader.state_dict())
        assert next(iter(loader)).tolist() == whole[step]
        torch.rand(())
        state = stored(loader.state_dict())


@pytest.mark.parametrize("order", ["ours", "shuffle"])
def test_resuming_draws_nothing_that_the_unbroken_run_did_not(order):
    first, second = make_loader(order), make_loader(order)
    next(batches := iter(first))
    state, random = first.state_dict(), torch.get_rng_state()
    expected = [(batch.tolist(), torch.rand(())) for batch in batches]
    torch.set_rng_state(random)
    second.load_state_dict(state)
    assert [(batch.tolist(), torch.rand(())) for batch in second] == expected


def test_the_state_of_our_sampler_is_json():
    next(iter(loader := make_loader("ours")))
    assert json.loads(json.dumps(loader.state_dict())) == loader.state_dict()


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_every_rank_can_resume_from_the_state_of_the_first(seeds, monkeypatch):
    def loaders(rank):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        seed_all(seeds[rank])
        sharded = DataLoader(Indices(), 2, sampler=data.DistributedSampler(Indices(), 2, rank))
        return sharded, DataLoader(Indices(), 2, shuffle=True, collate_fn=torch.stack)

    states, rests = [], []
    for loader in loaders(0):
        next(batches := iter(loader))
        states.append(stored(loader.state_dict()))
        rests.append(torch.cat(list(batches)).tolist())
    sharded, shuffled = loaders(1)
    sharded.load_state_dict(states[0])
    assert torch.cat(list(sharded)).tolist() == list(sharded.sampler)[2:]
    shuffled.load_state_dict(states[1])
    rest = torch.cat(list(shuffled)).tolist()
    assert len(rest) == len(rests[1]) and (rest == rests[1]) == (seeds[0] == seeds[1])


def test_batches_that_are_iterators_resume():
    class Lazy:
        def __iter__(self):
            indices = iter(range(6))
            return (itertools.islice(indices, 2) for _ in range(3))

    first, second = (DataLoader(Indices(), batch_sampler=Lazy()) for _ in range(2))
    assert next(iter(first)).tolist() == [0, 1]
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [[2, 3], [4, 5]]


@pytest.mark.parametrize("order", ["ours", "torch's", "shuffle", "generator"])
def test_states_that_0_1_0_saved_resume(order):
    """They are what `train` saved there. Only the next epochs of "shuffle" were not in them."""
    path = REPOSITORY / "tests/stored/loader-states-v1.pt"
    whole, saves = torch.load(path, weights_only=True)[order]
    for step, _, state in saves:
        (loader := make_loader(order)).load_state_dict(state)
        seen = train(loader, step // STEPS)[0]
        known = -step % STEPS if order == "shuffle" else None
        assert seen[:known] == whole[step:][:known]
        assert list(map(len, seen)) == [BATCH] * (len(whole) - step)
