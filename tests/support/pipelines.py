"""Building and running DALI pipelines, and generating jobs for them."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from nvidia.dali import Pipeline

MOST = 40
SHUFFLES = [{}, {"random_shuffle": True}, {"shuffle_after_epoch": True}]


def built(graph, batch=4, **options):
    with (pipe := Pipeline(batch, 1, None, **options)):
        pipe.set_outputs(*graph())
    return pipe


def steps(pipe, count):
    return [[one.as_array().ravel().tolist() for one in pipe.run()] for _ in range(count)]


@st.composite
def jobs(draw):
    shards = draw(st.integers(1, 4))
    order = {"num_shards": shards, "shard_id": draw(st.integers(0, shards - 1))}
    order |= draw(st.sampled_from(SHUFFLES)) | {"pad_last_batch": draw(st.booleans())}
    if "shuffle_after_epoch" in order:
        order |= draw(st.sampled_from([{}, {"shuffle_after_epoch_seed": 5}]))
    else:
        order |= {"stick_to_shard": draw(st.booleans())}
        order |= draw(st.sampled_from([{}, {"initial_fill": 3}]))
    order |= draw(st.sampled_from([{}, {"seed": 0}, {"seed": 77}]))
    kinds = draw(st.lists(st.sampled_from(["file", "numpy"]), min_size=1, max_size=2))
    return draw(st.integers(shards, MOST)), draw(st.integers(1, 7)), kinds, order


def examples(count):
    """Shrinking is left out: with a pipeline for each try, it takes minutes."""
    return settings(
        max_examples=count, phases=["generate"], suppress_health_check=list(HealthCheck)
    )


def listed(outputs):
    return outputs if isinstance(outputs, list | tuple) else [outputs]


def samples(pipe, steps):
    """An empty component's `source_info` is left over from another sample in the native reader."""
    return [
        [(x.dtype, x.shape(), np.array(x).tobytes(), x.shape()[0] and x.source_info()) for x in one]
        for _ in range(steps)
        for one in zip(*pipe.run())
    ]
