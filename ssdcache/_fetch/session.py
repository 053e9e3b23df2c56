"""One process's part in a run. A forked child makes its own."""

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ssdcache._base.location import as_folder, is_url, parent
from ssdcache._base.settings import Settings
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.item import Item, Kind, Reply
from ssdcache._fetch.link import Link
from ssdcache._fetch.pool import Pool
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.throttle import Throttle
from ssdcache._source.source import Source
from ssdcache._store.store import Store, part_count, part_key
from ssdcache._watch.board import SINCE, Board


class Run(NamedTuple):
    """How any process finds a run."""

    id: int
    trainer: int  #: the pid that began it, and ends it
    board: int  #: the board's descriptor in that process
    settings: Settings


class Clock(threading.local):
    waited = 0  #: the nanoseconds for which this thread has had requests to wait for


class Session:
    def __init__(self, run: Run, board: Board) -> None:
        self.run, self.board, self.settings = run, board, run.settings
        self.pid = os.getpid()
        self.store = Store(run.settings, board.warn, run.id)
        self.source = Source(run.settings.storage_options, run.settings.max_in_flight)
        self.pool = Pool(Throttle(self.store))
        self.link = Link(run, board)
        self.health = SourceHealth(self.source)
        self.clock = Clock()
        self.latency = 0.0
        self.typical_size = 4 << 20  # cautious until some replies are in
        self._sized = False
        self._folders: dict[bytes, bytes] = {}
        self._folders_since = 0

    def note(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if not reply.error:
                self.latency += (reply.seconds - self.latency) / 8
            if reply.item.kind is Kind.FILE and not reply.error:
                size = max(len(reply.data or b""), 1024)
                self.typical_size += (size - self.typical_size) // (16 if self._sized else 1)
                self._sized = True

    def fetch(self, items: Sequence[Item], since: int = 0) -> None:
        """Give every item its outcome, or raise the first error."""
        outcomes = Pump(self, since=since).run(items)
        for item in outcomes:
            if item.error:
                outcomes.close()
                raise item.error

    def parts(self, item: Item, numbers: range | None = None, tag: Any = None) -> list[Item]:
        """Return items for the parts of a file that stands alone, and keep it while we run."""
        whole = item.entry
        self.store.runs.pin(whole.pack)
        template = Item(item.location, b"", Kind.PART, tag=tag, whole=whole, screened=item.screened)
        return [
            replace(template, key=part_key(item.key, whole, number), number=number)
            for number in (range(part_count(whole)) if numbers is None else numbers)
        ]

    def resolve(self, locations: Sequence[bytes]) -> list[bytes]:
        """Resolve the links in each location's folder, so that a file has one key however named."""
        since = self.board.header[SINCE]
        if since != self._folders_since or len(self._folders) > 100_000:
            self._folders, self._folders_since = {}, since
        known = self._folders
        folders = [b"" if is_url(location) else parent(location) for location in locations]
        if new := {folder for folder in folders if folder not in known}:
            known.update(self._real_folders(new))
        return [known[f] + location[len(f) :] for f, location in zip(folders, locations)]

    def _real_folders(self, folders: set[bytes]) -> dict[bytes, bytes]:
        real = {folder: folder for folder in folders}  # if that fails, reading will tell why
        items = []
        for folder in filter(None, folders):
            if not self.board.header[SINCE] and (saved := self._saved_folder(folder)):
                real[folder] = saved
            else:
                items.append(Item.about(Kind.FOLDER, folder, self.source))
        for item in Pump(self).run(items):
            if item.data is not None:
                real[item.location] = as_folder(bytes(item.data))
        return real

    def _saved_folder(self, folder: bytes) -> bytes | None:
        """Resolve an immutable folder by the nearest one above it that was resolved before."""
        above = folder
        while above and b"/." not in folder[len(above) - 1 :] and b"//" not in folder:
            entry = self.store.index.get(Item.about(Kind.FOLDER, above, self.source).key)
            if entry.kind and (data := self.store.packs.read(entry)) is not None:
                return as_folder(bytes(data)) + folder[len(above) :]
            above = parent(above[:-1])
        return None

    def close(self) -> None:
        self.link.close()
        self.store.close()
