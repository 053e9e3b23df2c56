"""What a container or a cgroup changes about a process."""

import contextlib
import os
from pathlib import Path

from ssdcache._base import cgroup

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
    return cgroup.limit("memory", "memory.max", "memory.limit_in_bytes")
