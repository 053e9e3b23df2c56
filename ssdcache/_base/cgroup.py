"""The limits of this process's cgroups, in version 1 or 2."""

import contextlib
import os
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def limit(controller: str, *names: str) -> int | None:
    """Return the tightest limit that files of these names set, here or in the groups above."""
    folders = []
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # A container may see only its own group, mounted as the root.
                own, top = Path(path.lstrip("/")), _CGROUP_ROOT / (controllers and controller)
                folders += [top / group for group in (own, *own.parents)]
    limits = []
    for file in (folder / name for folder in folders for name in names):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits, default=None)
