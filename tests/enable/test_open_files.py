"""Open files under `run`: what they cost the source and the node, and what is said of them."""

import contextlib
import errno
import os
import re
import signal
import time

import psutil
import pytest

import ssdcache
from ssdcache._enable.budget import GUESS_BUDGET
from ssdcache._store.entry import PART_SIZE
from tests.support.file_model import sides
from tests.support.files import contents_of, disk_use, write
from tests.support.idle import wait_for_the_filler
from tests.support.processes import (
    CLI,
    cli,
    cli_json,
    fillers,
    finish,
    result,
    start,
    started_here,
    wait_until,
)

MIB = 1 << 20
PRELUDE = """
import glob, json, mmap, os, sys, time, zlib
paths = sorted(glob.glob(sys.argv[1] + "/*"))

def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

def read(path):
    with open(path, "rb") as file:
        return file.read()

def pause():
    print(flush=True), input()
"""
WHOLE = "print(json.dumps([zlib.crc32({}(path)) for path in paths]))"
WAYS = pytest.mark.parametrize("way", ["read", "mapped"])


def shards(root, count, size):
    write(root, {f"{n}.bin": contents_of(n, size) for n in range(count)})
    return root


def job(folder, code, *options, env=None):
    run = [*CLI, "run", "--root", folder, *options, "--"]
    return start(PRELUDE + code, folder, before=run, env=env)


def plainly(folder, code):
    return result(start(PRELUDE + code, folder))


def go_on(script):
    print(file=script.stdin, flush=True)


def megabytes_read(line):
    return float(re.search(r"read ([\d.]+) MB", line)[1])


def standalone_files(cache_dir):
    return sorted(cache_dir.rglob("*-file*"))


@WAYS
@pytest.mark.parametrize("size", [5000, 3 * MIB, 7 * MIB, 17 * MIB])
def test_the_source_sends_one_copy_and_the_line_says_so(root, mount, way, size):
    source, code = mount(shards(root, 3, size)), WHOLE.format(way)
    first = finish(job(source.path, code))
    assert source.counters()["bytes"] < 1.5 * 3 * size + 3 * 4096
    second = finish(job(source.path, code))
    assert source.counters()["bytes"] == 0
    assert first[0] == second[0] == f"{plainly(root, code)}\n"
    assert ": 0% from the SSD, 100% from the source" in first[1]
    assert ": 100% from the SSD, 0% from the source" in second[1]
    amount = f"{3 * size / 1e6:.1f} MB" if size > MIB else "15.0 kB"
    assert f"read {amount}: " in second[1]
    if way == "mapped" and size > MIB:  # pages that are touched just as a part moves go uncounted
        assert megabytes_read(first[1]) == pytest.approx(3 * size / 1e6, rel=0.05)
    else:
        assert f"read {amount}: " in first[1]


def test_a_part_that_moves_while_it_is_being_read_is_counted_once(root):
    code = """
data = memoryview(mapped(paths[0]))
zlib.crc32(data[: 3 << 19])
while "-file" not in open("/proc/self/maps").read():
    time.sleep(0.01)
zlib.crc32(data[1 << 20 :])
"""
    line = finish(job(shards(root, 1, PART_SIZE), code))[1]
    assert "read 4.2 MB: 0% from the SSD" in line


def test_a_part_that_overtakes_an_earlier_one_is_counted_as_the_sources(root):
    code = """
import ssdcache._enable.state as state
from ssdcache._enable.board import FETCHED
words, file = state.current.hook._board.words(), os.open(paths[0], 0)
os.pread(file, 1, 0), pause()
while words[FETCHED] < 12 << 20:
    time.sleep(0.01)
words[FETCHED] -= 4 << 20  # as if the first part were still on its way
os.pread(file, 12 << 20, 1)
words[FETCHED] += 4 << 20
"""
    script = job(shards(root, 1, size := 3 * PART_SIZE), code)
    wait_until(lambda: cli_json("verify")["bytes"] >= size)
    go_on(script)
    assert ": 0% from the SSD" in finish(script)[1]


