"""`ssdcache warm`."""

import contextlib
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence

import click

from ssdcache._base import units
from ssdcache._base.launcher import node_share, spare_cores
from ssdcache._base.location import as_folder, location_of, parent
from ssdcache._base.settings import resolve_settings
from ssdcache._base.tuning import tune_for_fetching
from ssdcache._cache import Cache, runtime_of
from ssdcache._cli import output
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Kind
from ssdcache._prefetch.warm import warm
from ssdcache._prefetch.warmer import Warmer, WarmProgress
from ssdcache._read.reader import Reader
from ssdcache._samples.lister import Recipe, Share
from ssdcache._samples.shards import Shards, expanded
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules
from ssdcache._samples.walk import refuse_cache_inside
from ssdcache._source.archives.paths import is_archive_name

_LISTS = (b".txt", b".lst", b".csv", b".tsv")
_LOG_EVERY = 10.0


class _Watcher:
    """Shows progress, and knows why to stop."""

    def __init__(self, deadline: float | None) -> None:
        self.began = time.monotonic()
        self.stopped_by = 0  #: an exit code
        self._deadline, self._log_at = deadline, self.began + _LOG_EVERY
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(unit=" files", leave=False, smoothing=0.1, miniters=0)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: setattr(self, "stopped_by", 128 + number))

    def carry_on(self, progress: WarmProgress) -> bool:
        now, files = time.monotonic(), progress.counts["files"]
        if self._bar is not None:
            self._bar.total = files
            self._bar.set_description_str("" if progress.listed else "listing", refresh=False)
            self._bar.set_postfix_str(units.size(progress.counts["bytes"]), refresh=False)
            self._bar.update(progress.done - self._bar.n)
        elif now > self._log_at:
            self._log_at = now + min(60, max(_LOG_EVERY, (now - self.began) / 4))
            rate = progress.done / (now - self.began)
            left = f", {(files - progress.done) / rate:,.0f} s left" if rate else ""
            line = f"{progress.done:,} of {files:,} files, {rate:,.0f} files/s"
            with contextlib.suppress(OSError):  # a log on a full disk
                click.echo(line + (left if progress.listed else ", still listing"), err=True)
        if self._deadline is not None and now > self.began + self._deadline:
            self.stopped_by = self.stopped_by or output.DEADLINE
        return not self.stopped_by

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _share(text: str | None) -> Share:
    if text is None or text.lower() == "auto":
        return node_share() if text else (0, 1)
    match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--shard is {text!r}; use auto, or I/N with I from 0 to N-1.")
    return int(match[1]), int(match[2])


def is_list(source: bytes) -> bool:
    return source.lower().endswith(_LISTS)


def _recipes(
    sources: Sequence[str], file_list: str | None, rules: Rules, form: Format, webdataset: bool
) -> list[Recipe]:
    if webdataset:
        if file_list or rules.file_filters:
            raise ValueError("--webdataset goes with neither --file-list nor --filter.")
        return [Recipe(b"/", Rules(), shards=Shards(expanded(sources)))]
    roots = list(dict.fromkeys(map(location_of, sources)))
    if file_list:
        list_file = location_of(file_list)
        return [Recipe(root, rules, list_file, form) for root in roots or [parent(list_file)]]
    if not roots:
        raise ValueError("Name a SOURCE or a --file-list.")
    return [
        Recipe(parent(root), rules, root, form) if is_list(root) else Recipe(root, rules)
        for root in roots
    ]


def _is_file(reader: Reader, ref: Ref) -> bool:
    if ref.member or reader.entry(ref).is_stored:
        return not ref.member
    with contextlib.suppress(IsADirectoryError, FileNotFoundError, PermissionError):
        reader.fetch([reader.about(Kind.SIZE, ref.location)])
        return True
    return False


def run(
    sources: Sequence[str],
    file_list: str | None,
    name_column: str | None,
    filters: tuple[str, ...],
    webdataset: bool,
    shard: str | None,
    max_size: str | None,
    max_in_flight: int | None,
    bwlimit: int | None,
    deadline: float | None,
    processes: int | None,
    dry_run: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    form = Format(name_column, ignore_labels=True)
    recipes = _recipes(sources, file_list, Rules(filters or None), form, webdataset)
    share = _share(shard)
    for recipe in recipes:
        if recipe.list_file is None and not webdataset:
            refuse_cache_inside(as_folder(recipe.root), resolve_settings(cache_dir).directory)
    processes = 1 if bwlimit or dry_run else processes or max(1, min(spare_cores(), 8))
    watcher = _Watcher(deadline)
    tune_for_fetching()
    with Cache(cache_dir, max_size=max_size, max_in_flight=max_in_flight, mmap=False) as cache:

        def find(recipe: Recipe) -> Iterator[list[Ref]]:
            runtime = runtime_of(cache)
            if recipe.list_file is None and is_archive_name(recipe.root):
                (ref,) = runtime.resolver.refs([recipe.root])
                if _is_file(runtime.reader, ref):  # with a final slash, its members are meant
                    yield [ref] if share[0] == 0 else []
                    return
            found = 0
            for refs in runtime.lister(recipe).find(share):
                if not dry_run:  # now, while the index has few rows to move
                    runtime.store.index.grow_for(found := found + len(refs))
                yield refs

        def new_warmer() -> Warmer:
            return Warmer(runtime_of(cache).context, runtime_of(cache).reader, bwlimit)

        progress = warm(
            map(find, recipes),
            new_warmer,
            processes=processes,
            only_look_up=runtime_of(cache).reader.entry if dry_run else None,
            carry_on=watcher.carry_on,
        )
        watcher.close()
        fetched = int(cache.stats()["bytes_fetched"])
    sys.exit(_conclude(progress, watcher, fetched, dry_run, as_json))


def _conclude(
    progress: WarmProgress, watcher: _Watcher, fetched: int, dry_run: bool, as_json: bool
) -> int:
    counts, seconds = progress.counts, time.monotonic() - watcher.began
    remaining = counts["files"] - progress.done
    problems = list(progress.errors)
    code = output.INVALID if progress.invalid else output.FAILED if problems else 0
    if counts["failed"]:
        problems.append(f"{counts['failed']:,} files failed.")
    if counts["did_not_fit"]:
        code = code or output.DID_NOT_FIT
        problems.append(f"{counts['did_not_fit']:,} files did not fit; see --max-size.")
    if (remaining and not dry_run) or not progress.listed:
        code = watcher.stopped_by or code or output.FAILED
        why = "The deadline passed" if code == output.DEADLINE else "Stopped"
        left = f"{remaining:,} files to go" if progress.listed else "the listing unfinished"
        problems.append(f"{why} with {left}. Run it again to go on from here.")
    names = ("files", "fetched", "cached", "failed", "did_not_fit", "bytes")
    facts = {name: counts[name] for name in names} | {"remaining": remaining}
    more = {"bytes_fetched": fetched, "seconds": round(seconds, 3), "errors": progress.errors}
    done = f"{counts['fetched']:,} fetched ({units.size(fetched)} in {seconds:.1f} s)"
    line = f"{counts['files']:,} files: {f'{remaining:,} to fetch' if dry_run else done}"
    if as_json or counts["files"] or not progress.errors:  # else the error says it all
        output.emit(
            as_json,
            {"complete": not (code or remaining), **facts, **more},
            [f"{line}, {counts['cached']:,} already cached."],
        )
    for problem in problems:
        click.echo(f"ssdcache: {output.printable(problem)}", err=True)
    return code
