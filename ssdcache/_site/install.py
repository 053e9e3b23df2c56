"""Checking a node's installation, since the hooks themselves never fail."""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ssdcache._base import scratch
from ssdcache._base.mounts import file_system
from ssdcache._site import users
from ssdcache._site.conf import SETTINGS, setting

USUAL_HOOKS = Path("/etc/slurm/ssdcache")
_HOOKS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PATIENCE = 30
_WAIT_THAT_SRUN_BEARS = 8
_HOOK_OVERHEAD = 6  # the seconds beyond SSDCACHE_SITE_WAIT after which a hook has surely ended
_IMPORT = "import ssdcache._slurm.warmup as module; print(module.__file__)"


class Finding(NamedTuple):
    level: str  #: "ok", "warning" or "error"
    text: str


def slurm_config() -> dict[str, str]:
    """Return what the running Slurm was configured with, or nothing if it cannot be asked."""
    try:
        shown = subprocess.run(
            ["scontrol", "show", "config"], capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    config: dict[str, str] = {}
    # Newer versions number a hook that may be given several times: Prolog[0].
    for name, value in re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= (.*)", os.fsdecode(shown.stdout)):
        config[name] = f"{config.get(name, '')} {value}".strip()
    return config


def find_hooks(config: Mapping[str, str]) -> Path:
    folders = (Path(prolog).parent for prolog in config.get("Prolog", "").split())
    return next((one for one in folders if (one / "ssdcache.conf").exists()), USUAL_HOOKS)


def read_settings(hooks: Path) -> dict[str, str]:
    """Return ssdcache.conf's variables as a hook sees them. It is run, so it must be root's."""
    conf = hooks / "ssdcache.conf"
    _require_roots(conf)
    if b"\r" in conf.read_bytes():
        raise OSError(f"{conf} has Windows line endings, which the shell keeps in every value.")
    command = ["/bin/sh", "-ac", '. "$0" >&2; env -0', str(conf)]
    done = subprocess.run(command, env={"PATH": _HOOKS_PATH}, capture_output=True)
    if done.returncode or done.stderr:
        raise OSError(f"{conf} is not a valid shell script: {os.fsdecode(done.stderr).strip()}")
    return dict(pair.split("=", 1) for pair in os.fsdecode(done.stdout).split("\0")[:-1])


def check(hooks: Path, config: Mapping[str, str]) -> Iterator[Finding]:
    try:
        settings = read_settings(hooks)
    except OSError as error:
        yield Finding("error", f"The settings cannot be read: {error}")
        return
    for part in (_scripts, _python, _site_folder, _values):
        try:
            yield from part(hooks, settings)
        except (OSError, ValueError) as error:
            yield Finding("error", str(error))
    yield from _slurm(hooks, settings, config)


def _require_roots(path: Path) -> None:
    """Raise unless only root can change a path, or put something else in its place."""
    real = path.resolve()
    for one in (real, *real.parents, *(parent.resolve() for parent in path.parents)):
        status = one.stat()
        is_sticky_parent = one != real and status.st_mode & stat.S_ISVTX
        if status.st_uid or (status.st_mode & 0o022 and not is_sticky_parent):
            raise PermissionError(
                f"Someone other than root can write to {one}. Run chown root and chmod go-w on it."
            )


def _scripts(hooks: Path, _: Mapping[str, str]) -> Iterator[Finding]:
    for script in (hooks / "prolog.sh", hooks / "epilog.sh"):
        _require_roots(script)
        if not os.access(script, os.X_OK):
            raise PermissionError(f"{script} is not executable, which drains the node.")
    yield Finding("ok", f"The hooks in {hooks} are root's.")
    if not shutil.which("logger", path=_HOOKS_PATH):
        yield Finding("warning", "There is no logger command, so the hooks cannot reach syslog.")


def _python(_: Path, settings: Mapping[str, str]) -> Iterator[Finding]:
    python = settings.get("SSDCACHE_PYTHON", "")
    try:
        module = users.ask_as(users.NOBODY, [python, "-I", "-c", _IMPORT], {}, _PATIENCE)
    except OSError as error:
        raise OSError(
            f"SSDCACHE_PYTHON is {python!r}, with which a user cannot import ssdcache: {error}"
        ) from None
    for path in (python, os.fsdecode(module).strip()):
        _require_roots(Path(path))
    yield Finding("ok", f"{python} is root's, and users can import ssdcache with it.")


def _site_folder(_: Path, settings: Mapping[str, str]) -> Iterator[Finding]:
    folder = Path(settings.get("SSDCACHE_SITE_DIR", ""))
    if not folder.is_absolute() or folder.is_symlink() or folder.is_file():
        raise ValueError(f"SSDCACHE_SITE_DIR is '{folder}'; give a real folder's absolute path.")
    existing = next(one for one in (folder, *folder.parents) if one.exists())
    # The prolog makes what is missing, which is safe even in a folder like /var/tmp.
    if existing == folder or not existing.stat().st_mode & stat.S_ISVTX:
        _require_roots(existing)
    for one in (existing, *existing.parents):
        if not one.stat().st_mode & stat.S_IXOTH:
            raise PermissionError(f"Users cannot enter {one}. Run chmod o+x on it.")
    kind = file_system(str(folder))
    if scratch.is_network(kind) or scratch.is_ram(kind):
        yield Finding("warning", f"{folder} is on {kind}. Choose a folder on the node's SSD.")
    else:
        yield Finding("ok", f"{folder} is on {kind}, and only root can write to it.")


def _values(_: Path, settings: Mapping[str, str]) -> Iterator[Finding]:
    for name in SETTINGS:
        setting(settings, name)
    yield Finding("ok", "The other settings are valid.")


def _slurm(
    hooks: Path, settings: Mapping[str, str], config: Mapping[str, str]
) -> Iterator[Finding]:
    if not config:
        yield Finding("warning", "scontrol gave no answer, so slurm.conf was not checked.")
        return
    for name in ("Prolog", "Epilog"):
        script, named = hooks / f"{name.lower()}.sh", config.get(name, "").replace("(null)", "")
        if script.resolve() in (Path(one).resolve() for one in named.split()):
            yield Finding("ok", f"Slurm runs {script}.")
        elif named:
            yield Finding("warning", f"{name} is {named}. Make sure that it runs {script}.")
        else:
            yield Finding("error", f"Slurm has no {name}. Add {name}={script} to slurm.conf.")
    wait = _leading_number(settings.get("SSDCACHE_SITE_WAIT") or SETTINGS["SSDCACHE_SITE_WAIT"][0])
    if wait > _WAIT_THAT_SRUN_BEARS and "alloc" not in config.get("PrologFlags", "").lower():
        yield Finding("error", f"srun may give up on a wait of {wait} s. Set PrologFlags=Alloc.")
    for name in ("PrologEpilogTimeout", "PrologTimeout", "EpilogTimeout"):
        if 0 < _leading_number(config.get(name, "")) < (needed := wait + _HOOK_OVERHEAD):
            yield Finding("error", f"{name} can drain the node. Raise it to {needed} or more.")
    if 0 < _leading_number(config.get("SLURM_VERSION", "")) < 22:
        yield Finding("warning", "A job's comment reaches the prolog only from Slurm 22.05 on.")


def _leading_number(text: str) -> int:
    match = re.match(r"[0-9]+", text)
    return int(match[0]) if match else 0
