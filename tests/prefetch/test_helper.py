"""The runs of one process share a helper, and stay separate runs."""

import signal

import psutil
import pytest

from ssdcache import Cache, Dataset
from tests.support.files import numbered, write
from tests.support.processes import helpers, wait_until


def fetch_ahead(folder, count=20):
    (data := Dataset(numbered(folder, count))).prefetch(range(count))
    wait_until(lambda: data.cache.stats()["fetches"] == count)
    return data


@pytest.mark.parametrize("lanes", [1, 3])
def test_default_caches_share_one_helper_until_the_last_is_closed(root, monkeypatch, lanes):
    monkeypatch.setattr("ssdcache._prefetch.client.spare_cores", lambda: 4 * lanes)
    first, *others = (fetch_ahead(root / str(number)) for number in range(4))
    shared = set(helpers())
    assert len(shared) == lanes
    for data in others:
        data.cache.close()
    first.cache.refresh()
    first.prefetch(range(20))
    wait_until(lambda: first.cache.stats()["checks"] == 20)
    assert set(helpers()) == shared
    first.cache.close()
    assert not helpers() and not any(psutil.pid_exists(one.pid) for one in shared)


@pytest.mark.quick
def test_a_later_run_in_the_same_helper_sees_a_changed_file(root):
    kept = fetch_ahead(root)
    write(root, {kept.name(0): b"changed"})
    (later := Dataset(root)).prefetch([0])
    wait_until(lambda: later.cache.stats()["fetches"] == 1)
    assert bytes(later[0][0]) == b"changed" and len(helpers()) == 1


def test_runs_that_have_ended_leave_nothing_in_the_helper(root):
    kept = fetch_ahead(root / "kept")
    (helper,) = helpers()
    threads, descriptors = helper.num_threads(), helper.num_fds()
    for number in range(12):
        fetch_ahead(root / str(number)).cache.close()
    # The last run's parts may wait for the next collection.
    wait_until(lambda: helper.num_threads() <= threads and helper.num_fds() <= 2 * descriptors)
    assert kept.cache.stats()["fetches"] == 20


@pytest.mark.parametrize("change", ["environment", "stopped", "killed"])
def test_a_helper_that_cannot_serve_a_run_is_not_given_it(root, monkeypatch, change):
    with Cache() as cache:
        cache.prefetch([write(root, {"a": b"1"}) / "a"])
        wait_until(lambda: cache.stats()["fetches"])
        (old,) = helpers()
        if change == "environment":
            monkeypatch.setenv("AWS_PROFILE", "other")
        else:
            old.send_signal(signal.SIGSTOP if change == "stopped" else signal.SIGKILL)
            wait_until(lambda: old.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        with fetch_ahead(root / "later").cache:
            assert len(set(helpers()) - {old}) == 1
    assert not helpers()
