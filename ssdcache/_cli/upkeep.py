"""`ssdcache verify` and `ssdcache evict`."""

import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Sequence

from ssdcache._base import units
from ssdcache._base.location import is_url, location_of, public_name, show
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
    line = f"Checked {result.checked:,} entries ({units.size(result.bytes)}): {found}."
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
    store, named = open_store(cache_dir), [public_name(location_of(one)) for one in sources]
    spellings = {one: [one] if is_url(one) else [one, os.path.realpath(one)] for one in named}
    absent = [show(one) for one, names in spellings.items() if not upkeep.holds(store, names)]
    locations = [name for names in spellings.values() for name in names]
    result = upkeep.evict(store, locations, older_than or 0)
    lines = [f"Nothing from {one} is cached in {store.settings.directory}." for one in absent]
    if not absent or len(absent) < len(spellings):
        lines.append(f"Evicted {result.files:,} files and freed {units.size(result.bytes_freed)}.")
    if result.bytes_spared:
        lines.append(f"Spared {units.size(result.bytes_spared)} that live jobs use.")
    output.emit(as_json, {**dataclasses.asdict(result), "not_cached": absent}, lines)
