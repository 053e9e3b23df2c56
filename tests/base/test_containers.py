"""Remapped users, RAM disks and containers' own file systems."""

import os
import shutil
import subprocess
import sys

import pytest

from ssdcache import Cache
from ssdcache._base import cgroup, scratch
from tests.support.files import numbered, write
from tests.support.processes import cli_json, result, small_disk, spawn
from tests.support.root import need_root

USER = 60001
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
REMAPPED = [*AS_USER, "unshare", "-r"]


def warm(before, home):
    command = [sys.executable, "-I", "-m", "ssdcache", "warm", "--json", "--processes=1"]
    done = result(spawn([*before, *command, "--cache-dir", home / "ssd", home / "data"], cwd="/"))
    return done["fetched"], done["cached"]


@pytest.fixture
def home(public):
    need_root("other users")
    numbered(public / "data", 10)
    (public / "ssd").mkdir()
    (public / "ssd").chmod(0o1777)
    return public


@pytest.mark.parametrize("order", [(AS_USER, REMAPPED), (REMAPPED, AS_USER)])
def test_a_cache_is_the_same_inside_and_outside_root_remapping(home, order):
    (home / "ssd/ssdcache-v1-0").mkdir()  # the real root's
    assert [warm(before, home) for before in order] == [(10, 0), (0, 10)]


def test_a_cache_that_was_named_for_the_remapped_root_stays_in_use(home):
    warm(AS_USER, home)
    (home / f"ssd/ssdcache-v1-{USER}").rename(home / "ssd/ssdcache-v1-0")
    assert warm(REMAPPED, home) == warm(AS_USER, home) == (0, 10)
    assert os.listdir(home / "ssd") == ["ssdcache-v1-0"]


def test_a_ram_disk_is_chosen_last(tmp_path, public, monkeypatch):
    monkeypatch.delenv("SSDCACHE_DIR")
    with small_disk(tmp_path / "ram", "1m") as ram:
        monkeypatch.setattr(scratch, "_SITES", (str(ram), str(public)))
        assert scratch.default_directory() == str(public)
        monkeypatch.setattr(scratch, "_SITES", (str(ram), "/no/such/disk"))
        assert scratch.default_directory() == str(ram)


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/job/step", {"job/memory.max": b"16777216\n", "job/step/memory.max": b"max\n"}),
        ("4:memory:/not/mounted\n0::/", {"memory/memory.limit_in_bytes": b"16777216\n"}),
    ],
)
@pytest.mark.parametrize(("max_size", "most"), [(None, 4 << 20), ("90%", 12 << 20)])
def test_a_ram_disk_is_bounded_by_the_cgroup(
    root, tmp_path, monkeypatch, own, limits, max_size, most
):
    groups = write(tmp_path / "cgroup", {"own": own.encode(), **limits})
    monkeypatch.setattr(cgroup, "_OWN_CGROUPS", groups / "own")
    monkeypatch.setattr(cgroup, "_CGROUP_ROOT", groups)
    write(root, {str(i): bytes(100_000) for i in range(200)})
    with small_disk(tmp_path / "ram", "64m") as ram:
        with Cache(ram, max_size=max_size) as cache:
            assert all(cache.read(path) == bytes(100_000) for path in root.iterdir())
        assert most / 2 < shutil.disk_usage(ram).used <= most


def test_a_containers_own_file_system_keeps_room_for_the_kubelet(tmp_path):
    def share_taken(env=None):
        status = cli_json("status", "--cache-dir", merged, env=env)
        return status["max_size"] / (100 << 20)

    with small_disk(tmp_path / "disk", "100m") as disk:
        for name in ("lower", "upper", "work", "merged"):
            (disk / name).mkdir()
        layers = ",".join(f"{name}dir={disk / name}" for name in ("lower", "upper", "work"))
        merged = disk / "merged"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", merged], check=True)
        try:
            assert share_taken() == pytest.approx(0.8, abs=0.01)
            assert 0.94 < share_taken(env={"SSDCACHE_MAX_SIZE": "95%"}) <= 0.95
            pod = {"SSDCACHE_MAX_SIZE": "95%", "KUBERNETES_SERVICE_HOST": "kubernetes"}
            assert share_taken(env=pod) == pytest.approx(0.8, abs=0.01)
        finally:
            subprocess.run(["umount", "-l", merged], check=True)
