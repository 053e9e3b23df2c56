"""What the processes of one command share: a plan, and on each node a folder in memory.

The folder holds a small file for each fact, so that no process needs a lock or another's help:

    member-PID   a process that the node's last line must wait for
    cache-PID    a pickled cache, for that process's descendants
    counts-*     a cache's counters
    peers-*      in a job of several nodes: why a cache was not shared with all, or ""
    why-*        a reason why something was not cached or not fetched ahead
    said-*       a line that has been printed
    immutable    shows that nothing was checked
    python       shows that some Python took part
    elsewhere    a folder outside the roots from which a loader read
    no-hook      what the C extension would add
    cluster      in a job of several nodes: which, for the filler
    written      see `roots.Written`
    board-*      see `board.Board`; beside each is its filler's socket, filler-*
    unserved     files under a root that were read from the source, with the reason
    watchers     locks, by which a writer knows that mappings have gone back to the source

Each member holds a shared lock on the folder, so any process can tell that a job was killed.
"""

import contextlib
import fcntl
import json
import os
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ssdcache._base.cluster import PLAN_VARIABLE, node_name
from ssdcache._enable.shared import digest

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_JOINED_WITHIN = 60.0  # seconds from the making of a folder to its first member


class JobPlan(NamedTuple):
    roots: list[str]
    placement: str
    name: str  #: the same for all ranks of a job
    began: int  #: in nanoseconds
    node: str = ""  #: where an ancestor has become a member
    place: list[Any] | None = None  #: the `Place` of a cache that was given to `enable` there

    @classmethod
    def new(cls, roots: Iterable[Any], placement: str | None) -> "JobPlan":
        if placement not in (None, "native", "nearby"):
            raise ValueError(f"placement is {placement!r}; use 'nearby', or leave it out.")
        folders = list(map(_root, roots))
        if not folders:
            raise ValueError("Name at least one folder whose files are to be cached.")
        return cls(folders, placement or "native", _job_name(folders), time.time_ns())

    @classmethod
    def parse(cls, text: str) -> "JobPlan":
        return cls(*json.loads(text))

    def text(self) -> str:
        return json.dumps(self)

    def widened(self, other: "JobPlan") -> "JobPlan":
        placement = "nearby" if "nearby" in (self.placement, other.placement) else "native"
        roots = [*dict.fromkeys(self.roots + other.roots)]
        return self._replace(roots=roots, placement=placement, place=other.place or self.place)

    def environment(self) -> dict[str, str]:
        """Return the variables that make a new Python take part."""
        rest = os.environ.get("PYTHONPATH")
        path = [_BOOT, *(entry for entry in rest.split(":") if entry != _BOOT)] if rest else [_BOOT]
        return {PLAN_VARIABLE: self.text(), "PYTHONPATH": ":".join(path)}


def _root(given: Any) -> str:
    name = os.fsdecode(given)
    if "://" in name:
        raise ValueError("A root is a mounted folder. Read a URL with ssdcache.Dataset or Cache.")
    folder = os.path.abspath(os.path.expanduser(name))
    if not name or not os.path.isdir(folder):
        raise ValueError(f"The root {name!r} is not a folder. Name the folder that holds the data.")
    if os.path.realpath(folder) == "/":
        raise ValueError("The root cannot be /. Name the folder that holds the data.")
    return folder


def _job_name(roots: list[str]) -> str:
    from ssdcache._base.launcher import job_name, ranks

    with contextlib.suppress(ValueError):
        if ranks().local_size > 1:  # each rank has come here by itself
            step = os.environ.get("SLURM_STEP_ID"), os.environ.get("MASTER_PORT")
            return digest(repr((job_name(), step, roots)))
    return os.urandom(8).hex()


