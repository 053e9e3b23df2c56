"""Real Lightning runs, resumed from a checkpoint of every step, beside torch's own classes."""

import pytest
import torch
from torch.utils import data

from ssdcache.torch import DataLoader
from tests.support.lightning_runs import SAVES, Model, assert_each_is_the_rest, fit, resumed
from tests.support.processes import run
from tests.support.resuming import BATCH, STEPS, Indices, make_loader, seed_all

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("saves", SAVES)
@pytest.mark.parametrize(
    ("order", "estimates"),
    [
        ("ours", False),
        ("ours", True),
        ("torch's", True),
        ("shuffle", False),
        ("shuffle", True),
        ("generator", False),
    ],
)
def test_it_resumes_from_every_checkpoint(tmp_path, order, saves, estimates):
    assert_each_is_the_rest(*resumed(tmp_path, lambda: make_loader(order), saves, estimates))


@pytest.mark.parametrize("saves", ["at each step", "by default"])
@pytest.mark.parametrize(
    ("order", "persistent"),
    [("ours", True), ("torch's", False), ("shuffle", False), ("shuffle", True)],
)
def test_it_resumes_with_workers(tmp_path, order, persistent, saves):
    def make():
        return make_loader(order, num_workers=1, persistent_workers=persistent)

    assert_each_is_the_rest(*resumed(tmp_path, make, saves))


@pytest.mark.parametrize("order", ["ours", "shuffle"])
@pytest.mark.parametrize(
    ("saves", "options"),
    [
        ("at each step", {"limit_train_batches": 2}),
        ("by default", {"limit_train_batches": 2}),
        ("at each step", {"accumulate_grad_batches": STEPS}),
        ("at each step", {"limit_val_batches": 1}),
        ("after validation", {"val_check_interval": 1}),
    ],
    ids=str,
)
def test_it_resumes_whatever_the_trainers_options(tmp_path, order, saves, options):
    assert_each_is_the_rest(*resumed(tmp_path, lambda: make_loader(order), saves, **options))


@pytest.mark.parametrize("saves", ["at each step", "by default"])
def test_it_resumes_with_a_new_loader_for_each_epoch(tmp_path, saves):
    options = {"reload_dataloaders_every_n_epochs": 1}
    assert_each_is_the_rest(*resumed(tmp_path, lambda: make_loader("ours"), saves, **options))


@pytest.mark.parametrize("saves", ["at each step", "by default"])
def test_two_loaders_resume_together(tmp_path, saves):
    def make():
        return [make_loader("ours"), make_loader("torch's")]

    assert_each_is_the_rest(*resumed(tmp_path, make, saves))


@pytest.mark.parametrize("saves", SAVES)
def test_a_sampler_without_a_length_resumes(tmp_path, saves):
    class Unsized:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(torch.arange(12).roll(self.epoch).tolist())

    def make():
        return DataLoader(Indices(), BATCH, sampler=Unsized())

    assert_each_is_the_rest(*resumed(tmp_path, make, saves))


def test_the_unbroken_run_is_that_of_torchs_loader():
    runs = []
    for kind in (data.DataLoader, DataLoader):
        seed_all(0)
        runs.append(fit(Model(lambda kind=kind: make_loader("shuffle", kind), estimates=True)))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("saves", ["at each step", "by default"])
def test_a_checkpoint_from_torchs_loader_resumes_as_with_that(tmp_path, saves):
    _, rests = resumed(tmp_path, lambda: make_loader("torch's", data.DataLoader), saves)
    for step, rest in rests.items():
        ours = fit(Model(lambda: make_loader("torch's")), resume=tmp_path / f"step={step}.ckpt")
        assert ours == rest


def test_an_order_that_cannot_be_repeated_does_not_stop_the_run(tmp_path, warned):
    def make():
        return DataLoader(Indices(), BATCH, sampler=torch.randperm(12).tolist())

    whole, rests = resumed(tmp_path, make, "at each step")
    assert {step + len(rest) for step, rest in rests.items()} == {len(whole)}
    assert any("goes on with a new shuffle" in warning for warning in warned())


def test_each_of_two_ranks_resumes_from_the_checkpoint_of_the_first(tmp_path):
    code = """
        import json, pathlib, sys, torch
        from ssdcache.torch import DataLoader, DistributedSampler
        from tests.support.lightning_runs import assert_each_is_the_rest, resumed
        from tests.support.resuming import Indices

        options = {"saves": "at each step", "devices": 2, "strategy": "ddp"}
        for order in ("ours", "shuffle"):  # Lightning shards the second, with torch's sampler
            def make():
                sampler = DistributedSampler(Indices(), batch_size=2) if order == "ours" else None
                return DataLoader(Indices(), 2, sampler=sampler, shuffle=sampler is None)

            whole, rests = resumed(pathlib.Path(sys.argv[1], order), make, **options)
            assert_each_is_the_rest(whole, rests)
        if torch.distributed.get_rank() == 0:
            print(json.dumps(list(rests)))
    """
    assert run(code, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}) == [1, 2, 3, 4, 5, 6]
