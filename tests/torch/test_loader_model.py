"""Generated training runs beside plain torch reading plain files.

A seed gives a case: a sampler, workers, changes in mid-epoch, edits of the files between epochs,
and steps at which the run is broken off and resumed. Plain torch runs it unbroken. Each way to use
ssdcache must give the same indices, bytes, errors and random draws at every step.
"""

import json
import re

import numpy as np
import pytest
from torch.utils import data

import ssdcache
from tests.support.loader_model import RESUMABLE, SAMPLERS, Files, generate, new_files, train
from tests.support.processes import CLI, finish, start
from tests.support.samplers import BATCH_SAMPLERS, COUNT

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class ThroughACache(Files):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cache = ssdcache.Cache()

    def read(self, index):
        return self.cache.read(self.paths[index])

    def prefetch(self, indices):
        self.cache.prefetch(self.paths[int(np.ravel(index)[0])] for index in indices)


class ThroughADataset(Files):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.samples = ssdcache.Dataset(self.paths[0].parents[1])
        self.cache = self.samples.cache

    def read(self, index):
        return bytes(self.samples[index][0])

    def prefetch(self, indices):
        self.samples.prefetch([int(np.ravel(index)[0]) for index in indices])


def by_our_loader(reader):
    def way(case, top):
        seen, files = train(case, top, ssdcache.torch.DataLoader, reader)
        with files.cache as cache:
            return seen, cache.stats()

    return way


def enabled(kind):
    def way(case, top):
        with ssdcache.Cache() as cache, ssdcache.enable(top, cache=cache):
            return train(case, top, kind)[0], cache.stats()

    return way


EACH_SAMPLER = range(0, 2 * len(SAMPLERS | BATCH_SAMPLERS), 2)
EACH_RESUMED = range(1, 2 * len(RESUMABLE), 2)
WAYS = {
    "our loader and a cache": (by_our_loader(ThroughACache), EACH_SAMPLER),
    "our loader and dataset": (by_our_loader(ThroughADataset), EACH_RESUMED),
    "torch's loader, enabled": (enabled(data.DataLoader), EACH_SAMPLER),
    "our loader, enabled": (enabled(ssdcache.torch.DataLoader), range(101, 121, 2)),
}


@pytest.mark.parametrize("name", WAYS)
def test_generated_runs_are_those_of_plain_torch(tmp_path, name):
    (way, seeds), hits = WAYS[name], 0
    for seed in seeds:
        case = generate(seed)
        expected, _ = train(case, new_files(tmp_path / f"plain {seed}"))
        seen, stats = way(case, new_files(tmp_path / str(seed)))
        assert seen == expected, (seed, case)
        hits += stats["hits"]
    assert hits > COUNT * len(seeds) // 2


def test_generated_runs_under_the_command(tmp_path):
    code = """
        import json, pathlib, sys, torch, ssdcache
        from tests.support.loader_model import generate, train

        for seed in map(int, sys.argv[2:]):
            kind = ssdcache.torch.DataLoader if seed % 2 else torch.utils.data.DataLoader
            top = pathlib.Path(sys.argv[1], str(seed), "data")
            print(json.dumps(train(generate(seed), top, kind)[0]))
    """
    seeds, root = range(200, 212), tmp_path / "root"
    for seed in seeds:
        new_files(root / str(seed))
    out, err = finish(start(code, root, *seeds, before=[*CLI, "run", "--root", root, "--"]))
    for seed, line in zip(seeds, out.splitlines(), strict=True):
        case = generate(seed)
        assert json.loads(line) == train(case, new_files(tmp_path / str(seed)))[0], case
    assert re.search(r"[1-9]\d*% from the SSD", err)