@WAYS
def test_a_short_look_at_large_files_stays_within_the_budget(root, mount, way):
    for number in range(8):
        with open(root / str(number), "wb") as file:
            file.truncate(240 * MIB)
    look = {"read": "os.pread(os.open(path, 0), 4096, at)", "mapped": "mapped(path)[at]"}[way]
    code = f"[{look} for path in paths for at in range(0, 200 << 20, 10 << 20)]"
    source = mount(root)
    finish(start(PRELUDE + code, source.path))
    plain = source.counters()["bytes"]
    script = job(source.path, f"{code}; pause()")
    script.stdout.readline()
    wait_until(lambda: source.peek("bytes") > GUESS_BUDGET)
    wait_for_the_filler(source)
    go_on(script), finish(script)
    assert source.counters()["bytes"] <= plain + GUESS_BUDGET + 8 * plain


@WAYS
def test_what_is_already_open_goes_local_as_the_parts_come(root, mount, cache_dir, way):
    source = mount(shards(root, 1, size := 6 * PART_SIZE))
    code = {
        "read": "file = open(paths[0], 'rb', 0); file.read(1); pause(); data = file.readall()",
        "mapped": "data = mapped(paths[0]); data[0]; pause(); data = data[1:]",
    }[way]
    script = job(source.path, f"{code}; print(zlib.crc32(data))")
    script.stdout.readline()
    wait_until(lambda: cli_json("verify")["bytes"] >= size)
    if way == "mapped":
        maps = psutil.Process(script.pid).memory_maps
        wait_until(lambda: sum(one.size for one in maps() if "-file" in one.path) == size)
    os.close(os.open(source.path / "0.bin", os.O_RDONLY))  # which empties the page cache
    source.counters()
    go_on(script)
    assert result(script) == plainly(root, "print(zlib.crc32(read(paths[0])[1:]))")
    assert source.counters()["bytes"] == 0


@WAYS
@pytest.mark.parametrize(("count", "size"), [(1, 96 * MIB), (8, 12 * MIB)])
def test_twice_the_cap_is_kept_as_far_as_it_fits(root, mount, cache_dir, way, count, size):
    source, code, cap = mount(shards(root, count, size)), WHOLE.format(way), 48 * MIB
    expected = plainly(root, code)
    for _ in range(3):
        source.counters()
        out, err = finish(job(source.path, code, "--max-size", str(cap)))
        assert out == f"{expected}\n" and err.count("\n") == 1 and "damaged" not in err
        assert disk_use(cache_dir) <= cap
        wait_until(lambda: not fillers())
    assert source.counters()["bytes"] < count * size - 0.7 * cap
    assert re.search(r"Not served: \S+/\d\.bin \([\d.]+ MB: the cache has no room", err)
    assert cli_json("verify")["damaged"] == 0


def test_a_file_that_was_kept_in_part_is_completed_for_other_readers(root, cache_dir):
    shards(root, 1, size := 40 * MIB)
    finish(job(root, WHOLE.format("read"), "--max-size", "24M"))
    wait_until(lambda: not fillers())
    assert 0 < standalone_files(cache_dir)[0].stat().st_size < size
    with ssdcache.Cache(max_size="24M") as cache:
        assert cache.read(root / "0.bin") == contents_of(0, size)
        assert cache.local_path(root / "0.bin") == root / "0.bin"
        assert disk_use(cache_dir) <= 24 * MIB
    with ssdcache.Cache() as cache:
        assert (local := cache.local_path(root / "0.bin")).is_relative_to(cache_dir)
        assert local.read_bytes() == contents_of(0, size)


