"""The datasets that this cache has seen, for `ssdcache status`.

A record is JSON with `root`, `endpoint`, `manifest` (its id) and `files`.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from typing import Any

import diskcache
from diskcache.core import MODE_RAW

from ssdcache._store import layout
from ssdcache._store.store import Store

_EXPIRY = 90 * 86400
_MOST_DATASETS = 64

# An SQLite connection that is open across a fork loses commits, so a fork waits for it to close.
_connection = threading.Lock()
os.register_at_fork(
    before=_connection.acquire,
    after_in_parent=_connection.release,
    after_in_child=_connection.release,
)


class _TextOnly(diskcache.Disk):  # type: ignore[misc]
    """Refuses pickles both ways: whoever could plant one could run code (CVE-2025-69872)."""

    def put(self, key: str) -> tuple[str, bool]:
        return _text(key), True

    def get(self, key: str, raw: bool) -> str:
        return _text(key if raw else None)

    def store(self, value: str, read: bool, key: object = None) -> tuple[int, int, None, str]:
        return 0, MODE_RAW, None, _text(value)

    def fetch(self, mode: int, filename: str | None, value: str, read: bool) -> str:
        return _text(value if mode == MODE_RAW else None)

    def remove(self, file_path: str) -> None:
        """No value has a file, so a row that names one is not obeyed."""


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("the catalog holds nothing but text")
    return value


@contextlib.contextmanager
def _opened(store: Store) -> Iterator[Any]:
    """Yield the catalog, or an empty stand-in. A damaged one is thrown away."""
    path = store.folder.at(layout.CATALOG)
    with store.locks.exclusive("catalog", store.settings) as locked, _connection:
        catalog = None
        for _ in range(2 if locked and store.space.has_room_for_notes() else 0):
            try:
                catalog = diskcache.Cache(
                    path, timeout=1, disk=_TextOnly, sqlite_synchronous=0, sqlite_mmap_size=0
                )
                break
            except (OSError, sqlite3.Error, ValueError, TypeError):
                shutil.rmtree(path, ignore_errors=True)
        try:
            yield catalog
        except (OSError, sqlite3.Error, ValueError, diskcache.Timeout):
            shutil.rmtree(path, ignore_errors=True)
        finally:
            if catalog is not None:
                catalog.close()


def remember(store: Store, recipe: str, record: dict[str, Any]) -> None:
    """Record a dataset. Delete the manifests that this pushes out, unless live runs use them."""
    with _opened(store) as catalog:
        if catalog is not None:
            dropped = [catalog.pop(recipe)]
            catalog.set(recipe, json.dumps(record), expire=_EXPIRY)
            dropped += map(catalog.pop, list(catalog)[:-_MOST_DATASETS])
            unused = {json.loads(text)["manifest"] for text in dropped if text}
            if unused := unused - {record["manifest"]}:
                for number in unused - store.runs.needed()[0]:
                    store.folder.remove(layout.manifest(number))


def forget(store: Store, is_gone: Callable[[dict[str, Any]], bool]) -> None:
    with _opened(store) as catalog:
        for key in list(catalog or ()):
            if (text := catalog.get(key)) and is_gone(record := json.loads(text)):
                store.folder.remove(layout.manifest(record["manifest"]))
                catalog.delete(key)


def datasets(store: Store) -> list[dict[str, Any]]:
    with _opened(store) as catalog:
        return [json.loads(text) for key in catalog or () if (text := catalog.get(key))]
    return []
