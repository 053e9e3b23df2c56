"""Linux's own NFS client and server, in one virtual machine for each version."""

import functools
import json
import os
import subprocess
import sys

import pytest

from ssdcache._source.posix import Posix
from tests.support import nfs_checks, nfsvm
from tests.support.files import REPOSITORY, write
from tests.support.root import need_root


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["3", "4.2"])
def test_on_real_nfs(version):
    need_root("NFS")
    machine = [sys.executable, nfsvm.__file__, "--vers", version]
    checks = ["env", f"NFS_VERSION={version}", sys.executable, "-m", nfs_checks.__name__]
    run = subprocess.run(machine + checks, cwd=REPOSITORY, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    failures = json.loads(run.stdout)
    assert list(failures) == list(nfs_checks.CHECKS)
    if any(failures.values()):
        pytest.fail("\n".join(filter(None, failures.values())), pytrace=False)


def test_a_listing_without_types_is_the_same_as_one_with_them(root, mount):
    write(root, {f"{folder}/{i}.jpg": b"" for folder in ("a", "b", "b/c.jpg") for i in range(300)})
    write(root, {"a/v1.0/x": b"", "a/notes": b""})
    for name, target in {"file": "1.jpg", "folder": "../b", "lost": "gone", "loop": "loop"}.items():
        (root / "a" / name).symlink_to(target)
    os.mkfifo(root / "a/pipe")
    (source := mount(root)).set(hide_types=1)
    listing = Posix().list(bytes(source.path / "a"))
    assert source.counters()["lookups"] < 100
    assert listing[:3] == Posix().list(bytes(root / "a"))[:3]
    assert (len(listing.files), listing.folders) == (303, [b"folder", b"v1.0"])
    assert listing.targets == [bytes(source.path / "b"), b""]
    listing = Posix().list(bytes(source.path / "b"))
    assert (len(listing.files), listing.folders) == (300, [b"c.jpg"])


@pytest.mark.parametrize("connections", [1, 8])
def test_missing_types_are_looked_up_in_parallel(root, mount, monkeypatch, connections):
    def counted(real, *arguments, **options):
        waiting.append(None)
        peaks.append(len(waiting))
        try:
            return real(*arguments, **options)
        finally:
            waiting.pop()

    (source := mount(write(root, {str(i): b"" for i in range(100)}), 5)).set(hide_types=1)
    waiting, peaks = [], []
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", functools.partial(counted, os.lstat))
        assert len(Posix(connections).list(bytes(source.path)).files) == 100
    assert connections / 2 <= max(peaks) <= connections


def test_other_mounts_pay_nothing_for_versions(root, mount):
    source = mount(write(root, {str(i): b"" for i in range(100)}))
    assert Posix().list(bytes(source.path)).versions == []
    assert source.counters()["lookups"] < 5
