"""An ordinary torchvision training script: `resnet.py FOLDER EPOCHS`.

It knows nothing of ssdcache. It prints its timings, and a digest of each epoch's batches.
"""

import json
import sys
import time
import zlib

import torch
from torchvision import datasets, models, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, WORKERS, SIDE = (256, 14, 224) if DEVICE == "cuda" else (8, 2, 32)


def step(images, labels):
    images = images.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        loss = torch.nn.functional.cross_entropy(
            model(images), labels.to(DEVICE, non_blocking=True)
        )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
model = models.resnet50().to(DEVICE, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
for _ in range(5):  # or cuDNN's tuning would give fetching a head start
    step(torch.zeros(BATCH, 3, SIDE, SIDE), torch.zeros(BATCH).long())

began = now()
steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
steps += [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
data = datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))
loader = torch.utils.data.DataLoader(
    data, BATCH, shuffle=True, num_workers=WORKERS, pin_memory=DEVICE == "cuda", drop_last=True
)
report = {"listing": now() - began, "rates": [], "digests": []}
for _ in range(int(sys.argv[2])):
    began, count, digest = now(), 0, 0
    for images, labels in loader:
        step(images, labels)
        count += len(labels)
        digest = zlib.crc32(images.numpy()[:, :, 0, 0].tobytes() + labels.numpy().tobytes(), digest)
    report["rates"].append(count / (now() - began))
    report["digests"].append(digest)
print(json.dumps(report))
