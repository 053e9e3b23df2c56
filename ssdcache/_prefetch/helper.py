"""The loop of one lane of the helper."""

import contextlib
import pickle
from queue import Empty, SimpleQueue

from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.reader import Reader
from ssdcache._fetch.request import Goal
from ssdcache._prefetch.client import Message
from ssdcache._prefetch.fetcher import AheadFetcher
from ssdcache._prefetch.overflow import Overflow
from ssdcache._prefetch.window import Plan, Window, Wish, Wishes
from ssdcache._samples.resolver import Resolver
from ssdcache._samples.samples import Samples

_MEMORY = 40 << 20
_QUEUED = 256  # requests; taking more at once would let one feed hold up the others
_IDLE_FEEDS_KEPT = 8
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
        self._store, self._downloads, self._state, self._counters = context
        self._reader, self._resolver = reader, resolver
        self._own, self._nodes = slice(lane, None, lanes), nodes
        self._overflow = Overflow(self._store, self._state, lanes)
        self._fetcher = AheadFetcher(context, _MEMORY, self._overflow.append)
        self._feeds: dict[bytes, Wishes | Window] = {}
        self.inbox: SimpleQueue[Message | None] = SimpleQueue()

    def serve(self) -> None:
        fetcher = self._fetcher
        while not self._state.closed:
            self._refill()
            room = self._overflow.room(self._downloads.typical_size) - len(fetcher.asked)
            if fetcher.asked or (fetcher.todo and room > 0):
                self._receive(0)
                fetcher.step(most=room)
            else:
                self._downloads.pool.adjust(settle=True)
                self._store.refresh()
                self._receive(_WAIT_FOR_ROOM if fetcher.todo else _WAIT_FOR_WORK)
        fetcher.close()
        self._overflow.close()
        self._store.close()

    def _receive(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            while message := self.inbox.get(bool(timeout), timeout):
                timeout = 0
                subject, detail = message
                with contextlib.suppress(OSError):  # its manifest has gone, with its dataset
                    self._feed(subject).add(detail)

    def _feed(self, subject: bytes) -> Wishes | Window:
        if subject not in self._feeds:
            about = pickle.loads(subject) if subject else None
            samples: Samples | None
            if isinstance(about, Plan):
                samples = about.samples
                self._feeds[subject] = Window(about, self._resolver, self._counters)
            else:
                samples = about
                self._feeds[subject] = Wishes(samples, self._resolver)
            if samples is not None:
                self._store.index.grow_for(len(samples.manifest) // self._nodes)
        return self._feeds[subject]

    def _refill(self) -> None:
        """Take from the feeds in turn."""
        idle: list[bytes] = []
        while len(self._fetcher.todo) < _QUEUED and len(idle) < len(self._feeds):
            subject = next(iter(self._feeds))
            feed = self._feeds[subject] = self._feeds.pop(subject)
            try:
                if wish := feed.take():
                    self._queue(wish)
            except Exception:  # The reader will meet the same trouble, and can report it.
                wish = None
            if wish is None:
                idle.append(subject)
            else:
                idle.clear()
        for subject in idle[_IDLE_FEEDS_KEPT:]:
            del self._feeds[subject]

    def _queue(self, wish: Wish) -> None:
        for ref in wish.refs[self._own]:
            if ref.member and self._reader.staged.holds(ref):
                continue
            request = self._reader.request(ref, Goal.AHEAD)
            request.wanted_at = wish.wanted_at
            self._fetcher.todo.append(request)
