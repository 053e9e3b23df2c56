"""Generated loaders beside plain torch: each call to the sampler, each batch and each draw."""

import contextlib
import gc
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

import ssdcache
from ssdcache._predict import ahead
from ssdcache._predict import samplers as copies
from ssdcache._predict.sandbox import Sandbox
from tests.support.samplers import (
    BATCH_SAMPLERS,
    CHANGES,
    COUNT,
    KNOWN,
    NOT_FOR_WORKERS,
    SAMPLERS,
    Made,
    seeded,
)


class Noisy:
    def __init__(self):
        self.announced = []

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return np.asarray(index).tolist(), torch.rand(()).item(), random.random()

    def prefetch(self, indices):
        self.announced += indices


def history(name, batch_size, workers, is_persistent, lengths, changes):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    pool, workers = list(range(COUNT)), 0 if name in NOT_FOR_WORKERS else workers
    if name in SAMPLERS:
        options = {"sampler": (sampler := SAMPLERS[name](pool)), "batch_size": batch_size}
    else:
        options = {"batch_sampler": (sampler := BATCH_SAMPLERS[name]())}
    options |= {"num_workers": workers, "persistent_workers": bool(workers) and is_persistent}
    loader, seen = data.DataLoader(Noisy(), collate_fn=list, **options), []
    for length in lengths:
        batches = iter(loader)
        for step in range(length):  # past the end too, and past an error
            if step in changes:
                CHANGES[changes[step]](loader, pool)
            try:
                seen.append(next(batches))
            except (StopIteration, KeyError, AssertionError) as error:
                seen.append(type(error))
            draws = torch.rand(()).item(), random.random(), np.random.rand()
            generator = getattr(sampler, "generator", None) or seeded()
            calls = list(getattr(sampler, "calls", ()))
            seen.append((draws, hash(generator.get_state().numpy().tobytes()), calls))
    return seen, loader.dataset.announced


@pytest.mark.parametrize("name", [*SAMPLERS, *BATCH_SAMPLERS])
def test_a_generated_loader_is_torchs_at_every_step(root, name):
    @settings(max_examples=5, phases=[Phase.generate])  # shrinking would take minutes
    @given(
        batch_size=st.sampled_from([4, None, 7]),
        workers=st.sampled_from([0, 0, 0, 1]),
        is_persistent=st.booleans(),
        lengths=st.tuples(st.sampled_from([9, 2, 30]), st.sampled_from([9, 30])),
        changes=st.dictionaries(st.integers(0, 4), st.sampled_from(list(CHANGES)), max_size=3),
    )
    def compare(**case):
        expected, _ = history(name, **case)
        with ssdcache.enable(root, cache=cache):
            seen, announced = history(name, **case)
        assert seen == expected
        assert announced or not any(isinstance(step, list) for step in seen)

    with ssdcache.Cache() as cache:
        compare()


@contextlib.contextmanager
def no_fork():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "Sandbox", lambda _: pytest.fail("It forked."))
        yield


@pytest.mark.parametrize("name", KNOWN)
def test_torchs_samplers_are_foreseen_without_a_fork_whatever_the_batch_size(root, name):
    with ssdcache.enable(root), no_fork():
        seen, announced = history(name, 4, 0, False, [30, 30], {2: "batch size"})
    drawn = [sample[0] for batch in seen if isinstance(batch, list) for sample in batch]
    assert list(map(int, announced)) == drawn


def test_each_pass_of_persistent_workers_is_announced(root):
    with ssdcache.enable(root):
        _, announced = history("own iterator", None, 1, True, [9, 9], {})
    assert sorted(announced) == sorted([*range(COUNT)] * 2)


def test_an_endless_sampler_is_followed_by_one_short_lived_fork_after_another(monkeypatch, warned):
    monkeypatch.setattr(copies, "SAMPLES_OF_A_FORK", 20)
    monkeypatch.setattr(copies, "_FIRST_STEP_WAIT", 60)
    monkeypatch.setattr(ahead, "_WORTH_A_FORK", 20)
    loader = ssdcache.torch.DataLoader(Noisy(), 4, sampler=Made(itertools.count), collate_fn=list)
    for batch in itertools.islice(loader, 5):
        assert batch[-1][0] in loader.dataset.announced
    batches = iter(loader)
    while len(loader.dataset.announced) < 150:
        next(batches)
    assert not warned()


def test_the_fork_of_a_quick_sampler_has_ended_before_the_first_step(monkeypatch):
    def sandbox(work):
        made.append(Sandbox(work))
        return made[-1]

    made = []
    monkeypatch.setattr(copies, "Sandbox", sandbox)
    monkeypatch.setattr(copies, "_FIRST_STEP_WAIT", 60)
    monkeypatch.setattr(copies, "_NEXT_MESSAGE_WAIT", 60)
    loader = ssdcache.torch.DataLoader(Noisy(), 4, sampler=Made(itertools.count), collate_fn=list)
    batches = iter(loader)
    next(batches)
    assert [one.close.alive for one in made] == [False]


def test_a_wrong_index_fails_the_step_that_it_fails_with_torch(warned):
    loader = ssdcache.torch.DataLoader(data.Subset(Noisy(), [5, 6]), sampler=[0, 1, 2])
    batches = iter(loader)
    assert [int(next(batches)[0]) for _ in range(2)] == [5, 6]
    with pytest.raises(IndexError):
        next(batches)
    assert "not fetched ahead: IndexError" in warned()[0]


def test_a_pass_that_the_garbage_collector_ends_closes_no_descriptor_twice(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)
    loader = ssdcache.torch.DataLoader(Noisy(), 4, sampler=Made(itertools.count), collate_fn=list)
    gc.disable()
    try:
        next(batches := iter(loader))
        sandbox = batches._sampler_iter._forecast.copy._sandbox
        sandbox.connection.cycle = batches
        del batches
        gc.collect()  # the connection survives, and is now the older of the two
        del sandbox
        gc.collect()
    finally:
        gc.enable()
    assert not errors
