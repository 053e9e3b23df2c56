"""Every report tells other nodes from the source, in bytes, and says why a node is alone."""

import os
import re

import pytest

from tests.support.files import numbered
from tests.support.nodes import Nodes, cache_of, launcher_variables
from tests.support.processes import CLI, cli, cli_json, finish, spawn, start, wait_until

COUNT, SIZE = 100, 5000

# Each line names a folder, which it fetches ahead and then reads in that folder's way.
READS_IN_EACH_WAY = """
    import json, logging, pathlib, sys, ssdcache
    from tests.support.idle import wait_for_the_helper
    logging.basicConfig(level=logging.INFO)
    root, cache = pathlib.Path(sys.argv[1]), ssdcache.Cache()
    ssdcache.enable(root, cache=cache)
    while way := input():
        paths = sorted(root.glob(f"{way}/*/*"))
        if way != "unannounced":
            cache.prefetch(paths), wait_for_the_helper(cache)
        if way == "dali":
            from nvidia.dali import Pipeline
            from ssdcache.dali import readers
            with (pipe := Pipeline(len(paths), 1, None, prefetch_queue_depth=1, exec_async=False,
                                   exec_pipelined=False)):
                pipe.set_outputs(*readers.file(file_root=root / way, cache=cache, parallel=False))
            pipe.run()
        else:
            [path.read_bytes() if way == "open" else cache.read(path) for path in paths]
        print(json.dumps(cache.stats()), flush=True)
"""
WAYS = ("unannounced", "read", "open", "dali")


@pytest.mark.parametrize("immutable", ["0", "1"])
def test_every_report_agrees_with_what_the_source_and_the_peer_sent(
    root, mount, tmp_path, immutable
):
    for number, way in enumerate(WAYS, 1):
        numbered(root / way, COUNT, number * SIZE)
    source, total = mount(root), 10 * COUNT * SIZE
    warm, cold = (("--cache-dir", cache_of(name)) for name in ("node0", "node1"))
    cli("warm", source.path, "--shard=0/2", *warm)  # these copies are checked before the job
    source.counters()
    nodes = Nodes(2, READS_IN_EACH_WAY, source.path, env={"SSDCACHE_IMMUTABLE": immutable})
    stats = [nodes.step(way, only=[1])[0] for way in WAYS][-1]
    from_peers, fetched = stats["bytes_from_peers"], stats["bytes_fetched"]
    assert stats["hits"] == 0 and from_peers + fetched == stats["bytes_read"] == total
    assert from_peers > total / 2 and fetched > 0

    served = {"bytes_sent": from_peers, "bytes_fetched": source.counters()["bytes"] - fetched}
    wait_until(lambda: served.items() <= cli_json("status", *warm)["node_servers"][0].items())
    (job,) = cli_json("status", *cold)["jobs"]
    assert job["rank"] == 1 and "from other nodes" in cli("status", *cold)[0]
    metrics = cli("status", "--prometheus", *warm)[0] + cli("status", "--prometheus", *cold)[0]
    for name in ("bytes_sent_to_peers", "bytes_from_peers"):
        assert re.search(rf"^ssdcache_{name}_total{{.*}} {from_peers}$", metrics, re.M)

    _, log = nodes.finish()
    share = 100 * from_peers // total
    shares = f"0% from the SSD, {share}% from other nodes, {100 - share}% from the source"
    assert re.search(rf"ssdcache: node1: read 5.0 MB: {shares}; waited [\d.]+ s.\n$", log), log
    assert re.search(r"epoch 0 of .* 0% from the SSD, [5-9]\d% from other nodes, ", log), log
    assert cli_json("report", "-o", page := tmp_path / "report.html", *cold)["pid"] == job["pid"]
    assert shares in page.read_text() and "This node has sent 0" in page.read_text()


def test_the_last_line_alone_says_why_a_node_shared_with_no_other(root):
    def last_line(**more):
        run, (variables, _) = [*CLI, "run", "--root", root, "--"], launcher_variables(2)
        _, err = finish(start(code, root, env=variables | more, before=run))
        assert err.count("\n") == 1, err
        return err

    code = "import sys, ssdcache; ssdcache.enable(sys.argv[1], cache=(cache := ssdcache.Cache()));"
    code += "list(ssdcache.Dataset(sys.argv[1], cache=cache))"
    numbered(root, 5)
    line = last_line()
    assert re.search(r"0% from other nodes, 100% from the source.* none of 1 .*PEER_DIR", line)
    assert re.search(r"100% from the SSD.* s\. This node .*PEER_DIR", last_line())  # with no wait
    line = last_line(SSDCACHE_PEERS="0")
    assert re.search(r"100% from the SSD, 0% from the source; .* s\.$", line)


def test_the_doctor_names_a_node_that_is_missing_and_one_that_cannot_listen(root):
    one, other, broken = launcher_variables(3)
    broken["SSDCACHE_PEER_ADDRESS"] = "no-such-interface"
    numbered(root, 5)
    doctors = [spawn([*CLI, "doctor", root], env) for env in (one, other, broken)]
    one, other, broken = (finish(doctor)[0] for doctor in doctors)
    assert re.search(
        r"Nodes: node0, at 127.0.0.1:\d+, reaches 1 of 2 others\n  receives [1-9]", one
    )
    assert "slowest, node0" in other and re.search(r"only 1 of 2 .*SSDCACHE_PEER_DIR", other)
    assert "reaches 0 of 2" in broken and "SSDCACHE_PEER_ADDRESS is 'no-such-interface'" in broken
    assert not os.listdir(os.environ["SSDCACHE_PEER_DIR"])
