"""Unchanged scripts, once plain on a local copy and once under `ssdcache run` on a slow mount."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import trainers
from tests.support.files import contents_of, images
from tests.support.processes import CLI, finish, free_port, spawn, start
from tests.support.savers import SAVERS

COUNT = 48
OPENED_IN_C = ("opencv", "vision", "sound", "video")
ONE_FILE_A_SAMPLE = ("image_folder", "coco", "timm", "hugging_face")


def make(folder):
    """Write a case's files, and return how many of them its samples read."""
    if folder.name in ONE_FILE_A_SAMPLE:
        names = sorted(str(p.relative_to(folder)) for p in images(folder, COUNT).glob("*/*"))
        if folder.name == "coco":
            listed = [{"id": i, "file_name": name} for i, name in enumerate(names)]
            boxes = [{"id": i, "image_id": i, "bbox": [0, 0, i, i]} for i in range(COUNT)]
            text = json.dumps({"images": listed, "annotations": boxes})
            (folder / "annotations.json").write_text(text)
        return COUNT
    suffix = trainers.LIBRARIES.get(folder.name, ["png"])[0]
    for number in range(2 * COUNT):
        (kind := folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
        SAVERS[suffix](f"{kind}/{contents_of(number, 8)[4:].hex()}.{suffix}", pixels)
    return 2 * COUNT


def reports(folder, source, cases, ahead, before=(), launcher=()):
    """Return what each rank reports, and the errors' stream."""
    out = Path(source.path.parents[1], f"report-{free_port()}")
    script = [sys.executable, *launcher, "-m", "tests.support.trainers"]
    env = {"AHEAD": json.dumps(ahead), "HF_HOME": f"{out}/hf", "HF_HUB_OFFLINE": "1"}
    out.mkdir()
    try:
        arguments = [folder, out / "rank", source.path.with_name("control"), *cases]
        _, err = finish(spawn([*before, *script, *arguments], env))
        return [json.loads(path.read_text()) for path in sorted(out.glob("rank.*"))], err
    finally:
        shutil.rmtree(out)


def run(source, *options):
    return [*CLI, "run", "--root", source.path, *options, "--"]


def assert_cached(name, report, files, checks=0):
    (opens, _), (later, sent) = report["traffic"]
    assert opens <= files * 1.05 and later <= checks and not sent, (name, report["traffic"])


def test_every_library_and_loader_gives_the_same_batches_fetched_ahead(root, mount):
    files = {name: make(root / name) for name in trainers.CASES}
    ahead = files | {"iterable": 0}
    source = mount(root)
    (plain,), _ = reports(root, source, files, {})
    (ours,), err = reports(source.path, source, files, ahead, run(source))
    for name, report in ours.items():
        assert report["batches"] == plain[name]["batches"], name
        assert report["ahead"] >= ahead[name], name  # while the script stood at its first batch
        if name == "hdf5":  # it locks each file, and a lock is the source's
            assert not report["traffic"][1][1]
        else:  # a library in C reads its first batches itself, before they are fetched ahead
            assert_cached(name, report, files[name] + 24 * (name in OPENED_IN_C))
    (line,) = [line for line in err.splitlines() if line.startswith("ssdcache:")]
    assert "% from the SSD" in line
    assert "foreseen" not in line, line


@pytest.mark.timeout(400)
def test_lightning_and_accelerate_on_two_ranks(root, mount):
    def on_two_ranks(folder, cases, ahead, *before):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return reports(folder, source, cases, ahead, before, launcher)

    files = {name: make(root / name) for name in ("accelerate", "lightning")}
    source = mount(root)
    plain, _ = on_two_ranks(root, files, {})
    ours, err = on_two_ranks(source.path, files, {"ranks": 2 * COUNT}, *run(source))
    for rank, name in ((rank, name) for rank in range(2) for name in files):
        assert ours[rank][name]["batches"] == plain[rank][name]["batches"], name
        assert ours[rank][name]["ahead"] >= 2 * COUNT
        # A rank checks what the other fetched before its own cache was opened.
        assert_cached(name, ours[rank][name], 2 * COUNT, checks=COUNT)
    assert err.count("ssdcache:") == 1 and "% from the SSD" in err


TRAINS = """
    import glob, json, os, sys
    import numpy as np, torch, torchvision
    from torch import distributed, nn

    device = sys.argv[2]
    torch.manual_seed(0), torch.use_deterministic_algorithms(True)
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    model = torchvision.models.resnet18(num_classes=4)
    model.load_state_dict(torch.load(f"{sys.argv[1]}/weights.pt", mmap=True))
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    paths = sorted(glob.glob(f"{sys.argv[1]}/images/*/*"))
    noise = np.memmap(f"{sys.argv[1]}/noise", np.uint8, "r").reshape(-1, 3, 64, 64)

    class Samples:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            image = torchvision.io.decode_image(paths[index], "RGB")[None].float()
            image = nn.functional.interpolate(image, 64)[0] + torch.tensor(noise[index * 5])
            return image / 512, torch.eye(4)[index % 4]

    losses = []
    for _ in range(2):
        for images, labels in torch.utils.data.DataLoader(Samples(), 16, True, num_workers=2):
            loss = nn.functional.mse_loss(model(images.to(device)), labels.to(device))
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            losses.append(loss.item())
    distributed.destroy_process_group()
    print(json.dumps(losses))
"""


@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs a GPU")
def test_training_beside_cudnn_and_nccl_gives_the_same_losses(root, mount):
    def losses(folder, *before):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "RANK": "0"}
        env |= {"WORLD_SIZE": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        out, err = finish(start(TRAINS, folder, "cuda", env=env, before=before))
        return json.loads(out.splitlines()[-1]), err

    import torchvision

    images(root / "images", 192)
    torch.save(torchvision.models.resnet18(num_classes=4).state_dict(), root / "weights.pt")
    (root / "noise").write_bytes(np.random.default_rng(0).bytes(960 * 3 * 64 * 64))
    source, (plain, _) = mount(root), losses(root)
    assert len(set(plain)) == 24
    for _ in range(2):
        ours, err = losses(source.path, *run(source))
        assert ours == plain
    assert int(re.search(r"(\d+)% from the SSD", err)[1]) >= 95, err
