"""What test_nfs.py runs on the NFS client. Prints each check's name with its failure, if any.

Files are changed in /export, as another client would change them, and read through a mount.
"""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from ssdcache import Cache, Dataset, enable
from ssdcache._cache import runtime_of
from ssdcache._cli import limits
from ssdcache._recheck import check as recheck
from ssdcache._source.base import ChangedError
from ssdcache._source.posix import Posix
from ssdcache._source.source import Backends
from tests.support.archives import tar_bytes

VERSION = os.environ.get("NFS_VERSION")
CHECKS = {}
_stamps = itertools.count(1_500_000_000_000_000_001, 10**9)


def check(function):
    CHECKS[function.__name__] = function
    return function


def write(root, files):
    time.sleep(0.02)  # the server's clock must tick, or a changed folder keeps its attributes
    for name, contents in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        os.utime(path, ns=(stamp := next(_stamps), stamp))


def rpcs():
    lines = Path("/proc/net/rpc/nfsd").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("rpc "))


def sent():
    counts = Counter()
    for name, count in re.findall(r"([A-Z_]+): (\d+)", Path("/proc/self/mountstats").read_text()):
        counts[name] += int(count)
    return counts


@contextlib.contextmanager
def at_most(limit):
    """Count at the server. The client's counts only explain a failure."""
    before, sent_before = rpcs(), sent()
    yield
    assert (used := rpcs() - before) <= limit, f"{used} RPCs, not {limit}: {sent() - sent_before}"


def delegations(granted):
    Path("/proc/sys/fs/leases-enable").write_text(str(int(granted)))


def mounted(export, options):
    """Return another view of a folder, with caches of its own."""
    point, folder = tempfile.mkdtemp(), "/export" if VERSION == "3" else "/"
    options = f"vers={VERSION},nosharecache,{options}"
    mount = ["/sbin/mount.nfs", f"127.0.0.1:{folder}", point, "-o", options]
    subprocess.run(mount, check=True)
    return point / export.relative_to("/export")


def everything(root, **arguments):
    with Cache() as cache:
        data = Dataset(root, cache=cache, **arguments)
        samples = data.__getitems__(range(len(data)))
        return {data.name(i): bytes(sample) for i, (sample, _) in enumerate(samples)}


def read(path):
    with Cache() as cache:
        return cache.read(path)


def swapping(name):
    def swap(base):
        shutil.copytree(base / name, base / "next", symlinks=True)
        write(base / "next", {Path("top/v1/a/b/x").relative_to(name): b"new"})
        (base / name).rename(base / "previous")
        (base / "next").rename(base / name)

    return swap


def retargeting(link, target):
    def retarget(base):
        write(base, {"top/v2/a/b/x": b"new"})
        (base / "next").symlink_to(target)
        (base / "next").rename(base / link)

    return retarget


def renaming_over(base):
    os.link(base / "top/v1/a/b/x", base / "kept")
    write(base, {"next": b"new"})
    (base / "next").rename(base / "top/v1/a/b/x")


PUBLISHING = {
    **{f"swap {name}": swapping(name) for name in ("top", "top/v1", "top/v1/a", "top/v1/a/b")},
    "retarget": retargeting("top/current", "v2"),
    "rename over": renaming_over,
}
READING = {
    "folder": lambda base: everything(base / "top/current")["a/b/x"],
    "list": lambda base: everything(base / "top/current", files=["a/b/x"])["a/b/x"],
    "read": lambda base: read(base / "top/current/a/b/x"),
    "linked file": lambda base: read(base / "farm/x"),
    "linked folder": lambda base: everything(base / "tree")["b/x"],
}


@check
def a_new_run_sees_a_new_version_however_it_was_published(export, nfs):
    old, cases = [], itertools.product(PUBLISHING.items(), READING.items())
    for number, ((how, publish), (way, fetch)) in enumerate(cases):
        write(
            base := export / str(number), {"top/v1/a/b/x": b"old", "farm/.k": b"", "tree/.k": b""}
        )
        (base / "top/current").symlink_to("v1")
        (base / "farm/x").symlink_to("../top/current/a/b/x")
        (base / "tree/b").symlink_to("../top/current/a/b")
        assert fetch(nfs / base.name) == b"old"
        publish(base)
        if fetch(nfs / base.name) != b"new":
            old.append((how, way))
    assert not old, old


@check
def a_new_run_finds_what_was_missing(export, nfs):
    for number, (name, listed) in enumerate(itertools.product(("a/b/y", "a/c/y"), (True, False))):
        write(export / str(number), {"a/b/x": b"x"})
        root = nfs / str(number)
        assert not (root / name).exists()
        write(export / str(number), {name: b"y"})
        assert (everything(root, files=[name])[name] if listed else read(root / name)) == b"y"


