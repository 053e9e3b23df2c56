"""Doing things with a user's rights, on root's behalf."""

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence

NOBODY = 65534


def start_as(
    uid: int,
    command: Sequence[str],
    env: Mapping[str, str],
    gid: int | None = None,
    output: int = subprocess.DEVNULL,
) -> "subprocess.Popen[bytes]":
    """Start a command with a user's ids and groups, and with nothing of root's."""
    try:
        user = pwd.getpwuid(uid)
        own_gid, groups = user.pw_gid, os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:  # an account can be deleted before its cache is
        own_gid, groups = NOBODY, []
    return subprocess.Popen(
        command,
        user=uid,
        group=own_gid if gid is None else gid,
        extra_groups=groups,
        env=env,
        cwd="/",
        umask=0o077,
        stdin=subprocess.DEVNULL,
        stdout=output,  # never ours: a child that keeps Slurm's pipe open holds up the job
        stderr=output,
        start_new_session=True,  # away from root's terminal, and from the group that Slurm kills
    )


def ask_as(uid: int, command: Sequence[str], env: Mapping[str, str], patience: float) -> bytes:
    """Return what a command prints as a user. Raise OSError, with its last words, if it fails."""
    with start_as(uid, command, env, output=subprocess.PIPE) as process:
        try:
            out, errors = process.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            process.kill()
            raise TimeoutError(f"no answer in {patience:.0f} s") from None
    if process.returncode:
        last_words = os.fsdecode(errors).strip().rpartition("\n")[2]
        raise OSError(last_words or f"exit code {process.returncode}")
    return out


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
