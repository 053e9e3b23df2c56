"""The prolog and the epilog, which run as root. What they print goes to syslog.

Root opens nothing but its own folders. Whatever the user names, or owns, is opened by a process
that runs as the user.
"""

import contextlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ssdcache._base.hostlist import expand
from ssdcache._base.prolog import note_path
from ssdcache._base.site import CAP_FILE, LINK
from ssdcache._site import users
from ssdcache._site.conf import setting
from ssdcache._slurm import comment

_ENTRY = ("-I", "-m", "ssdcache._slurm")


@contextlib.contextmanager
def _carrying_on(consequence: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        print(f"{consequence}: {error}", file=sys.stderr)


class SlurmJob:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.id = str(int(environment["SLURM_JOB_ID"]))
        self.uid = int(environment["SLURM_JOB_UID"])
        self.node = environment["SLURMD_NODENAME"]
        self._gid = int(environment["SLURM_JOB_GID"]) if environment.get("SLURM_JOB_GID") else None
        self._site = Path(environment["SSDCACHE_SITE_DIR"])
        self.cache_dir = self._site / str(self.uid)
        self._markers = self._site / ".jobs" / str(self.uid)  # a file for each job on this node

    def prolog(self) -> None:
        self._check_site()
        self.cache_dir.mkdir(0o700, exist_ok=True)
        gid = -1 if self._gid is None else self._gid
        os.chown(self.cache_dir, self.uid, gid, follow_symlinks=False)
        self._remove_note()  # job ids come round again
        with _carrying_on("Jobs will not know the site's cap"):
            self._publish_cap()
        with _carrying_on("Jobs will not find the site's folder"):
            self._publish_folder()
        with _carrying_on("The job is not on record"):
            self._markers.mkdir(0o700, parents=True, exist_ok=True)
            (self._markers / self.id).touch()
        request = comment.request(self._environment.get("SLURM_JOB_COMMENT", ""))
        if request is not None:
            deadline = f"{setting(self._environment, 'SSDCACHE_SITE_DEADLINE'):f}"
            if code := self._as_user("warm", self.node, self.id, self._share(), deadline, request):
                log = self.cache_dir / f"warm-{self.id}.log"
                print(f"The warm-up ended with code {code}; see {log}.", file=sys.stderr)

    def epilog(self) -> None:
        self._stop_warmer()
        self._check_site()
        self._remove_note()
        (self._markers / self.id).unlink(missing_ok=True)
        others = [
            one for one in self._markers.glob("*") if one.stat().st_mtime > psutil.boot_time()
        ]
        keep = setting(self._environment, "SSDCACHE_SITE_KEEP")
        if not keep and not others and self.cache_dir.is_dir() and (code := self._as_user("clear")):
            print(f"Clearing {self.cache_dir} ended with code {code}.", file=sys.stderr)

    def _share(self) -> str:
        named = self._environment.get("SLURM_JOB_NODELIST")
        nodes = expand(named or self._environment.get("SLURM_NODELIST", ""))
        return f"{nodes.index(self.node)}/{len(nodes)}" if self.node in nodes else "0/1"

    def _check_site(self) -> None:
        self._site.mkdir(0o755, parents=True, exist_ok=True)
        status = self._site.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid or status.st_mode & 0o022:
            raise PermissionError(f"{self._site} must be a folder that only root can write to.")

    def _publish_folder(self) -> None:
        if LINK.resolve() != (target := self._site.resolve()):
            draft = LINK.with_name(f".{LINK.name}-{self.id}")  # prologs run side by side
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            _put_in_place(draft, LINK)

    def _publish_cap(self) -> None:
        path = self._site / CAP_FILE
        if setting(self._environment, "SSDCACHE_MAX_SIZE") is None:
            path.unlink(missing_ok=True)
            return
        text = self._environment["SSDCACHE_MAX_SIZE"] + "\n"
        if not path.exists() or path.read_text() != text:
            draft = path.with_name(f".{CAP_FILE}-{self.id}")
            draft.write_text(text)
            draft.chmod(0o644)
            _put_in_place(draft, path)

    def _remove_note(self) -> None:
        # The user cannot swap their folder, which lies in root's, and unlink follows no last link.
        with contextlib.suppress(OSError):
            os.unlink(note_path(str(self.cache_dir), self.id))

    def _as_user(self, *arguments: str) -> int | None:
        """Start a process as the job's user. Return its exit code, if it ends within the wait."""
        if self.uid == 0:
            raise PermissionError("A job of root's gets no warm-up and no clean-up.")
        wait = setting(self._environment, "SSDCACHE_SITE_WAIT")
        env = {k: v for k, v in self._environment.items() if k.startswith("SSDCACHE_")}
        env |= {"SSDCACHE_DIR": str(self.cache_dir), "SLURM_JOB_ID": self.id}
        env["SLURM_RESTART_COUNT"] = self._environment.get("SLURM_JOB_RESTART_COUNT", "0")
        process = users.start_as(self.uid, [sys.executable, *_ENTRY, *arguments], env, self._gid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(wait)
        return process.returncode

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


def _put_in_place(draft: Path, path: Path) -> None:
    try:
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _arguments(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []
