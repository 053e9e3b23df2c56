"""Whatever becomes of the others, a node reads all that it asks for, and says what is amiss."""

import json
import os
import signal
import socket
from select import select

import psutil
import pytest

from ssdcache._base.cluster import cluster
from ssdcache._peers.keys import Key
from ssdcache._peers.roster import PROTOCOL, Card, Roster
from tests.support.files import REPOSITORY, write
from tests.support.nodes import OBEYS, Nodes, crcs, helpers_of, some_files
from tests.support.processes import finish, wait_until
from tests.support.slowfs import stopped

WITH_ITS_LIMITS = """
import sys
if "node-server" in sys.orig_argv:
    from ssdcache._peers import members, server
    {}
"""


def with_limits(folder, statement):
    """Return the variables under which node servers first run a statement."""
    write(folder, {"sitecustomize.py": WITH_ITS_LIMITS.format(statement).encode()})
    return on_the_path(folder)


def on_the_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(REPOSITORY)])}


def leave_a_card(nodes, protocol, address):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in nodes.variables[1].items():
            patch.setenv(name, value)
        key = Key.new()
        Roster(cluster().job).cards(Card(protocol, key.name, "node1", 1, address, key.certificate))


def test_a_node_that_is_left_alone_reads_everything_and_says_why(root, tmp_path, mount):
    paths, hanging = some_files(root), mount(write(tmp_path, {"file": b""}))
    write(tmp_path, {"broken/grpc.py": b"raise ImportError('libstdc++ is too old')"})
    causes = {
        f"appeared in {tmp_path}/apart": {"SSDCACHE_PEER_DIR": os.path.relpath(tmp_path / "apart")},
        "Not a directory": {"SSDCACHE_PEER_DIR": str(tmp_path / "file/peers")},
        "peers does not answer": {"SSDCACHE_PEER_DIR": str(hanging.path / "peers")},
        "SSDCACHE_PEER_ADDRESS is 'no such'": {"SSDCACHE_PEER_ADDRESS": "no such"},
        "libstdc++ is too old": on_the_path(tmp_path / "broken"),
        "node1 has another version": {},
        "node1 does not answer at 127.0.0.1": {},
    }
    jobs = {
        cause: Nodes(2, OBEYS, names=[f"alone{number}", "node1"], env=env, only=[])
        for number, (cause, env) in enumerate(causes.items())
    }
    with stopped(hanging), socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        leave_a_card(jobs["node1 has another version"], PROTOCOL + 1, address)
        leave_a_card(jobs["node1 does not answer at 127.0.0.1"], PROTOCOL, address)
        for nodes in jobs.values():
            nodes.start(0), nodes.tell(f"read({paths})", [0])
        for cause, nodes in jobs.items():
            assert nodes.hear([0]) == [crcs(paths)], cause
            nodes.ask(0, "cache.stats()")
            (said,) = nodes.finish()
            assert said.count("\n") == 1 and "This node shares its cache with" in said, said
            assert cause in said


def test_a_job_waits_for_a_late_node_once_and_shares_with_it_when_it_comes(root, tmp_path):
    once = "members._LATE_AFTER = members._LONGEST_JOINING = float(os.environ['PATIENCE'])"
    env = with_limits(tmp_path / "site", f"import os; {once}") | {"PATIENCE": "0.1"}
    nodes, paths = Nodes(2, OBEYS, env=env, only=[0]), some_files(root / "first")
    assert nodes.ask(0, f"read({paths})") == crcs(paths)
    nodes.ask(0, "setattr(ssdcache._transfer.node, '_LONGEST_WAIT', float('inf'))")
    nodes.ask(0, "cache.close(), os.environ.update(PATIENCE='inf')")
    wait_until(lambda: not helpers_of("node0"))
    paths = some_files(root / "second")
    assert nodes.ask(0, f"(cache := ssdcache.Cache()) and read({paths})") == crcs(paths)

    nodes.variables[1]["PATIENCE"] = "inf"
    nodes.start(1)
    assert nodes.ask(1, f"read({paths})") == crcs(paths) and nodes.peer_hits(1)
    nodes.finish()


def test_a_node_that_is_slow_or_full_or_has_finished_serves_on(root, tmp_path, mount):
    source, env = mount(root), with_limits(tmp_path / "site", "server.LINGER = float('inf')")
    nodes = Nodes(2, OBEYS, env=env, by_node=[{"SSDCACHE_MAX_SIZE": "4M"}]).meet()

    def gets_some_from_node0(name, **sizes):
        paths, before = some_files(root / name, **sizes), nodes.peer_hits(1)
        mounted = [one.replace(str(root), str(source.path)) for one in paths]
        assert nodes.ask(1, f"read({mounted})") == crcs(paths)
        return nodes.peer_hits(1) > before

    source.set(stall_every=1, stall_us=4_000_000)  # longer than a stopped node is waited for
    assert gets_some_from_node0("slow")
    source.set(stall_every=0)
    gets_some_from_node0("filling", count=40, size=400_000)
    assert gets_some_from_node0("full")
    nodes.tell("", [0]), finish(nodes.scripts[0])  # which waits for the end of its pipes
    assert gets_some_from_node0("finished")
    nodes.finish()
    wait_until(lambda: not helpers_of("node0") + helpers_of("node1"))


