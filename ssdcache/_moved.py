"""Names that the pickles of earlier releases mention, and the modules that hold them now."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "_settings": {"Settings": "_base.settings"},
    "_order.launcher": {"Ranks": "_base.launcher"},
    "_fetch.session": {"Run": "_run.state"},
    "_fetch.samples": {"Samples": "_samples.samples", "Plan": "_prefetch.window"},
    "_store.manifest": {"_reopen": "_samples.manifest"},
}


def _find(old: str, name: str) -> Any:
    if name not in _MOVED[old]:
        raise AttributeError(f"module 'ssdcache.{old}' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ssdcache.{_MOVED[old][name]}"), name)


def keep_importable() -> None:
    """Stand in for each module that has gone. The new one is imported only if a pickle asks."""
    for old in _MOVED:
        module = sys.modules[f"ssdcache.{old}"] = ModuleType(f"ssdcache.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, old)