@WAYS
@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted"])
def test_damage_between_jobs_gives_no_wrong_byte_and_is_mended(root, mount, cache_dir, way, damage):
    source, code = mount(shards(root, 1, 3 * PART_SIZE)), WHOLE.format(way)
    expected = result(job(source.path, code))
    wait_until(lambda: not fillers())
    (local,) = standalone_files(cache_dir)
    with open(local, "r+b") as file:
        file.seek(PART_SIZE + 5)
        {"flipped": lambda: file.write(b"junk"), "truncated": file.truncate}.get(
            damage, local.unlink
        )()
    assert result(job(source.path, code)) == expected
    source.counters()
    assert result(job(source.path, code)) == expected and source.counters()["bytes"] == 0


@WAYS
def test_cached_files_open_while_the_source_is_down_and_others_give_its_error(root, mount, way):
    files = {"large": contents_of(0, 3 * PART_SIZE), "small": contents_of(1, 5000), "unread": b"x"}
    source = mount(write(root, files))
    expected = result(job(source.path, f"paths.pop(); {WHOLE.format(way)}"))
    code = f"""
pause()
try:
    {way}(paths.pop())
except OSError as error:
    print(error.errno)
{WHOLE.format(way)}
"""
    script = job(source.path, code)
    script.stdout.readline()
    source.server.kill(), source.server.wait()
    go_on(script)
    assert finish(script)[0] == f"{errno.ENOTCONN}\n{expected}\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_job_does_not_need_its_filler(root, number):
    shards(root, 4, 3 * PART_SIZE)
    script = job(root, f"read(paths[0]); pause(); {WHOLE.format('mapped')}")
    script.stdout.readline()
    (filler,) = wait_until(fillers)
    filler.send_signal(number)
    go_on(script)
    assert result(script) == plainly(root, WHOLE.format("read"))


# It asks the source about a file, as is done for the dry run, and is slow to end its claim.
CLAIMS = """
import threading, ssdcache
from ssdcache._source.posix import Posix
has_claimed, may_go_on, real = threading.Event(), threading.Event(), Posix.read

def slowly(*arguments):
    has_claimed.set(), may_go_on.wait()
    return real(*arguments)

Posix.read = slowly
with ssdcache.Cache() as cache:
    pause()
    (asker := threading.Thread(target=lambda: cache.open(paths[0]).close())).start()
    has_claimed.wait(), pause()
    may_go_on.set(), asker.join()
"""


@WAYS
def test_a_file_is_cached_though_another_had_claimed_its_row(root, mount, way):
    def has_heard():
        return any(one.path.endswith("/0.bin") for one in filler.open_files())

    source, code = mount(shards(root, 1, 10 * MIB)), WHOLE.format(way)
    claimant = start(PRELUDE + CLAIMS, source.path, env={"SSDCACHE_NATIVE": "0"})
    script = job(source.path, f"pause(); {code}; pause()")
    claimant.stdout.readline(), script.stdout.readline()
    go_on(claimant), claimant.stdout.readline()
    go_on(script), script.stdout.readline()
    (filler,) = wait_until(fillers)
    with contextlib.suppress(psutil.Error, AssertionError):  # time enough to pass the file over
        wait_until(has_heard, 5), time.sleep(0.2)
    go_on(claimant), finish(claimant)
    go_on(script), finish(script)
    source.counters()
    finish(job(source.path, code))
    assert source.counters()["bytes"] == 0


def test_a_mapping_in_the_cache_sees_another_process_of_the_job_write(root):
    finish(job(shards(root, 1, 3 * PART_SIZE), WHOLE.format("mapped")))
    code = """
data = mapped(paths[0])
was_local = "-file" in open("/proc/self/maps").read()
if not (child := os.fork()):
    os.pwrite(os.open(paths[0], os.O_WRONLY), b"new", 1 << 22)
    os.kill(os.getpid(), 9)
while os.pread(os.open(paths[0], 0), 3, 1 << 22) != b"new":
    pass
print(json.dumps([was_local, data[1 << 22 :][:3].decode()]))
"""
    assert result(job(root, code)) == [True, "new"]


