"""Files that are rewritten between two epochs are seen in the second, as by DALI's readers."""

import contextlib
import os

import numpy as np
import pytest
from nvidia.dali import fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

import ssdcache
from ssdcache._runtime import Runtime
from ssdcache.dali import readers
from tests.support.archives import tar_bytes
from tests.support.files import write
from tests.support.pipelines import built

COUNT, BATCH = 61, 4
STEPS = -(-COUNT // BATCH)
QUEUED, QUEUED_IN_WORKERS = 2, 6  # batches that DALI has read by the time that an epoch ends


def label(root, value, in_place=True):
    (root / "a").mkdir(parents=True, exist_ok=True)
    for number in range(COUNT):
        path = root / f"a/{number:02}.npy"
        np.save(target := path if in_place else root / "new.npy", np.full(8, value, np.uint8))
        os.replace(target, path)


def file(module, root, **order):
    return module.file(file_root=str(root), file_filters="*.npy", name="R", **order)[:1]


def numpy(module, root, **order):
    return [module.numpy(file_root=str(root), name="R", **order)]


def by_run(pipe):
    return lambda: [pipe.run()[0].as_array()[:, -1].tolist() for _ in range(STEPS)]


def by_iterator(pipe, **options):
    loader = DALIGenericIterator(pipe, ["x"], reader_name="R", **options)
    return lambda: [one["x"][:, -1].tolist() for (one,) in loader]


def by_resetting_iterator(pipe):
    return by_iterator(pipe, auto_reset=True, last_batch_policy=LastBatchPolicy.DROP)


@pytest.mark.parametrize(
    ("reader", "loop", "in_place", "order"),
    [
        (file, by_run, True, {"random_shuffle": True}),
        (numpy, by_iterator, False, {"shuffle_after_epoch": True}),
        (file, by_resetting_iterator, False, {"parallel": True}),
        (numpy, by_resetting_iterator, False, {"placement": "native"}),
        (file, by_iterator, True, None),  # an unchanged script, whose epochs vary in length
    ],
)
def test_each_epoch_has_the_files_as_they_were_when_it_began(root, reader, loop, in_place, order):
    label(root, 0)
    with ssdcache.enable(root) if order is None else contextlib.nullcontext():
        pipe = built(lambda: reader(readers if order else fn.readers, root, **order or {}), BATCH)
        epoch = loop(pipe)
        queued = QUEUED_IN_WORKERS if ssdcache.dali.reader(pipe).is_parallel else QUEUED
        for value in range(1, 6):
            assert {*np.ravel(epoch()[queued:])} == {value - 1}
            label(root, value, in_place)


def test_a_new_pipeline_on_an_old_cache_starts_with_the_new_files(root):
    cache = ssdcache.Cache()
    for value in range(3):
        label(root, value)
        epoch = by_iterator(built(lambda: numpy(readers, root, cache=cache), BATCH))
        assert {*np.ravel(epoch())} == {value}


def test_a_rewritten_shard_is_refused_rather_than_served_as_it_was(root):
    def pack(value):
        write(root, {"s.tar": tar_bytes({f"{n}.cls": bytes([value]) for n in range(COUNT)})})

    pack(0)
    epoch = by_run(built(lambda: [readers.webdataset(paths=root / "s.tar", ext="cls")], BATCH))
    assert {*np.ravel(epoch())} == {0}
    pack(1)
    with pytest.raises(OSError, match="archive has changed"):
        epoch()


@pytest.mark.parametrize("loop", [by_run, by_iterator, by_resetting_iterator])
@pytest.mark.parametrize("placement", [None, "native"])
def test_an_epoch_costs_one_check(root, monkeypatch, loop, placement):
    def graph():
        other = readers.numpy(file_root=root, **order)
        return [fn.cat(*numpy(readers, root, **order), other)]

    label(root, 0)
    checks, order = [], {"cache": ssdcache.Cache(), "placement": placement}
    monkeypatch.setattr(Runtime, "begin_pass", lambda *_: checks.append(None))
    epoch = loop(built(graph, BATCH))
    for count in range(1, 7):
        assert epoch() and len(checks) == count
