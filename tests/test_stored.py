"""What an earlier release stored still opens. The files in tests/stored are never rewritten.

They were made from /ssdcache-stored, which held a/1.jpg (b"one"), b/2.jpg (b"two") and b/3.jpg
(9 MiB of zeros), at batch size 1, after one step.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest
from nvidia.dali import Pipeline

import ssdcache

STORED, ROOT = Path(__file__).parent / "stored", "/ssdcache-stored"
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


def test_a_dali_checkpoint_resumes(cache):
    saved = (STORED / "dali-v1.checkpoint").read_bytes()
    with (pipe := Pipeline(1, 1, None, enable_checkpointing=True, checkpoint=saved)):
        options = {"file_root": ROOT, "shuffle_after_epoch": True, "cache": cache}
        pipe.set_outputs(*ssdcache.dali.readers.file(**options))
    assert [pipe.run()[0].as_array().tobytes() for _ in range(2)] == [SAMPLES[i] for i in REST]