def test_open_files_take_no_memory_and_thousands_can_be_mapped(root):
    write(root, {f"{n}": contents_of(n, 70_000) for n in range(1500)})
    for number in range(100):
        with open(root / f"large{number}", "wb") as file:
            file.truncate(7 * MIB)
    code = """
import psutil, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
files = [open(path, "rb") for path in paths[-100:]]
mappings = [mapped(path) for path in paths[:-100]]
sums = [zlib.crc32(file.read(16)) for file in files] + [*map(zlib.crc32, mappings)]
print(json.dumps([sums, psutil.Process().memory_full_info().uss]))
"""
    sums, memory = plainly(root, code)
    for _ in range(2):
        ours = result(job(root, code))
        assert ours[0] == sums and ours[1] < memory + 60e6


LOADER = """
import torch

class Samples:
    def __len__(self):
        return {count}

    def __getitem__(self, index):
        {sample}

for epoch in range({epochs}):
    found = [int(x) for batch in torch.utils.data.DataLoader(Samples(), 10) for x in batch]
    {between}
print(json.dumps(found))
"""


@WAYS
@pytest.mark.parametrize("cap", ["60M", "1G"])
def test_small_reads_of_shards_cost_no_more_in_later_epochs(root, mount, way, cap):
    def sent(script, at_first=0):
        amounts = []
        for _ in range(3):
            script.stdout.readline()
            wait_until(lambda: amounts or source.peek("bytes") > at_first)
            wait_for_the_filler(source)
            amounts.append(source.counters()["bytes"])
            go_on(script)
        finish(script)
        return amounts

    source = mount(shards(root, 10, 40 * MIB))
    look = {"read": "os.pread(os.open(path, 0), 4096, at)[0]", "mapped": "mapped(path)[at]"}[way]
    sample = f"path, at = paths[index % 10], index * 199_991; return {look}"
    code = LOADER.format(count=100, sample=sample, epochs=3, between="pause()")
    plain = sent(start(PRELUDE + code, source.path))
    guessing = plain[0] + PART_SIZE  # a filler that is still starting is quiet too
    ours = sent(job(source.path, code, "--max-size", cap), guessing)
    assert sum(ours[1:]) <= 1.1 * sum(plain[1:])


def test_stat_from_c_is_the_sources_and_costs_a_later_epoch_no_request(root, mount, tmp_path):
    sides.build(tmp_path)
    source = mount(shards(root, 20, 1000))
    code = f"""
from tests.support.file_model import sides
import torch
c = sides.C("{tmp_path}/c64.so")

class Samples:
    def __len__(self):
        return len(paths)

    def __getitem__(self, index):
        found = c.stat(paths[index]), c.fstat(file := c.open(paths[index], 0))
        c.close(file)
        return [vars(one) for one in found]

loader = torch.utils.data.DataLoader(Samples(), None)
first, second = list(loader), iter(loader)
pause()
print(json.dumps([first, list(second)]))
"""
    script = job(source.path, code)
    script.stdout.readline()
    wait_until(lambda: cli_json("verify")["checked"] >= 2 * 20)
    source.forget_attributes(), source.counters()
    go_on(script)
    ours = result(script)
    assert source.peek("opens") == 0 and source.peek("lookups") < 5
    go_on(script := start(PRELUDE + code, source.path))
    assert ours == result(script)


def test_a_loader_on_one_thread_leaves_the_others_opens_fresh(root):
    code = """
import subprocess, threading, torch
entered, leave = threading.Event(), threading.Event()

class Samples:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return read(paths[0]), entered.set() or leave.wait()

threading.Thread(target=list, args=[torch.utils.data.DataLoader(Samples())]).start()
entered.wait()
subprocess.run(["sh", "-c", 'echo stop > "$0"', paths[0]])
print(json.dumps(read(paths[0]).decode())), leave.set()
"""
    assert result(job(write(root, {"flag": b"go\n"}), code)) == "stop\n"


