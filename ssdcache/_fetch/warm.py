"""Filling the cache with whole datasets, while they are still being listed."""

import mmap
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ssdcache._base.location import join, show
from ssdcache._base.processes import exit_with
from ssdcache._cache import Cache
from ssdcache._fetch.item import LARGEST_PACKED, Item, Kind
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.session import Session
from ssdcache._fetch.survey import Recipe, Survey
from ssdcache._fetch.walk import walk
from ssdcache._order.homes import in_share, name_hashes
from ssdcache._source.base import Listing
from ssdcache._store.entry import ALONE, PART_SIZE
from ssdcache._watch.board import BYTES_FETCHED

_AT_ONCE = 256
_MEMORY = 192 << 20
_ERRORS_KEPT = 20

Share = tuple[int, int]
Work = tuple[list[bytes], list[int]]  #: locations, and their versions if the listing gave them


@dataclass
class Progress:
    """Counts of `files` listed, then of those `fetched`, `cached`, `failed` and `did_not_fit`."""

    counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    listed: bool = False
    invalid: bool = False  #: a list file or an argument was at fault, not the source

    @property
    def done(self) -> int:
        return sum(self.counts[name] for name in ("fetched", "cached", "failed", "did_not_fit"))

    def add(self, other: "Progress") -> None:
        self.counts.update(other.counts)
        self.errors = (self.errors + other.errors)[:_ERRORS_KEPT]
        self.listed |= other.listed
        self.invalid |= other.invalid


def find(cache: Cache, recipe: Recipe, share: Share) -> Iterator[Work]:
    """Yield a source's files that are in this node's share, as they are found."""
    session, survey = cache._session, Survey(cache, recipe)
    if recipe.list_file is not None:
        samples = survey.samples()
        chosen = np.flatnonzero(in_share(samples.manifest.homes, *share))
        for start in range(0, len(chosen), _AT_ONCE):
            names = samples.manifest.names(chosen[start : start + _AT_ONCE])
            yield samples.locations(session, names), []
        return
    survey.protect()
    tree = {}
    try:
        for folder, encoded in walk(session, survey.root, recipe.rules):
            tree[folder] = encoded
            names, versions = recipe.rules.select(folder, Listing.decode(encoded))
            chosen = np.flatnonzero(in_share(name_hashes(names), *share))
            for start in range(0, len(chosen), _AT_ONCE):
                some = chosen[start : start + _AT_ONCE].tolist()
                locations = [join(survey.root, names[i]) for i in some]
                yield locations, [versions[i] for i in some if versions]
    except OSError as error:
        if tree or not (isinstance(error, NotADirectoryError) or recipe.root.startswith(b"http")):
            raise
        yield session.resolve([recipe.root]) if share[0] == 0 else [], []  # a single file
    else:
        survey.from_tree(tree)  # so that `status` knows the dataset


