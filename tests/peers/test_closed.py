"""Only the job's own nodes get anything from a node server, and only what the job may read."""

import os
import socket
from pathlib import Path

import psutil
import pytest

from ssdcache._peers.roster import PROTOCOL, Card, Roster
from tests.support.nodes import OBEYS, Nodes, crcs, helpers_of, listening_ports, some_files
from tests.support.processes import CLI, result, run, start, started_here, wait_until
from tests.support.root import need_root

# It plays the job's second node, and strangers, and says what each call brought.
CALLER = """
    import json, sys, zlib, grpc
    from ssdcache._base.cluster import cluster
    from ssdcache._peers import calls
    from ssdcache._peers.keys import Key
    from ssdcache._peers.origins import Origins, machine
    from ssdcache._peers.roster import PROTOCOL, Card, Roster
    from ssdcache._source.archives.members import Member
    from ssdcache._source.source import Backends
    from ssdcache._transfer.wire import Terms, Want, encode
    from tests.support.processes import wait_until

    inside, outside = (one.encode() for one in sys.argv[1:])
    key, origins, roster = Key.new(), Origins(Backends({}, 1)), Roster(cluster().job)
    server, address = calls.listen("127.0.0.1", key, list, {})
    own = Card(PROTOCOL, key.name, "caller", 1, address, key.certificate)
    (card,) = wait_until(lambda: roster.cards(own), 100)
    stranger = Key.new()
    Roster("another job").cards(Card(PROTOCOL, stranger.name, "", 2, address, stranger.certificate))

    def fetch(*wants):
        items = [calls.Wanted(one, origins.of(one.location or b"/"), True) for one in wants]
        return encode(calls.Fetch(machine(), Terms(), items))

    def call(message, key=key, is_plain=False):
        options = [("grpc.ssl_target_name_override", card.name), ("grpc.enable_http_proxy", 0)]
        options += [("grpc.use_local_subchannel_pool", 1)]
        tls = grpc.ssl_channel_credentials(card.certificate, *(key or ())[1:])
        if is_plain:
            channel = grpc.insecure_channel(card.address, options)
        else:
            channel = grpc.secure_channel(card.address, tls, options)
        with channel:
            try:
                response = channel.unary_unary(calls.FETCH.path)(message, timeout=100)
            except grpc.RpcError as error:
                return error.code().name
        answers = calls.FETCH.decode_response(response).answers
        return [one.data and zlib.crc32(one.data) for one in answers]

    good = fetch(Want(inside, 1 << 20))
    wait_until(lambda: call(good) != "UNAVAILABLE", 100)
    folder = inside.rpartition(b"/")[0]
    found = {
        "no certificate": call(good, None),
        "another job's": call(good, stranger),
        "plain text": call(good, is_plain=True),
        "too long": call(bytes(calls.LONGEST_CALL + 1)),
        "too many": call(fetch(*[Want(inside)] * (calls.MOST_WANTS + 1))),
        "malformed": [call(one) for one in (b"", b"\\x80\\x04K\\x01.", good[:-3], encode([1, 2]))],
        "outside": call(fetch(*(Want(path, 1 << 20) for path in (
            outside, folder + b"/../" + outside.split(b"/", folder.count(b"/"))[-1], outside[1:]
        )))),
        "nonsense": call(fetch(
            Want(b""), Want(inside + b"\\0"), Want(inside, 0, 1, 10, -5, 5),
            Want(inside, 0, 1, 1 << 62, 0, 1 << 40), Want(inside, 0, 1, 2000, 0, 100),
            Want(inside, 9, 1, 2000, path=b"x", member=Member(-1, 5, 5, 0, 0)),
        )),
        "good": call(good),
    }
    roster.leave([own.name]), Roster("another job").leave([stranger.name])
    print(json.dumps(found))
"""


def test_a_node_serves_only_its_own_job_and_only_its_roots(root, tmp_path):
    (inside,), (outside,) = some_files(root, count=1), some_files(tmp_path / "private", count=1)
    nodes = Nodes(2, OBEYS, before=[*CLI, "run", "--root", root, "--"], only=[0])
    found = run(CALLER, inside, outside, env=nodes.variables[1])
    assert found == {
        **dict.fromkeys(("no certificate", "another job's", "plain text"), "UNAVAILABLE"),
        "too long": "RESOURCE_EXHAUSTED",
        "too many": "INTERNAL",
        "malformed": ["INTERNAL"] * 4,
        "outside": [None] * 3,
        "nonsense": [None] * 6,
        "good": crcs([inside]),
    }
    nodes.finish()


