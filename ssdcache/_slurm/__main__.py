"""`prolog` and `epilog` for root; `warm` and `clear` for the processes that they start."""

import os
import sys


def _run(action: str, *arguments: str) -> None:
    if action == "warm":
        from ssdcache._slurm import warmup

        warmup.run(*arguments[1:])  # the node's name is there for the epilog to find us by
    elif action == "clear":
        from ssdcache._cli import main

        main(["evict", "--all"])
    else:
        from ssdcache._slurm.hooks import SlurmJob

        try:
            {"prolog": SlurmJob.prolog, "epilog": SlurmJob.epilog}[action](SlurmJob(os.environ))
        except Exception as error:  # The hook sends whatever we print to syslog.
            print(f"{type(error).__name__}: {error}", file=sys.stderr)


if __name__ == "__main__":
    _run(*sys.argv[1:])