@check
def a_source_that_is_told_of_a_new_run_revalidates_again(export, nfs):
    write(export, {"top/v1/a/b/x": b"old"})
    source, path = Backends({}, 4), bytes(nfs / "top/v1/a/b/x")
    assert source.backend(path).read(path, bool, False)[1] == b"old"
    swapping("top/v1/a")(export)
    source.begin_run(1)
    assert source.backend(path).read(path, bool, False)[1] == b"new"


@check
def folders_that_may_not_be_listed_are_revalidated_too(export, nfs):
    write(export, {"top/v1/a/b/x": b"old"})
    (export / "top").chmod(0o711)  # root is squashed
    assert read(nfs / "top/v1/a/b/x") == b"old"
    swapping("top/v1")(export)
    assert read(nfs / "top/v1/a/b/x") == b"new"


@check
def a_large_folder_is_listed_in_a_few_requests(export, nfs):
    names = [b"%06d.jpg" % number for number in range(8000)]
    for name in names:
        os.mknod(b"%s/%s" % (bytes(export), name))
    (export / "sub").mkdir()
    for view in (nfs, nfs, mounted(export, "nordirplus"), mounted(export, "noac")):
        with at_most(len(names) / 20 if view != nfs else 40):
            listing = Posix().list(bytes(view) + b"/")
        assert (listing.files, listing.folders) == (names, [b"sub"])
        assert sum(map(bool, listing.versions)) == (len(names) if view == nfs else 0)


@check
def a_cold_file_costs_three_requests(export, nfs):
    for granted, options in itertools.product((True, False), ("relatime", "noatime")):
        delegations(granted)
        files = {f"{number}": b"%d" % number * 4000 for number in range(100)}
        write(folder := export / f"{granted}{options}", files)
        view = mounted(folder, options)
        with at_most(3 * len(files) + 30):
            assert everything(view) == files


@check
def a_file_that_changes_during_a_read_is_never_a_mixture(export, nfs):
    views = (nfs, mounted(export, "noatime"))
    cases = itertools.product((True, False), views, (True, False), (100, 300_000), (0, 50))
    for number, (granted, view, is_open, size, growth) in enumerate(cases):
        delegations(granted)
        write(export, {(name := str(number)): b"a" * size})

        def change(_, name=name, length=size + growth):  # between the open and the read
            write(export, {name: b"b" * length})
            return True

        with contextlib.ExitStack() as stack:
            if is_open:  # so that ours is not the last close
                stack.enter_context(open(view / name))
            with contextlib.suppress(ChangedError):
                Posix().read(bytes(view / name), change, False)
                raise AssertionError(f"unseen: {granted=} {view=} {is_open=} {size=} {growth=}")


@check
def a_member_costs_two_requests_and_a_changed_tar_gives_no_mixture(export, nfs):
    old, new = ({f"{n:03}": letter * 20_000 for n in range(100)} for letter in (b"o", b"n"))
    for granted in (True, False):
        delegations(granted)
        write(export, {(name := f"{granted}.tar"): tar_bytes(old)})
        with Cache() as cache:
            data = Dataset(nfs / name, cache=cache)
            with at_most(2 * 50 + 10):
                assert [bytes(data[n][0]) for n in range(0, 100, 2)] == [old["000"]] * 50
            write(export, {name: tar_bytes(new)})
            with contextlib.suppress(ChangedError):
                raise AssertionError(f"unseen: {granted=} {bytes(data[1][0][:1])}")
        assert everything(nfs / name) == new


@check
def a_second_run_checks_files_by_the_listing_and_sees_every_change(export, nfs):
    files = {f"c{number % 2}/{number:04}": b"%04d" % number for number in range(2000)}
    write(export, files)
    assert everything(nfs) == files
    with at_most(0.1 * len(files)):
        assert everything(nfs) == files
    changed = dict.fromkeys(list(files)[::7], b"new!")  # in place, so no folder changes
    write(export, changed)
    os.listdir(nfs / "c0")  # which leaves a listing without attributes in the client's cache
    assert everything(nfs) == files | changed
    with at_most(0.1 * len(files)):
        assert everything(nfs) == files | changed


@check
def a_rewrite_with_the_old_mtime_and_a_withdrawn_permission_are_seen(export, nfs):
    write(export, {"a": b"old"})
    assert everything(nfs) == {"a": b"old"}
    stamp = (export / "a").stat().st_mtime_ns
    write(export, {"a": b"new"})
    os.utime(export / "a", ns=(stamp, stamp))
    assert everything(nfs) == {"a": b"new"}
    time.sleep(0.02)
    (export / "a").chmod(0o600)  # root is squashed, and so is not its owner
    with contextlib.suppress(PermissionError):
        raise AssertionError(everything(nfs))


def a_pass(data):
    runtime_of(data.cache).begin_pass()
    samples = data.__getitems__(range(len(data)))
    return {data.name(i): bytes(sample) for i, (sample, _) in enumerate(samples)}


