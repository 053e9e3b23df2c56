"""The loop of one lane of the helper."""

import contextlib
import functools
import pickle
from queue import Empty, SimpleQueue
from typing import Any

from ssdcache._fetch.fetcher import UNLIMITED, FetchContext
from ssdcache._guess.guesser import Guesser, Guessing
from ssdcache._prefetch.client import Message
from ssdcache._prefetch.feeds import Announced, Clock, Feed, LaneContext, Prefetches
from ssdcache._prefetch.fetcher import AheadFetcher
from ssdcache._prefetch.overflow import Overflow
from ssdcache._prefetch.passes import Announcement, PassState, Progress
from ssdcache._prefetch.window import Plan, Window
from ssdcache._read.reader import Reader
from ssdcache._samples.resolver import Resolver

_MEMORY = 40 << 20
_QUEUED = 256  # requests; taking more at once would let one feed hold up the others
_IDLE_FEEDS_KEPT, _SUBJECTS_KEPT = 8, 32
_WAIT_FOR_ROOM, _WAIT_FOR_WORK = 0.002, 0.25


class Helper:
    def __init__(
        self,
        context: FetchContext,
        reader: Reader,
        resolver: Resolver,
        lane: int,
        lanes: int,
        nodes: int,
    ) -> None:
        self._store, self._transfers, self._state, counters = context
        self._lane = LaneContext(resolver, reader, counters, Clock(), lane, lanes)
        self._nodes = nodes
        self._overflow = Overflow(self._store, self._state, lanes)
        self._guesser = Guesser(context, reader, lambda: bool(self._fetcher.asked))
        self._fetcher = AheadFetcher(context, _MEMORY, self._overflow, self._guesser.statuses.add)
        self._feeds: dict[bytes | int, Feed] = {}  # by subject, or by pass
        self._unpickled = functools.lru_cache(_SUBJECTS_KEPT)(self._unpickle)
        self._transfers.promise_not_to_fork()
        self.inbox: SimpleQueue[Message | None] = SimpleQueue()

    def serve(self) -> None:
        fetcher = self._fetcher
        while not self._state.closed:
            has_taken = self._refill()
            if (can_go_on := fetcher.can_go_on()) or fetcher.asked:
                self._receive(0)
                fetcher.step(UNLIMITED if can_go_on else 0)
            elif has_taken:  # and the cache had all of it
                self._store.refresh()
                self._receive(0)
            else:
                self._transfers.rest()
                self._store.refresh()
                self._receive(_WAIT_FOR_ROOM if fetcher.todo else _WAIT_FOR_WORK)
        fetcher.close()
        self._guesser.close()
        self._overflow.close()
        self._store.close()

    def _receive(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            while message := self.inbox.get(bool(timeout), timeout):
                timeout = 0
                with contextlib.suppress(OSError):  # its manifest has gone, with its dataset
                    self._hear(*message)

    def _hear(self, subject: bytes, news: Any) -> None:
        feeds, lane_context = self._feeds, self._lane
        if isinstance(news, Guessing):
            self._guesser.start(news, follows_misses=not lane_context.lane)
        elif isinstance(news, Progress):
            if isinstance(feed := feeds.get(news.owner), Announced):
                feed.follow(news)
                if news.state is PassState.ABANDONED:
                    del feeds[news.owner]
        elif isinstance(news, Announcement):
            samples = self._unpickled(subject) if subject else None
            key = news.progress.owner if news.progress else subject
            if key not in feeds:
                feeds[key] = (Announced if news.progress else Prefetches)(lane_context)
            if isinstance(feed := feeds[key], Announced | Prefetches):
                feed.add(samples, news)
            if news.progress:
                self._hear(b"", news.progress)
        elif subject:
            window = feeds.get(subject)
            if isinstance(window, Window) and window.is_restart(news[0]):
                window.abandon()
                window = None
            if not isinstance(window, Window):
                window = feeds[subject] = Window(self._unpickled(subject), lane_context)
            window.add(*news)

    def _unpickle(self, subject: bytes) -> Any:
        about = pickle.loads(subject)
        samples = about.samples if isinstance(about, Plan) else about
        self._store.index.grow_for(len(samples.manifest) // self._nodes)
        return about

    def _refill(self) -> bool:
        """Take from the feeds in turn, and tell whether they gave any file."""
        idle: list[bytes | int] = []
        queued = before = len(self._fetcher.todo)
        feeds = self._feeds
        while queued < _QUEUED and len(idle) < len(feeds):
            key = next(iter(feeds))
            feed = feeds[key] = feeds.pop(key)
            try:
                batches = feed.take()
            except Exception:  # The reader will meet the same trouble, and can report it.
                batches = None
            if batches is None:
                idle.append(key)
                continue
            idle.clear()
            for batch in batches:
                self._fetcher.add(batch)
                queued += len(batch.refs)
        if len(idle) > _IDLE_FEEDS_KEPT:
            self._forget([key for key in idle if feeds[key].is_spent()])
        return queued > before

    def _forget(self, spent: list[bytes | int]) -> None:
        for key in sorted(spent, key=lambda key: self._feeds[key].heard_at)[:-_IDLE_FEEDS_KEPT]:
            self._feeds.pop(key).abandon()
