"""The warm-up that the prolog starts. It runs as the job's user."""

import contextlib
import os
import sys
import time
from pathlib import Path

from ssdcache._base.location import as_folder
from ssdcache._base.prolog import leave_note
from ssdcache._cli import main
from ssdcache._cli.warm import is_list
from ssdcache._slurm import comment

_LOGS_KEPT = 20


def run(job: str, share: str, deadline: str, request: str) -> None:
    directory = os.environ["SSDCACHE_DIR"]
    with contextlib.suppress(OSError):  # a full disk
        _log_to(Path(directory), job)
    sources = []
    for source in comment.sources(request):
        with contextlib.suppress(OSError):
            os.write(1, f"Warming share {share} of {source!a} as uid {os.getuid()}.\n".encode())
            if not source.startswith("/"):
                os.write(1, b"Skipped: ssdcache: must be followed by an absolute path.\n")
        sources += [source] * source.startswith("/")
    if not sources:
        sys.exit(2)
    folders = [folder for source in sources if (folder := _real_folder(os.fsencode(source)))]
    with contextlib.suppress(OSError):
        leave_note(directory, time.time_ns(), folders)
    main(["warm", "--shard", share, "--deadline", deadline, "--", *sources])


def _log_to(directory: Path, job: str) -> None:
    for old in sorted(directory.glob("warm-*.log"), key=os.path.getmtime)[:-_LOGS_KEPT]:
        old.unlink()
    log = os.open(directory / f"warm-{job}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _real_folder(source: bytes) -> bytes | None:
    folder = os.path.dirname(source) if is_list(source) else source
    return as_folder(os.path.realpath(folder)) if os.path.isdir(folder) else None
