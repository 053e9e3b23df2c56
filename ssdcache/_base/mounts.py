"""Which mount serves a path, from the kernel's own table: no round trip, and nothing that hangs."""

import functools
import os
import re
import time
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

_SHORTEST_USEFUL_CACHE = 5  # seconds; up to this acregmax, Linux gives up on READDIRPLUS
_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs", "tmpfs", "xfs", "zfs"}
_SHARED_POSIX = {
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "gfs2", "ocfs2"),
    *("fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs"),
}
_MOST_LINKS = 40  # as in Linux


class Mount(NamedTuple):
    kind: str
    device: str  #: as in "server:/export"
    options: Mapping[str, str]

    @property
    def is_nfs(self) -> bool:
        return self.kind in ("nfs", "nfs4")

    @property
    def keeps_folder_times(self) -> bool:
        """Whether a folder's mtime is known to move with its entries.

        On an object store's mount it does not, and such a mount may call itself plain "fuse".
        """
        return self.kind in _LOCAL or self.kind in _SHARED_POSIX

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


class MountPoint(NamedTuple):
    kind: str
    source: str  #: as in "server:/export"
    root: str  #: the folder of its file system at which it begins
    device: int

    @property
    def is_local(self) -> bool:
        is_on_a_disk = self.source.startswith("/dev/") and self.source != "/dev/fuse"
        return self.kind in _LOCAL or (is_on_a_disk and self.kind not in _SHARED_POSIX)


class MountTable(NamedTuple):
    mounts: dict[int, Mount]  #: by st_dev
    has_nfs: bool
    points: dict[bytes, MountPoint]  #: by path; a later mount covers an earlier one


def mount_of(status: os.stat_result) -> Mount:
    known, device = table().mounts, status.st_dev
    if device not in known:  # just mounted, or never in the table, as with a btrfs subvolume
        known[device] = _read_table().mounts.get(device, _UNKNOWN)
    return known[device]


def table() -> MountTable:
    return _table_during(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _table_during(second: int) -> MountTable:
    """Read the table anew each second, since an automounter gives old numbers to new mounts."""
    return _read_table()


def _read_table() -> MountTable:
    mounts: dict[int, Mount] = {}
    points: dict[bytes, MountPoint] = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for line in lines:
            mine, _, shared = line.rstrip("\n").partition(" - ")
            _, _, numbers, root, escaped, own, *_ = mine.split(" ")
            kind, device, more = shared.split(" ", 2)
            number = os.makedev(*map(int, numbers.split(":")))
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
            points[os.fsencode(point)] = MountPoint(kind, device, root, number)
            options = dict(one.partition("=")[::2] for one in f"{own},{more}".split(","))
            # Of several mounts of one device, a file may be on any.
            mounts[number] = Mount(
                kind, device, {**mounts.get(number, _UNKNOWN).options, **options}
            )
    return MountTable(mounts, any(mount.is_nfs for mount in mounts.values()), points)


def _kinds() -> dict[str, str]:
    return {os.fsdecode(point): mount.kind for point, mount in _read_table().points.items()}


def file_system(path: str) -> str:
    """Return the type of the file system that holds, or would hold, a path."""
    kinds, real = _kinds(), PurePath(os.path.realpath(path))
    return next((kinds[str(one)] for one in (real, *real.parents) if str(one) in kinds), "unknown")


def remote_mount(folder: str) -> str:
    """Return the first mount on the way to a folder that is not a local disk, else the folder.

    Links are followed as long as they lie on local disks.
    """
    kinds = _kinds()
    for _ in range(_MOST_LINKS):
        path = PurePath(os.path.normpath(folder))
        steps = [str(step) for step in (*reversed(path.parents), path)]
        mounts = [step for step in steps if step in kinds]
        if mounts and kinds[mounts[-1]] not in _LOCAL:
            return mounts[-1]
        if (link := next(filter(os.path.islink, steps), None)) is None:
            break
        folder = os.path.join(os.path.dirname(link), os.readlink(link), path.relative_to(link))
    return folder
