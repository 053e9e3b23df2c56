"""Our loader and sampler after `accelerator.prepare`: sharded once, and resumable."""

import weakref

import pytest
from accelerate import Accelerator, DataLoaderConfiguration

from ssdcache.torch import DataLoader
from tests.support import accelerating
from tests.support.accelerating import NESTINGS, ORDERS, prepared, train
from tests.support.processes import free_port, result, start
from tests.support.resuming import Indices


@pytest.fixture
def accelerator():
    yield (accelerator := Accelerator(cpu=True))
    accelerator.free_memory()


def test_on_one_rank(accelerator, tmp_path):
    accelerating.check_all(accelerator, tmp_path)


def test_on_two_ranks(tmp_path):
    code = """
        import sys, accelerate
        from tests.support.accelerating import check_all

        check_all(accelerator := accelerate.Accelerator(cpu=True), sys.argv[1])
        accelerator.end_training()
        print(accelerator.num_processes)
    """
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [start(code, tmp_path, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert list(map(result, ranks)) == [2, 2]


def test_resuming_with_a_worker(accelerator):
    accelerating.check_resuming_from_a_state(
        accelerator, "shuffle", num_workers=1, persistent_workers=True
    )


def test_resuming_with_accelerates_seedable_sampler():
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3)
    accelerating.check_resuming_from_a_state(
        Accelerator(cpu=True, dataloader_config=config), "shuffle"
    )


@pytest.mark.parametrize("order", ["ours", "in the script's own"])
def test_the_loader_that_was_prepared_still_saves_and_loads(accelerator, order):
    first, second = (DataLoader(Indices(), **ORDERS[order]()) for _ in range(2))
    states = {}
    whole = train(accelerator.prepare(first), save=lambda n: states.update({n: first.state_dict()}))
    second.load_state_dict(states[8])
    assert train(accelerator.prepare(second), 1) == whole[8:]


@pytest.mark.parametrize("epoch", [0, 1])
def test_after_an_epochs_last_step_the_script_may_set_either_epoch(accelerator, epoch):
    first, states, sampler = prepared(accelerator, "ours"), {}, accelerating.ours()
    whole = train(first, save=lambda steps: states.setdefault(steps, first.state_dict()))
    second = accelerator.prepare(DataLoader(Indices(), **NESTINGS["ours"](sampler)))
    second.load_state_dict(states[len(first)])
    sampler.set_epoch(epoch)
    assert train(second, epoch) == whole[len(first) :]


def test_a_loader_that_is_dropped_is_freed_at_once_with_its_workers(accelerator):
    train(loader := prepared(accelerator, "ours", num_workers=1, persistent_workers=True))
    (worker,), alive = loader.base_dataloader._iterator._workers, weakref.ref(loader)
    accelerator._dataloaders.clear()
    del loader
    assert alive() is None and not worker.is_alive()


def test_a_position_that_accelerate_hides_is_refused(accelerator):
    rest = accelerator.skip_first_batches(prepared(accelerator, "ours"), 2)
    next(iter(rest))
    with pytest.raises(ValueError, match="skip_first_batches"):
        rest.state_dict()
