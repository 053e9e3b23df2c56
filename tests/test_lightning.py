"""Real Lightning runs, resumed from a checkpoint of every step, beside torch's own classes."""

import logging

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from ssdcache.torch import DataLoader
from tests.support.processes import run
from tests.support.resuming import BATCH, EPOCHS, STEPS, Indices, make_loader, seed_all

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
SAVES = {
    "at each step": {"every_n_train_steps": 1},
    "by default": {},
    "after validation": {"save_on_train_epoch_end": False},
}


class Model(lightning.LightningModule):
    def __init__(self, make, estimates=False):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.make, self.estimates = make, estimates

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        self.seen.append(torch.cat(batch if isinstance(batch, list) else [batch]).tolist())
        return self.weight * torch.rand(())  # as dropout does

    def validation_step(self, batch):
        pass

    def val_dataloader(self):
        return data.DataLoader([0])

    def configure_optimizers(self):
        if self.estimates:  # as for OneCycleLR. It begins a pass before the checkpoint is read
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, save=None, resume=None, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = QUIET | {"max_epochs": EPOCHS, "accelerator": "cpu", "limit_val_batches": 0} | options
    trainer = lightning.Trainer(callbacks=save, enable_checkpointing=bool(save), **options)
    trainer.fit(model, ckpt_path=resume)
    return model.seen


def resumed(folder, make, saves, estimates=False, **options):
    """Return the unbroken run, and the one from each checkpoint of two epochs, by its step."""
    if saves == "after validation":
        options = {"limit_val_batches": 1} | options
    seed_all(0)
    save = ModelCheckpoint(folder, "{step}", save_top_k=-1, **SAVES[saves])
    whole, rests = fit(Model(make, estimates), save, **options), {}
    per_update = options.get("accumulate_grad_batches", 1)
    for path in sorted(folder.glob("*.ckpt")):
        if (step := int(path.stem.partition("=")[2]) * per_update) <= len(whole) * 2 // EPOCHS:
            seed_all(1)
            rests[step] = fit(Model(make, estimates), resume=path, **options)
    assert len(rests) >= 2
    return whole, rests


def assert_each_is_the_rest(whole, rests):
    assert rests == {step: whole[step:] for step in rests}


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
        from tests.test_lightning import Indices, assert_each_is_the_rest, resumed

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
