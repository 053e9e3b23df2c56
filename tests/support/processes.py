"""Running real processes, and finding what they leave behind."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

from tests.support.files import REPOSITORY
from tests.support.root import need_root

CLI = [sys.executable, "-m", "ssdcache"]

# Reads a numbered tree, checks every byte, and prints the counters.
READER = """
    import json, sys, ssdcache
    from tests.support.files import contents_of
    data = ssdcache.Dataset(sys.argv[1])
    schedule = ssdcache.Schedule(data, 20, seed=int(sys.argv[2]), last_batch="partial")
    for epoch in range(int(sys.argv[3])):
        batches = [schedule.batch(epoch, step) for step in range(len(schedule))]
        data.prefetch([index for batch in batches for index in batch])
        for batch in batches:
            for index, (sample, _) in zip(batch, data.__getitems__(batch)):
                assert bytes(sample) == contents_of(int(index), len(sample)), index
    print(json.dumps(data.cache.stats()))
"""


def start(code, *arguments, env=None, before=()):
    script = Path(tempfile.mkdtemp(dir=Path(os.environ["SSDCACHE_DIR"]).parent), "script.py")
    script.write_text(textwrap.dedent(code))
    return spawn([*before, sys.executable, script, *arguments], env)


def spawn(command, env=None, **options):
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True} | options,
    )


def finish(process, code=0, timeout=200):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, (out, err)
    return out, err


def result(process):
    return json.loads(finish(process)[0].splitlines()[-1])


def run(code, *arguments, **options):
    return result(start(code, *arguments, **options))


def cli(*arguments, code=0, env=None):
    return finish(spawn([*CLI, *arguments], env), code)


def cli_json(command, *arguments, code=0, env=None):
    return json.loads(cli(command, "--json", *arguments, code=code, env=env)[0])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def started_here():
    """Return this test's processes, orphans included: they all carry its cache directory."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = process.environ().get("SSDCACHE_DIR", "").startswith(os.environ["SSDCACHE_DIR"])
            ours &= not process.name().startswith("slowfs")
            if ours and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def helpers():
    return _running("ssdcache._helper")


def fillers():
    return _running("ssdcache._enable.fill")


def _running(module):
    found = []
    for process in started_here():
        with contextlib.suppress(psutil.Error):
            found += [process] * (module in process.cmdline())
    return found


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextlib.contextmanager
def small_disk(folder, size):
    need_root("a small disk")
    Path(folder).mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield Path(folder)
    finally:
        subprocess.run(["umount", "-l", folder], check=True)
