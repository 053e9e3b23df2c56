"""Outputs that leave a pipeline undecoded, and are kept. It needs only DALI, of any version."""

import gc
import io
import itertools
import tarfile

import numpy as np
from nvidia.dali import Pipeline, fn

import ssdcache

COUNT, STEPS = 23, 20


def _write(root):
    (root / "a").mkdir(parents=True)
    with tarfile.open(root / "a.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        for number in range(COUNT):
            np.save(saved := io.BytesIO(), np.full(4096, number, np.uint8))
            (path := root / f"a/{number:02}.npy").write_bytes(saved.getvalue())
            tar.add(path, path.name)


def _kept(root, readers, batch_size, **options):
    with (pipe := Pipeline(batch_size, 1, None)):
        files = readers.file(file_root=str(root), file_filters="*.npy", **options)[0]
        arrays = readers.numpy(file_root=str(root), **options)
        members = readers.webdataset(paths=str(root / "a.tar"), ext="npy", **options)
        pipe.set_outputs(files, arrays, members, fn.reshape(files, shape=[-1, 2]), arrays[:])
    kept = [pipe.run() for _ in range(STEPS)]
    del pipe
    gc.collect()
    return [(np.array(x).tobytes(), x.source_info()) for step in kept for one in step for x in one]


def check_kept_outputs(root):
    """They must still be the native readers' many steps later, when the pipeline has gone."""
    _write(root)
    for batch_size, parallel in itertools.product((1, 4), (True, False, None)):
        ours = _kept(root, ssdcache.dali.readers, batch_size, parallel=parallel, placement="native")
        assert ours == _kept(root, fn.readers, batch_size), (batch_size, parallel)
