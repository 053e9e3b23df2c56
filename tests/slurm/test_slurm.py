"""The shipped hooks and batch scripts on a real two-node Slurm, as a user who is not root."""

import ast
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from ssdcache import Cache
from ssdcache._base.hostlist import expand
from ssdcache._base.prolog import leave_note, note_path, prolog_check
from ssdcache._peers.server import LINGER
from ssdcache._slurm import comment
from tests.support.files import numbered, write
from tests.support.processes import small_disk, wait_until
from tests.support.root import need_root
from tests.support.site import NOBODY, running_site


def warmers(source):
    found = psutil.process_iter(["cmdline"])
    return [
        one for one in found if {"ssdcache._slurm", str(source)} <= set(one.info["cmdline"] or ())
    ]


def train_in_an_ordinary_shuffle(site, source, job):
    """Half of a node's samples are in the other's share."""
    site.run("srun", *job, *site.train, source.path, site.home / "out", "none")
    finished = max(path.stat().st_mtime for path in site.home.glob("out/rank*.json"))
    assert time.time() < finished + LINGER  # the step did not wait for the node servers
    assert source.counters()["bytes"] <= 0.05 * 4000 * 1000
    assert site.hits("peer_hits") > 0.4 * 4000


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
        train_in_an_ordinary_shuffle(site, source, job)
        assert not site.cluster.syslog()

        doctor = [sys.executable, "-m", "ssdcache", "doctor", "--json", source.path]
        # On one stream, srun would interleave the ranks' long lines.
        files = f"--output={public}/out/doctor%t", f"--error={public}/out/errors"
        site.run("srun", *files, *job[:2], *doctor)
        ranks = [json.loads(one.read_text()) for one in public.glob("out/doctor?")]
        nodes = {one["nodes"]["node"]: one["nodes"] for one in ranks if one["nodes"]}
        assert [one["node"] for one in nodes["node1"]["reached"]] == ["node2"]
        assert all(one["bytes_per_s"] and not one["notes"] for one in nodes.values())


@pytest.mark.parametrize("script", ["warm-then-train.sbatch", "warm-while-training.sbatch"])
def test_the_batch_scripts_need_no_admin(root, public, mount, monkeypatch, script):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    source = mount(numbered(root, 4000), 1)
    with running_site(public, hooks=()) as site:
        site.env["SLURM_TMPDIR"] = str(site.cluster.scratch)
        job = ["-N2", "--ntasks-per-node=2", public / "hooks" / script, source.path]
        site.run("sbatch", *job, *site.train, source.path, public / "out")
        site.settle()
        assert site.hits() >= 0.94 * 4000 * (script == "warm-then-train.sbatch")
        assert source.counters()["reads"] <= 1.3 * 4000
        assert next(public.glob("out/slurm-*.out")).read_text().count("already cached") == 2
        train_in_an_ordinary_shuffle(site, source, job[:2])


