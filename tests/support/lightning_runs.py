"""Lightning runs that are resumed from each of their checkpoints."""

import logging

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from tests.support.resuming import EPOCHS, seed_all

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
