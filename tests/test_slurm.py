"""The shipped hooks and batch scripts on a real two-node Slurm, as a user who is not root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ssdcache._slurm.hostlist import expand
from tests.support.files import REPOSITORY, numbered, write
from tests.support.minislurm import slurm_cluster
from tests.support.processes import small_disk, wait_until

NOBODY = 65534
TRAIN = b"""
import json, os, sys, ssdcache
data = ssdcache.Dataset(sys.argv[1])
schedule = ssdcache.Schedule(data, 50)
batches = [schedule.batch(0, step) for step in range(len(schedule))]
seen = [int.from_bytes(x[:4], "little") for batch in batches for x, _ in data.__getitems__(batch)]
with open(f"{sys.argv[2]}/rank{schedule.shard_id}.json", "w") as file:
    json.dump({"seen": seen, "hits": data.cache.stats()["hits"], "uid": os.getuid()}, file)
"""


class Site:
    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        self.env = {k: v for k, v in cluster.env.items() if k != "SSDCACHE_DIR"}
        self.env["MINISLURM_USER"] = "nobody"
        self.train = [sys.executable, home / "train.py"]

    def configure(self, **settings):
        settings = {
            "PYTHON": sys.executable,
            "SITE_DIR": self.cluster.scratch / "ssdcache",
        } | settings
        with open(self.home / "hooks/ssdcache.conf", "a") as file:
            file.writelines(f"SSDCACHE_{name}={value}\n" for name, value in settings.items())

    def run(self, *command):
        options = {"env": self.env, "cwd": self.home / "out", "text": True, "capture_output": True}
        done = subprocess.run(list(map(str, command)), timeout=120, **options)
        assert done.returncode == 0, done
        return done.stdout

    def settle(self):
        wait_until(lambda: not self.run("squeue", "-h"), 60)
        wait_until(lambda: self.run("sinfo", "-hN", "-o%T").split() == ["idle", "idle"])

    def folder(self, node):
        return self.cluster.disks[node] / "ssdcache" / str(NOBODY)

    def logs(self, node="node1"):
        return "".join(log.read_text() for log in self.folder(node).glob("warm-*.log"))

    def hits(self):
        ranks = [json.loads(path.read_text()) for path in self.home.glob("out/rank*.json")]
        assert sorted(index for rank in ranks for index in rank["seen"]) == list(range(4000))
        assert [rank["uid"] for rank in ranks] == [NOBODY] * 4
        return sum(rank["hits"] for rank in ranks)


@contextlib.contextmanager
def running_site(home, hooks=True, **settings):
    folder = shutil.copytree(REPOSITORY / "deploy/slurm", home / "hooks")
    (write(home, {"train.py": TRAIN}) / "out").mkdir()
    os.chown(home / "out", NOBODY, NOBODY)
    scripts = [folder / f"{name}.sh" for name in ("prolog", "epilog", "task-prolog") if hooks]
    with slurm_cluster(2, *scripts, extra_conf=["PrologFlags=Alloc"]) as cluster:
        site = Site(cluster, home)
        site.configure(**settings)
        yield site
        site.settle()


def warmers(source):
    found = psutil.process_iter(["cmdline"])
    return [
        one for one in found if {"ssdcache._slurm", str(source)} <= set(one.info["cmdline"] or ())
    ]


def test_the_prolog_warms_each_nodes_share_and_the_epilog_keeps_it(root, public, mount):
    source = mount(numbered(root, 4000), 2)
    root.chmod(0o755)
    with running_site(public, SITE_WAIT=60) as site:
        job = ["-N2", "--ntasks-per-node=2", f"--comment=ssdcache:{source.path}"]
        site.run("srun", *job, *site.train, source.path, public / "out")
        site.settle()
        assert site.hits() >= 0.94 * 4000 and source.counters()["reads"] <= 1.3 * 4000
        for share, node in enumerate(("node1", "node2")):
            assert f"share {share}/2" in site.logs(node) and f"as uid {NOBODY}" in site.logs(node)
            assert {path.stat().st_uid for path in site.folder(node).rglob("*")} == {NOBODY}
            assert list(site.folder(node).rglob("*.pack"))


@pytest.mark.parametrize("script", ["warm-then-train.sbatch", "warm-while-training.sbatch"])
def test_the_batch_scripts_need_no_admin(root, public, mount, monkeypatch, script):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    source = mount(numbered(root, 4000), 1)
    with running_site(public, hooks=False) as site:
        site.env["SLURM_TMPDIR"] = str(site.cluster.scratch)
        job = ["-N2", "--ntasks-per-node=2", public / "hooks" / script, source.path]
        site.run("sbatch", *job, *site.train, source.path, public / "out")
        site.settle()
        assert site.hits() >= 0.94 * 4000 * (script == "warm-then-train.sbatch")
        assert source.counters()["reads"] <= 1.3 * 4000
        assert next(public.glob("out/slurm-*.out")).read_text().count("already cached") == 2


def test_bad_comments_leave_the_node_idle_and_the_job_running(public):
    odd = numbered(public / 'it\'s "odd" $(touch out;pwned) `x`\n--all', 4)
    secret = write(public, {"private/secret": b"only root may read this"}) / "private"
    (secret / "secret").chmod(0o600)
    comments = [odd, "/no/such/folder", secret, "--help", "", f"/x; touch {public}/out/pwned"]
    with running_site(public) as site:
        for comment in comments:
            assert (
                site.run("srun", "-wnode1", f"--comment=ssdcache:{comment}", "echo", "ran")
                == "ran\n"
            )
            site.settle()
        for expected in ("4 fetched", "No such file", "Permission denied", "an absolute path"):
            assert expected in site.logs()
        assert not any(
            b"only root" in pack.read_bytes() for pack in site.folder("node1").rglob("*.pack")
        )
        assert not list(public.rglob("pwned"))


def test_a_hung_source_delays_nothing_and_the_epilog_stops_the_warmer(root, public, mount):
    source = mount(numbered(root, 400))
    source.set(stall_every=1, stall_us=8_000_000)
    with running_site(public, SITE_WAIT=1) as site:
        site.run(
            "sbatch", "-wnode1", f"--comment=ssdcache:{source.path}", "--wrap=touch ran; sleep 60"
        )
        wait_until((public / "out/ran").exists)
        assert {one.uids().real for one in warmers(source.path)} == {NOBODY}
        site.run("scancel", "--me")
        site.settle()
        assert not warmers(source.path) and "Stopped" in site.logs()


def test_a_full_disk_and_a_broken_install_drain_nothing(root, public, mount):
    source = mount(numbered(root, 4000, size=8), 0)
    with small_disk(public / "ssd", "64k") as disk:
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
        with running_site(public, SITE_DIR=disk / "site") as site:
            job = ["srun", "-N2", "--ntasks-per-node=2", f"--comment=ssdcache:{source.path}"]
            site.run(*job, *site.train, source.path, public / "out")
            assert site.hits() == 0
            site.configure(PYTHON="/no/python", SITE_WAIT="'")
            assert site.run(*job, "echo", "ran") == "ran\n" * 4


def test_a_site_folder_that_a_user_made_is_not_trusted(public):
    with running_site(public) as site:
        site.run("srun", "-wnode1", "true")
        shutil.rmtree(planted := site.folder("node1").parent)
        planted.mkdir()
        os.chown(planted, NOBODY, NOBODY)
        site.run("srun", "-wnode1", f"--comment=ssdcache:{public}", "true")
        assert not list(planted.iterdir())


def test_the_epilog_clears_data_only_after_the_users_last_job(public):
    data = numbered(public / "data", 40)
    with running_site(public, SITE_KEEP="no") as site:
        other = site.run("sbatch", "--parsable", "-wnode1", "--wrap=touch ran; sleep 100").strip()
        wait_until((public / "out/ran").exists)
        site.run("srun", "-wnode1", f"--comment=ssdcache:{data}", "true")
        wait_until(lambda: site.run("squeue", "-ho%i").split() == [other])
        assert list(site.folder("node1").rglob("*.pack"))
        site.run("scancel", other)
        site.settle()
        assert not list(site.folder("node1").rglob("*.pack"))


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("a", "a"),
        ("gpu[08-10,7],login", "gpu08 gpu09 gpu10 gpu7 login"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
    ],
)
def test_node_lists(hostlist, names):
    assert expand(hostlist) == names.split()
