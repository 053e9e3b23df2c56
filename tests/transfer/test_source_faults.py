import errno
import os
import signal
import subprocess
import threading
import time

import pytest

from ssdcache import Cache, Dataset
from ssdcache._transfer.limit import _FIRST_LIMIT
from ssdcache._transfer.throttle import Throttle
from tests.support.files import contents_of, numbered, write
from tests.support.processes import READER, finish, result, start, wait_until


def snapshot(folder):
    with Cache() as cache:
        data = Dataset(folder, cache=cache)
        return {data.name(i): bytes(data[i][0]) for i in range(len(data))}


@pytest.mark.quick
def test_the_next_run_sees_every_kind_of_change(root):
    snapshot(write(root, dict.fromkeys(["same size", "replaced", "deleted", "kept"], b"old")))
    write(root, {"same size": b"new", "temporary": b"other", "a/added": b"new"})
    (root / "temporary").rename(root / "replaced")
    (root / "deleted").unlink()
    expected = {"same size": b"new", "replaced": b"other", "kept": b"old", "a/added": b"new"}
    assert snapshot(root) == expected
    with pytest.raises(FileNotFoundError, match="deleted"):
        Cache().read(root / "deleted")


def test_two_writes_in_one_tick_of_a_coarse_clock_are_told_apart(root):
    second = int(time.time())
    for contents in (b"old", b"new"):
        os.utime(write(root, {"a": contents}) / "a", (second, second))
        assert snapshot(root) == {"a": contents}


@pytest.mark.parametrize("size", [1 << 20, 20 << 20])
def test_a_file_that_changes_during_a_read_is_never_a_mixture(root, mount, size):
    path, source = write(root, {"a": b"A" * size}) / "a", mount(root, 20)

    def overwrite():
        while not source.peek("bytes"):
            time.sleep(0.001)
        with open(path, "r+b") as file:
            file.write(b"B" * size)

    (writer := threading.Thread(target=overwrite)).start()
    found = Cache().read(source.path / "a")
    writer.join()
    assert set(found) == set(b"B") and len(found) == size


@pytest.mark.quick
@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
def test_passing_errors_are_retried(root, mount, code):
    source = mount(numbered(root, 20))
    data = Dataset(source.path)
    source.set(fail_every=1, fail_errno=code)
    threading.Timer(0.3, source.set, kwargs={"fail_every": 0}).start()
    assert [bytes(x) for x, _ in data.__getitems__(range(20))] == [
        contents_of(i, 1000) for i in range(20)
    ]
    assert _FIRST_LIMIT <= data.cache.stats()["retries"] < 200  # the others wait their turn


def test_a_lasting_error_is_raised_and_an_outdated_copy_is_not_served(root, mount):
    source = mount(write(root, {"a": b"old"}))
    snapshot(source.path)
    write(root, {"a": b"new"})
    time.sleep(1.1)  # the mount caches attributes for a second
    source.set(fail_every=1, fail_errno=errno.EIO)
    with pytest.raises(OSError, match=f"Input/output error: '{source.path}/a'"):
        snapshot(source.path)


def test_one_hung_read_holds_up_no_other_and_is_itself_asked_again(root, mount):
    source = mount(numbered(root, 100))
    data = Dataset(source.path)
    source.set(stall_every=60, stall_us=100_000_000)
    data.prefetch(range(100))
    assert [bytes(x) for x, _ in data] == [contents_of(i, 1000) for i in range(100)]
    assert source.counters()["opens"] == 101
    source.server.kill()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_an_unreachable_source_is_served_from_the_cache_with_a_warning(root, mount, warned, fault):
    source = mount(numbered(root, 30))
    expected = snapshot(source.path)
    source.server.send_signal(fault)
    time.sleep(1.1)
    try:
        assert snapshot(source.path) == expected
    finally:
        subprocess.run(["umount", "-fc", source.path], capture_output=True)
    assert ["Cannot reach the source" in text for text in warned()] == [True]


def test_a_suspended_job_does_not_take_the_pause_for_the_sources_silence(root, mount):
    source = mount(write(root, {"a": b"old"}))
    snapshot(source.path)
    write(root, {"a": b"newer"})
    time.sleep(1.1)
    source.set(latency_us=300_000)
    source.counters()
    code = """
        import sys, ssdcache, ssdcache._transfer.health
        ssdcache._transfer.health.SILENCE = 2
        print(ssdcache.Cache().read(sys.argv[1]).decode())
    """
    job = start(code, source.path / "a", env={"SSDCACHE_STALL_TIMEOUT": "3.5"})
    wait_until(lambda: source.peek("lookups"))
    job.send_signal(signal.SIGSTOP)
    time.sleep(4)
    job.send_signal(signal.SIGCONT)
    assert finish(job) == ("newer\n", "")


@pytest.mark.parametrize(("limit", "job"), [(1, "7"), (6, "7"), (6, "")])
def test_max_in_flight_bounds_a_whole_job(root, mount, limit, job):
    for rank in range(4):
        numbered(root / str(rank), 15 * limit)
    source = mount(root, 0)
    source.set(stall_every=1, stall_us=40_000)  # so that an open in flight can be seen
    env = {"SSDCACHE_MAX_IN_FLIGHT": str(limit), "SLURM_JOB_ID": job}
    ranks, most = [start(READER, source.path / str(i), 0, 1, env=env) for i in range(4)], 0
    while any(rank.poll() is None for rank in ranks):
        reads, opens = source.peek("reads"), source.peek("opens")
        if reads == source.peek("reads"):
            most = max(most, opens - reads)
        time.sleep(0.002)
    assert [result(rank)["bytes_read"] for rank in ranks] == [15_000 * limit] * 4
    assert limit / 2 < most <= limit


def test_a_newcomer_gets_its_share_of_max_in_flight():
    store = Cache(max_in_flight=60).__ssdcache__.runtime.store
    *greedy, modest, newcomer = (Throttle(store) for _ in range(5))
    for throttle in greedy:
        throttle.renew(128, 0)
    for _ in range(2):
        granted = [modest.renew(4, 0), newcomer.renew(128, 0), *(t.renew(128, 0) for t in greedy)]
    assert granted == [4, 14, 14, 14, 14]
