import itertools
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from ssdcache import Dataset, Schedule
from ssdcache._order.permutation import permute, permute_range
from ssdcache._order.schedule import unpadded_batch
from tests.support.files import REPOSITORY, numbered
from tests.support.processes import result, start

PLACEMENTS = ("nearby", "fixed", "none")


def epoch_of(data, batch, shards, epoch=0, **options):
    """Return the batches of an epoch, by shard and then by step."""
    schedules = [
        Schedule(data, batch, shard_id=shard, num_shards=shards, **options)
        for shard in range(shards)
    ]
    return [[one.batch(epoch, step).tolist() for step in range(len(one))] for one in schedules]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


@pytest.mark.quick
@given(
    extra=st.integers(0, 200) | st.integers(2040, 2500),
    batch=st.integers(1, 70),
    shards=st.integers(1, 7),
    epoch=st.integers(0, 10**9),
    options=st.fixed_dictionaries(
        {"placement": st.sampled_from(PLACEMENTS), "shuffle": st.booleans(), "seed": st.integers()}
    ),
)
def test_every_sample_exactly_once_in_equal_steps(extra, batch, shards, epoch, options):
    count, batch = shards + extra, max(batch, extra // 50)
    partial, padded, dropped = (
        epoch_of(count, batch, shards, epoch, last_batch=policy, **options)
        for policy in ("partial", "pad", "drop")
    )
    assert sorted(flat(flat(partial))) == list(range(count))
    for shard in range(shards):
        real = flat(partial[shard])
        assert len(real) == count * (shard + 1) // shards - count * shard // shards
        assert len(partial[shard]) == len(padded[shard]) == -(-count // (shards * batch))
        assert {len(one) for one in padded[shard]} == {batch}
        assert flat(padded[shard]) == real + real[-1:] * (batch * len(padded[shard]) - len(real))
        assert dropped[shard] == partial[shard][: count // (shards * batch)]


@given(count=st.integers(24, 3000), seed=st.integers(0, 99), shuffle=st.booleans())
def test_global_batches_depend_only_on_their_size(count, seed, shuffle):
    options = {"seed": seed, "shuffle": shuffle, "last_batch": "partial"}
    (plain,) = epoch_of(count, 120, 1, **options)
    for shards, placement in ((2, "nearby"), (3, "none"), (8, "nearby")):
        dealt = epoch_of(count, 120 // shards, shards, placement=placement, **options)
        for expected, parts in zip(plain, zip(*dealt), strict=True):
            assert sorted(flat(parts)) == sorted(expected)
            assert all(part == [i for i in expected if i in part] for part in parts)


@pytest.mark.quick
def test_a_short_last_batch():
    assert list(map(len, epoch_of(100, 32, 1, last_batch="partial")[0])) == [32, 32, 32, 4]


def test_without_a_shuffle_samples_go_round_robin_or_in_blocks():
    options = {"shuffle": "off", "last_batch": "partial"}
    assert epoch_of(7, 2, 2, **options) == [[[0, 2], [4]], [[1, 3], [5, 6]]]
    assert epoch_of(7, 2, 2, placement="fixed", **options) == [[[0, 1], [2]], [[3, 4], [5, 6]]]


def test_fixed_shards_keep_their_samples_whatever_the_seed(root):
    for data in (3000, Dataset(root, files=[f"{i % 900}" for i in range(1000)])):
        first, second = (epoch_of(data, 50, 4, n, placement="fixed", seed=n) for n in (0, 1))
        assert first != second
        assert [sorted(flat(shard)) for shard in first] == [sorted(flat(shard)) for shard in second]


def test_repeats_of_a_name_are_spread_over_the_shards(root):
    data = Dataset(root, files=["often"] * 500 + [str(i) for i in range(500)])
    for shard in epoch_of(data, 250, 4):
        assert 90 < sum(index < 500 for index in shard[0]) < 160


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_order_of_a_tiny_set_is_as_likely(count):
    schedule = Schedule(count, count)
    seen = Counter(tuple(schedule.batch(epoch, 0)) for epoch in range(4000))
    counts = [seen[order] for order in itertools.permutations(range(count))]
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("count", [2049, 100_003])
def test_places_and_neighbours_are_uniform_in_a_large_set(count):
    pairs = np.array([permute(np.array([0, 1]), count, key) for key in range(4000)])
    cells = pairs * 8 // count
    assert chisquare(np.bincount(cells[:, 0] * 8 + cells[:, 1])).pvalue > 0.001
    order = permute(np.arange(count), count, 7)
    assert chisquare(np.bincount(np.diff(order) % count * 32 // count)).pvalue > 0.001


def test_seed_and_epoch_are_not_interchangeable():
    assert epoch_of(50, 50, 1, epoch=1, seed=0) != epoch_of(50, 50, 1, epoch=0, seed=1)


@pytest.mark.quick
def test_the_order_that_a_seed_gives_never_changes(root):
    data = Dataset(root, files=[f"{i}.jpg" for i in range(5000)])
    found = [
        Schedule(subject, 4, seed=7, shard_id=1, num_shards=3, placement=placement)
        .batch(2, 1)
        .tolist()
        for subject in (30, 1_281_167, data)
        for placement in PLACEMENTS
    ]
    assert found == [
        [26, 11, 15, 14],
        [4, 0, 18, 22],
        [22, 18, 15, 4],
        [85753, 1195479, 548076, 602633],
        [476186, 918858, 1272728, 934061],
        [1195479, 409377, 868113, 851156],
        [1238, 969, 1871, 3224],
        [3069, 4595, 2979, 3349],
        [2668, 2366, 969, 822],
    ]
    assert data.fingerprint == "98f3ea0aa39fe95667260fab163520a0"


def test_memory_does_not_grow_with_the_epoch():
    schedule, peaks = Schedule(10**8, 256, shard_id=5, num_shards=192), []
    for epoch in (0, 10**6):
        tracemalloc.start()
        schedule.batch(epoch, 1000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < 10**7


def test_24_nodes_hit_94_percent_in_the_second_epoch(root):
    data = Dataset(root, files=[f"n{i % 1000}/{i}.JPEG" for i in range(1_281_167)])
    hits = reads = 0
    for node in (0, 7, 13, 23):  # the two ends, which do best, and two from the middle
        shards = [Schedule(data, 256, shard_id=8 * node + i, num_shards=192) for i in range(8)]
        first, second = (
            np.concatenate(
                [unpadded_batch(s, epoch, i, s.shard_id) for s in shards for i in range(len(s))]
            )
            for epoch in (0, 1)
        )
        weight = 1 if node in (0, 23) else 11
        hits, reads = hits + weight * np.isin(second, first).sum(), reads + weight * len(second)
    assert hits / reads >= 0.94


RANK = """
    import json, sys, ssdcache
    data = ssdcache.Dataset(sys.argv[1], cache=ssdcache.Cache(sys.argv[2], immutable=True))
    schedule = ssdcache.Schedule(data, 50, placement=sys.argv[3])
    seen = []
    for epoch in range(5):
        for step in range(len(schedule)):
            batch = schedule.batch(epoch, step)
            seen += [int.from_bytes(x[:4], "little") for x, _ in data.__getitems__(batch)]
    print(json.dumps(seen))
"""


def test_copies_fetched_by_four_nodes_in_five_epochs(root, tmp_path, mount):
    source, copies = mount(numbered(root, 24_000, size=8), 0), {}
    for placement in PLACEMENTS:
        processes = [
            start(RANK, source.path, tmp_path / f"{placement}{rank // 2}", placement, env=place)
            for rank in range(8)
            for place in [{"RANK": str(rank), "WORLD_SIZE": "8"}]
        ]
        seen = Counter(flat(map(result, processes)))
        assert len(seen) == 24_000 and set(seen.values()) == {5}
        copies[placement] = source.counters()["opens"] / 24_000
    print(copies)
    assert copies["nearby"] <= 1.25 and copies["fixed"] == 1 and 2.9 < copies["none"] < 3.2


@pytest.mark.parametrize(
    "arguments",
    [
        *({"shuffle": word} for word in ("of", "", "random", None, 2)),
        *({"shard_id": 0}, {"num_shards": 2}, {"shard_id": 2, "num_shards": 2}),
        *({"placement": "near"}, {"last_batch": "fill"}),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Schedule(10, 2, **arguments)


def test_shuffle_takes_the_words_of_config_files():
    words = ("off", "False", " no ", "0", False, "on", "TRUE", np.True_)
    assert [Schedule(4, 2, shuffle=word).shuffle for word in words] == [False] * 5 + [True] * 3


def test_a_released_pickle_gives_its_order():
    schedule = pickle.loads((REPOSITORY / "tests/stored/schedule-v1.pickle").read_bytes())
    assert schedule.batch(1, 0).tolist() == [7, 1, 9, 0]


@pytest.mark.parametrize("placement", ["nearby", "fixed"])
@pytest.mark.parametrize("manifest", [{"files": []}, "list.json", np.arange(3)], ids=type)
def test_a_users_own_manifest_attribute_is_left_alone(placement, manifest):
    class Own(list):
        _manifest = manifest

    own, bare = (epoch_of(data, 4, 2, placement=placement) for data in (Own(range(20)), 20))
    assert own == bare


@given(st.integers(1, 20_000), st.data())
def test_a_range_of_a_permutation_is_that_of_its_positions(count, data):
    start = data.draw(st.integers(0, count))
    stop = data.draw(st.integers(start, count))
    expected = permute(np.arange(start, stop), count, 7)
    for _ in range(2):
        found = permute_range(start, stop, count, 7)
        assert np.array_equal(found, expected)
        found[:] = -1  # a caller's batch is its own
