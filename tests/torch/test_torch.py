import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

import ssdcache
from ssdcache.torch import DataLoader, DistributedSampler, ImageFolder
from tests.support.files import image_bytes, images, number_in, numbered, write
from tests.support.processes import free_port, result, run, start, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def ids(batch):
    return [number_in(sample) for sample, _ in batch]


def loader(data, batch=4, shard=0, shards=1, workers=0, **options):
    sampler = DistributedSampler(data, shards, shard, batch_size=batch, **options)
    return DataLoader(data, batch, sampler=sampler, num_workers=workers, collate_fn=ids)


def saved(source):
    torch.save(source.state_dict(), buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.quick
def test_image_folder_lists_and_labels_as_torchvision_does(root):
    names = [
        ".h/0.png",
        "a/.1.png",
        "a/z.PNG",
        "a/x/2.png",
        "a/x-y/3.png",
        "a/x/q/4.png",
        "a-b/5.png",
    ]
    write(
        root, {name: image_bytes(i, "PNG") for i, name in enumerate([*names, "top.png", "a/n.gif"])}
    )
    data = ImageFolder(root, np.array, lambda label: label + 10)
    labels = [0, 1, 1, 1, 1, 1, 2]
    assert data.samples == data.imgs == [(f"{root}/{n}", y) for n, y in zip(names, labels)]
    assert (data.class_to_idx, data.targets) == ({".h": 0, "a": 1, "a-b": 2}, labels)
    for (image, label), name, expected in zip(data, names, labels, strict=True):
        assert np.array_equal(image, Image.open(root / name)) and label == expected + 10


def test_image_folder_options(root, cache_dir):
    images(root, 4)
    (root / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="classes empty"):
        ImageFolder(root)
    data = ImageFolder(root, None, None, str, lambda path: "0002" not in path, True)
    assert data.targets == [0, 1, 1] and data[0][0].startswith(str(cache_dir))
    data = ImageFolder(root, allow_empty=True)
    data.samples = [(data.samples[3][0], 7)]
    assert [batch[0][1] for batch in DataLoader(data, collate_fn=list)] == [7]
    with pytest.raises(OSError, match=r"Cannot decode .*bad\.jpg"):
        ImageFolder(write(root, {"empty/bad.jpg": b"junk"}))[4]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_read_each_file_from_the_source_once(root, mount, method, persistent):
    source = mount(images(root, 40))
    data = ImageFolder(source.path, np.array)
    sampler = DistributedSampler(data, batch_size=16)
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    batches = DataLoader(data, 16, sampler=sampler, num_workers=1, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected = [np.array(Image.open(root / data._data.name(i))) for i in sampler]
        assert np.array_equal(torch.cat([x for x, _ in batches]), expected)
        assert source.counters()["opens"] == (40, 0)[epoch]
    assert (data.cache.stats()["misses"], data.cache.stats()["hits"]) == (40, 40)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    extra=st.integers(0, 60),
    batch=st.integers(1, 9),
    shards=st.integers(1, 4),
    workers=st.sampled_from([0, 0, 0, 2]),
    policy=st.sampled_from([None, "pad", "partial", "drop"]),
    drop_last=st.booleans(),
)
def test_equal_steps_and_exactly_once(extra, batch, shards, workers, policy, drop_last):
    count = shards + extra
    data = [(index.to_bytes(4, "little"), 0) for index in range(count)]
    options = {"last_batch": policy, "drop_last": drop_last}
    loaders = [loader(data, batch, i, shards, workers, **options) for i in range(shards)]
    epochs = list(map(list, loaders))
    assert len({*map(len, loaders), *map(len, epochs)}) == 1
    seen = [index for epoch in epochs for one in epoch for index in one]
    if policy == "drop" or (drop_last and not policy):
        unit = shards * (batch if policy else 1)
        assert len(seen) == len(set(seen)) == count // unit * unit
    else:
        assert set(seen) == set(range(count))
        assert len(seen) - count < shards * (batch if policy == "pad" else 1)


@pytest.mark.quick
def test_100_files_at_batch_32(root):
    assert list(map(len, loader(ssdcache.Dataset(numbered(root, 100)), 32))) == [32, 32, 32, 4]


@pytest.mark.parametrize(("shards", "workers"), [(2, 10), (10, 2)])
def test_5000_files_exactly_once_whatever_the_workers(root, shards, workers):
    data = ssdcache.Dataset(numbered(root, 5000, size=8))
    seen = [i for n in range(shards) for one in loader(data, 64, n, shards, workers) for i in one]
    assert sorted(seen) == list(range(5000))


def test_101_samples_on_three_gloo_ranks(root):
    code = """
        import json, sys, torch, torch.distributed as dist, ssdcache
        dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[3]), world_size=3)
        data = ssdcache.Dataset(sys.argv[1])
        sampler = ssdcache.torch.DistributedSampler(data, batch_size=8, last_batch="partial")
        seen = torch.zeros(101)
        for batch in ssdcache.torch.DataLoader(data, 8, sampler=sampler, collate_fn=list):
            step = torch.zeros(101)
            for sample, _ in batch:
                step[int.from_bytes(sample[:4], "little")] += 1
            dist.all_reduce(step)
            seen += step
        dist.destroy_process_group()
        print(json.dumps(seen.tolist()))
    """
    address, env = f"tcp://127.0.0.1:{free_port()}", {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(code, numbered(root, 101), address, rank, env=env) for rank in range(3)]
    assert list(map(result, ranks)) == [[1] * 101] * 3


def test_the_loader_never_shards_by_itself(root, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    data = ssdcache.Dataset(numbered(root, 6))
    assert list(DataLoader(data, 3, collate_fn=ids)) == [[0, 1, 2], [3, 4, 5]]


class Own(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths, self.cache = paths, ssdcache.Cache()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return number_in(self.cache.read(self.paths[index]))

    def prefetch(self, indices):
        self.cache.prefetch(self.paths[index] for index in indices)


@pytest.mark.quick
def test_own_datasets_are_fetched_ahead_through_subset_and_concat(root, mount):
    source = mount(numbered(root, 100))
    own = Own(sorted(source.path / path.relative_to(root) for path in root.rglob("*.jpg")))
    data = ConcatDataset(
        [Subset(own, range(10)), [-1], Subset(Subset(own, range(50, 100)), [3, 1])]
    )
    batches = iter(DataLoader(data, batch_size=None))
    first = next(batches)
    wait_until(lambda: own.cache.stats()["fetches"] == 12)
    assert [first, *batches] == [*range(10), -1, 53, 51]
    assert source.counters()["opens"] == 12


def test_an_iterable_dataset_passes_through():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    assert [batch.tolist() for batch in DataLoader(Stream(), 2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("stop", range(7))
def test_resume_at_any_step_twice_with_other_workers(root, stop):
    data = ssdcache.Dataset(numbered(root, 22))
    whole, first = loader(data), loader(data, workers=2)
    for one in (whole, first):
        one.sampler.set_epoch(3)
    found = list(itertools.islice(first, stop))
    second, third = loader(data, workers=1), loader(data)
    second.load_state_dict(saved(first))
    second.sampler.set_epoch(3)
    found += itertools.islice(second, 2)
    third.load_state_dict(saved(second))
    third.sampler.set_epoch(3)
    assert found + list(third) == list(whole)
    for one in (whole, third):
        one.sampler.set_epoch(4)
    assert list(third) == list(whole)


@pytest.mark.quick
def test_a_state_from_the_end_of_an_epoch_resumes_with_the_next(root):
    first, second = (loader(ssdcache.Dataset(numbered(root, 10))) for _ in range(2))
    list(first)
    second.load_state_dict(saved(first))
    first.sampler.set_epoch(1)
    assert list(second) == list(first)


def test_resume_on_another_number_of_gpus(root):
    data = ssdcache.Dataset(numbered(root, 120))
    before = [loader(data, 6, shard, 2) for shard in range(2)]
    seen = [i for one in before for batch in itertools.islice(one, 3) for i in batch]
    for shard in range(3):
        after = loader(data, 4, shard, 3)
        after.load_state_dict(saved(before[0]))
        seen += itertools.chain(*after)
    assert sorted(seen) == list(range(120))


@pytest.mark.parametrize("own_generator", [False, True])
def test_resume_with_torchs_own_shuffle(root, own_generator):
    def shuffled():
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return DataLoader(data, 4, shuffle=True, generator=generator, collate_fn=ids)

    data = ssdcache.Dataset(numbered(root, 30))
    first, second, third = shuffled(), shuffled(), shuffled()
    list(first)
    seen = list(itertools.islice(first, 3))
    second.load_state_dict(saved(first))
    seen += itertools.islice(second, 2)
    third.load_state_dict(saved(second))
    assert sorted(itertools.chain(*seen, *third)) == list(range(30))


def test_a_state_that_does_not_fit_is_refused_with_the_reason(root):
    data = ssdcache.Dataset(numbered(root, 20))
    first = loader(data)
    next(iter(first))
    (root / data.name(0)).rename(root / "c00/other.jpg")
    for other, reason in (
        (loader(ssdcache.Dataset(root)), "list of files"),
        (loader(data, 5), "global batch size was 4"),
        (loader(data, seed=1), "seed"),
        (loader(data, placement="fixed"), "fixed shards"),
    ):
        with pytest.raises(ValueError, match=reason):
            other.load_state_dict(saved(first))
    first, second = (DataLoader(range(9), sampler=order) for order in (range(9), range(8, -1, -1)))
    next(iter(first))
    second.load_state_dict(saved(first))
    with pytest.raises(ValueError, match="another order"):
        list(second)


def test_lightning_keeps_the_sampler_and_sets_its_epoch(root, tmp_path):
    code = """
        import json, sys, lightning, torch, ssdcache

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen, self.expected = torch.nn.Linear(1, 1), [], []

            def train_dataloader(self):
                data = ssdcache.Dataset(sys.argv[1])
                self.sampler = ssdcache.torch.DistributedSampler(data, batch_size=4)
                ids = lambda batch: torch.tensor([int(x[0]) for x, _ in batch])
                return ssdcache.torch.DataLoader(data, 4, sampler=self.sampler, collate_fn=ids)

            def training_step(self, batch, step):
                self.seen.append(batch.tolist())
                self.expected.append(self.sampler.schedule.batch(self.current_epoch, step).tolist())
                return self.layer(torch.ones(1)).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, barebones=True
        )
        trainer.fit(model := Model())
        if trainer.is_global_zero:
            kept = trainer.train_dataloader.sampler is model.sampler
            print(json.dumps([kept, len(model.seen), model.seen == model.expected]))
    """
    assert run(code, numbered(root, 16), env={"GLOO_SOCKET_IFNAME": "lo"}) == [True, 6, True]