class Job:
    """The node's folder. Without one, reads are still right, but go to the source."""

    def __init__(self, plan: JobPlan) -> None:
        self._plan, self._node = plan, node_name()
        self._home = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
        self._prefix = f"ssdcache-job-{os.geteuid()}-"
        self.folder = f"{self._home}/{self._prefix}{digest(self._node + plan.name)}"
        self.is_usable = False
        self.lock: int | None = None  #: a member's descriptor of the folder

    def enter(self, *, as_python: bool = True) -> JobPlan:
        """Return the plan for descendants. Those on this node need not be waited for."""
        plan = self._plan
        is_member = plan.node != self._node
        with contextlib.suppress(OSError):
            os.mkdir(self.folder, 0o700)
            is_member = True
            self._sweep()
        if not self.check_folder():
            _print(f"This process runs uncached, since it cannot make the folder {self.folder}.")
        elif is_member:
            with contextlib.suppress(OSError):
                self.lock = os.open(self.folder, os.O_RDONLY)
                fcntl.flock(self.lock, fcntl.LOCK_SH)
            self.put(f"member-{os.getpid()}", b"")
        if as_python:
            self.put("python", b"yes")
        is_from_elsewhere = plan.node not in ("", self._node)
        return plan._replace(node=self._node, place=None if is_from_elsewhere else plan.place)

    def check_folder(self) -> bool:
        with contextlib.suppress(OSError):
            status = os.lstat(self.folder)
            self.is_usable = (status.st_uid, status.st_mode & 0o170077) == (os.geteuid(), 0o040000)
        return self.is_usable

    def leave(self, pid: int) -> None:
        """Print the node's line and clear up, if `pid` is the last member to end."""
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/member-{pid}")
            if not _has_members(self.folder):
                from ssdcache._enable.summary import summary

                line = summary(self.all, self._plan.roots, time.time_ns() - self._plan.began)
                os.rename(self.folder, ended := f"{self.folder}-{pid}")  # only one can
                _print(f"{self._node}: {line}")
                _remove(ended)
        if self.lock is not None and pid == os.getpid():
            with contextlib.suppress(OSError):
                os.close(self.lock)
            self.lock = None

    def remove_if_dead(self) -> bool:
        return _remove_if_dead(self.folder)

    def put(self, name: str, data: bytes) -> None:
        if self.is_usable:
            with contextlib.suppress(OSError):
                with open(new := f"{self.folder}/new-{os.urandom(8).hex()}", "wb") as file:
                    file.write(data)
                os.rename(new, f"{self.folder}/{name}")

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError), open(f"{self.folder}/{name}", "rb") as file:
            return file.read() if self.is_usable else None
        return None

    def explain(self, reason: str, topic: str | None = None) -> None:
        """Add a sentence to the node's last line. It replaces any other on the same topic."""
        self.put(f"why-{digest(topic or reason)}", os.fsencode(reason))

    def say_once(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.mknod(f"{self.folder}/said-{digest(line)}")
            _print(line)

    def all(self, kind: str) -> list[bytes]:
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(self.folder) if name.startswith(kind)]
            return sorted(filter(None, map(self.get, names)))
        return []

    def _sweep(self) -> None:
        """Remove the folders of jobs that were killed outright."""
        for entry in os.scandir(self._home):
            if entry.name.startswith(self._prefix) and entry.path != self.folder:
                _remove_if_dead(entry.path)


def _remove_if_dead(folder: str) -> bool:
    with contextlib.suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_new = os.fstat(lock).st_mtime > time.time() - _JOINED_WITHIN
            was_joined = any(name.startswith("member-") for name in os.listdir(folder))
            if (was_joined or not is_new) and not _has_members(folder):
                _remove(folder)
                return True
        finally:
            os.close(lock)
    return False


def is_running(pid: int | str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


def _has_members(folder: str) -> bool:
    names = (name.partition("-") for name in os.listdir(folder))
    return any(is_running(pid) for kind, _, pid in names if kind == "member")


def _remove(folder: str) -> None:
    for name in os.listdir(folder):
        os.unlink(f"{folder}/{name}")
    os.rmdir(folder)


def _print(line: str) -> None:
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be gone
        sys.stderr.write(f"ssdcache: {line}\n")
        sys.stderr.flush()
