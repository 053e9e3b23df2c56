"""What a container or a cgroup changes about a process."""

import contextlib
import os
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def host_uid() -> int:
    """Return the uid that this user has outside a container that remaps them, as to root."""
    uid = os.geteuid()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/uid_map").read_text().splitlines():
            inside, outside, count = map(int, line.split())
            # A longer range is lent to one container, and the next one may get another.
            if inside == uid and count == 1:
                return outside
    return uid


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def memory_limit() -> int | None:
    """Return the tightest limit of this process's cgroup and of those above it, in bytes."""
    files = []
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            # A container may see only its own group, mounted as the root.
            for group in (own, *own.parents):
                if not controllers:
                    files.append(_CGROUP_ROOT / group / "memory.max")
                elif "memory" in controllers.split(","):
                    files.append(_CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes")
    limits = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits, default=None)
