"""Sharing `max_in_flight` among the processes of a job on one node, and the cores among all.

The file `throttle` starts with a byte that counts the leases, padded to the 32 bytes of each lease.
"""

import os
import struct
import time
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ssdcache._base import libc, limits
from ssdcache._base.launcher import job_name, ranks_or_alone
from ssdcache._store import layout
from ssdcache._store.descriptors import Held
from ssdcache._store.store import Store


class _Lease(NamedTuple):
    """One that is not renewed lapses, so a killed or stopped process keeps nothing for long."""

    job: int  #: the hash of its name
    holder: int
    held: int  #: requests that it may have open
    wanted: int
    renewed: float  #: in seconds since 1970
    core: int  #: on which its threads run


_LEASE = struct.Struct("<QQHHdI")
_LAPSE = 2.0
_MOST_LEASES = 255


class Throttle:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.ceiling = max(1, min(store.settings.max_in_flight, limits.tasks()))
        self._job, self._holder = xxh3_64_intdigest(job_name().encode()), layout.new_id()
        self._file = Held()
        self._cores = sorted(os.sched_getaffinity(0))
        self.core = self._cores[os.getpid() % len(self._cores)]  #: for this process's threads

    def renew(self, wanted: int, open_now: int) -> int:
        """Return how many requests this process may have open until it next asks."""
        with self._store.locks.exclusive("throttle", self._store.settings):
            try:
                return self._renew(wanted, open_now)
            except OSError:
                return min(wanted, max(1, self.ceiling // (2 * ranks_or_alone().local_size)))

    def _renew(self, wanted: int, open_now: int) -> int:
        if libc.linked_size(self._file.descriptor) < 0:
            path = self._store.folder.at(layout.THROTTLE)
            self._file = Held(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        descriptor = self._file.descriptor
        now = time.time()
        data = libc.pread(descriptor, _LEASE.size * (_MOST_LEASES + 1), 0)
        stored = data[_LEASE.size :][: data[0] * _LEASE.size if data else 0]
        records = _LEASE.iter_unpack(stored[: len(stored) - len(stored) % _LEASE.size])
        leases = [
            lease
            for lease in map(_Lease._make, records)
            if abs(now - lease.renewed) < _LAPSE and lease.holder != self._holder
        ][: _MOST_LEASES - 1]
        peers = [lease for lease in leases if lease.job == self._job]
        share = _fair_share(self.ceiling, [peer.wanted for peer in peers])
        granted = max(0, min(wanted, share, self.ceiling - sum(peer.held for peer in peers)))
        taken = [lease.core for lease in leases]
        if self.core in taken:
            self.core = min((self.core, *self._cores), key=taken.count)
        if wanted or open_now:
            held = max(granted, open_now)
            leases.append(_Lease(self._job, self._holder, held, wanted, now, self.core))
        count = bytes([len(leases)]).ljust(_LEASE.size, b"\0")
        libc.pwrite(descriptor, count + b"".join(_LEASE.pack(*one) for one in leases), 0)
        return granted


def _fair_share(limit: int, wishes: list[int]) -> int:
    """Return an equal part of what is left after those of the others who want less than that."""
    takers = len(wishes) + 1
    for wish in sorted(wishes):
        if wish * takers < limit:
            limit, takers = limit - wish, takers - 1
    return max(1, limit // takers)
