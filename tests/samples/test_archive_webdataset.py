"""WebDataset shards, with the `webdataset` library as the oracle."""

import errno
import pickle

import pytest
import webdataset

from ssdcache import Cache, Schedule, WebDataset
from tests.support.archives import shard_members, shards, tar_bytes, wds2idx, zip_bytes
from tests.support.files import number_in, shared, write
from tests.support.processes import cli, cli_json, result, start


def library(paths):
    samples = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False)
    extra = ("__url__", "__local_path__")
    return [{k: v for k, v in sample.items() if k not in extra} for sample in samples]


def everything(data):
    return data.__getitems__(range(len(data)))


def test_every_way_to_name_shards_gives_the_librarys_samples(root):
    paths = shards(root, 11, 3)
    odd = [("./v1.0/é a.seg.PNG", b"1"), ("./v1.0/é a.txt", b""), ("README", b"x"), ("b.tar", b"2")]
    paths[4].write_bytes(tar_bytes([*odd, *shard_members([1, 2, 1])]))
    paths[5].write_bytes(tar_bytes([]))
    wds2idx(paths[0])
    expected, cache = library(paths), Cache()
    ways = [f"{root}/train-{{0000..0010}}.tar", f"{root}/train-*.tar", root, paths]
    ways += [f"{root}/train-00{{0{{0..9}},10}}.tar"]
    for way in ways:
        data = WebDataset(way, cache=cache)
        assert everything(data) == list(data) == expected
    assert data[-1] == pickle.loads(pickle.dumps(data))[len(data) - 1] == expected[-1]
    assert data.fingerprint == WebDataset(root).fingerprint != WebDataset(paths[::-1]).fingerprint
    write(root, {"z.zip": zip_bytes(shard_members(range(3)))})
    assert everything(WebDataset(root / "z.zip")) == expected[:3]


def test_a_real_shard(tmp_path):
    path = shared("shards/webdataset-sample.tar")
    index = wds2idx(path, tmp_path / "s.idx")
    assert (
        everything(WebDataset(path, index_paths=index)) == list(WebDataset(path)) == library([path])
    )


def test_mistakes_are_named(root):
    first, second = shards(root, 2, 3)
    write(
        root, {"twice.tar": tar_bytes([("a.jpg", b"1"), ("a.JPG", b"2")]), "e.tar": tar_bytes([])}
    )
    mistakes = [
        (f"{root}/train-{{0000..0002}}.tar", {}, r"train-0002\.tar"),
        (f"{root}/val-*.tar", {}, r"No shard.*val-\*"),
        (root / "e.tar", {}, "No sample"),
        (root / "twice.tar", {}, "'a' has two members"),
        (f"{root}/{{0..99999999999}}.tar", {}, "limit"),
        ([first, second], {"index_paths": [wds2idx(first)]}, "2 shards but 1 index"),
        ([second], {"index_paths": [wds2idx(first)]}, r"train-0000\.idx.*does not hold"),
        ([first], {"index_paths": [root / "lost.idx"]}, r"lost\.idx"),
    ]
    for paths, options, message in mistakes:
        with pytest.raises((OSError, ValueError), match=message):
            WebDataset(paths, **options)[0]


def test_a_stale_index_that_passes_the_first_checks_gives_an_error_and_is_forgotten(root):
    (path,) = shards(root, 1, 5)
    index = wds2idx(path)
    path.write_bytes(tar_bytes(shard_members([0, 2, 1, 3, 4])))
    with pytest.raises(OSError, match="Delete the index"):
        everything(WebDataset(path))
    index.unlink()
    assert everything(WebDataset(path)) == library([path])


def test_indexed_shards_are_not_scanned(root, tmp_path, mount):
    paths = shards(root, 4, 50, 20_000)
    source = mount(root)
    cli("index", f"{source.path}/train-{{0000..0003}}.tar", "-o", tmp_path / "ours")
    theirs = [wds2idx(path, tmp_path / f"{number}.idx") for number, path in enumerate(paths)]
    for node, index_paths in enumerate((tmp_path / "ours", theirs, f"{tmp_path}/{{0..3}}.idx")):
        source.counters()
        data = WebDataset(source.path, index_paths=index_paths, cache=Cache(tmp_path / f"n{node}"))
        assert source.counters()["reads"] <= 4 * 3
        assert everything(data) == library(paths)
        assert source.counters()["reads"] < 4 * 50  # neighbours come together