def test_bad_comments_leave_the_node_idle_and_the_job_running(public):
    odd = numbered(public / 'it\'s "odd" $(touch out;pwned) `x`\n--all', 4)
    secret = write(public, {"private/secret": b"only root may read this"}) / "private"
    (secret / "secret").chmod(0o600)
    comments = [odd, "/no/such/folder", secret, "--help", "", f"/x; touch {public}/out/pwned"]
    with running_site(public) as site:
        for text in comments:
            assert (
                site.run("srun", "-wnode1", f"--comment=ssdcache:{text}", "echo", "ran") == "ran\n"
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
        assert "only root can write to" in site.cluster.syslog()[0]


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


STATUS = [sys.executable, "-m", "ssdcache", "status", "--json"]
# As pyxis does it: the user is root, and of the site's folder only the mount is to be seen.
CONTAINER = """
mount --bind /run/ssdcache /mnt; mount -t tmpfs image /run; mount -t tmpfs image "$1"; shift
mkdir /run/ssdcache; mount --bind /mnt /run/ssdcache; exec "$@"
"""


def test_jobs_find_the_sites_folder_and_cap_unless_they_have_their_own(public):
    def settings(*before):
        status = json.loads(site.run("srun", "-wnode1", *before, *STATUS))
        return status["cache_dir"], status["max_size"]

    with running_site(public, MAX_SIZE="5MB") as site:
        folder = str(site.cluster.scratch / "ssdcache" / str(NOBODY))
        assert settings() == (folder, 5_000_000)
        assert settings("--export=ALL,SSDCACHE_MAX_SIZE=7MB") == (folder, 7_000_000)
        own, cap = settings(f"--export=ALL,SSDCACHE_DIR={public}/out")
        assert own == f"{public}/out" and cap > 7_000_000
        site.configure(MAX_SIZE="")
        assert settings()[1] > 7_000_000


def test_a_container_with_one_mount_reads_both_warmed_sources(public):
    sources = [numbered(public / name, 20) for name in ("my images", "masks")]
    warm = [sys.executable, "-m", "ssdcache", "warm", "--json", "--dry-run", *sources]
    with running_site(public, SITE_WAIT=60) as site:
        named = "--comment=proj42 ssdcache:{}, ssdcache:{} urgent".format(*sources)
        container = ["unshare", "-rm", "sh", "-ec", CONTAINER, "-", site.cluster.scratch]
        assert json.loads(site.run("srun", "-wnode1", named, *container, *warm))["cached"] == 40


def test_the_hooks_say_in_syslog_what_is_wrong(public):
    faults = [
        ({"PYTHON": "/no/python"}, "SSDCACHE_PYTHON=/no/python"),
        ({"SITE_DIR": public / "open"}, "open must be a folder that only root can write to"),
        ({"MAX_SIZE": "plenty"}, "SSDCACHE_MAX_SIZE is 'plenty'"),
        ({"MAX_SIZE": ""}, "The warm-up ended with code 1"),
        ({"SITE_WAIT": "'"}, "ssdcache.conf"),
    ]
    (public / "open").mkdir()
    (public / "open").chmod(0o777)
    with running_site(public, SITE_WAIT=60) as site:
        for settings, expected in faults:
            site.configure(**settings)
            assert site.run("srun", "-wnode1", "--comment=ssdcache:/nope", "echo", "ran") == "ran\n"
            site.settle()
            first = site.cluster.syslog()[0]
            assert "prolog of job" in first and expected in first


def test_only_the_prologs_own_job_sees_its_check(public):
    data = numbered(public / "data", 4)
    (public / "link").symlink_to(data)
    ask = (
        "from ssdcache._base.prolog import prolog_check as check;"
        f"print(check('/run/ssdcache/{NOBODY}'))"
    )
    with running_site(public, SITE_WAIT=60) as site:
        job, before = ["srun", "-wnode1", f"--comment=ssdcache:{public}/link"], time.time_ns()
        since, folders = ast.literal_eval(site.run(*job, sys.executable, "-c", ask))
        assert before < since < time.time_ns() and folders == (bytes(data) + b"/",)
        assert site.run("srun", "-wnode1", sys.executable, "-c", ask) == "None\n"
        site.settle()
        assert not list(site.folder("node1").glob("prolog-*"))


def test_the_prologs_check_counts_for_its_job_until_a_refresh(public, mount):
    source = mount(numbered(public / "data", 40))
    train = (
        f"import ssdcache; data = ssdcache.Dataset('{source.path}'); list(data);"
        "print(data.cache.stats()['checks']); data.cache.refresh(); list(data)"
    )
    with running_site(public, SITE_WAIT=60) as site:
        job = ["srun", "-wnode1", f"--comment=ssdcache:{source.path}"]
        assert site.run(*job, sys.executable, "-c", train) == "0\n"
        assert source.counters()["opens"] == 2 * 40
        assert site.run("srun", "-wnode1", sys.executable, "-c", train) == "40\n"


@pytest.mark.quick
def test_what_changes_after_the_prologs_check_is_seen(root, cache_dir, monkeypatch):
    write(root, {"warmed/old": b"1", "warmed/checked": b"1", "other/file": b"1"})
    paths = [root / name for name in ("warmed/old", "warmed/checked", "other/file")]
    Cache().read(paths[0])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    leave_note(str(cache_dir), time.time_ns(), [bytes(root / "warmed") + b"/"])
    list(map(Cache().read, paths[1:]))
    for path in paths:
        path.write_bytes(b"22")
    write(root, {"warmed/new": b"3"})
    assert [bytes(Cache().read(path)) for path in paths] == [b"22"] * 3


@pytest.mark.quick
def test_a_note_counts_for_one_attempt_of_one_users_job(tmp_path, monkeypatch):
    need_root("another user's file")
    directory = str(tmp_path)
    assert prolog_check(directory) is None
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    leave_note(directory, 5, [b"/caf\xe9/"])
    assert prolog_check(directory) == (5, (b"/caf\xe9/",))
    for other in ({"SLURM_RESTART_COUNT": "1"}, {"SLURM_JOB_ID": "8"}):
        with mock.patch.dict(os.environ, other):
            assert prolog_check(directory) is None
    note = Path(note_path(directory, "7"))
    os.chown(note, NOBODY, NOBODY)
    assert prolog_check(directory) is None
    os.chown(note, 0, 0)
    for damaged in ("", "[]", '{"folders": [1]}'):
        note.write_text(damaged)
        assert prolog_check(directory) is None


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("proj42", None),
        ("no-ssdcache:@a", None),
        ("ssdcache:@a", ["a"]),
        ("ssdcache:@a b", ["a b"]),
        ("ssdcache:@x ssdcache:y", ["x ssdcache:y"]),
        ("proj42 ssdcache: @a b\n", ["a b"]),
        ("proj42;ssdcache:@a;urgent", ["a"]),
        ("ssdcache:@a b ssdcache:@a,ssdcache:@gone ssdcache:@a", ["a b", "a", "gone", "a"]),
    ],
)
def test_comments(tmp_path, text, expected):
    write(tmp_path, {"a/1": b"", "a b/1": b"", "x ssdcache:y/1": b""})
    request = comment.request(text.replace("@", f"{tmp_path}/"))
    found = request and comment.sources(request)
    assert found == (expected and [f"{tmp_path}/{name}" for name in expected])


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
