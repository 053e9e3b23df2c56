"""Finding the mount that serves a path, without touching a mount that may hang."""

import os
from pathlib import PurePath

import psutil

_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs", "tmpfs", "xfs", "zfs"}
_MOST_LINKS = 40  # as in Linux


def remote_mount(folder: str) -> str:
    """Return the first mount on the way to a folder that is not a local disk, else the folder.

    Links are followed as long as they lie on local disks.
    """
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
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
