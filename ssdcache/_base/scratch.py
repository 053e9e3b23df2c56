"""Finding the node's own disk."""

import functools
import logging
import os
import string
from collections.abc import Iterator

from ssdcache._base import site
from ssdcache._base.mounts import file_system

log = logging.getLogger("ssdcache")

_SITES = (
    "$SLURM_TMPDIR",
    "$LOCAL_SCRATCH",
    "$L_SCRATCH",
    "$L_SCRATCH_JOB",
    "/lscratch/$SLURM_JOB_ID",
    "/scratch/$USER/job_$SLURM_JOB_ID",
    "/mnt/bb/$USER",
    "/local/scratch",
    "/raid",
    "/opt/dlami/nvme",
    "/mnt/local",
    "$TMPDIR",
    "/tmp",
    "/var/tmp",
)
_RAM = {"tmpfs", "ramfs"}
_NETWORK = {
    *("9p", "afs", "beegfs", "ceph", "cifs", "dvs", "fuse", "glusterfs", "gpfs", "lustre"),
    *("nfs", "nfs4", "panfs", "pvfs2", "smb3", "smbfs", "virtiofs", "wekafs"),
}


def is_network(kind: str) -> bool:
    return kind.partition(".")[0] in _NETWORK and "overlay" not in kind


def is_ram(kind: str) -> bool:
    return kind in _RAM


def _candidates() -> Iterator[str]:
    for usual in _SITES:
        try:
            path = string.Template(usual).substitute(os.environ)
        except KeyError:
            continue
        if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK):
            yield path


def default_directory() -> str:
    """Return the site's folder, else the first usual place on a disk, else one in memory."""
    if folder := site.user_folder():
        return folder
    in_memory = []
    for path in _candidates():
        kind = file_system(path)
        if is_ram(kind):
            in_memory.append(path)
        elif not is_network(kind):
            return path
    if in_memory:
        return in_memory[0]
    raise OSError(
        "ssdcache found no writable folder on this node's own disk. Set SSDCACHE_DIR to one."
    )


@functools.cache  # so that each directory is announced once
def announce(directory: str) -> None:
    kind = file_system(directory)
    log.info("Caching in %s (%s).", directory, kind)
    if is_network(kind):
        problem = "on a network file system (%s), so it saves little time"
    elif is_ram(kind):
        problem = "on a RAM disk (%s), so cached data takes up memory"
    else:
        return
    log.warning(
        f"The cache directory %s is {problem}. Set SSDCACHE_DIR to a local SSD.", directory, kind
    )
