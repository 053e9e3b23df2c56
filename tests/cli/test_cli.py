import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import struct
import termios
import time

import pytest

from ssdcache import Cache, Dataset, Schedule
from tests.support.files import (
    contents_of,
    disk_use,
    flip_byte,
    largest_pack,
    numbered,
    write,
)
from tests.support.processes import CLI, cli, cli_json, finish, run, spawn, started_here, wait_until
from tests.support.root import need_root
from tests.support.slowfs import slow_mount


def cached(root):
    found = [one for one in cli_json("status")["datasets"] if one["root"] == str(root)]
    return found[0]["cached_files"] if found else 0


@pytest.mark.parametrize("processes", [1, 3])
def test_a_rerun_fetches_only_what_is_missing_changed_or_damaged(root, mount, cache_dir, processes):
    source = mount(write(numbered(root, 600), {"big": contents_of(0, 9 << 20), "empty": b""}))
    first = cli_json("warm", source.path, "--processes", processes)
    assert (first["complete"], first["fetched"], first["bytes"]) == (True, 602, 600_000 + (9 << 20))
    assert source.counters()["bytes"] == first["bytes"]
    write(root, {"new": b"new", "c00/000000.jpg": b"changed"})
    flip_byte(largest_pack(cache_dir), 0.7)
    time.sleep(1.1)  # the mount caches attributes for a second
    second = cli_json("warm", source.path, "--processes", processes)
    assert (second["fetched"], second["cached"], source.counters()["reads"]) == (3, 600, 3)


def test_warm_is_complete_though_its_processes_end_before_the_listing_is_reported(root):
    code = """
        import runpy, time
        from ssdcache._prefetch.warmer import WarmProgress

        WarmProgress.__getstate__ = lambda self: time.sleep(self.listed) or vars(self)
        runpy.run_module("ssdcache", run_name="__main__")
    """
    facts = run(code, "warm", "--json", "--processes", 2, numbered(root, 20))
    assert (facts["complete"], facts["files"], facts["fetched"]) == (True, 20, 20)


def test_after_warming_a_parent_a_job_reads_nothing_and_can_run_unmounted(root, tmp_path):
    numbered(root / "set/train", 40)
    write(root, {"set/train.txt": b"c01/000010.jpg 1\n./c00/000000.jpg 0\n"})

    def jobs(cache):
        train = tmp_path / "link/set/train"
        datasets = (
            Dataset(train, cache=cache),
            Dataset(train / "c02", file_filters="*5.jpg", cache=cache),
            Dataset(train, file_list=tmp_path / "link/set/train.txt", cache=cache),
        )
        return [[sample[0] for sample, _ in data] for data in datasets]

    with slow_mount(root, 0.2) as source:
        (tmp_path / "link").symlink_to(source.path)
        cli("warm", tmp_path / "link")
        source.counters()
        assert jobs(Cache()) == [list(range(40)), [25], [10, 0]]
        assert source.counters()["reads"] == 0
    assert jobs(Cache(immutable=True)) == [list(range(40)), [25], [10, 0]]


def test_lists_filters_and_single_files(root, tmp_path):
    write(root, {"a.jpg": b"1", "b.png": b"22", "c d.jpg": b"333"})
    write(root, {"list.csv": b"File,Width\na.jpg,1\nb.png,1\n"})
    for arguments, size in (
        ([root, "--filter", "*.jpg"], 4),
        ([root, "--file-list", root / "list.csv", "--filter", "*.png"], 2),
        (["--file-list", root / "list.csv"], 3),
        ([root / "list.csv"], 3),
        ([root / "a.jpg", root / "c d.jpg"], 4),
    ):
        assert cli_json("warm", *arguments)["bytes"] == size


def test_shards_are_disjoint_complete_and_what_the_nodes_ranks_will_read(root, tmp_path):
    numbered(root, 2000, size=8)
    env = {
        "SLURM_PROCID": "1",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NODEID": "1",
        "SLURM_NNODES": "2",
    }
    own = cli_json("warm", root, "--shard", "auto", env=env)["fetched"]
    data = Dataset(root, cache=Cache(max_in_flight=8))
    schedule = Schedule(data, 100, shard_id=1, num_shards=2)
    data.__getitems__([i for step in range(len(schedule)) for i in schedule.batch(0, step)])
    assert data.cache.stats()["hit_rate"] > 0.9
    other = ["--cache-dir", tmp_path / "other"]
    counts = [cli_json("warm", root, "--shard", f"{i}/2", *other)["fetched"] for i in (0, 1)]
    assert counts == [2000 - own, own]