def test_a_node_that_has_finished_serves_on_for_a_bounded_time(root, tmp_path):
    nodes = Nodes(2, OBEYS, env=with_limits(tmp_path / "site", "server.LINGER = 0.5")).meet()
    nodes.tell("", [0]), finish(nodes.scripts[0])
    wait_until(lambda: not helpers_of("node0"))
    assert nodes.ask(1, f"read({(paths := some_files(root))})") == crcs(paths)
    assert "shares its cache with" not in nodes.finish()[0]


# It asks for more than its socket holds, and stops. Its parent's client is locked at the fork.
STOPS_WHILE_IT_WAITS = """
    import json, os, signal, sys, threading, zlib, ssdcache
    from ssdcache._cache import runtime_of
    from ssdcache._transfer.wire import Want
    cache = ssdcache.Cache()
    while paths := json.loads(input() or "[]"):
        locked, forked = threading.Event(), threading.Event()
        def hold():
            with runtime_of(cache).peers.client._mutex:
                locked.set(), forked.wait()
        threading.Thread(target=hold).start(), locked.wait()
        if not (child := os.fork()):
            cache.read(paths[0])
            wants = [Want(one.encode(), 1 << 20) for one in paths]
            peers, stop = runtime_of(cache).peers, lambda _: os.kill(os.getpid(), signal.SIGSTOP)
            peers.client.send(wants, range(len(wants)), peers.terms(), 1, stop)
            threading.Event().wait()
        forked.set(), os.waitpid(child, os.WUNTRACED)
        print(json.dumps([child, [zlib.crc32(cache.read(one)) for one in paths]]), flush=True)
"""


def test_a_worker_that_is_stopped_holds_up_nobody_and_leaves_nothing_behind(root):
    nodes, paths = Nodes(2, STOPS_WHILE_IT_WAITS).meet(), some_files(root, size=400_000)
    (server,) = helpers_of("node0", True)
    before = len(server.net_connections("unix"))
    child, found = nodes.ask(0, json.dumps(paths))
    assert found == crcs(paths) and len(server.net_connections("unix")) == before + 1
    psutil.Process(child).kill()
    wait_until(lambda: len(server.net_connections("unix")) == before)
    nodes.finish()


def test_a_server_that_is_stopped_while_it_starts_is_replaced(root, tmp_path):
    stops = "import os; sys.orig_argv[-1].endswith('-0') and os.system(f'kill -STOP {os.getpid()}')"
    nodes, paths = Nodes(2, OBEYS, env=with_limits(tmp_path / "site", stops)), some_files(root)
    nodes.step("setattr(ssdcache._transfer.node, '_LONGEST_START', float('inf'))")
    assert nodes.step(f"read({paths})") == [crcs(paths)] * 2
    wait_until(lambda: nodes.step("runtime_of(cache).begin_pass()") and helpers_of("node0")[1:])
    nodes.finish()


def test_a_server_that_is_lost_in_mid_call_costs_no_file(root, mount):
    source, nodes = mount(root), Nodes(2, OBEYS).meet()
    out = nodes.scripts[1].stdout

    def have_servers():
        nodes.step("runtime_of(cache).begin_pass()")  # which starts a lost one's successor
        return helpers_of("node0", True) and helpers_of("node1", True)

    cases = [(node, sent) for sent in (signal.SIGKILL, signal.SIGSTOP) for node in (0, 1)]
    for node, sent in cases:
        paths = some_files(root / f"{node}{sent}", count=30)
        mounted = [one.replace(str(root), str(source.path)) for one in paths]
        wait_until(have_servers)
        nodes.meet()
        (owner,), (lost,) = (helpers_of(f"node{one}", True) for one in (0, node))
        source.set(stall_every=1, stall_us=1_000_000)
        nodes.tell(f"read({mounted})", [1])
        has_a_call = f"{owner.pid} in [row.claimant for row in rows({mounted})]"
        wait_until(lambda: nodes.ask(0, has_a_call) or select([out], [], [], 0)[0])  # noqa: B023
        lost.send_signal(sent)
        source.set(stall_every=0)
        assert nodes.hear([1]) == [crcs(paths)]
        if sent == signal.SIGSTOP:
            lost.kill()
        wait_until(lambda: lost not in helpers_of(f"node{node}"))  # noqa: B023
    nodes.finish()
