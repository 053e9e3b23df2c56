"""A cache's settings: arguments, then the environment, then defaults."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ssdcache._base import parse, site
from ssdcache._base.scratch import default_directory

T = TypeVar("T")
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    directory: str
    chosen: bool  #: the directory is our pick, so another node makes its own
    max_size: int | float | None  #: bytes, a share of the disk, or as much as is safe
    mmap: bool
    immutable: bool
    max_in_flight: int
    stall_warning: float
    stall_timeout: float  #: 0 for none
    storage_options: Mapping[str, Any] = field(repr=False)


def _setting(name: str, given: object, convert: Callable[[object, str], T], default: T) -> T:
    if given is not None:
        return convert(given, name)
    variable = f"SSDCACHE_{name.upper()}"
    value = os.environ.get(variable, "").strip()
    return convert(value, variable) if value else default


def resolve_settings(
    cache_dir: StrPath | None = None,
    *,
    max_size: int | str | None = None,
    mmap: bool | str | None = None,
    immutable: bool | str | None = None,
    max_in_flight: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Settings:
    given = os.fspath(cache_dir or os.environ.get("SSDCACHE_DIR", ""))
    if "://" in given:
        raise ValueError("The cache directory is a URL; name a folder on this node's own disk.")
    directory = os.path.realpath(os.path.expanduser(given or default_directory()))
    return Settings(
        directory=directory,
        chosen=not given,
        max_size=_setting("max_size", max_size, parse.size_or_share, site.cap_of(directory)),
        mmap=_setting("mmap", mmap, parse.switch, True),
        immutable=_setting("immutable", immutable, parse.switch, False),
        max_in_flight=_setting("max_in_flight", max_in_flight, parse.count, 256),
        stall_warning=_setting("stall_warning", None, parse.seconds, 60.0),
        stall_timeout=_setting("stall_timeout", None, parse.seconds, 0.0),
        storage_options=dict(storage_options or {}),
    )
