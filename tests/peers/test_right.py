"""What a peer gives is what the source would have given."""

import os
import time
import uuid
from pathlib import Path

import pytest

from tests.support.files import TICK, write
from tests.support.nodes import OBEYS, Nodes, cache_of, crcs, some_files
from tests.support.processes import finish, wait_until
from tests.support.root import need_root
from tests.support.servers import KEY, SECRET, serving_files

A_PASS, A_REFRESH = "runtime_of(cache).begin_pass()", "cache.refresh()"


def rewrite(path):
    Path(path).write_bytes(os.urandom(2000))


def rename_over(path):
    rewrite(path + ".new")
    os.rename(path + ".new", path)


def only_on_node0(nodes, folder):
    """Return files that node0 has read, and node1 has no copy of, by which to notice a change."""
    paths = some_files(folder, count=40)
    time.sleep(TICK)
    assert nodes.ask(0, f"read({paths})") == crcs(paths)
    are_on_node1 = nodes.ask(1, f"[bool(row.is_stored) for row in rows({paths})]")
    return [path for path, is_there in zip(paths, are_on_node1) if not is_there]


def changed_on_node0(nodes, folder, change):
    """Return those files, all but two of which have then been changed."""
    paths = only_on_node0(nodes, folder)
    for path in paths[2:]:
        change(path)
    return paths


def test_a_change_is_seen_in_the_next_pass_though_the_owner_has_not_begun_its_own(root):
    nodes = Nodes(2, OBEYS).meet()
    # node1's server fetches for node0, from a folder that node1's script has never read.
    paths = some_files(root / "fetched for a peer")
    nodes.ask(0, f"read({paths})"), time.sleep(TICK)
    for path in paths:
        rename_over(path)
    nodes.ask(1, A_PASS)
    assert nodes.ask(1, f"read({paths})") == crcs(paths)

    for number, news in enumerate((A_PASS, A_REFRESH)):
        for change in (rename_over, os.unlink, rewrite):
            paths = changed_on_node0(nodes, root / f"{change.__name__}{number}", change)
            nodes.ask(1, news)
            assert nodes.ask(1, f"read({paths})") == crcs(paths), (news, change)
            nodes.ask(0, news)
            assert nodes.ask(0, f"read({paths})") == crcs(paths), (news, change)
    assert nodes.peer_hits(1) > 6 * 2

    # A rank that is still in its old pass stores what it gets for the whole node.
    nodes.ask(1, "(slower := ssdcache.Cache())")
    paths = changed_on_node0(nodes, root / "two ranks", rewrite)
    nodes.ask(1, f"{A_PASS}, read({paths[:2]})")
    nodes.ask(1, f"read({paths}, slower)")
    assert nodes.ask(1, f"read({paths})") == crcs(paths)

    paths = only_on_node0(nodes, root / "damaged")
    for pack in cache_of("node0").rglob("*.pack"):
        with open(pack, "r+b") as file:
            file.write(b"\xff" * min(pack.stat().st_size, 4 << 20))
    assert nodes.ask(1, f"read({paths})") == crcs(paths)

    # The next job has the same name, and node0's server is still there for it.
    paths = changed_on_node0(nodes, root / "earlier job", rewrite)
    for number in (0, 1):
        nodes.tell("", [number]), finish(nodes.scripts[number])
        nodes.start(number)
        nodes.ask(number, "0")
    assert nodes.meet().ask(1, f"read({paths})") == crcs(paths)
    assert nodes.peer_hits(1)
    nodes.finish()
    wait_until(lambda: not os.listdir(os.environ["SSDCACHE_PEER_DIR"]), 90)


def test_a_file_that_cannot_be_read_gives_the_sources_own_error(root):
    as_any_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
    nodes, paths = Nodes(2, OBEYS, before=as_any_user).meet(), some_files(root)
    for path in paths:
        os.chmod(path, 0), os.mkdir(path + ".d")
    errors = {"": "PermissionError", ".d": "IsADirectoryError", ".no": "FileNotFoundError"}
    for ending, error in errors.items():
        assert nodes.step(f"read({[one + ending for one in paths]})") == [[error] * len(paths)] * 2
    nodes.finish()


def test_a_url_is_not_shared_by_a_server_that_would_look_for_it_elsewhere(root):
    old, new = (some_files(root / name / "bucket", at) for name, at in (("old", 0), ("new", 100)))
    urls = [f"s3://bucket/{os.path.basename(one)}" for one in old]
    with serving_files(root / "old") as first, serving_files(root / "new") as second:
        env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        nodes = Nodes(2, OBEYS, env=env | {"AWS_ENDPOINT_URL": first.url}).meet()
        assert nodes.ask(0, f"read({urls})") == crcs(old) and nodes.peer_hits(0)
        nodes.ask(0, f"os.environ.update(AWS_ENDPOINT_URL={second.url!r})")
        assert nodes.ask(0, f"read({urls}, ssdcache.Cache())") == crcs(new)
        nodes.finish()


IN_ITS_OWN_MOUNTS = """
    set -e
    mount --bind "$OWN/files" "$TOP/bound"
    mount -t tmpfs tmpfs "$TOP/tmpfs" && cp -a "$OWN/files/." "$TOP/tmpfs"
    mount --bind "$OWN_FUSE" "$TOP/fuse"
    [ ! -e "$OWN/boot_id" ] || mount --bind "$OWN/boot_id" /proc/sys/kernel/random/boot_id
    exec "$@"
"""


@pytest.mark.parametrize("machines", [1, 2])
def test_a_path_that_is_other_files_on_another_node_shares_nothing(tmp_path, root, mount, machines):
    need_root("mount namespaces")
    top, by_node, expected = tmp_path / "top", [], []
    for name in ("bound", "tmpfs", "fuse"):
        (top / name).mkdir(parents=True)
    for number in range(2):
        own = tmp_path / f"own{number}"
        expected.append(crcs(some_files(own / "files", 100 * number)))
        write(own, {"boot_id": str(uuid.uuid4()).encode()} if machines > 1 else {})
        by_node.append({"TOP": top, "OWN": own, "OWN_FUSE": mount(own / "files").path})
    names = [os.path.basename(one) for one in some_files(root / "plain")]
    (root / "links").mkdir()
    for name in names:
        (root / "links" / name).symlink_to(top / "bound" / name)
    shared = mount(root)
    before = ["unshare", "--mount", "sh", "-c", IN_ITS_OWN_MOUNTS, "sh"]
    nodes = Nodes(2, OBEYS, by_node=by_node, before=before).meet()

    def read(folder):
        return nodes.step(f"read({[str(folder / name) for name in names]})")

    for folder in (top / "bound", top / "tmpfs", top / "fuse", shared.path / "links"):
        assert read(folder) == expected, folder
    assert not nodes.peer_hits(0) and not nodes.peer_hits(1)

    # Their common mount is shared, until its files give way to links.
    paths = [str(shared.path / "plain" / name) for name in names]
    assert nodes.ask(0, f"read({paths})") == crcs(paths) and nodes.peer_hits(0)
    for name in names:
        (root / "links" / name).rename(root / "plain" / name)
    shared.forget_attributes()
    nodes.step(A_PASS)  # which drops their copies, so that node0 asks its peer again
    assert read(shared.path / "plain") == expected
    nodes.finish()
