"""Make training data on slow network storage feel local."""

import importlib
from typing import TYPE_CHECKING, Any

from ssdcache import _moved

if TYPE_CHECKING:
    from ssdcache._base.launcher import ranks
    from ssdcache._cache import Cache
    from ssdcache._dataset import Dataset
    from ssdcache._enable import enable
    from ssdcache._order.schedule import Schedule
    from ssdcache._webdataset import WebDataset

__all__ = ["Cache", "Dataset", "Schedule", "WebDataset", "enable", "ranks"]

_moved.keep_importable()

# Loaded on first use, so that `ssdcache --help` pays for neither NumPy, DALI nor torch.
_HOMES = {
    "Cache": "_cache",
    "Dataset": "_dataset",
    "Schedule": "_order.schedule",
    "WebDataset": "_webdataset",
    "enable": "_enable",
    "ranks": "_base.launcher",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ssdcache.{_HOMES[name]}"), name)
    if name in ("dali", "torch", "fsspec"):
        return importlib.import_module(f"ssdcache.{name}")
    raise AttributeError(f"module 'ssdcache' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