def test_a_dry_run_opens_no_file(root, mount):
    source = mount(numbered(root, 40))
    cli("warm", source.path / "c00")
    source.counters()
    found = cli_json("warm", source.path, "--dry-run")
    assert (found["cached"], found["remaining"], source.counters()["opens"]) == (10, 30, 0)


def test_the_bandwidth_limit_holds(root):
    assert cli_json("warm", numbered(root, 150, 20_000), "--bwlimit", "2MB")["seconds"] > 1.3


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (None, 4)])
@pytest.mark.parametrize("processes", [1, 2])
def test_stopping_keeps_what_was_fetched(root, mount, stop, code, processes):
    source = mount(numbered(root, 1500), 10)
    options = ["--max-in-flight=4", f"--processes={processes}", *["--deadline=1"] * (not stop)]
    process = spawn([*CLI, "warm", source.path, "--json", *options])
    wait_until(lambda: source.peek("reads") > 30)
    if stop:
        process.send_signal(stop)
    out, err = finish(process, code)
    assert "files to go" in err and "Traceback" not in err and not started_here()
    source.set(latency_us=0)
    assert cli_json("warm", source.path)["cached"] == json.loads(out)["fetched"] > 0


def test_training_can_start_while_it_runs(root, mount):
    source = mount(numbered(root, 1000), 5)
    process = spawn([*CLI, "warm", source.path, "--max-in-flight=16"])
    wait_until(lambda: source.peek("reads"))
    samples = Dataset(source.path).__getitems__(range(1000))
    assert [bytes(x) for x, _ in samples] == [contents_of(i, 1000) for i in range(1000)]
    finish(process)
    assert source.counters()["reads"] == 1000


def test_it_says_what_failed_or_did_not_fit(root, cache_dir):
    numbered(root, 300, 30_000)
    assert "nowhere" in cli("warm", root / "nowhere", code=1)[1]
    found = cli_json("warm", root, "--max-size=3M", code=3)
    assert found["fetched"] + found["did_not_fit"] == 300 and 60 < found["fetched"] < 100
    assert disk_use(cache_dir) <= 3 << 20
    (root / "c00/lost\x1b[2J").symlink_to("gone")
    out, err = cli("warm", root, code=1)
    assert "c00/lost\\x1b[2J: No such file" in err and "301 files" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["warm"], "Name a SOURCE"),
        (["warm", "x", "--shard", "2/2"], "--shard"),
        (["warm", "x", "--deadline", "soon"], "--deadline"),
        (["warm", "x", "--max-size", "big"], "max_size"),
        (["warm", "{root}", "--cache-dir", "{root}/cache"], "inside the source"),
        (["warm", "{root}/bad.txt"], "bad.txt, line 2"),
        (["evict"], "Say what to evict"),
        (["evict", "x", "--all"], "Say what to evict"),
    ],
)
def test_bad_arguments_exit_with_2(root, arguments, message):
    write(root, {"bad.txt": b"a.jpg 1\nb.jpg\n"})
    _, err = cli(*(one.format(root=root) for one in arguments), code=2)
    assert message in err and "Traceback" not in err