def has_mapped(process, library):
    return library in Path(f"/proc/{process.pid}/maps").read_text()


def test_no_key_is_on_disk_no_proxy_is_used_and_only_the_server_has_grpc(root, tmp_path):
    paths = some_files(root)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), url)
        nodes = Nodes(2, OBEYS, env=env | {"no_proxy": "", "no_grpc_proxy": ""}).meet()
        in_a_worker = f"read({paths}), os._exit('grpc' in sys.modules)"
        assert nodes.step(f"os.waitpid(os.fork() or ({in_a_worker}), 0)[1]") == [0, 0]
        assert nodes.peer_hits(0) + nodes.peer_hits(1)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    nodes.step(f"cache.prefetch({paths})")
    (server,) = wait_until(lambda: len(helpers_of("node0")) > 1 and helpers_of("node0", True))
    for process in (psutil.Process(nodes.scripts[0].pid), *helpers_of("node0")):
        assert (
            has_mapped(process, "cygrpc") == bool(listening_ports(process)) == (process == server)
        )
    (folder,) = (tmp_path / "peers").iterdir()
    assert len(os.listdir(folder)) == 2 and not folder.stat().st_mode & 0o077
    files = (one for one in tmp_path.rglob("*") if one.is_file() and one.suffix != ".pack")
    assert not any(b"PRIVATE KEY" in one.read_bytes() for one in files)
    nodes.finish()
    wait_until(lambda: not folder.exists(), 90)


def test_a_job_on_one_node_opens_no_port_and_imports_neither_library(root, tmp_path):
    paths, one_node = some_files(root), {"LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    nodes = Nodes(2, OBEYS, names=["node0"] * 2, env=one_node, by_node=[{}, {"LOCAL_RANK": "1"}])
    assert nodes.step(f"cache.prefetch({paths}) or read({paths})") == [crcs(paths)] * 2
    assert nodes.step("sorted({'grpc', 'msgspec'} & sys.modules.keys())") == [[], []]
    wait_until(lambda: len(helpers_of("node0")) == 2)
    for process in started_here():
        assert not listening_ports(process) and "node-server" not in process.cmdline()
    nodes.finish()
    assert not (tmp_path / "peers").exists()


@pytest.mark.parametrize("flaw", ["writable", "another user's", "a link"])
def test_cards_are_not_trusted_where_others_could_have_put_them(tmp_path, flaw):
    ours, theirs = (Card(PROTOCOL, name, name, 1, "127.0.0.1:1", b"") for name in "ab")
    Roster("job").cards(theirs)
    assert Roster("job").cards(ours) == [theirs]
    (folder,) = (tmp_path / "peers").iterdir()
    if flaw == "writable":
        folder.chmod(0o730)
    elif flaw == "a link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        need_root("another user")
        os.chown(folder, 65534, -1)
    with pytest.raises(OSError, match=folder.name):
        Roster("job").cards(ours)


AS_NOBODY = """
    import json, os, socket, sys
    line = socket.socket(socket.AF_UNIX)
    os.setuid(65534)
    if sys.argv[1] == "connect":
        line.connect("\\0" + sys.argv[2])
        print(json.dumps(len(line.recv(1))))
    else:
        line.bind("\\0" + sys.argv[2]), line.listen(), print(flush=True)
        print(json.dumps(len(line.accept()[0].recv(1))))
"""


def test_another_users_local_socket_is_refused_both_ways(root):
    need_root("another user")
    nodes, paths = Nodes(2, OBEYS).meet(), some_files(root)
    (server,) = helpers_of("node0", True)
    (name,) = {one.laddr[1:] for one in server.net_connections("unix") if one.laddr}
    assert run(AS_NOBODY, "connect", name) == 0

    server.kill()
    wait_until(lambda: name not in Path("/proc/net/unix").read_text())
    (squatter := start(AS_NOBODY, "listen", name)).stdout.readline()
    assert nodes.ask(0, f"read({paths})") == crcs(paths)
    assert result(squatter) == 0 and helpers_of("node0", True)
    nodes.finish()
