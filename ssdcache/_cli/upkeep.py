"""`ssdcache verify` and `ssdcache evict`."""

import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Sequence

from ssdcache._base.location import is_url, location_of, public_name
from ssdcache._base.settings import resolve_settings
from ssdcache._cli import output
from ssdcache._store import upkeep
from ssdcache._store.store import Store


def open_store(cache_dir: str | None) -> Store:
    """Open the cache without being one of its jobs."""
    warn = functools.cache(lambda _, text: logging.getLogger("ssdcache").warning("%s", text))
    return Store(resolve_settings(cache_dir, mmap=False), warn)


def verify(cache_dir: str | None, as_json: bool) -> None:
    result = upkeep.verify(open_store(cache_dir))
    found = f"{result.damaged:,} damaged and dropped" if result.damaged else "all sound"
    line = f"Checked {result.checked:,} entries ({output.size(result.bytes)}): {found}."
    output.emit(as_json, dataclasses.asdict(result), [line, *result.examples])
    sys.exit(output.FAILED if result.damaged else 0)


def evict(
    sources: Sequence[str],
    older_than: float | None,
    everything: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    if everything == bool(sources or older_than is not None):
        raise ValueError("Say what to evict: a SOURCE, --older-than, or --all on its own.")
    locations = [public_name(location_of(source)) for source in sources]
    locations += [os.path.realpath(one) for one in locations if not is_url(one)]
    result = upkeep.evict(open_store(cache_dir), locations, older_than or 0)
    lines = [f"Evicted {result.files:,} files and freed {output.size(result.bytes_freed)}."]
    if result.bytes_spared:
        lines.append(f"Spared {output.size(result.bytes_spared)} that live jobs use.")
    output.emit(as_json, dataclasses.asdict(result), lines)
