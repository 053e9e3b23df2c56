"""Schedules and samplers of parallel lists, such as images and their masks, stay in step."""

import copy
import gc
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdcache import Dataset, Schedule
from ssdcache.torch import DataLoader, DistributedSampler
from tests.support.files import contents_of, number_in, write

COUNT = 26


@pytest.fixture
def lists(root):
    return [
        Dataset(write(root / kind, {f"{i:02}.{kind}": contents_of(i, 9) for i in range(COUNT)}))
        for kind in ("jpg", "png")
    ]


def schedule(data, batch_size=4, **options):
    return Schedule(data, batch_size, **{"shard_id": 0, "num_shards": 2, "seed": 41} | options)


def order(one):
    return [index for step in range(len(one)) for index in one.batch(1, step).tolist()]


def test_samplers_pair_as_torchs_do_and_the_first_keeps_its_order(lists, warned):
    @settings(max_examples=15)
    @given(
        st.permutations([*lists, range(COUNT)]),
        st.integers(1, 4),
        st.integers(1, 5),
        st.sampled_from(["nearby", "fixed", "none"]),
    )
    def check(datasets, ranks, batch_size, placement):
        def made(data, rank):
            options = {"batch_size": batch_size, "placement": placement, "last_batch": "partial"}
            return DistributedSampler(data, ranks, rank, seed=40, **options)

        seen = set()
        for rank in range(ranks):
            alone = list(made(datasets[0], rank))
            assert list(map(list, [made(data, rank) for data in datasets])) == [alone] * 3
            seen.update(alone)
        assert seen == set(range(COUNT))

    check()
    assert not warned()


@pytest.mark.parametrize(
    "other",
    [
        {"seed": 42},
        {"shuffle": False},
        {"placement": "fixed"},
        {"num_shards": 3},
        {"batch_size": 3},
    ],
    ids=str,
)
def test_a_schedule_that_differs_in_more_than_names_is_no_partner(lists, other):
    images, masks = lists
    alone = order(schedule(masks))
    others = schedule(images, **other), schedule(COUNT + 1)
    assert order(schedule(masks)) == alone and others


def test_fixed_shards_pair_at_any_batch_size(lists):
    fixed = {"placement": "fixed", "last_batch": "partial"}
    images, masks = schedule(lists[0], 3, **fixed), schedule(lists[1], 5, **fixed)
    assert order(images) == order(masks)


def test_shards_that_are_made_in_any_sequence_hold_each_sample_once(lists):
    sequence = [(0, 0), (1, 0), (1, 1), (0, 1)]
    made = {(n, shard): schedule(lists[n], shard_id=shard) for n, shard in sequence}
    assert {*order(made[1, 0]), *order(made[1, 1])} == set(range(COUNT))
    assert order(made[0, 1]) == order(made[1, 1])


def test_a_pairing_lasts_while_any_of_its_schedules_or_their_copies_does(lists):
    images, masks = lists
    expected, alone = order(schedule(images)), order(schedule(masks))
    first, second = schedule(images), schedule(masks)
    saved = pickle.dumps(second)
    del first
    assert order(schedule(masks)) == expected != alone
    second = copy.deepcopy(second)
    assert order(schedule(masks)) == expected
    del second
    assert order(schedule(masks)) == alone
    second = pickle.loads(saved)
    assert order(second) == order(schedule(masks)) == expected


def loader(data, workers=0, **options):
    sampler = DistributedSampler(data, 2, 1, seed=43, batch_size=3, **options)
    return DataLoader(data, 3, sampler=sampler, collate_fn=numbers, num_workers=workers)


def numbers(batch):
    return [number_in(contents) for contents, _ in batch]


def test_a_loader_that_was_used_and_dropped_is_no_partner_before_it_is_collected(lists):
    alone = list(loader(lists[1]))
    gc.collect()
    gc.disable()
    try:
        dropped = loader(lists[0], workers=1)
        assert list(dropped) == list(loader(lists[1], workers=1)) != alone
        dropped.cycle = dropped
        del dropped
        assert list(loader(lists[1])) == alone
    finally:
        gc.enable()


def test_fixed_shards_resume_with_the_partner_that_they_were_saved_with(lists, warned):
    def resumed(data, state=None):
        one = loader(data, placement="fixed")
        if state:
            one.load_state_dict(state)
        return one

    def saved_and_rest(one):
        next(batches := iter(one))
        return one.state_dict(), list(batches), one.state_dict()

    lone, lone_rest, lone_end = saved_and_rest(resumed(lists[1]))
    first = resumed(lists[0])
    (images, rest, _), (masks, _, end) = map(saved_and_rest, (first, resumed(lists[1])))
    del first
    with pytest.raises(ValueError, match="Cannot resume: the shuffle that it is in step with"):
        resumed(lists[1], masks)
    assert list(resumed(lists[1], end))
    first = resumed(lists[0], images)
    assert list(first) == list(resumed(lists[1], masks)) == rest
    first.sampler.set_epoch(1)
    assert list(resumed(lists[1], lone_end)) == list(first) and not warned()
    assert list(resumed(lists[1], lone)) == lone_rest != rest
    assert ["the order that it was saved with" in line for line in warned()] == [True]
