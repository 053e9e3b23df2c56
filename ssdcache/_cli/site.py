"""`ssdcache site`: what admins run on a node. Root never opens a user's cache itself."""

import json
import os
import re
import stat
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from ssdcache._base import parse, units
from ssdcache._base.site import LINK
from ssdcache._cli import output

_PATIENCE = 600
_USERS_AT_ONCE = 4

_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_site_dir = click.option(
    "--site-dir", metavar="DIR", help="Holds the users' caches. [default: SSDCACHE_SITE_DIR]"
)


@click.group()
def site() -> None:
    """For admins: check a node's Slurm hooks, and see or free every user's cache."""


@site.command()
@click.option("--hooks", metavar="DIR", help="Where ssdcache.conf is. [default: ask Slurm]")
@_as_json
def check(hooks: str | None, as_json: bool) -> None:
    """Check the hooks, their settings and slurm.conf on this node.

    Exit codes: 0 it will work, perhaps with warnings, 1 it will not.
    """
    from ssdcache._site import install

    _require_root()
    config = install.slurm_config()
    folder = Path(hooks).absolute() if hooks else install.find_hooks(config)
    findings = list(install.check(folder, config))
    works = all(one.level != "error" for one in findings)
    facts = {"ok": works, "findings": [one._asdict() for one in findings]}
    output.emit(as_json, facts, (f"{one.level:7}  {one.text}" for one in findings))
    sys.exit(0 if works else output.FAILED)


@site.command()
@_site_dir
@_as_json
def status(site_dir: str | None, as_json: bool) -> None:
    """Show every user's bytes and live jobs.

    Exit codes: 0 done, 1 some user's cache could not be read.
    """

    def summary(answer: dict[str, Any]) -> dict[str, int]:
        return {"bytes": int(answer["bytes"]), "live_jobs": len(answer["jobs"])}

    _for_every_user(site_dir, ["status"], ("bytes", "live_jobs"), summary, as_json)


@site.command()
@click.option("--older-than", metavar="TIME", required=True, help="Such as 7d.")
@_site_dir
@_as_json
def evict(older_than: str, site_dir: str | None, as_json: bool) -> None:
    """Delete every user's data that has gone unused for so long. What a live job uses is spared.

    Exit codes: 0 done, 1 some user's cache could not be reached, 2 bad arguments.
    """
    columns = ("bytes_freed", "bytes_spared", "files")
    command = ["evict", "--older-than", f"{parse.seconds(older_than, '--older-than'):f}"]
    _for_every_user(
        site_dir, command, columns, lambda answer: {k: int(answer[k]) for k in columns}, as_json
    )


def _require_root() -> None:
    if os.geteuid():
        raise PermissionError("This command takes on other users' ids, so run it as root.")


def _find_site(given: str | None) -> Path:
    from ssdcache._site import install

    if given or LINK.exists():
        return Path(given or LINK).resolve(strict=True)
    try:  # no job has run since the node booted
        settings = install.read_settings(install.find_hooks(install.slurm_config()))
        return Path(settings["SSDCACHE_SITE_DIR"])
    except (FileNotFoundError, KeyError):
        raise ValueError("No hooks are installed here, so name a folder with --site-dir.") from None


def _caches(folder: Path) -> list[tuple[int, Path]]:
    """Return each user's uid and cache directory, in a site's folder or in shared scratch."""
    found = set()
    for path in folder.iterdir():
        match = re.fullmatch(r"(ssdcache-v[0-9]+-)?([0-9]+)", path.name)
        if match and stat.S_ISDIR((status := path.lstat()).st_mode):
            if match[1]:
                found.add((status.st_uid, folder))
            elif int(match[2]) == status.st_uid:
                found.add((status.st_uid, path))
    return sorted(found)


def _for_every_user(
    site_dir: str | None,
    command: list[str],
    columns: tuple[str, ...],
    summary: Callable[[dict[str, Any]], dict[str, int]],
    as_json: bool,
) -> None:
    """Run one of our commands as each user, and print a table of the answers."""
    from ssdcache._site import users

    _require_root()
    folder = _find_site(site_dir)
    program = [sys.executable, "-I", "-m", "ssdcache", *command, "--json"]

    def ask(cache: tuple[int, Path]) -> dict[str, Any]:
        uid, directory = cache
        row = {"user": users.name_of(uid), "uid": uid}
        try:
            answer = users.ask_as(uid, program, {"SSDCACHE_DIR": str(directory)}, _PATIENCE)
            return row | summary(json.loads(answer))
        except (OSError, ValueError, TypeError, KeyError) as error:
            return row | {"error": str(error)}

    with ThreadPoolExecutor(_USERS_AT_ONCE) as pool:
        rows = sorted(pool.map(ask, _caches(folder)), key=lambda row: -row.get(columns[0], 0))
    answered = [row for row in rows if "error" not in row]
    total = {name: sum(row[name] for row in answered) for name in columns}
    table = [["user", *(name.replace("_", " ") for name in columns)]]
    for row in (*answered, {"user": "total", **total}):
        cells = (units.size(row[k]) if k.startswith("bytes") else f"{row[k]:,}" for k in columns)
        table.append([row["user"], *cells])
    output.emit(as_json, {"site_dir": str(folder), **total, "users": rows}, output.table(table))
    for row in rows:
        if "error" in row:
            click.echo(output.printable(f"ssdcache: {row['user']}: {row['error']}"), err=True)
    sys.exit(output.FAILED if len(answered) < len(rows) else 0)
