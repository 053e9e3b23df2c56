"""What the processes of one command share: a plan, and on each node a folder in memory.

The folder holds a small file for each fact, so that no process needs a lock or another's help:

    member-PID   a process that the node's last line must wait for
    cache-PID    a pickled cache, for that process's descendants
    counts-*     a cache's counters
    why-*        a reason why something was not cached or not fetched ahead
    said-*       a line that has been printed
    python       shows that some Python took part
    elsewhere    a folder outside the roots from which a loader read
    written      see `roots.Written`
"""

import contextlib
import json
import os
import sys
import time
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

VARIABLE = "SSDCACHE_JOB"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_MOST_REASONS = 4


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def digest(text: str) -> str:
    data = os.fsencode(text)
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


class Plan(NamedTuple):
    roots: list[str]
    placement: str
    name: str  #: the same for all ranks of a job
    began: int  #: in nanoseconds
    node: str = ""  #: where an ancestor has become a member

    @classmethod
    def new(cls, roots: Iterable[Any], placement: str | None) -> "Plan":
        if placement not in (None, "native", "nearby"):
            raise ValueError(f"placement is {placement!r}; use 'nearby', or leave it out.")
        folders = list(map(_root, roots))
        if not folders:
            raise ValueError("Name at least one folder whose files are to be cached.")
        return cls(folders, placement or "native", _job_name(folders), time.time_ns())

    @classmethod
    def parse(cls, text: str) -> "Plan":
        return cls(*json.loads(text))

    def text(self) -> str:
        return json.dumps(self)

    def widened(self, other: "Plan") -> "Plan":
        placement = "nearby" if "nearby" in (self.placement, other.placement) else "native"
        return self._replace(roots=[*dict.fromkeys(self.roots + other.roots)], placement=placement)

    def environment(self) -> dict[str, str]:
        """Return the variables that make a new Python take part."""
        rest = os.environ.get("PYTHONPATH")
        path = [_BOOT, *(entry for entry in rest.split(":") if entry != _BOOT)] if rest else [_BOOT]
        return {VARIABLE: self.text(), "PYTHONPATH": ":".join(path)}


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

    def __init__(self, plan: Plan) -> None:
        self._plan, self._node = plan, node_name()
        self._home = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
        self._prefix = f"ssdcache-job-{os.geteuid()}-"
        self.folder = f"{self._home}/{self._prefix}{digest(self._node + plan.name)}"
        self.is_usable = False

    def enter(self, *, as_python: bool = True) -> Plan:
        """Return the plan for descendants. Those on this node need not be waited for."""
        is_member = self._plan.node != self._node
        with contextlib.suppress(OSError):
            os.mkdir(self.folder, 0o700)
            is_member = True
        with contextlib.suppress(OSError):
            status = os.lstat(self.folder)
            self.is_usable = (status.st_uid, status.st_mode & 0o170077) == (os.geteuid(), 0o040000)
        if not self.is_usable:
            _print(f"This process runs uncached, since it cannot make the folder {self.folder}.")
        if is_member:
            self.put(f"member-{os.getpid()}", b"")
        if as_python:
            self.put("python", b"")
        return self._plan._replace(node=self._node)

    def leave(self, pid: int) -> None:
        """Print the node's line and clear up, if `pid` is the last member to end."""
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/member-{pid}")
            if not _has_members(self.folder):
                line = self._summary()
                os.rename(self.folder, ended := f"{self.folder}-{pid}")  # only one can
                _print(line)
                _remove(ended)
                self._sweep()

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

    def _all(self, kind: str) -> list[bytes]:
        names = [name for name in os.listdir(self.folder) if name.startswith(kind)]
        return sorted(filter(None, map(self.get, names)))

    def _summary(self) -> str:
        counts = [json.loads(data) for data in self._all("counts-")]
        hits, misses, wait = (sum(one[column] for one in counts) for column in range(3))
        reasons = list(map(os.fsdecode, self._all("why-")))[:_MOST_REASONS]
        if files := int(hits + misses):
            line = (
                f"{files:,} file{'s' * (files != 1)} read through the cache, "
                f"{int(100 * hits / files)}% from the SSD, {wait:.1f} s waiting for the source."
            )
        elif self.get("python") is None:
            line = (
                "nothing was read through the cache: no Python on this node loaded ssdcache. "
                "It must be installed there, keep PYTHONPATH, and run without -E, -I or -S."
            )
        else:
            roots = " or ".join(self._plan.roots)
            line = (
                f"nothing was read through the cache: no file under {roots} was opened in a way "
                "that it can serve."
            )
            reasons += map(os.fsdecode, self._all("elsewhere"))
        return " ".join([f"{self._node}: {line}", *reasons])

    def _sweep(self) -> None:
        """Remove the folders of jobs that were killed outright."""
        for entry in os.scandir(self._home):
            with contextlib.suppress(OSError):
                if entry.name.startswith(self._prefix) and entry.is_dir(follow_symlinks=False):
                    is_old = entry.stat().st_mtime < time.time() - 7 * 86400
                    if is_old and not _has_members(entry.path):
                        _remove(entry.path)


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
