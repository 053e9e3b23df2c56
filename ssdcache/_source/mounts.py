"""What kind of mount a file is on, from the kernel's own table, which costs no round trip."""

import functools
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

_SHORTEST_USEFUL_CACHE = 5  # seconds; up to this acregmax, Linux gives up on READDIRPLUS


class Mount(NamedTuple):
    kind: str
    device: str  #: as in "server:/export"
    options: Mapping[str, str]

    @property
    def is_nfs(self) -> bool:
        return self.kind in ("nfs", "nfs4")

    @property
    def lists_attributes(self) -> bool:
        """Whether a listing brings each entry's size and mtime, and `stat` then uses them."""
        options = self.options
        return (
            self.is_nfs
            and "nordirplus" not in options
            and options.get("lookupcache") != "none"
            and int(options.get("acregmin", 3)) > 0
            and int(options.get("acregmax", 60)) > _SHORTEST_USEFUL_CACHE
        )


_UNKNOWN = Mount("unknown", "", {})


class Table(NamedTuple):
    mounts: dict[int, Mount]  #: by st_dev
    has_nfs: bool


def mount_of(status: os.stat_result) -> Mount:
    known, device = table().mounts, status.st_dev
    if device not in known:  # just mounted, or never in the table, as with a btrfs subvolume
        known[device] = _read_table().mounts.get(device, _UNKNOWN)
    return known[device]


def table() -> Table:
    return _table_during(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _table_during(second: int) -> Table:
    """Read the table anew each second, since an automounter gives old numbers to new mounts."""
    return _read_table()


def _read_table() -> Table:
    mounts: dict[int, Mount] = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for line in lines:
            mine, _, shared = line.rstrip("\n").partition(" - ")
            fields, (kind, device, more) = mine.split(" "), shared.split(" ", 2)
            number = os.makedev(*map(int, fields[2].split(":")))
            options = dict(one.partition("=")[::2] for one in f"{fields[5]},{more}".split(","))
            # Of several mounts of one device, a file may be on any.
            mounts[number] = Mount(
                kind, device, {**mounts.get(number, _UNKNOWN).options, **options}
            )
    return Table(mounts, any(mount.is_nfs for mount in mounts.values()))