class _Filler:
    """Fetches or checks each file that it is given, and reads it back if it was cached."""

    def __init__(self, session: Session, bytes_per_second: int | None) -> None:
        self._session, self._rate = session, bytes_per_second
        self._pump = Pump(session, memory=_MEMORY)
        self._parts_left: dict[Item, int] = {}
        self._paid_until, self._paid_for = time.monotonic(), 0
        self._news = Progress()
        self._refused: list[Item] = []  # fetched but not kept, perhaps for a passing reason
        self._retried: set[bytes] = set()
        self._is_full = False

    def run(self, work: Any, report: Callable[[Progress], None], stop: Any) -> None:
        pump, stall, more = self._pump, self._pump.stall(), True
        report_at = 0.0
        while (more or pump or self._refused) and not stop[0]:
            if self._refused and not pump.asked:
                self._reconsider()
            while more and len(pump.todo) < _AT_ONCE:
                try:
                    some = work.get(not pump, 0.02)
                except queue.Empty:
                    break
                more = some is not None
                self._add(*some or ([], []))
            for item in pump.step(stall, self._allowed()) if pump else ():
                self._note(item)
            if time.monotonic() > report_at:
                report_at = time.monotonic() + 0.1
                report(self._news)
                self._news = Progress()
        pump.close()
        self._session.store.close()
        report(self._news)

    def _add(self, locations: list[bytes], versions: list[int]) -> None:
        store = self._session.store
        for location, version in zip(locations, versions or [0] * len(locations)):
            key = self._session.source.key(location)
            if self._is_full and not store.index.get(key).kind:
                self._news.counts["did_not_fit"] += 1
            else:
                self._pump.todo.append(Item(location, key, version=version))

    def _reconsider(self) -> None:
        """Find out whether the cache is really full, once the store is willing to look again."""
        store = self._session.store
        if pause := store.refused_for():
            return time.sleep(min(pause, 0.05))
        self._is_full = not store.has_room_for(self._session.typical_size)
        for item in self._refused:
            if self._is_full or not store.has_room_for(item.entry.length):
                self._news.counts["did_not_fit"] += 1
            else:
                self._retried.add(item.key)
                self._pump.todo.appendleft(Item(item.location, item.key, version=item.version))
        self._refused = []

    def _allowed(self) -> int:
        if self._refused:
            return 0
        if not self._rate:
            return 1 << 30
        now, fetched = time.monotonic(), self._session.board.row[BYTES_FETCHED]
        self._paid_until = max(self._paid_until, now - 0.5)
        self._paid_until += (fetched - self._paid_for) / self._rate
        self._paid_for, todo = fetched, self._pump.todo
        size = PART_SIZE if todo and todo[0].kind is Kind.PART else self._session.typical_size
        credit = (now - self._paid_until) * self._rate
        return int(credit // size) + 1 - len(self._pump.asked)

    def _note(self, item: Item) -> None:
        item.data = None
        file = item.tag if item.kind is Kind.PART else item
        if item.kind is Kind.PART:
            file.missed |= item.missed
            file.error = file.error or item.error
            file.entry = file.entry if item.entry.kind else item.entry
            self._parts_left[file] -= 1
        elif item.entry.kind == ALONE:
            parts = self._session.parts(item, tag=item)
            self._parts_left[item] = len(parts)
            self._pump.todo.extendleft(reversed(parts))
        if self._parts_left.get(file):
            return
        self._parts_left.pop(file, None)
        counts = self._news.counts
        if file.error:
            counts["failed"] += 1
            self._news.errors.append(f"{show(file.location)}: {file.error.strerror}")
        elif not file.entry.kind:
            is_small = file is item and file.entry.length <= LARGEST_PACKED
            if is_small and not self._is_full and file.key not in self._retried:
                self._refused.append(file)
            else:
                counts["did_not_fit"] += 1
        else:
            counts["fetched" if file.missed else "cached"] += 1
            counts["bytes"] += file.entry.length


def _fill(cache: Cache, rate: int | None, work: Any, news: Any, stop: Any, parent: int) -> None:
    if os.getpid() != parent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        exit_with(parent)
    try:
        _Filler(cache._session, rate).run(work, news.put, stop)
    except OSError as error:
        news.put(Progress(errors=[str(error)]))
        stop[0] = 1
    finally:
        news.put(None)


def _list(cache: Cache, recipes: Iterable[Recipe], share: Share, put: Any, news: Any) -> None:
    for recipe in recipes:
        try:
            for locations, versions in find(cache, recipe, share):
                news.put(Progress(Counter(files=len(locations))))
                put((locations, versions))
        except (OSError, ValueError, ImportError) as error:
            news.put(Progress(errors=[str(error)], invalid=not isinstance(error, OSError)))
    news.put(Progress(listed=True))


def warm(
    cache: Cache,
    recipes: Iterable[Recipe],
    *,
    share: Share,
    processes: int,
    bytes_per_second: int | None,
    dry_run: bool,
    carry_on: Callable[[Progress], bool],
) -> Progress:
    """Fetch until all is done or `carry_on`, which is called ten times a second, says to stop."""
    context: Any = multiprocessing.get_context("fork")
    new_queue, new_worker = context.Queue, context.Process
    if processes == 1:
        new_queue, new_worker = queue.Queue, threading.Thread
    work, news, stop = new_queue(), new_queue(), mmap.mmap(-1, 1)
    arguments = (cache, bytes_per_second, work, news, stop, os.getpid())
    workers = [new_worker(target=_fill, args=arguments, daemon=True) for _ in range(processes)]
    for worker in workers:
        worker.start()

    def look_only(some: Work) -> None:
        session = cache._session
        entries = [session.store.index.get(session.source.key(one)) for one in some[0]]
        sizes = [entry.length for entry in entries if entry.kind]
        news.put(Progress(Counter(cached=len(sizes), bytes=sum(sizes))))

    def list_all() -> None:
        try:
            _list(cache, recipes, share, look_only if dry_run else work.put, news)
        finally:
            for _ in workers:
                work.put(None)

    threading.Thread(target=list_all, daemon=True).start()
    total, running, give_up = Progress(), len(workers), float("inf")
    while running and time.monotonic() < give_up:
        try:
            some = news.get(timeout=0.1)
        except queue.Empty:
            some = Progress()
        running -= some is None
        total.add(some or Progress())
        if any(getattr(worker, "exitcode", None) for worker in workers) and not stop[0]:
            total.errors.append("A fetching process was killed.")
            stop[0] = 1
        if not carry_on(total) or stop[0]:
            stop[0], give_up = 1, min(give_up, time.monotonic() + 0.8)
    if processes > 1:
        for shared in (work, news):
            shared.cancel_join_thread()
        for worker in workers:
            worker.kill()
    return total
