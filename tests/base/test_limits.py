"""Living within the limits that a site sets on a job."""

import contextlib
import os
import uuid
from pathlib import Path

from ssdcache import Cache
from tests.support.files import largest_pack, numbered
from tests.support.processes import READER, finish, result, run, start, wait_until
from tests.support.root import need_root


@contextlib.contextmanager
def most_tasks(count):
    """Yield a command prefix that runs in a new cgroup with this pids.max."""
    need_root("a cgroup")
    top = Path("/sys/fs/cgroup")
    (group := (top / "pids" if (top / "pids").exists() else top) / uuid.uuid4().hex).mkdir()
    try:
        (group / "pids.max").write_text(str(count))
        yield group, ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "-"]
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_eight_loader_workers_fit_in_256_tasks(root, mount):
    code = """
        import sys, ssdcache
        data = ssdcache.Dataset(sys.argv[1])
        print(sum(ssdcache.torch.DataLoader(data, 200, num_workers=8, collate_fn=len)))
    """
    source = mount(numbered(root, 4000, size=100), 10)
    with most_tasks(256) as (group, before):
        assert run(code, source.path, before=before) == 4000
        assert (group / "pids.events").read_text().split()[:2] == ["max", "0"]


def test_a_pack_too_large_to_map_is_not_damaged(root, cache_dir):
    run(READER, numbered(root, 100), 0, 1)
    os.truncate(largest_pack(cache_dir), 1 << 30)
    limited = ["prlimit", f"--as={10**9}"]
    job = start(READER, root, 0, 2, before=limited, env={"OPENBLAS_NUM_THREADS": "1"})
    stats = result(job)
    assert (stats["hits"], stats["fetches"], stats["repairs"]) == (200, 0, 0)


def test_the_helper_outlasts_a_long_wait_for_a_lock(root, capfd):
    code = """
        import time, ssdcache
        store = (cache := ssdcache.Cache()).__ssdcache__.runtime.store
        with store.locks.exclusive("throttle", store.settings):
            print(flush=True)
            time.sleep(18)
    """
    with Cache() as cache:
        cache.read(numbered(root, 4) / "c00/000000.jpg")
        (holder := start(code)).stdout.readline()
        cache.prefetch([root / "c00/000000.jpg", *root.glob("c0[123]/*")])
        finish(holder)
        wait_until(lambda: cache.stats()["fetches"] == 4)
    assert not capfd.readouterr().err


def test_a_cache_that_is_dropped_just_before_the_exit_is_still_closed(root, cache_dir):
    numbered(root, 10)
    for _ in range(3):
        script = "import sys, ssdcache; list(ssdcache.Dataset(sys.argv[1]))"
        assert finish(start(script, root))[1].count("\n") <= 1
        assert not list(cache_dir.rglob("*.open"))
