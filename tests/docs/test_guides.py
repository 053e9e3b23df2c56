"""The guides' code runs as it is written, and does what they say."""

import logging
import os
import re
import sys
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torchvision.io import decode_image

import ssdcache
from tests.support.archives import tar_bytes
from tests.support.files import image_bytes, images, write
from tests.support.minislurm import slurm_cluster
from tests.support.pages import blocks, section
from tests.support.processes import finish, spawn
from tests.support.savers import SAVERS

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

OWN_DATASET = "migrating.md#A dataset of your own"

# A training script that knows nothing of ssdcache, and starts quickly.
TWO_EPOCHS = """
import pathlib, torch
paths = sorted(pathlib.Path({root!r}).rglob("*.jpg"))

class Files:
    def __len__(self):
        return len(paths)

    def __getitem__(self, index):
        return len(paths[index].read_bytes())

for _ in range(2):
    list(torch.utils.data.DataLoader(Files(), 8))
"""


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    """Make `python` and `ssdcache` those of this environment."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def guide(place, language, data="/data"):
    return blocks(f"docs/{place}", language, data)


def shell(code, folder, env=None):
    return finish(spawn(["sh", "-ec", code], env, cwd=folder))


def test_a_dataset_of_ones_own(root):
    paths = sorted(images(root, 40).rglob("*.jpg"))
    expected = sorted(np.array(Image.open(path).resize((224, 224))).tobytes() for path in paths)
    names = {"paths": paths}
    for code, hit_rate in zip(guide(OWN_DATASET, "python") * 2, (0, 1), strict=True):
        exec(code, names)
        seen = [image.numpy().tobytes() for batch in names["loader"] for image in batch]
        assert sorted(seen) == expected
        assert names["loader"].dataset.cache.stats()["hit_rate"] == hit_rate


def test_the_line_for_each_decoding_library(root):
    kinds = {
        **dict.fromkeys(("Image.open", "cv2.imread", "decode_image"), ("png", np.asarray)),
        **dict.fromkeys(("np.load", "load"), ("npy", np.asarray)),
        "torch.load": ("pt", np.asarray),
        "soundfile.read": ("wav", lambda sound: sound[0]),
        "av.open": ("mp4", lambda video: next(video.decode(video=0)).to_ndarray()),
        "h5py.File": ("h5", lambda file: file["x"][:]),
    }
    names = {"Image": Image, "decode_image": decode_image, "load": np.load, "np": np}
    names |= {module.__name__: module for module in (av, cv2, h5py, soundfile, torch)}
    page = section(f"docs/{OWN_DATASET}")
    rows = re.findall(r"^\| `((.*)\(path\))` \| `(.*)` \|$", page, re.MULTILINE)
    rows = [(library, before, after) for before, library, after in rows]
    for library in re.findall(r"`(\w+\.\w+)`", page.partition("can stand for")[2]):
        rows.append((library, f"{library}(path)", f"{library}(cache.open(path))"))
    assert {library for library, _, _ in rows} == set(kinds)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    for number, (library, before, after) in enumerate(rows):
        suffix, as_array = kinds[library]
        SAVERS[suffix](path := f"{root}/{number}.{suffix}", pixels)
        with ssdcache.Cache() as cache:
            plain, ours = (eval(x, names | {"path": path, "cache": cache}) for x in (before, after))
            assert np.array_equal(as_array(plain), as_array(ours)), library
            assert cache.stats()["fetches"] == 1, library


MODEL = """
import lightning, torch, torchvision

transform, seen = torchvision.transforms.ToTensor(), []

def train_step(images, labels):
    seen.extend(labels)

class Model(lightning.LightningModule):
    def training_step(self, batch):
        train_step(*batch)

    def configure_optimizers(self):
        return None

