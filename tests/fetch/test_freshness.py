"""Slow is not down: old bytes are served only while the source answers nothing at all."""

import os
import pickle
import subprocess
import time

import pytest

from ssdcache import Cache, Dataset
from ssdcache._transfer import health
from tests.support.archives import zip_bytes
from tests.support.files import contents_of, numbered, write
from tests.support.processes import finish, result, start
from tests.support.servers import serving
from tests.support.slowfs import stopped

ATTRIBUTES_EXPIRE = 1.1


@pytest.fixture(autouse=True)
def short_silence(monkeypatch):
    monkeypatch.setattr(health, "SILENCE", 1.5)


def snapshot(folder):
    with Cache() as cache:
        data = Dataset(folder, cache=cache)
        return [bytes(sample) for sample, _ in data.__getitems__(range(len(data)))]


def test_a_narrow_link_gives_the_new_files(root, mount, warned):
    source = mount(write(root, {str(i): contents_of(i, 1000) for i in range(8)}))
    snapshot(source.path)
    new = [contents_of(i + 8, 1 << 20) for i in range(8)]
    write(root, {str(i): contents for i, contents in enumerate(new)})
    time.sleep(ATTRIBUTES_EXPIRE)
    source.set(bytes_per_s=2_000_000)
    assert snapshot(source.path) == new and not warned()


def test_jobs_that_crowd_a_server_get_the_new_files(root, mount, tmp_path):
    code = """
        import sys, ssdcache, ssdcache._transfer.health
        ssdcache._transfer.health.SILENCE = 3
        data = ssdcache.Dataset(sys.argv[1], cache=ssdcache.Cache(sys.argv[2]))
        print(sum(len(sample) == 9 for sample, _ in data.__getitems__(range(100))))
    """
    for job in range(4):
        numbered(root / str(job), 100, size=8)
    source = mount(root)
    for size, new in ((9, 0), (8, 100)):
        jobs = [start(code, source.path / str(job), tmp_path / str(job)) for job in range(4)]
        assert [result(job) for job in jobs] == [new] * 4
        for job in range(4):
            numbered(root / str(job), 100, size=size)
        time.sleep(ATTRIBUTES_EXPIRE)
        source.set(requests_per_s=200)


def test_a_slow_listing_is_awaited(root, mount, warned):
    source = mount(write(root, {f"{i:05}": b"" for i in range(4000)}))
    Dataset(source.path).cache.close()
    write(root, {"new": b""})
    source.set(latency_us=250_000)  # 16 pages of names
    assert len(Dataset(source.path)) == 4001 and not warned()


def test_a_slow_source_is_up_again_after_an_outage(root, mount, warned):
    source = mount(write(root, dict.fromkeys("abc", b"old")))
    snapshot(source.path)
    write(root, dict.fromkeys("abc", b"newer"))
    time.sleep(ATTRIBUTES_EXPIRE)
    cache = Cache()
    with stopped(source):
        assert cache.read(source.path / "a") == cache.read(source.path / "b") == b"old"
        source.set(latency_us=100_000)
    time.sleep(0.6)
    assert [cache.read(source.path / name) for name in "cba"] == [b"newer"] * 3
    assert cache.stats()["unchecked"] == 3  # the folder and two files
    assert ["Cannot reach the source" in text for text in warned()] == [True]


