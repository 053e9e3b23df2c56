"""Resuming under Lightning, which begins a loader's pass before it knows where training stands.

It loads a loader's state only from a checkpoint in mid-epoch, and not even then once
`estimated_stepping_batches` has been read. And it sets the sampler's epoch after the workers have
drawn from it. It has no hook between that and the first batch, so the method there is wrapped. Runs
that do not resume, or have no loader of ours, pass straight through.
"""

import functools
import sys
from typing import Any

from ssdcache.torch._order import of_its_pass

#: Marks a state that the script did not ask to load, so that it must not stop a run that would
#: have gone on with torch's loader.
UNASKED = "loaded by Lightning"


def adapt() -> None:
    """Wrap Lightning's method, if the script has imported it."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module = sys.modules.get(f"{package}.loops.training_epoch_loop")
        kind: Any = getattr(module, "_TrainingEpochLoop", object)
        real = vars(kind).get("on_run_start")
        if real and getattr(real, "func", None) is not _on_run_start:
            kind.on_run_start = functools.partialmethod(_on_run_start, real)


def _on_run_start(loop: Any, real: Any, fetcher: Any) -> None:
    fit = loop.trainer.fit_loop
    if fit.restarting or getattr(fit, "is_resuming", False):
        _resume(fit, loop, fetcher)
    real(loop, fetcher)


def _resume(fit: Any, loop: Any, fetcher: Any) -> None:
    from ssdcache.torch import DataLoader

    loaders = [one for one in fit._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if not (loaders and all(isinstance(one, DataLoader) and one._has_sampler for one in loaders)):
        return  # another's stateful loader would lose its place if it began again
    progress = loop.batch_progress
    if progress.is_last_batch and getattr(loop, "restarted_on_train_batch_end", False):
        progress.reset_on_run()  # or, for a loader without a length, the next epoch is skipped
    steps_done = progress.current.ready
    orders = [loader._resumable() for loader in loaders]
    states = getattr(fit, "_combined_loader_states_to_load", [])
    fit._combined_loader_states_to_load = []
    if len(states) != len(orders):
        states = [order.latest.loaded for order in orders]
    for order, state in zip(orders, states):
        order.expect(fit.epoch_progress.current.processed)
        if state and steps_done:
            saved = of_its_pass(state) | {UNASKED: True}
            if saved["step"] > steps_done:  # it draws a batch early from a loader without a length
                saved |= {"step": steps_done, "finished": False, "digest": None}
            order.load(saved, within=True)
        elif state:
            order.restore_generators(state)
    iter(fetcher)
