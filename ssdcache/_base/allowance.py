"""How much of a file system a cache may take without harming what else depends on it."""

from dataclasses import dataclass

from ssdcache._base import container, scratch
from ssdcache._base.mounts import file_system

_LEFT_FREE = 0.1
# The kubelet evicts pods once under 15% of the disk that holds the containers is free.
_LEFT_FREE_FOR_KUBELET = 0.2
# A RAM disk's files count against the memory limit of the job that wrote them.
_OF_MEMORY_BY_DEFAULT, _OF_MEMORY_AT_MOST = 0.25, 0.75


@dataclass(frozen=True)
class Allowance:
    wanted: int | float | None  #: the `max_size` setting
    left_free: float  #: the share of the disk that is never taken
    ceiling: int | None  #: bytes

    @classmethod
    def of(cls, directory: str, wanted: int | float | None) -> "Allowance":
        kind = file_system(directory)
        left_free = _LEFT_FREE if wanted is None else 0.0
        if scratch.is_ram(kind):
            share = _OF_MEMORY_BY_DEFAULT if wanted is None else _OF_MEMORY_AT_MOST
            memory = container.memory_limit()
            return cls(wanted, left_free, memory and int(memory * share))
        # Either sign suggests the kubelet's disk. Only the two together overrule a setting.
        signs = ("overlay" in kind, container.in_pod())
        if any(signs) if wanted is None else all(signs):
            left_free = _LEFT_FREE_FOR_KUBELET
        return cls(wanted, left_free, None)

    def cap(self, total: int, within_reach: int) -> int:
        """Return the cap, given the disk's size and the bytes that are free or the cache's own."""
        wanted = int(self.wanted * total) if isinstance(self.wanted, float) else self.wanted
        bounds = (within_reach - int(total * self.left_free), wanted, self.ceiling)
        return max(0, min(bound for bound in bounds if bound is not None))