model = Model()
"""


def test_the_frameworks_scripts(root, tmp_path, mount):
    images(root / "train", 32)
    source = mount(root)
    scripts = guide("run.md#Frameworks", "python", source.path)
    (tmp_path / "train.py").write_text("\n".join([MODEL, *scripts, "print(len(seen))"]))
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    out, err = shell(*guide("run.md#Frameworks", "sh", source.path), tmp_path, env)
    assert out.split()[-1] == "160"  # Lightning's has two epochs
    assert source.counters()["bytes"] == sum(path.stat().st_size for path in root.rglob("*.jpg"))
    assert "% from the SSD" in err and "foreseen" not in err


def test_indexing_and_warming_shards(root, tmp_path):
    for shard in range(3):
        numbers = range(shard * 16, shard * 16 + 16)
        samples = [((f"{n}.cls", b"%d" % n), (f"{n}.jpg", image_bytes(n))) for n in numbers]
        write(root, {f"shards/{shard}.tar": tar_bytes([m for one in samples for m in one])})
    shell(*guide("sources.md#Indexes and warming", "sh", root), tmp_path)
    assert len(list(root.glob("shards/*"))) == 6
    data = ssdcache.WebDataset(root / "shards")
    assert [int(sample["cls"]) for sample in data] == list(range(48))
    assert data.cache.stats()["hit_rate"] == 1


def test_seeing_that_the_cache_is_used(root, tmp_path, capsys, caplog):
    images(root / "train", 40)
    (tmp_path / "train.py").write_text(TWO_EPOCHS.format(root=str(root)))
    run, status = guide("diagnosing.md", "sh", root)
    last_line, table = guide("diagnosing.md", "")
    _, err = shell(run, tmp_path, {"SSDCACHE_DIR": str(tmp_path / "another")})
    assert ": 50% from the SSD, 50% from the source" in err
    assert re.findall("[a-z]+", err.split(": ")[-1]) == re.findall(
        "[a-z]+", last_line.split(": ")[-1]
    )

    caplog.set_level(logging.INFO)
    names = {"transform": np.array, "train_step": lambda images, labels: None}
    exec(*guide("diagnosing.md#The log", "python", root), names)
    assert capsys.readouterr().out == "0.5\n"
    assert "epoch 1 of" in caplog.text and "100% from the SSD" in caplog.text
    shown, printed = table.splitlines(), shell(status, tmp_path)[0].splitlines()
    assert [printed[n].split() for n in (2, 5)] == [shown[n].split() for n in (2, 5)]
    assert printed[3].endswith("100.0%")


def test_a_first_slurm_job(root, public):
    images(root / "train", 40)
    doctor, job, look = guide("cluster.md#A first Slurm job", "sh", root)
    job = job.replace("#SBATCH --gpus-per-node=8\n", "").replace("per-node=8", "per-node=2")
    (public / "job.sh").write_text(job)
    (public / "train.py").write_text(TWO_EPOCHS.format(root=str(root)))
    with slurm_cluster() as cluster:
        env = cluster.env | {"SSDCACHE_DIR": str(cluster.scratch)}
        found, _ = shell(doctor, public, env)
        assert found.count(f"SSD: {cluster.scratch}") == found.count("reaches 1 of 1 others") == 2
        shell("sbatch --wait job.sh", public, env)
        output = next(public.glob("slurm-*.out")).read_text()
        assert sorted(re.findall(r"ssdcache: (\w+): read [\d.]+ kB", output)) == [*cluster.disks]
        assert output.count(f": {cluster.scratch}: ") == 2
        assert all(list(disk.rglob("*.pack")) for disk in cluster.disks.values())
        assert shell(look, public, env)[0].count("No live jobs") == 2
        assert not any(list(disk.rglob("*.pack")) for disk in cluster.disks.values())


def test_the_parallel_copy(root, tmp_path):
    images(root / "train", 10)
    (scratch := tmp_path / "scratch").mkdir()
    shell(*blocks("docs/overview.md", "sh", root), tmp_path, {"SLURM_TMPDIR": str(scratch)})
    assert shell(f"diff -r {root} {scratch}", tmp_path) == ("", "")
