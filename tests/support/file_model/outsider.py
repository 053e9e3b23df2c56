"""Another program, which ssdcache is not in. It answers each line of JSON with one."""

import fcntl
import json
import os
import random
import sys


def locks(path):
    """Return the locks that can be had."""
    free = []
    for take in (fcntl.flock, fcntl.lockf):
        for kind, how in (("shared", fcntl.LOCK_SH), ("exclusive", fcntl.LOCK_EX)):
            with open(path, "r+b") as file:
                try:
                    take(file, how | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                free.append(f"{kind} {take.__name__}")
    return free


def overwrite(path, at, size, modified):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(random.Random(modified).randbytes(size))
    os.utime(path, (modified, modified))


def replace(path, size, modified):
    open(new := f"{path}.new", "x").close()
    overwrite(new, 0, size, modified)
    os.replace(new, path)


if __name__ == "__main__":
    actions = {"locks": locks, "overwrite": overwrite, "replace": replace, "delete": os.unlink}
    for action, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(actions[action](*arguments)), flush=True)
