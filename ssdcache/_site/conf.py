"""The settings in ssdcache.conf."""

from collections.abc import Callable, Mapping
from typing import Any

from ssdcache._base import parse

#: The optional settings of ssdcache.conf, with their defaults and parsers.
SETTINGS: dict[str, tuple[str, Callable[[object, str], Any]]] = {
    "SSDCACHE_SITE_WAIT": ("6", parse.count),
    "SSDCACHE_SITE_DEADLINE": ("1h", parse.seconds),
    "SSDCACHE_SITE_KEEP": ("yes", parse.switch),
    "SSDCACHE_MAX_SIZE": ("", parse.size_or_share),
}


def setting(environment: Mapping[str, str], name: str) -> Any:
    default, convert = SETTINGS[name]
    text = environment.get(name, "").strip() or default
    return convert(text, name) if text else None
