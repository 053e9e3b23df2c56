"""The limit on requests in flight, against a simulated server with a simulated clock."""

import heapq
import random
import statistics

import pytest

from ssdcache._transfer.limit import Limit

CEILING, TRIPS = 256, 3


def simulate(starts, seconds, latency, per_second=float("inf")):
    """Nodes read files of three round trips. Return when each file ended, and what it took."""
    limits, busy = [Limit(CEILING) for _ in starts], [0] * len(starts)
    events = [(1000.0 + start, node, None, 0) for node, start in enumerate(starts)]
    free_at, files = 0.0, []

    def send(now, node, began, trips):
        nonlocal free_at
        free_at = max(free_at, now) + 1 / per_second
        heapq.heappush(events, (free_at + latency(now - 1000), node, began, trips))

    for node, start in enumerate(starts):
        limits[node].allow(0, 1000.0 + start)
    while (event := heapq.heappop(events))[0] < 1000 + seconds:
        now, node, began, trips = event
        if trips > 1:
            send(now, node, began, trips - 1)
            continue
        if began:
            busy[node] -= 1
            limits[node].learn([(began, now - began, "file")], now)
            files.append((now - 1000, now - began, node))
        for _ in range(limits[node].allow(2 * CEILING, now) - busy[node]):
            busy[node] += 1
            send(now, node, now, TRIPS)
    return files


@pytest.mark.parametrize("starts", [[0] * 4, [0, 0.3, 2.9, 7.1], [n / 10 for n in range(24)]])
def test_nodes_fill_a_busy_server_and_keep_its_queue_short(starts):
    files = [one for one in simulate(starts, 60, lambda _: 0.002, 1000) if one[0] > 40]
    assert len(files) * TRIPS / 20 > 950
    assert statistics.quantiles([taken for _, taken, _ in files], n=20)[-1] < 0.15
    shares = [sum(one[2] == node for one in files) for node in range(len(starts))]
    assert min(shares) > max(shares) / 2


def jittery(seed, draw):
    generator = random.Random(seed)
    return lambda now: draw(generator, now)


@pytest.mark.parametrize(
    "latency",
    [
        lambda _: 0.02,
        jittery(1, lambda r, _: r.lognormvariate(-3.5, 0.8)),
        jittery(2, lambda r, _: 0.001 if r.random() < 0.4 else 0.06),
        lambda now: 0.01 if now < 3.1 else 0.1,
    ],
    ids=["steady", "long tail", "partly cached", "becomes slower"],
)
def test_latency_without_a_queue_is_no_reason_to_hold_back(latency):
    files = simulate([0], 20, latency)
    in_flight = sum(taken for ended, taken, _ in files if ended > 8) / 12
    assert in_flight > 0.9 * CEILING


def test_hung_requests_do_not_block_the_rest_for_ever():
    limit = Limit(CEILING)
    limit.allow(0, 1000.0)
    first = limit.allow(100, 1000.0)
    assert first < 100 and limit.allow(100, 1010.0) == first + 10
