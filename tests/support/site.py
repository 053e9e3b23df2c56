"""A two-node Slurm with the shipped hooks, and jobs of a user who is not root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

from tests.support.files import REPOSITORY, write
from tests.support.minislurm import slurm_cluster
from tests.support.processes import wait_until
from tests.support.root import need_root

NOBODY = 65534
TRAIN = b"""
import json, os, sys, ssdcache
data = ssdcache.Dataset(sys.argv[1])
schedule = ssdcache.Schedule(data, 50, placement=(sys.argv[3:] or ["nearby"])[0])
batches = [schedule.batch(0, step) for step in range(len(schedule))]
seen = [int.from_bytes(x[:4], "little") for batch in batches for x, _ in data.__getitems__(batch)]
with open(f"{sys.argv[2]}/rank{schedule.shard_id}.json", "w") as file:
    json.dump({"seen": seen, "uid": os.getuid(), **data.cache.stats()}, file)
"""


class Site:
    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        self.env = {k: v for k, v in cluster.env.items() if k != "SSDCACHE_DIR"}
        self.env["SSDCACHE_PEER_DIR"] = str(home / "out/peers")
        self.train = [sys.executable, home / "train.py"]

    def configure(self, **settings):
        usual = {"PYTHON": sys.executable, "SITE_DIR": self.cluster.scratch / "ssdcache"}
        settings = usual | settings
        with open(self.home / "hooks/ssdcache.conf", "a") as file:
            file.writelines(f"SSDCACHE_{name}={value}\n" for name, value in settings.items())

    def run(self, *command, user="nobody", code=0):
        env = {**self.env, "MINISLURM_USER": user}
        options = {"env": env, "cwd": self.home / "out", "text": True, "capture_output": True}
        done = subprocess.run(list(map(str, command)), timeout=120, **options)
        assert done.returncode == code, done
        return done.stdout

    def settle(self):
        wait_until(lambda: not self.run("squeue", "-h"), 60)
        wait_until(lambda: self.run("sinfo", "-hN", "-o%T").split() == ["idle", "idle"])

    def folder(self, node):
        return self.cluster.disks[node] / "ssdcache" / str(NOBODY)

    def logs(self, node="node1"):
        return "".join(log.read_text() for log in self.folder(node).glob("warm-*.log"))

    def hits(self, counter="hits"):
        ranks = [json.loads(path.read_text()) for path in self.home.glob("out/rank*.json")]
        assert sorted(index for rank in ranks for index in rank["seen"]) == list(range(4000))
        assert [rank["uid"] for rank in ranks] == [NOBODY] * 4
        return sum(rank[counter] for rank in ranks)


@contextlib.contextmanager
def running_site(home, hooks=("prolog", "epilog"), **settings):
    need_root("Slurm")
    folder = shutil.copytree(REPOSITORY / "deploy/slurm", home / "hooks")
    (write(home, {"train.py": TRAIN}) / "out").mkdir()
    os.chown(home / "out", NOBODY, NOBODY)
    scripts = [folder / f"{name}.sh" for name in hooks]
    with slurm_cluster(2, *scripts, extra_conf=["PrologFlags=Alloc"]) as cluster:
        site = Site(cluster, home)
        site.configure(**settings)
        yield site
        site.settle()
