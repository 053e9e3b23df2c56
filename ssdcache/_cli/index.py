"""`ssdcache index`: the one command that writes beside the data."""

import contextlib
import os
import secrets
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import click
import fsspec

from ssdcache._base.location import is_url, location_of, parent, show, url_of
from ssdcache._cache import Cache, runtime_of
from ssdcache._cli import output
from ssdcache._samples.shards import expanded, shard_locations
from ssdcache._source.archives import indexes
from ssdcache._source.archives.members import ArchiveError, MemberKind, Members
from ssdcache._source.archives.paths import index_beside, index_in, is_zip_name, place_of
from ssdcache._source.archives.table import Indexes
from ssdcache._source.source import retrying

_THREADS = 64
_ERRORS_SHOWN = 20


def run(sources: Sequence[str], folder: str | None, force: bool, as_json: bool) -> None:
    with Cache() as cache:
        runtime = runtime_of(cache)
        named = runtime.resolver.resolve(shard_locations(runtime.reader, expanded(sources)))
        tars = [location for location in dict.fromkeys(named) if not is_zip_name(location)]
        asker = runtime.archives
        threads = min(_THREADS, runtime.run.settings.max_in_flight)
        counts, errors = Counter(zips=len(set(named)) - len(tars)), []

        def index(tar: bytes) -> Members:
            target = index_in(location_of(folder), tar) if folder else index_beside(tar)
            _check_writable(target, is_chosen=bool(folder))
            stat = asker.version(tar)
            # Only our own index is taken over, since wds2idx leaves members out.
            old = Indexes([] if force else [target])
            members = asker.members(tar, stat, old, max(1, threads // len(tars)), lambda _: None)
            _write(target, indexes.encode(members, indexes.Origin(*stat, place_of(tar))))
            return members

        def attempt(tar: bytes) -> Members | OSError:
            try:
                return retrying(tar, lambda: index(tar), lambda *_: True)
            except OSError as error:
                return error

        pool = ThreadPoolExecutor(threads)
        try:
            for found in pool.map(attempt, tars):
                if isinstance(found, OSError):
                    errors.append(str(found))
                else:
                    files = int((found.rows["kind"] != MemberKind.FOLDER).sum())
                    counts.update(archives=1, members=files)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    lines = [f"Indexed {counts['members']:,} members of {counts['archives']:,} archives."]
    if counts["zips"]:
        lines.append(f"Left out {counts['zips']:,} zips, which have a directory of their own.")
    if folder and counts["archives"]:
        lines.append(f"Give jobs SSDCACHE_INDEX_DIR={show(location_of(folder))} to use them.")
    facts = {name: counts[name] for name in ("archives", "members", "zips")}
    if as_json or counts["archives"] or not errors:
        output.emit(
            as_json, {**facts, "failed": len(errors), "errors": errors[:_ERRORS_SHOWN]}, lines
        )
    for error in errors[:_ERRORS_SHOWN]:
        click.echo(f"ssdcache: {output.printable(error)}", err=True)
    sys.exit(output.FAILED if errors else 0)


def _check_writable(target: bytes, is_chosen: bool) -> None:
    """Fail before the scan, which may be long."""
    if is_chosen and not is_url(target):
        with contextlib.suppress(OSError):
            os.makedirs(parent(target), exist_ok=True)
    is_refused = not is_url(target) and not os.access(parent(target), os.W_OK)
    if target.startswith(b"http") or (is_refused and (is_chosen or os.path.isdir(parent(target)))):
        raise _unwritable(target, "it is read-only or cannot be made")


def _unwritable(target: bytes, cause: object) -> OSError:
    text = f"The index cannot be saved in {show(parent(target))}: {cause}"
    return ArchiveError(f"{text}. Choose a folder with --output")


def _write(target: bytes, data: bytes) -> None:
    """Jobs may be reading the old index, and must see either that or all of the new one."""
    draft = parent(target) + b".%s.new" % secrets.token_hex(8).encode()
    try:
        if is_url(target):
            with fsspec.open(url_of(target), "wb") as file:
                file.write(data)
            return
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.rename(draft, target)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)
    except OSError as error:
        raise _unwritable(target, error.strerror or error) from None
