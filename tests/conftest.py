import contextlib
import gc
import logging
import os
import re
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from ssdcache._native import SWITCH
from ssdcache._order import schedule
from ssdcache._runtime import close_all
from tests.support.processes import started_here
from tests.support.slowfs import slow_mount

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection, here and in every fork, walks all the libraries


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("needs root" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{count} tests need root. `sudo scripts/test` runs them too.")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Give each test its own cache, no launcher, and no way to a real cloud account."""
    for name in list(os.environ):
        if name.startswith(("SSDCACHE_", "SLURM_", "OMPI_", "PMI", "AWS_")) and name != SWITCH:
            monkeypatch.delenv(name)
    monkeypatch.setenv("SSDCACHE_PEER_ADDRESS", "127.0.0.1")
    monkeypatch.setenv("SSDCACHE_PEER_DIR", str(tmp_path / "peers"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SSDCACHE_DIR", str(tmp_path / "cache"))
    schedule._placements_used.clear()  # which an earlier test's order would leave to this one
    yield tmp_path / "cache"
    close_all()
    monkeypatch.setenv("SSDCACHE_DIR", str(tmp_path / "cache"))
    for process in started_here():
        with contextlib.suppress(psutil.Error):
            if not re.search("resource_tracker|forkserver", " ".join(process.cmdline())):
                process.kill()


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def mount():
    """Put a folder behind a slow mount, which counts the requests that reach it."""
    with contextlib.ExitStack() as stack:
        yield lambda folder, latency_ms=0.2: stack.enter_context(slow_mount(folder, latency_ms))


@pytest.fixture
def public():
    """A folder that other users can reach."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def warned(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
