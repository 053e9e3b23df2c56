"""Train a small image classifier with DDP and a DataLoader. It runs unchanged under any launcher:

python train_torch.py DATA [--spawn 8]
torchrun --nproc-per-node=8 train_torch.py DATA
mpirun -n 8 python train_torch.py DATA
srun python train_torch.py DATA
"""

import numpy as np
import torch
from common import fit, launch

import ssdcache


def to_tensor(image):
    return torch.from_numpy(np.array(image.resize((32, 32)))).permute(2, 0, 1) / 64 - 2


def train(options, place):
    data = ssdcache.torch.ImageFolder(options.data, transform=to_tensor)
    sampler = ssdcache.torch.DistributedSampler(data, batch_size=options.batch_size)
    loader = ssdcache.torch.DataLoader(data, options.batch_size, sampler=sampler, num_workers=1)

    def batches(epoch):
        sampler.set_epoch(epoch)
        return loader

    fit(batches, len(data.classes), data.cache, options, place)


if __name__ == "__main__":
    launch(train)