def test_a_terminal_gets_a_progress_bar(root, mount):
    source, (ours, theirs) = mount(numbered(root, 300), 5), pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    process = spawn([*CLI, "warm", source.path, "--max-in-flight=4"], stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while True:
            shown += os.read(ours, 4096)
    finish(process)
    assert b"/300 [00:0" in shown and b" files/s" in shown and b"<00:0" in shown


def test_a_log_gets_an_occasional_plain_line(root, mount):
    source = mount(numbered(root, 400), 20)
    _, err = cli("warm", source.path, "--max-in-flight=1", "--deadline=11", code=4)
    assert err.count("of 400 files") == 1 and "s left" in err and "\r" not in err


def test_status_shows_datasets_and_live_jobs(root):
    data = Dataset(numbered(root, 40))
    data.__getitems__(range(10))
    status = wait_until(lambda: (s := cli_json("status"))["jobs"][0]["stats"]["misses"] and s)
    ((dataset,), (job,)) = status["datasets"], status["jobs"]
    assert [dataset[k] for k in ("root", "files", "bytes", "share_cached")] == [
        str(root),
        40,
        10_000,
        0.25,
    ]
    assert (job["pid"], job["datasets"]) == (os.getpid(), [str(root)])
    watch = spawn([*CLI, "status", "--watch"])
    assert sum(str(os.getpid()) in watch.stdout.readline() for _ in range(8)) == 2
    watch.send_signal(signal.SIGINT)
    finish(watch)
    data.cache.close()
    assert "25.0%" in (out := cli("status")[0]) and "No live jobs" in out


def test_verify_drops_what_is_damaged(root, cache_dir):
    cli("warm", write(numbered(root, 100), {"big.bin": contents_of(0, 9 << 20)}))
    assert cli_json("verify")["damaged"] == 0
    flip_byte(largest_pack(cache_dir))
    flip_byte(next(cache_dir.rglob("*.bin")))
    found = cli_json("verify", code=1)
    assert (
        found["damaged"] == len(found["examples"]) == 2 and f"{root}/big.bin" in found["examples"]
    )
    assert (cli_json("verify")["damaged"], cached(root)) == (0, 99)


def test_evict_by_source_by_age_and_all(root, tmp_path, cache_dir, warned):
    old, live = numbered(tmp_path / "data-old", 8), numbered(tmp_path / "live", 8)
    cli("warm", old)
    for path in cache_dir.glob("*/packs/*"):
        os.utime(path, (1, 1))
    cli("warm", numbered(root, 400))
    cli("warm", live)
    job = Dataset(live)
    assert cli_json("evict", root / "c01")["files"] == 100
    assert list(map(cached, (root, old, live))) == [300, 8, 8]
    cli("evict", "--older-than", "7d")
    assert list(map(cached, (root, old, live))) == [300, 0, 8]
    assert cli_json("evict", "--all")["bytes_spared"] >= 8000
    assert list(map(cached, (root, old, live))) == [0, 0, 8]
    job.cache.close()
    cli("evict", "--all")
    assert not cli_json("status")["datasets"] and disk_use(cache_dir) < 200_000
    assert len(list(Dataset(root))) == 400 and not warned()


@pytest.mark.parametrize(
    "command", ["--help", "warm .", "status", "verify", "evict --all", "report"]
)
def test_no_command_but_the_demo_imports_dali_or_torch(root, command):
    Dataset(numbered(root, 4)).cache.close()
    _, imports = finish(spawn([*CLI, *command.split()], {"PYTHONPROFILEIMPORTTIME": "1"}, cwd=root))
    assert "nvidia" not in imports and "torch" not in imports
    assert ("numpy" in imports) == (command != "--help")


def test_doctor_measures_the_source(root, mount):
    source = mount(numbered(root, 3000), 10)
    found = cli_json("doctor", source.path, env={"RANK": "3", "WORLD_SIZE": "4"})
    rates = [rate["files_per_s"] for rate in found["source"]["rates"]]
    assert found["source"]["file_latency_ms"] >= 20 and rates[2] > 4 * rates[0]
    assert (found["source"]["files"], found["ranks"]["rank"]) == (3000, 3)
    assert found["expected_warm_seconds"] > 0 and found["ssd"]["write_bytes_per_s"] > 0
    assert "Expected time to warm" in cli("doctor", root)[0].splitlines()[-2]
    assert "nowhere" in cli("doctor", root / "nowhere", code=1)[1]


def test_the_demo_runs_as_any_user_without_torch(public):
    need_root("another user")
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    command = [*nobody, CLI[0], "-I", "-Ximporttime", *CLI[1:], "demo", "--latency-ms=0.2"]
    out, imports = finish(spawn(command, cwd=public))
    rows = re.findall(r"^  (no cache|ssdcache|local copy)\b.* [\d,]+ +[\d,]+$", out, re.MULTILINE)
    assert rows == ["no cache", "no cache", "ssdcache", "local copy"] * 2
    assert "simulated" in out and out.splitlines()[-1].startswith("  ssdcache run --root")
    assert "| torch" not in imports