def test_one_mounts_outage_does_not_excuse_another(root, tmp_path, mount):
    down, up = (mount(write(root / name, {"a": b"old"})) for name in ("down", "up"))
    (link := tmp_path / "link").symlink_to(down.path)
    snapshot(link), snapshot(up.path)
    write(root, {"up/a": b"newer"})
    time.sleep(ATTRIBUTES_EXPIRE)
    up.set(latency_us=100_000)
    with stopped(down), Cache() as cache:
        assert (cache.read(link / "a"), cache.read(up.path / "a")) == (b"old", b"newer")


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_a_copy_known_to_be_outdated_is_not_served_in_an_outage(root, mount, monkeypatch, fault):
    source = mount(write(root, {"a": b"old", "b": b"kept"}))
    snapshot(source.path)
    write(root, {"a": bytes(1 << 20)})
    time.sleep(ATTRIBUTES_EXPIRE)
    source.set(**{"bytes_per_s": 1000} if fault == "hangs" else {"fail_every": 1, "fail_errno": 22})
    monkeypatch.setenv("SSDCACHE_STALL_TIMEOUT", "1")
    with pytest.raises(OSError, match=f"{source.path}/a"):
        Cache().read(source.path / "a")
    source.server.kill()
    monkeypatch.delenv("SSDCACHE_STALL_TIMEOUT")
    try:
        with Cache() as cache:
            assert cache.read(source.path / "b") == b"kept"
            with pytest.raises(OSError, match=f"{source.path}/a"):
                cache.read(source.path / "a")
    finally:
        subprocess.run(["umount", "-fc", source.path], capture_output=True)


def test_a_web_server_is_down_only_when_it_is_gone():
    def application(environ, respond):
        respond(status, [("Content-Length", "3"), ("ETag", "1")])
        return [b"old"] * (environ["REQUEST_METHOD"] == "GET")

    with serving(application) as server:
        url, status = f"{server.url}/a", "200 OK"
        assert Cache().read(url) == b"old"
        status = "503 Service Unavailable"
        with pytest.raises(OSError, match="503"):
            Cache().read(url)
    assert Cache().read(url) == b"old"


@pytest.mark.parametrize("immutable", [False, True])
@pytest.mark.parametrize("how", ["reused", "unpickled", "unpickled elsewhere", "forked"])
def test_a_cache_whose_run_has_ended_starts_a_new_one(root, tmp_path, how, immutable):
    with Cache(immutable=immutable) as cache:
        data = Dataset(write(root, {"a": b"old"}), cache=cache)
        assert bytes(data[0][0]) == b"old"
        (tmp_path / "saved").write_bytes(saved := pickle.dumps(data))
    write(root, {"a": b"newer"})
    if how == "unpickled elsewhere":
        code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))[0][0]))"
        size = result(start(code, tmp_path / "saved"))
    elif how == "forked":
        if not (pid := os.fork()):
            os._exit(len(data[0][0]))
        size = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        size = len((pickle.loads(saved) if how == "unpickled" else data)[0][0])
    assert size == len(b"old" if immutable else b"newer")


RANK = """
    import sys, ssdcache
    print(flush=True)
    for _ in sys.stdin:
        with ssdcache.Cache() as cache:
            print(len(ssdcache.Dataset(sys.argv[1], cache=cache)), flush=True)
"""


def test_the_ranks_of_a_job_list_a_tree_once_and_still_see_new_files(root, mount):
    def launch(count):
        places = ({"RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count))
        ranks = [start(RANK, source.path, env=place) for place in places]
        assert all(rank.stdout.readline() for rank in ranks)
        source.counters()
        return ranks

    def samples(rank):
        print(file=rank.stdin, flush=True)
        return int(rank.stdout.readline())

    source = mount(numbered(root, 40))
    *ranks, last = launch(9)
    assert [samples(rank) for rank in ranks] == [40] * 8
    assert source.counters()["listings"] == (folders := 1 + len(os.listdir(root)))
    write(root, {"c00/new": b""})
    assert samples(last) == 41 and source.counters()["listings"] == 1
    assert samples(last) == 41 and source.counters()["listings"] == folders
    later = launch(2)
    assert samples(later[0]) == 41 and source.counters()["listings"] == folders
    for rank in (*ranks, last, *later):
        finish(rank)


def test_a_refresh_forgets_what_the_backends_learned(root):
    with Cache() as cache:
        write(root, {"x.zip": zip_bytes({"a": b"old"})})
        assert cache.read(url := f"zip://a::file://{root}/x.zip") == b"old"
        write(root, {"x.zip": zip_bytes({"b": b"moves the rest", "a": b"newer"})})
        cache.refresh()
        assert cache.read(url) == b"newer"
