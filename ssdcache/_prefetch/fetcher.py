"""Fetching ahead of need: nothing is loaded, nobody is awaited, and errors are left to readers.

Nothing is asked for unless it could be put somewhere, even if the cache is full when it comes.
"""

from collections.abc import Callable, Iterable

from ssdcache._fetch.fetcher import UNLIMITED, FetchContext, Fetcher
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import PartRequest, Request
from ssdcache._prefetch.feeds import AheadRequest, FeedBatch
from ssdcache._prefetch.overflow import Overflow
from ssdcache._store.entry import NOTHING, OVERFLOWED, PACKED, PART_SIZE, Entry


def _file_of(request: Request) -> AheadRequest:
    file = request.file if type(request) is PartRequest else request
    assert type(file) is AheadRequest
    return file


def _order_of_use(request: Request) -> tuple[int, int]:
    return _file_of(request).turn, request.start if type(request) is PartRequest else 0


class AheadFetcher(Fetcher):
    """Each of its requests is an `AheadRequest`, or for a part of one."""

    def __init__(
        self,
        context: FetchContext,
        memory: int,
        overflow: Overflow,
        on_ready: Callable[[Iterable[tuple[bytes, int]]], None],
    ) -> None:
        """If the run's samples open files, `on_ready` gets the path and version of each."""
        super().__init__(context, memory, overflow.append)
        self._overflow, self._on_ready = overflow, on_ready
        self._reserved: dict[Request, int] = {}  # the room that each may need
        self._total_reserved = self._turn = 0
        self._waiting: Request | None = None  # for room, at the head of `todo`
        self._has_split = False

    def add(self, batch: FeedBatch) -> None:
        """Queue some files. A fresh copy in a pack only has to come into the page cache."""
        exists, holds = self._store.packs.exists, self._state.freshness().holds
        entries, _ = self._store.index.find_all(batch.keys)
        for number, (ref, entry) in enumerate(zip(batch.refs, entries)):
            is_fresh = entry.kind == PACKED and holds(entry, ref.version, ref.location)
            if is_fresh and exists(entry, b""):
                batch.feed.note(entry.length)
            else:
                self.todo.append(AheadRequest(batch, number, self._turn + number))
        self._turn += len(entries)
        if self._state.misses.count or self._state.wants_statuses:
            self._tell(zip(batch.refs, entries))

    def can_go_on(self) -> bool:
        """Make what room can be made, and tell whether the next request can be dealt with."""
        self._overflow.tidy(is_short=self._waiting is not None)
        self._reserved = {one: self._reserved[one] for one in self.asked.values()}
        self._total_reserved = sum(self._reserved.values())
        if self.todo and (request := self.todo[0]) is self._waiting:
            entry = self._store.index.get(request.key)
            is_over = request.done or self._is_pointless(request, entry)
            if not (is_over or self._fits(self._size(request, entry))):
                return False
        self._waiting = None
        return bool(self.todo)

    def step(self, most: int = UNLIMITED) -> list[Request]:
        finished = super().step(most)
        for request in finished:
            request.data = None  # the request lives on, while its file lies in an overflow pack
            if request.entry.kind == PACKED or not request.entry.has_parts:
                _file_of(request).feed.note(request.entry.length)
        if self._state.misses.count or self._state.wants_statuses:
            self._tell((request.ref, request.entry) for request in finished)
        if self._has_split:  # parts were put first, in the order in which their sizes came
            self._has_split = False
            in_order = sorted(self.todo, key=_order_of_use)
            self.todo.clear()
            self.todo.extend(in_order)
        return finished

    def _tell(self, files: Iterable[tuple[Ref, Entry]]) -> None:
        holds = self._state.freshness().holds
        ready = [pair for pair in files if pair[1].is_kept and holds(pair[1]) and pair[0].is_whole]
        self._on_ready([(ref.location, entry.version) for ref, entry in ready])

    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        return self._store.packs.exists(entry, request.name)

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        if is_pointless := self._is_pointless(request, entry):
            self._finish(request, NOTHING)
        return not is_pointless

    def _reserve_room(self, request: Request, entry: Entry) -> bool:
        if not self._fits(size := self._size(request, entry)):
            self._waiting = request
            return False
        self._reserved[request] = size
        self._total_reserved += size
        return True

    def _finish(self, request: Request, entry: Entry) -> None:
        if entry.kind != PACKED:
            file = _file_of(request)
            if request is file and entry.has_parts:  # its size is known long before
                file.feed.note(entry.length)
                self._has_split = True
            if entry.kind == OVERFLOWED:
                self._overflow.hold(request.key, entry, file)
        super()._finish(request, entry)

    def _is_pointless(self, request: Request, entry: Entry) -> bool:
        file, overflow, store = _file_of(request), self._overflow, self._store
        if (feed := file.feed).has_passed(file.step):
            return True
        if entry is not NOTHING:  # a reader who could not wait may have had it already
            was_fetched = not entry.is_stored and entry.checked > file.wanted_at
            if was_fetched or overflow.was_read_since(entry, file.wanted_at):
                return True
        if not (size := self._size(request, entry)):
            return False
        if size > overflow.share:
            return not store.kept.has_room_for(size)
        if store.is_full and feed.is_paused():
            feed.take_again()
            return True
        return store.is_full and feed.is_wasteful(overflow.share, self._state.unread)

    def _size(self, request: Request, entry: Entry) -> int:
        """Guess how much room a request's reply will need."""
        if type(request) is PartRequest:
            return 0 if request.blocks.whole.is_standalone else request.ref.length
        if entry is not NOTHING and entry.kind != OVERFLOWED and request.can_use(entry):
            return 0  # it only has to be checked
        size = max(request.ref.length, entry.length) or _file_of(request).feed.mean_size
        if not size:
            return min(self._transfers.typical_size, self._overflow.share)
        return PART_SIZE if size > request.whole_up_to else size

    def _fits(self, size: int) -> bool:
        overflow = self._overflow
        if size and overflow.is_failing:
            return False
        if size > overflow.share:  # the open pack has room for one
            return not self._total_reserved
        return not size or overflow.used + self._total_reserved + size <= overflow.share
