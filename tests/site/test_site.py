"""The commands for admins."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from ssdcache._site import install
from tests.support.files import REPOSITORY, numbered
from tests.support.processes import CLI, finish, result, spawn
from tests.support.root import need_root
from tests.support.site import running_site


def as_user(uid, *arguments):
    before = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return spawn([*before, *CLI, *arguments], cwd="/")


def site_json(*arguments, code=0):
    return json.loads(finish(spawn([*CLI, "site", *arguments, "--json"]), code)[0])


def test_check_and_status_on_a_real_node(public):
    def as_admin(*arguments, code=0):
        return site.run("srun", "-wnode1", *CLI, *arguments, user="root", code=code)

    data = numbered(public / "data", 40)
    with running_site(public, SITE_WAIT=60) as site:
        findings = json.loads(as_admin("site", "check", "--json"))["findings"]
        assert {one["level"] for one in findings} == {"ok"}
        site.run("srun", "-wnode1", f"--comment=ssdcache:{data}", "true")
        assert "ssdcache site status" in as_admin("status")
        assert as_admin("site", "status").splitlines()[1].split()[0] == "nobody"
        site.configure(PYTHON="/no/python")
        assert "error    SSDCACHE_PYTHON is '/no/python'" in as_admin("site", "check", code=1)


@pytest.mark.parametrize(
    ("line", "modes", "config", "expected"),
    [
        ("", {}, {}, None),
        ("SSDCACHE_PYTHON=/bin/false", {}, {}, "cannot import ssdcache"),
        ("SSDCACHE_SITE_DIR=local", {}, {}, "absolute path"),
        ("SSDCACHE_SITE_KEEP=sure", {}, {}, "SSDCACHE_SITE_KEEP is 'sure'"),
        ("SSDCACHE_MAX_SIZE = 5G", {}, {}, "not a valid shell script"),
        ("SSDCACHE_SITE_WAIT=6\r", {}, {}, "Windows line endings"),
        ("SSDCACHE_SITE_WAIT=30", {}, {}, "PrologFlags=Alloc"),
        ("", {"ssd": 0o1777}, {}, "other than root can write"),
        ("", {"ssd": 0o700}, {}, "Users cannot enter"),
        ("", {"hooks/epilog.sh": 0o644}, {}, "not executable"),
        ("touch $0.ran", {"hooks/ssdcache.conf": 0o666}, {}, "other than root can write"),
        ("", {}, {"Epilog": "(null)"}, "Slurm has no Epilog"),
        ("", {}, {"PrologEpilogTimeout": "10"}, "Raise it to 12"),
    ],
)
def test_check_names_each_fault(public, line, modes, config, expected):
    need_root("files that root owns")
    hooks = Path(shutil.copytree(REPOSITORY / "deploy/slurm", public / "hooks"))
    (public / "ssd").mkdir()
    with open(hooks / "ssdcache.conf", "a") as file:
        file.write(f"SSDCACHE_PYTHON={sys.executable}\nSSDCACHE_SITE_DIR={public}/ssd\n{line}\n")
    for name, mode in modes.items():
        (public / name).chmod(mode)
    config = {"Prolog": f"{hooks}/prolog.sh", "Epilog": f"{hooks}/epilog.sh", **config}
    errors = [one.text for one in install.check(hooks, config) if one.level == "error"]
    assert [expected in error for error in errors] == [True] * bool(expected), errors
    assert not list(hooks.glob("*.ran"))


@pytest.mark.parametrize("shared_scratch", [False, True])
def test_every_users_bytes_are_seen_and_freed_by_age_with_their_rights(public, shared_scratch):
    need_root("other users")
    (ssd := public / "ssd").mkdir()
    ssd.chmod(0o1777)
    folders = {uid: ssd if shared_scratch else ssd / str(uid) for uid in (60001, 60002)}
    for (uid, folder), count in zip(folders.items(), (100, 10)):
        data = numbered(public / f"data{uid}", count, size=50_000)
        assert result(as_user(uid, "warm", "--json", "--cache-dir", folder, data))["complete"]
    (ssd / "60003").symlink_to(public)
    seen = site_json("status", "--site-dir", ssd)
    assert [one["uid"] for one in seen["users"]] == [60001, 60002]
    assert seen["bytes"] > seen["users"][0]["bytes"] > 5_000_000

    for path in folders[60001].glob("ssdcache-v1-60001/packs/*"):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    freed = site_json("evict", "--older-than", "7d", "--site-dir", ssd)
    assert {one["uid"]: one["files"] for one in freed["users"]} == {60001: 100, 60002: 0}
    assert freed["bytes_freed"] >= 5_000_000
    for uid, folder in folders.items():
        assert {path.stat().st_uid for path in folder.glob(f"*-{uid}/**/*")} == {uid}
    assert "run it as root" in finish(as_user(60001, "site", "status", "--site-dir", ssd), 1)[1]


@pytest.mark.quick
def test_one_unreadable_cache_does_not_hide_the_others(public):
    need_root("other users")
    for uid in (60001, 60002):
        (public / str(uid)).mkdir()
        os.chown(public / str(uid), uid, uid)
    (public / "60001/ssdcache-v1-60001").mkdir()  # root's, so the user refuses it
    broken, sound = sorted(site_json("status", "--site-dir", public, code=1)["users"], key=str)
    assert "not a folder that you own" in broken["error"] and sound["live_jobs"] == 0