@check
def a_pass_costs_a_request_for_each_folder_and_sampled_file_and_sees_changes(export, nfs):
    files = {f"c{number % 20}/{number:04}": b"%04d" % number for number in range(400)}
    write(export, files)
    write(export, latest := {"c0/latest": b"old"})
    time.sleep(0.2)
    files |= latest
    assert everything(nfs) == files
    with mock.patch.object(recheck, "SAMPLE", 40), Cache() as cache:
        data = Dataset(nfs, cache=cache)  # whose files are fresh by the listing alone
        for _ in range(2):
            with at_most(20 + 40 + 25):  # on a busy machine, some are asked again
                assert a_pass(data) == files
        write(export, {"next": b"renamed"})
        files["c1/0001"] = b"renamed"
        (export / "next").rename(export / "c1/0001")
        with at_most(20 + 20 + 40 + 70):
            assert a_pass(data) == files
        write(export, changed := {"c0/latest": b"new", "c2/0002": b"anew"})
        assert a_pass(data) == files | changed


@check
def a_rank_sees_a_rewrite_that_came_after_the_listing_it_shares(export, nfs):
    write(export, {"a/1": b"old", "a/2": b"old"})
    time.sleep(0.2)
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="2"):
        assert everything(nfs) == {"a/1": b"old", "a/2": b"old"}
        write(export, {"a/1": b"new"})
        with mock.patch("ssdcache._samples.walk._listed", set()):  # as in another process
            assert everything(nfs) == {"a/1": b"new", "a/2": b"old"}


@check
def changes_are_seen_on_mounts_whose_listings_have_no_versions(export, nfs):
    for options in ("nordirplus", "noac", "lookupcache=none", "actimeo=5"):
        write(export, files := {f"a/{number}": b"old" for number in range(5)})
        assert everything(view := mounted(export, options)) == files
        write(export, changed := {"a/3": b"new"})
        assert everything(view) == files | changed, options


@check
def a_tree_may_span_mounts_and_hold_links(export, nfs):
    elsewhere = Path(tempfile.mkdtemp(dir="/local"))
    write(elsewhere, {"1": b"local"})
    write(export, {"b/1": b"one", "b/2": b"two", ".pool/3": b"three"})
    (export / "a").symlink_to(elsewhere)
    (export / "b/3").symlink_to("../.pool/3")
    expected = {"a/1": b"local", "b/1": b"one", "b/2": b"two", "b/3": b"three"}
    assert everything(nfs) == expected
    write(elsewhere, {"1": b"LOCAL"})
    write(export, {".pool/3": b"THREE"})
    assert everything(nfs) == expected | {"a/1": b"LOCAL", "b/3": b"THREE"}
    (export / "loop").symlink_to("loop")
    for path in (nfs / "loop", nfs / "loop/x"):
        try:
            raise AssertionError(read(path))
        except OSError as error:
            assert error.errno == errno.ELOOP, error


@check
def an_unchanged_script_opens_the_checkpoint_that_another_node_has_just_saved(export, nfs):
    write(export, {"last.ckpt": b"old"})
    with Cache() as cache, enable(nfs, cache=cache):
        assert cache.read(nfs / "last.ckpt") == (nfs / "last.ckpt").read_bytes() == b"old"
        command = ["sh", "-c", "sleep 0.05; printf new > new; mv new last.ckpt"]
        subprocess.run(command, cwd=export, check=True)
        assert (nfs / "last.ckpt").read_bytes() == b"new"


@check
def a_folder_can_be_removed_while_its_files_are_being_cached(export, nfs):
    write(export, {"shards/0": bytes(40 << 20), "kept": b"kept" * (3 << 20)})
    export.chmod(0o777), (export / "shards").chmod(0o777)
    with enable(nfs):
        with open(nfs / "shards/0", "rb") as file:
            file.read(2 << 20)
        shutil.rmtree(nfs / "shards")
        assert os.listdir(nfs) == ["kept"] and (nfs / "kept").read_bytes()[-4:] == b"kept"
    with Cache() as cache:
        assert cache.read(nfs / "kept") == b"kept" * (3 << 20) and cache.stats()["hits"]


@check
def doctor_names_the_clients_limits(export, nfs):
    found = limits.of_client(bytes(nfs))
    names = {limit.name: limit.requests for limit in found.limits}
    slots = {"tcp_max_slot_table_entries": 65536} if VERSION == "3" else {"max_session_slots": 64}
    assert (names, found.notes) == (slots, []), found
    assert "nordirplus" in limits.of_client(bytes(mounted(export, "nordirplus"))).notes[0]


def main():
    failures = {}
    for number, (name, function) in enumerate(CHECKS.items()):
        if not sys.argv[1:] or name in sys.argv:
            os.environ["SSDCACHE_DIR"] = f"/local/cache{number}"
            (export := Path("/export", name)).mkdir()
            delegations(False)
            try:
                os.listdir("/nfs")
                failures[name] = function(export, Path("/nfs", name))
            except Exception:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main()
