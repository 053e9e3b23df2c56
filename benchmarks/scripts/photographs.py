"""torchvision's usual loader, with no model: `photographs.py FOLDER EPOCHS`. Prints images/s."""

import json
import sys
import time

from torch.utils import data
from torchvision import datasets, transforms

steps = [
    transforms.RandomResizedCrop(224),
    transforms.RandomHorizontalFlip(),
    transforms.ToTensor(),
]
began, rates = time.perf_counter(), []  # the first epoch includes the listing
images = datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))
loader = data.DataLoader(images, 32, shuffle=True, num_workers=8)
for _ in range(int(sys.argv[2])):
    rates.append(sum(len(labels) for _, labels in loader) / (time.perf_counter() - began))
    began = time.perf_counter()
print(json.dumps({"rates": rates}))
