"""Train a small image classifier with DDP and DALI. It runs unchanged under any launcher:

python train_dali.py DATA [--spawn 8]
torchrun --nproc-per-node=8 train_dali.py DATA
mpirun -n 8 python train_dali.py DATA
srun python train_dali.py DATA
"""

import torch
from common import fit, launch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIClassificationIterator

import ssdcache


@pipeline_def(num_threads=2)
def images(root, place, gpu):
    jpegs, labels = ssdcache.dali.readers.file(  # was fn.readers.file
        file_root=root,
        shard_id=place.rank,
        num_shards=place.world_size,
        shuffle_after_epoch=True,
        pad_last_batch=True,
        name="Reader",
    )
    pixels = fn.decoders.image_random_crop(jpegs, device="mixed" if gpu else "cpu")
    pixels = fn.resize(pixels, size=(32, 32))
    return fn.crop_mirror_normalize(pixels, dtype=types.FLOAT, mean=128.0, std=64.0), labels


def train(options, place):
    gpu = torch.cuda.is_available()
    device = place.device if gpu else None
    pipe = images(options.data, place, gpu, batch_size=options.batch_size, device_id=device)
    loader = DALIClassificationIterator(pipe, reader_name="Reader")
    data = ssdcache.dali.reader(pipe).data

    def batches(epoch):
        return ((batch["data"], batch["label"].squeeze(1).long()) for (batch,) in loader)

    fit(batches, len(data.classes), data.cache, options, place)


if __name__ == "__main__":
    launch(train)