@pytest.mark.parametrize("sample", ["read(paths[index])", "os.pread(held[index], 1000, 0)"])
def test_status_and_report_show_the_roots_and_epochs(root, tmp_path, sample):
    code = "held = [os.open(path, os.O_RDONLY) for path in paths]"
    code += LOADER.format(count=20, sample=f"return len({sample})", epochs=2, between="pause()")
    script = job(shards(root, 20, 1000), code)
    script.stdout.readline()
    wait_until(lambda: cli_json("verify")["bytes"] >= 20_000)
    wait_until(lambda: [one["datasets"] for one in cli_json("status")["jobs"]] == [[str(root)]])
    go_on(script), go_on(script), finish(script)
    cli("report", "--output", page := tmp_path / "report.html")
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", page.read_text())
    assert cells.count(str(root)) >= 2 and {"0%", "100%"} <= set(cells)


def test_a_dry_run_that_outlasts_the_script_begins_no_other_run(root):
    code = """
from ssdcache._cache import handle_of
from ssdcache._enable import copies, state
handle = handle_of(state.current.cache)
ended = handle.latest
state.current.finish()
with copies.local_name(state.current, paths[0]):
    print(json.dumps(handle.latest is ended))
"""
    assert result(job(shards(root, 1, 1000), code)) is True


def test_status_shows_a_job_that_has_no_loader(root):
    script = job(shards(root, 1, 1000), "read(paths[0]); pause()")
    wait_until(lambda: [one["datasets"] for one in cli_json("status")["jobs"]] == [[str(root)]])
    go_on(script), finish(script)


def test_the_line_names_the_largest_files_that_were_not_served(root):
    write(root, {"big": bytes(3 * MIB), "small": bytes(8192)})
    code = "f = open(paths[0], 'r+b'); mmap.mmap(f.fileno(), 0)[0]; os.open(paths[1], os.O_DIRECT)"
    assert (
        f"Not served: {root}/big (3.1 MB: it is mapped for writing), "
        f"{root}/small (8.2 kB: it is opened with O_DIRECT)."
    ) in finish(job(root, code))[1]


@pytest.mark.parametrize("size", [5000, 3 * MIB, 17 * MIB])
def test_without_the_extension_pythons_open_is_still_cached(root, mount, size):
    source, code = mount(shards(root, 2, size)), WHOLE.format("read")
    for share in (0, 100):
        source.counters()
        out, err = finish(job(source.path, code, env={"SSDCACHE_NATIVE": "0"}))
        assert out == f"{plainly(root, code)}\n" and f": {share}% from the SSD" in err
        assert "The C extension would also cache" in err
    assert source.counters()["bytes"] == 0


def test_what_a_killed_job_leaves_in_memory_goes_when_the_next_starts(root):
    code = "import ssdcache._enable.state as s; print(s.current.job.folder, flush=True); input()"
    script = job(shards(root, 1, 1000), code)
    folder = script.stdout.readline().strip()
    finish(job(root, ""))
    assert os.path.isdir(folder)
    processes = started_here()
    for process in sorted(processes, key=lambda one: one.pid == script.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    finish(script, -signal.SIGKILL)
    wait_until(lambda: not started_here())
    finish(job(root, ""))
    wait_until(lambda: not os.path.exists(folder))  # another job's sweep may have come first


def test_a_root_beside_the_caches_own_folder_is_served(root, mount, monkeypatch):
    source = mount(write(root, {"a": b"bytes"}))
    monkeypatch.setenv("SSDCACHE_DIR", str(source.path.parent))  # as /tmp or /mnt often is
    for _ in range(2):
        source.counters()
        with ssdcache.enable(source.path):
            assert (source.path / "a").read_bytes() == b"bytes"
    assert not source.peek("reads")
