"""`prolog` and `epilog` for root; `warm` and `clear` for the processes that they start."""

import contextlib
import os
import sys
from pathlib import Path

_LOGS_KEPT = 20


def _warm(job: str, share: str, deadline: str, source: str) -> None:
    from ssdcache._cli import main

    folder = Path(os.environ["SSDCACHE_DIR"])
    with contextlib.suppress(OSError):
        for old in sorted(folder.glob("warm-*.log"), key=os.path.getmtime)[:-_LOGS_KEPT]:
            old.unlink()
        log = os.open(folder / f"warm-{job}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.write(log, f"Warming share {share} of {source!a} as uid {os.getuid()}.\n".encode())
    if not source.startswith("/"):
        sys.exit("The comment must be ssdcache: followed by an absolute path.")
    main(["warm", "--shard", share, "--deadline", deadline, "--", source])


def _run(action: str, *arguments: str) -> None:
    if action == "warm":
        _warm(*arguments[1:])  # the node's name is there for the epilog to find this process by
    elif action == "clear":
        from ssdcache._cli import main

        main(["evict", "--all"])
    else:
        from ssdcache._slurm.hooks import Job

        try:
            {"prolog": Job.prolog, "epilog": Job.epilog}[action](Job(os.environ))
        except Exception as error:  # Any other exit code drains the node.
            print(f"ssdcache {action}: {error!r}", file=sys.stderr)


if __name__ == "__main__":
    _run(*sys.argv[1:])
