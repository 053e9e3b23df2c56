"""What an earlier release stored still opens. The files in tests/stored are never rewritten.

They were made from /ssdcache-stored, which held a/1.jpg (b"one"), b/2.jpg (b"two") and b/3.jpg
(9 MiB of zeros), at batch size 1, after one step.
"""

import json
import os
import pickle
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from nvidia.dali import Pipeline

import ssdcache
from ssdcache._prefetch.rest import Rest
from tests.support.archives import tar_bytes
from tests.support.files import numbered

pytestmark = pytest.mark.quick

STORED, ROOT = Path(__file__).parent, "/ssdcache-stored"
SAMPLES = [b"one", b"two", bytes(9 << 20)]
REST = [2, 0]


@pytest.fixture
def cache(cache_dir):
    with tarfile.open(STORED / "cache-v1.tar.xz") as archive:
        archive.extractall(cache_dir / f"ssdcache-v1-{os.geteuid()}")
    return ssdcache.Cache(immutable=True)


def test_a_cache_and_its_listing_open_without_the_source(cache, warned):
    data = ssdcache.Dataset(ROOT, cache=cache)
    assert [(bytes(x), y) for x, y in data] == list(zip(SAMPLES, [0, 1, 1]))
    assert not warned()


def test_a_loaders_state_resumes(cache):
    data = ssdcache.Dataset(ROOT, cache=cache)
    sampler = ssdcache.torch.DistributedSampler(data, batch_size=1)
    loader = ssdcache.torch.DataLoader(data, sampler=sampler, collate_fn=list)
    loader.load_state_dict(json.loads((STORED / "loader-v1.json").read_text()))
    assert [bytes(x) for ((x, _),) in loader] == [SAMPLES[i] for i in REST]


def test_a_tars_index_is_used_for_a_copy_of_the_tar(root, warned):
    tar = root / "x.tar"
    tar.write_bytes(tar_bytes({"a.jpg": b"one", "b.jpg": b"two"}))
    data = ssdcache.WebDataset(tar, index_paths=STORED / "tar-v1.ssdindex")
    assert [sample["jpg"] for sample in data] == SAMPLES[:2] and not warned()


def test_pickles_load(cache, cache_dir):
    saved = (STORED / "objects-v1.pickle").read_bytes()  # as text, so its folder can be changed
    old = pickle.loads(saved.replace(b"V/tmp/ssdcache-pickled", b"V" + bytes(cache_dir)))
    order = [1, *REST]
    assert old["cache"].read(f"{ROOT}/a/1.jpg") == SAMPLES[0]
    assert [bytes(x) for x, _ in old["data"]] == SAMPLES
    assert [old["schedule"].batch(0, step).item() for step in range(3)] == order
    assert list(old["sampler"]) == order and old["ranks"] == ssdcache.ranks()
    assert [bytes(x) for ((x, _),) in old["loader"]] == [SAMPLES[i] for i in order]
    assert old["folder"].samples[0] == (f"{ROOT}/a/1.jpg", 0)
    assert bytes(old["source"](SimpleNamespace(epoch_idx=0, iteration=0))[0][0]) == SAMPLES[1]
    assert len(pickle.loads(old["source"]._plan).schedule) == 3


def test_a_drop_ins_source_loads_under_the_names_that_0_1_0_gave_its_classes(cache):
    with (pipe := Pipeline(1, 1, None)):
        pipe.set_outputs(*ssdcache.dali.readers.file(file_root=ROOT, cache=cache))
    pipe.build()
    saved = pickle.dumps(ssdcache.dali.reader(pipe), 0)  # as text
    names = {"EndlessSource": "Reader", "InPlaceBatches": "Lender", "_in_place": "_lender"}
    for new, old in names.items():
        assert f"{new}\n".encode() in saved
        saved = saved.replace(f"{new}\n".encode(), f"{old}\n".encode())
    *_, indices = pickle.loads(saved)(SimpleNamespace(epoch_idx=0, iteration=1))
    assert indices.tolist() == [1]


def test_a_dali_checkpoint_resumes(cache):
    saved = (STORED / "dali-v1.checkpoint").read_bytes()
    with (pipe := Pipeline(1, 1, None, enable_checkpointing=True, checkpoint=saved)):
        options = {"file_root": ROOT, "shuffle_after_epoch": True, "cache": cache}
        pipe.set_outputs(*ssdcache.dali.readers.file(**options))
    assert [pipe.run()[0].as_array().tobytes() for _ in range(2)] == [SAMPLES[i] for i in REST]


def test_a_source_that_was_pickled_while_its_helper_rested_reads_on(root):
    data = ssdcache.Dataset(numbered(root, 40))
    source = ssdcache.dali.Source(data, schedule := ssdcache.Schedule(data, 10))
    vars(source)["_rest"] = rest = object.__new__(Rest)
    vars(rest).update(_after=4, _quiet_steps=5, _requests=(0, 0))  # all that 0.1.0 gave it
    samples, _ = pickle.loads(pickle.dumps(source))(SimpleNamespace(epoch_idx=0, iteration=1))
    assert list(map(bytes, samples)) == [bytes(data[i][0]) for i in schedule.batch(0, 1)]