def test_more_shards_than_descriptors_on_a_failing_source(root, mount):
    code = """
        import json, resource, sys, ssdcache
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        data = ssdcache.WebDataset(sys.argv[1], cache=ssdcache.Cache(max_in_flight=32))
        order = ssdcache.Schedule(data, len(data)).batch(0, 0)
        print(json.dumps(sorted(sample["__key__"] for sample in data.__getitems__(order))))
    """
    expected = [sample["__key__"] for sample in library(shards(root, 150, 2))]
    (source := mount(root)).set(fail_every=23, fail_errno=errno.EIO)
    assert result(start(code, source.path)) == expected


def test_warm_fetches_a_nodes_samples(root, mount):
    shards(root, 4, 100)
    source = mount(root)
    own = cli_json("warm", "--webdataset", source.path, "--shard", "0/2")["fetched"]
    data = WebDataset(source.path)
    schedule = Schedule(data, 200, shard_id=0, num_shards=2)
    data.__getitems__(schedule.batch(0, 0))
    assert 300 < own < 500 and data.cache.stats()["hit_rate"] > 0.85
    cli("warm", *(f"{path}/" for path in source.path.glob("*.tar")))
    source.counters()
    assert len(everything(data)) == 400 and not source.counters()["reads"]
    assert [one["share_cached"] for one in cli_json("status")["datasets"]] == [1] * 5


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_exact_shuffle_equal_steps_and_resuming(root):
    import ssdcache.torch

    def loader(rank, workers=0):
        sampler = ssdcache.torch.DistributedSampler(data, 3, rank, batch_size=4, seed=1)
        return ssdcache.torch.DataLoader(data, 4, sampler=sampler, num_workers=workers)

    def numbers(batches):
        return [[number_in(jpg) for jpg in batch["jpg"]] for batch in batches]

    shards(root, 5, 12)
    data = ssdcache.WebDataset(root)
    ranks = [numbers(loader(rank, workers=rank)) for rank in range(3)]
    assert [len(steps) for steps in ranks] == [5] * 3
    assert sorted(n for steps in ranks for step in steps for n in step) == list(range(60))
    assert len({n // 12 for steps in ranks for n in steps[0]}) > 2
    batches = iter(first := loader(1))
    next(batches), next(batches)
    (second := loader(1)).load_state_dict(first.state_dict())
    assert numbers(second) == ranks[1][2:]


NODE = """
    import json, sys, ssdcache, ssdcache.torch
    from tests.support.files import contents_of
    data = ssdcache.WebDataset(sys.argv[1])
    sampler = ssdcache.torch.DistributedSampler(data, 4, int(sys.argv[2]), batch_size=100)
    loader, keys = ssdcache.torch.DataLoader(data, 100, sampler=sampler, collate_fn=list), []
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for sample in (sample for batch in loader for sample in batch):
            assert sample["jpg"] == contents_of(int(sample["__key__"]), 40_000)
            keys.append(int(sample["__key__"]))
    print(json.dumps(keys))
"""


def test_four_nodes_with_room_for_a_third_each_fetch_little_more_than_one_copy(
    root, tmp_path, mount
):
    size = sum(path.stat().st_size for path in shards(root, 8, 300, 40_000))
    cli("index", root)
    source = mount(root)
    settings = {"SSDCACHE_MAX_SIZE": str(size // 3)}
    nodes = [
        start(NODE, source.path, n, env=settings | {"SSDCACHE_DIR": str(tmp_path / f"node{n}")})
        for n in range(4)
    ]
    assert sorted(key for node in nodes for key in result(node)) == sorted([*range(2400)] * 5)
    assert source.counters()["bytes"] <= 1.3 * size
