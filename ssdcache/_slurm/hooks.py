"""The prolog and the epilog, which run as root.

Root touches nothing but its own folders. Whatever the user names, or owns, is opened by a process
that runs as the user.
"""

import contextlib
import os
import pwd
import stat
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from ssdcache._base import parse
from ssdcache._slurm.hostlist import expand

_OPT_IN = "ssdcache:"
_ENTRY = ("-I", "-m", "ssdcache._slurm")


class Job:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.id = str(int(environment["SLURM_JOB_ID"]))
        self.uid = int(environment["SLURM_JOB_UID"])
        self.node = environment["SLURMD_NODENAME"]
        self._site = Path(environment["SSDCACHE_SITE_DIR"])
        self.cache_dir = self._site / str(self.uid)
        self._markers = self._site / ".jobs" / str(self.uid)  # a file for each job on this node

    def prolog(self) -> None:
        self._check_site()
        self.cache_dir.mkdir(0o700, exist_ok=True)
        os.chown(self.cache_dir, self.uid, self._gid(), follow_symlinks=False)
        with contextlib.suppress(OSError):
            self._markers.mkdir(0o700, parents=True, exist_ok=True)
            (self._markers / self.id).touch()
        comment = self._environment.get("SLURM_JOB_COMMENT", "")
        if comment.startswith(_OPT_IN):
            nodes = expand(self._setting("SLURM_JOB_NODELIST", self._setting("SLURM_NODELIST", "")))
            share = f"{nodes.index(self.node)}/{len(nodes)}" if self.node in nodes else "0/1"
            deadline = self._setting("SSDCACHE_SITE_DEADLINE", "1h")
            source = comment.removeprefix(_OPT_IN)
            self._as_user("warm", self.node, self.id, share, deadline, source)

    def epilog(self) -> None:
        self._stop_warmer()
        self._check_site()
        (self._markers / self.id).unlink(missing_ok=True)
        others = [
            one for one in self._markers.glob("*") if one.stat().st_mtime > psutil.boot_time()
        ]
        keep = parse.switch(self._setting("SSDCACHE_SITE_KEEP", "yes"), "SSDCACHE_SITE_KEEP")
        if not keep and not others and self.cache_dir.is_dir():
            self._as_user("clear")

    def _setting(self, name: str, default: str) -> str:
        return self._environment.get(name) or default

    def _gid(self) -> int:
        return int(self._setting("SLURM_JOB_GID", "") or pwd.getpwuid(self.uid).pw_gid)

    def _check_site(self) -> None:
        self._site.mkdir(0o755, parents=True, exist_ok=True)
        status = self._site.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid or status.st_mode & 0o022:
            raise PermissionError(f"{self._site} must be a folder that only root can write to.")

    def _as_user(self, *arguments: str) -> None:
        """Start a process as the job's user, and give it a while before leaving it to itself."""
        if self.uid == 0:
            raise PermissionError("A job of root's gets no warm-up and no clean-up.")
        user = pwd.getpwuid(self.uid)
        settings = {k: v for k, v in self._environment.items() if k.startswith("SSDCACHE_")}
        process = subprocess.Popen(
            [sys.executable, *_ENTRY, *arguments],
            user=self.uid,
            group=self._gid(),
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            env={**settings, "SSDCACHE_DIR": str(self.cache_dir), "SLURM_JOB_ID": self.id},
            cwd="/",
            umask=0o077,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # a child that keeps Slurm's pipe open holds up the job
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Slurm kills the hook's process group when the hook ends
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(
                parse.count(self._setting("SSDCACHE_SITE_WAIT", "6"), "SSDCACHE_SITE_WAIT")
            )

    def _stop_warmer(self) -> None:
        wanted = [*_ENTRY, "warm", self.node, self.id]
        warmers = [
            process
            for process in psutil.process_iter(["uids"])
            if process.info["uids"] and process.info["uids"].real == self.uid != 0
            if _arguments(process)[1 : 1 + len(wanted)] == wanted
        ]
        for stop, patience in ((psutil.Process.terminate, 2), (psutil.Process.kill, 0)):
            for process in warmers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stop(process)
            _, warmers = psutil.wait_procs(warmers, patience)


def _arguments(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []
