"""How much of a job's limits ssdcache may take. Most of each is left to the job itself."""

import resource

from ssdcache._base import cgroup

UNLIMITED = 1 << 62
_SHARE = 4  # a quarter


def _share_of(kind: int) -> int:
    limit = resource.getrlimit(kind)[0]
    return UNLIMITED if limit == resource.RLIM_INFINITY else limit // _SHARE


def tasks() -> int:
    """Return how many threads all of a job's processes may start, under pids.max and ulimit -u."""
    return min(
        _share_of(resource.RLIMIT_NPROC), (cgroup.limit("pids", "pids.max") or UNLIMITED) // _SHARE
    )


def address_space() -> int:
    """Return the bytes that maps may take under ulimit -v. Threads' stacks may take as many."""
    return _share_of(resource.RLIMIT_AS)
