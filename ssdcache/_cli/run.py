"""`ssdcache run`: become the command, so that its signals, terminal and exit code are its own."""

import contextlib
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Sequence

import click

from ssdcache._base import parse
from ssdcache._cli.output import printable
from ssdcache._enable.job import Job, JobPlan, is_running

_CANNOT_EXECUTE, _NOT_FOUND = 126, 127  # as in a shell
_OPEN_MPI = ("orterun", "prterun", "prte")


def run(
    command: Sequence[str],
    roots: Sequence[str],
    placement: str | None,
    cache_dir: str | None,
    max_size: str | None,
    immutable: bool,
) -> None:
    settings = {"SSDCACHE_IMMUTABLE": "1"} if immutable else {}
    if cache_dir:
        if "://" in cache_dir:
            raise ValueError("--cache-dir is a URL; name a folder on this node's own disk.")
        settings["SSDCACHE_DIR"] = os.path.abspath(os.path.expanduser(cache_dir))
    if max_size is not None:
        parse.size_or_share(max_size, "--max-size")
        settings["SSDCACHE_MAX_SIZE"] = max_size
    plan = JobPlan.new(roots, placement)
    if not (program := shutil.which(command[0])):
        exists = "/" in command[0] and os.path.exists(command[0])
        cause = "is not executable" if exists else "was not found"
        click.echo(f"ssdcache: The command {printable(command[0])} {cause}.", err=True)
        sys.exit(_CANNOT_EXECUTE if exists else _NOT_FOUND)
    job = Job(plan)
    os.environ.update(settings | job.enter(as_python=False).environment())
    _watch(job)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and exec would keep so
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [command[0], *_forwarding(program), *command[1:]])


def _forwarding(program: str) -> list[str]:
    """Open MPI gives other nodes only the variables that it is told to."""
    is_open_mpi = os.path.basename(os.path.realpath(program)) in _OPEN_MPI
    if not is_open_mpi or "OMPI_MCA_mca_base_env_list" in os.environ:  # which rules out -x
        return []
    names = [name for name in os.environ if name.startswith("SSDCACHE_") or name == "PYTHONPATH"]
    return [word for name in names for word in ("-x", name)]


def _watch(job: Job) -> None:
    """Leave a process to print the last line, should the command be killed or not be Python."""
    pid, ending = os.getpid(), None
    with contextlib.suppress(AttributeError, OSError):  # an old Python or kernel
        ending = os.pidfd_open(pid)
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if not os.fork():  # twice, so that the command has no child that it does not know of
            os.chdir("/")
            for number in {*map(int, os.listdir("/proc/self/fd"))} - {2, ending, job.lock}:
                with contextlib.suppress(OSError):
                    os.close(number)
            if ending is not None:
                select.select([ending], [], [])
            while ending is None and is_running(pid):
                time.sleep(0.05)
            job.leave(pid)
    finally:
        os._exit(0)
