"""Real loaders that tell neither their order nor their files.

    python -m tests.support.unforeseeable ROOT SECONDS WORKERS NAME...

For each name it runs an epoch, or stops after so long, and prints a line of JSON: the seconds, the
samples and a digest of them.
"""

import io
import json
import os
import random
import sys
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

BATCH = 16


def photograph(number, side):
    """Return a JPEG that costs as much to decode as a photograph of its size."""
    random = np.random.default_rng(number)
    small = Image.fromarray(random.integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8))
    pixels = np.asarray(small.resize((side, side))) ^ random.integers(16, size=(side, side, 1))
    Image.fromarray(pixels.astype(np.uint8)).save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def make(root, name, count, side):
    """Write what a loader reads, if that is not there yet, and an index that names its files."""
    kind = name if name in ("monai", "lhotse", "webdataset") else "photos"
    if (folder := Path(root, kind)).exists():
        return
    folder.mkdir(parents=True)
    names = globals()[f"_make_{kind}"](folder, count, side)
    (folder / "index.json").write_text(json.dumps(names))


def _make_photos(folder, count, side):
    some = [photograph(number, side) for number in range(32)]
    names = [f"c{number % 20:02}/{number:06}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(some[number % 32] + b"%d" % number)
    return names


def _make_webdataset(folder, count, side):
    import webdataset

    some = [photograph(number, side) for number in range(32)]
    with webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=count // 24, verbose=0) as shards:
        for number in range(count):
            shards.write({"__key__": str(number), "jpg": some[number % 32], "cls": number})
    return sorted(os.listdir(folder))


def _make_monai(folder, count, side):
    import nibabel

    random, shape = np.random.default_rng(0), (side // 12,) * 3
    for kind, most in (("images", 2000), ("labels", 3)):
        (folder / kind).mkdir()
        for number in range(count // 2):
            volume = nibabel.Nifti1Image(random.integers(most, size=shape, dtype="i2"), np.eye(4))
            nibabel.save(volume, folder / kind / f"{number:05}.nii.gz")
    return sorted(os.listdir(folder / "images"))


def _make_lhotse(folder, count, side):
    import soundfile

    random = np.random.default_rng(0)
    names = [f"speaker{number % 20:02}/{number:06}.flac" for number in range(count)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        soundfile.write(folder / name, random.normal(0, 0.05, side * 100), 16000)
    return [(name, side * 100) for name in names]


def _index(root, kind):
    return Path(root, kind), json.loads(Path(root, kind, "index.json").read_text())


def _paths(root):
    folder, names = _index(root, "photos")
    return [str(folder / name) for name in names]


def _thumbnail(image):
    return np.array(image.convert("RGB").resize((224, 224)))[::16, ::16].copy()


def decoded(path):
    with Image.open(path) as image:
        return _thumbnail(image)


def _torch_loader(dataset, workers, **options):
    import torch

    torch.manual_seed(0), random.seed(0)
    options = {"batch_size": BATCH, "num_workers": workers} | options
    return torch.utils.data.DataLoader(dataset, **options)


def iterable(root, workers):
    from torch.utils import data

    class Stream(data.IterableDataset):
        def __iter__(self):
            order, own = random.Random(0).sample(paths, len(paths)), data.get_worker_info()
            return map(decoded, order[own.id :: own.num_workers] if own else order)

    paths = _paths(root)
    return _torch_loader(Stream(), workers)


def triplets(root, workers):
    class Triplets:
        def __len__(self):
            return len(paths) // 3

        def __getitem__(self, index):
            return np.stack([decoded(one) for one in (paths[index], *random.sample(paths, 2))])

    paths = _paths(root)
    return _torch_loader(Triplets(), workers, shuffle=True)


def exists(root, workers):
    class Careful:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            assert os.path.exists(paths[index])
            return decoded(paths[index])

    paths = _paths(root)
    return _torch_loader(Careful(), workers, shuffle=True)


def monai(root, workers):
    from monai import data, transforms

    folder, names = _index(root, "monai")
    keys = "images", "labels"
    files = [{key: str(folder / key / name) for key in keys} for name in names]
    steps = [transforms.LoadImaged(keys, ensure_channel_first=True)]
    steps += [transforms.NormalizeIntensityd("images"), transforms.Resized(keys, (8, 8, 8))]
    dataset = data.Dataset(files, transforms.Compose(steps))

    def both(samples):
        return np.stack([[np.asarray(one[key]) for key in keys] for one in samples])

    return _torch_loader(dataset, workers, shuffle=True, collate_fn=both)


def lhotse(root, workers):
    from lhotse import AudioSource, CutSet, Fbank, Recording
    from lhotse.dataset import OnTheFlyFeatures, SimpleCutSampler

    class Features:
        def __getitem__(self, cuts):
            return features(cuts)[0][:, ::20].numpy().copy()

    folder, names = _index(root, "lhotse")
    cuts = CutSet.from_cuts(
        Recording(
            name, [AudioSource("file", [0], str(folder / name))], 16000, size, size / 16000
        ).to_cut()
        for name, size in names
    )
    features, sampler = OnTheFlyFeatures(Fbank()), SimpleCutSampler(cuts, max_cuts=8, shuffle=True)
    return _torch_loader(Features(), workers, sampler=sampler, batch_size=None)


def grain(root, workers):
    """It reads in threads. With `grain_workers` those are in other processes."""
    import grain

    samples = grain.MapDataset.source(_paths(root)).shuffle(0).map(decoded)
    return samples.to_iter_dataset(grain.ReadOptions(num_threads=workers)).batch(BATCH)


def grain_workers(root, workers):
    import grain
    from absl import flags

    class Decode(grain.transforms.Map):
        map = staticmethod(decoded)

    flags.FLAGS.mark_as_parsed()
    paths = _paths(root)
    return grain.DataLoader(
        data_source=paths,
        sampler=grain.samplers.IndexSampler(len(paths), shuffle=True, num_epochs=1, seed=0),
        operations=[Decode(), grain.transforms.Batch(BATCH)],
        worker_count=2,
        read_options=grain.ReadOptions(num_threads=workers // 2),
    )


def webdataset(root, workers):
    import webdataset

    folder, names = _index(root, "webdataset")
    shards = webdataset.WebDataset([str(folder / one) for one in names], shardshuffle=100, seed=0)
    samples = shards.map(lambda sample: decoded(io.BytesIO(sample["jpg"])))
    return _torch_loader(samples, workers)


def main(root, longest, workers, *names):
    warnings.simplefilter("ignore")
    for name in names:
        loader = globals()[name](root, int(workers))
        began, count, digest = time.perf_counter(), 0, 0
        for step, batch in enumerate(loader, 1):
            count += len(batch)
            digest = zlib.crc32(np.ascontiguousarray(batch), digest)
            seconds = time.perf_counter() - began
            if seconds > float(longest) and step % int(workers) == 0:  # their batches come together
                break
        print(json.dumps({"name": name, "s": seconds, "samples": count, "digest": digest}))


if __name__ == "__main__":
    main(*sys.argv[1:])
