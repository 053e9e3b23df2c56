"""The cache that users hold."""

import _thread
import atexit
import dataclasses
import errno
import io
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ssdcache._base.location import AnyPath, location_of, show
from ssdcache._base.settings import StrPath, resolve_settings
from ssdcache._fetch import large, lifetime
from ssdcache._fetch.item import Item
from ssdcache._fetch.read import count, read_many
from ssdcache._fetch.session import Run, Session
from ssdcache._watch.board import CLOSED, SINCE, SOURCE_WAIT
from ssdcache._watch.monitor import Monitor


class Cache:
    """A read-through cache on this node's SSD, which every job of the same user shares.

    A setting left at None comes from its SSDCACHE_ variable, then from its default.

    Making a cache starts a run. A file's first use in a run checks it against the source, unless
    `immutable` is set. Forked and pickled copies belong to the same run.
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
        self._adopt(*lifetime.begin(settings, 0 if settings.immutable else time.time_ns()))

    def read(self, path: AnyPath) -> bytes:
        """Return the contents of a path or an fsspec URL."""
        session = self._session
        return read_many(session, _locate(session, [path]))[0].tobytes()

    def open(self, path: AnyPath) -> BinaryIO:
        """Open a file for reading and seeking. Of a large one, only what is read is fetched."""
        session = self._session
        began = session.clock.waited
        (location,) = _locate(session, [path])
        item = Item(location, session.source.key(location))
        session.fetch([item])
        _count(session, [item], began)
        return self._reader(item)

    def local_path(self, path: AnyPath) -> Path:
        """Return a real local file with the source's suffix, kept until the cache is closed."""
        return self.local_paths([path])[0]

    def local_paths(self, paths: Iterable[AnyPath]) -> list[Path]:
        """Like `local_path` for each of several files, fetching them in parallel."""
        session = self._session
        began = session.clock.waited
        locations = _locate(session, _several(paths))
        since, staged = session.board.header[SINCE], self._staged
        items = [
            Item(location, session.source.key(location), alone=True)
            for location in dict.fromkeys(locations)
            if not _is_intact(staged.get(location), since)
        ]
        for item, local in zip(items, large.stage(session, items)):
            staged[item.location] = (local, since, _signature(local))
        _count(session, items, began)
        count(session, len(locations) - len(items), 0, 0)
        return [staged[location][0] for location in locations]

    def prefetch(self, paths: Iterable[AnyPath]) -> None:
        """Start fetching files, in this order, and return at once. Errors show on reading."""
        if locations := list(map(location_of, _several(paths))):
            self._session.link.send((b"", locations))

    def refresh(self) -> None:
        """Start a new run: each file is checked against the source again when next used."""
        self._session.board.header[SINCE] = time.time_ns()

    def stats(self) -> dict[str, float]:
        """Return this run's counters, summed over the trainer, its workers and the helper."""
        self._current.board.show_warnings()
        return self._current.board.stats()

    def close(self) -> None:
        """Stop fetching, and let what this run used be evicted. Later use opens the cache again."""
        if self._finalizer.detach():
            lifetime.end(self._current, self._monitor)

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cache({self._current.settings.directory!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        session = self._session
        return _restore, (session.run, session.board.header[SINCE])

    @property
    def _session(self) -> Session:
        session = self._current
        if session.pid != os.getpid() or session.board.header[CLOSED] or not self._finalizer.alive:
            with _attaching:
                if session is self._current:
                    self.close()
                    self._attach(session.run, session.board.header[SINCE], session)
        return self._current

    def _attach(self, run: Run, since: int, inherited: Session | None) -> None:
        if session := lifetime.join(run, inherited):
            self._adopt(session, None)
        else:  # that run has ended, and what it checked may have changed since
            since = since if run.settings.immutable else time.time_ns()
            self._adopt(*lifetime.begin(run.settings, since))

    def _adopt(self, session: Session, monitor: Monitor | None) -> None:
        self._staged: dict[bytes, _Staged] = {}
        # In a thread of its own, since a collection can interrupt code that holds our locks.
        self._finalizer = weakref.finalize(
            self, _thread.start_new_thread, lifetime.end, (session, monitor)
        )
        self._finalizer.atexit = False
        self._current, self._monitor = session, monitor
        _by_run[session.run.id] = self

    def _fresh_size(self, path: AnyPath) -> int | None:
        """Return a file's size if the source need not be asked."""
        session = self._session
        entry = session.store.index.get(session.source.key(*session.resolve([location_of(path)])))
        return entry.length if entry.kind and entry.checked >= session.board.header[SINCE] else None

    def _stop_mapping(self) -> None:
        session = self._session
        session.settings = dataclasses.replace(session.settings, mmap=False)
        session.run = session.run._replace(settings=session.settings)
        session.store.packs.stop_mapping()

    def _reader(self, item: Item) -> BinaryIO:
        if item.data is None:
            self._session.store.runs.pin(item.entry.pack)
            return io.BufferedReader(large.LargeFile(self, item))
        return io.BufferedReader(io.BytesIO(bytes(item.data)))  # type: ignore[type-var,unused-ignore]


_Staged = tuple[Path, int, tuple[int, int]]
_by_run: "weakref.WeakValueDictionary[int, Cache]" = weakref.WeakValueDictionary()
_attaching = threading.RLock()


def _after_fork() -> None:
    global _attaching
    _attaching = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _close_all() -> None:
    for cache in list(_by_run.values()):
        cache.close()


def _restore(run: Run, since: int) -> Cache:
    # One object for each run in a process, because opening the board twice would drop its locks.
    if (cache := _by_run.get(run.id)) is None:
        cache = Cache.__new__(Cache)
        cache._attach(run, since, None)
    return cache


def monitored() -> list[Cache]:
    """Return the open caches whose runs this process began."""
    return [
        cache
        for cache in set(_by_run.values())
        if cache._monitor and cache._finalizer.alive and cache._current.pid == os.getpid()
    ]


def _several(paths: Iterable[AnyPath]) -> Iterable[AnyPath]:
    return [paths] if isinstance(paths, str | bytes | os.PathLike) else paths


def _locate(session: Session, paths: Iterable[AnyPath]) -> list[bytes]:
    locations = list(map(location_of, paths))
    for location in locations:
        if location.startswith(b"/") and location.endswith((b"/", b"/.", b"/..")):
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", show(location))
    return session.resolve(locations)


def _count(session: Session, items: list[Item], began: int) -> None:
    misses = sum(item.missed for item in items)
    if waited := session.clock.waited - began:
        session.board.add_wait(SOURCE_WAIT, waited)
    count(session, len(items), misses, sum(item.entry.length for item in items))


def _signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_intact(staged: _Staged | None, since: int) -> bool:
    """Tell whether a file that was checked in this run has been left alone since."""
    try:
        return staged is not None and staged[1:] == (since, _signature(staged[0]))
    except OSError:
        return False
