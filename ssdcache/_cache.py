"""The cache that users hold."""

import errno
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ssdcache._base.location import AnyPath, location_of, show
from ssdcache._base.settings import StrPath, resolve_settings
from ssdcache._fetch.ref import Ref
from ssdcache._prefetch.passes import announce
from ssdcache._read.files import fetch_opened, hand_out, small_file
from ssdcache._run.state import Run
from ssdcache._runtime import Handle, Runtime
from ssdcache._store.answers import end_the_edition


class Cache:
    """A read-through cache on this node's SSD, which every job of the same user shares.

    A setting left at None comes from its SSDCACHE_ variable, then from its default.

    Making a cache starts a run. A file's first use in a run checks it against the source, unless
    `immutable` is set, and each epoch of a loader looks for changes again. Forked and pickled
    copies belong to the same run.
    """

    def __init__(
        self,
        cache_dir: StrPath | None = None,
        *,
        max_size: int | str | None = None,
        mmap: bool | str | None = None,
        immutable: bool | str | None = None,
        max_in_flight: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        settings = resolve_settings(
            cache_dir,
            max_size=max_size,
            mmap=mmap,
            immutable=immutable,
            max_in_flight=max_in_flight,
            storage_options=storage_options,
        )
        self.__ssdcache__ = Handle.begin(settings)
        _by_handle[id(self.__ssdcache__)] = self

    def read(self, path: AnyPath) -> bytes:
        """Return the contents of a path or an fsspec URL."""
        runtime = runtime_of(self)
        return runtime.reader.read(_refs(runtime, [path]))[0].tobytes()

    def open(self, path: AnyPath) -> BinaryIO:
        """Open a file for reading and seeking. Of a large one, only what is read is fetched."""
        runtime = runtime_of(self)
        reader, (ref,) = runtime.reader, _refs(runtime, [path])
        if (data := reader.read_if_hit(ref)) is not None:
            return small_file(reader, ref, data)
        opened = fetch_opened(reader, ref, reader.entry(ref))
        return hand_out(opened, lambda: runtime_of(self).reader)

    def local_path(self, path: AnyPath) -> Path:
        """Return a real local file with the source's suffix, kept until the cache is closed."""
        return self.local_paths([path])[0]

    def local_paths(self, paths: Iterable[AnyPath]) -> list[Path]:
        """Like `local_path` for each of several files, fetching them in parallel."""
        runtime = runtime_of(self)
        return runtime.local_files.paths(_refs(runtime, _several(paths)))

    def prefetch(self, paths: Iterable[AnyPath]) -> None:
        """Start fetching files, in this order, and return at once. Errors show on reading."""
        if locations := list(map(location_of, _several(paths))):
            announce(runtime_of(self).helper.send, b"", locations)

    def refresh(self) -> None:
        """Start a new run: each file is checked against the source again when next used."""
        runtime_of(self).state.since = time.time_ns()
        end_the_edition(runtime_of(self).store)

    def stats(self) -> dict[str, float]:
        """Return this run's counters, summed over the trainer, its workers and the helper."""
        return handle_of(self).latest.stats()

    def close(self) -> None:
        """Stop fetching, and let what this run used be evicted. Later use opens the cache again."""
        handle_of(self).close()

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cache({handle_of(self).run.settings.directory!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        since = runtime_of(self).state.since
        return _restore, (handle_of(self).run, since)


def handle_of(cache: Cache) -> Handle:
    """The package's own way behind a cache. Its attribute has a name that no subclass will take."""
    return cache.__ssdcache__


def runtime_of(cache: Cache) -> Runtime:
    return cache.__ssdcache__.runtime


_by_handle: "weakref.WeakValueDictionary[int, Cache]" = weakref.WeakValueDictionary()


def _restore(run: Run, since: int) -> Cache:
    handle = Handle.restore(run, since)
    cache = _by_handle.setdefault(id(handle), Cache.__new__(Cache))
    cache.__ssdcache__ = handle
    return cache


def _several(paths: Iterable[AnyPath]) -> Iterable[AnyPath]:
    return [paths] if isinstance(paths, str | bytes | os.PathLike) else paths


def _refs(runtime: Runtime, paths: Iterable[AnyPath]) -> list[Ref]:
    locations = list(map(location_of, paths))
    for location in locations:
        if location.startswith(b"/") and location.endswith((b"/", b"/.", b"/..")):
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", show(location))
    return runtime.resolver.refs(locations)
