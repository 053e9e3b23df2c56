"""Fetching ahead of need: nothing is loaded, nobody is awaited, and errors are left to readers.

Nothing is asked for unless it could be put somewhere, even if the cache is full when it comes.
"""

from collections.abc import Sequence

from ssdcache._fetch.bulk import Lot
from ssdcache._fetch.fetcher import UNLIMITED, FetchContext, Fetcher
from ssdcache._fetch.request import Request
from ssdcache._prefetch.feeds import Wish, Wishes
from ssdcache._prefetch.overflow import Overflow
from ssdcache._store.entry import LARGEST_PACKED, NOTHING, OVERFLOWED, PACKED, PART_SIZE, Entry


def _wish_of(request: Request) -> Wish:
    wish = request.file or request
    assert isinstance(wish, Wish)
    return wish


class AheadFetcher(Fetcher):
    """Each of its requests is a `Wish`, and each lot is `Wishes`."""

    def __init__(self, context: FetchContext, memory: int, overflow: Overflow) -> None:
        super().__init__(context, memory, overflow.append)
        self._overflow = overflow
        self._reserved: dict[Request, int] = {}  # the room that each may need
        self._total_reserved = 0
        self._size_in_bulk = 0  # the room that each file in bulk may need
        self._waiting: Request | None = None  # for room, at the head of `todo`
        self._has_split = False

    def can_go_on(self) -> bool:
        """Make what room can be made, and tell whether the next request can be dealt with."""
        self._overflow.tidy(is_short=self._waiting is not None)
        self._reserved = {one: size for one, size in self._reserved.items() if one in self.asked}
        unreserved = self.under_way - len(self._reserved)  # they set out in bulk
        self._total_reserved = sum(self._reserved.values()) + unreserved * self._size_in_bulk
        if self.todo and (request := self.todo[0]) is self._waiting:
            entry = self._store.index.get(request.key)
            is_over = request.done or self._is_pointless(request, entry)
            if not (is_over or self._fits(self._size(request, entry))):
                return False
        self._waiting = None
        return bool(self.todo or self.lots)

    def step(self, most: int = UNLIMITED) -> list[Request]:
        finished = super().step(most)
        for request in finished:
            request.data = None  # an overflow pack keeps the wish
            if not request.entry.has_parts and (feed := _wish_of(request).feed):
                feed.note(request.entry.length)
        if self._has_split:  # parts were put first, in the order in which their sizes came
            self._has_split = False
            in_order = sorted(self.todo, key=lambda one: (_wish_of(one).turn, one.start))
            self.todo.clear()
            self.todo.extend(in_order)
        return finished

    def _admit(self, lot: Lot, count: int) -> int:
        assert isinstance(lot, Wishes)
        size, overflow = lot.feed.mean_size, self._overflow
        if not 0 < size <= LARGEST_PACKED or overflow.is_failing or lot.feed.has_passed(lot.step):
            return 0
        free = max(0, overflow.share - overflow.used - self._total_reserved)
        if count := super()._admit(lot, min(count, free // size)):
            self._size_in_bulk = size
            self._total_reserved += count * size
        return count

    def _sift(self, lot: Lot, numbers: Sequence[int]) -> Sequence[int]:
        """A fresh copy in a pack only has to come into the page cache."""
        exists, holds, others = self._store.packs.exists, self._state.freshness().holds, []
        entries, _ = self._store.index.find_all([lot.keys[number] for number in numbers])
        for number, entry in zip(numbers, entries):
            ref = lot.refs[number]
            is_fresh = entry.kind == PACKED and holds(entry, ref.version, ref.location)
            if is_fresh and exists(entry, b""):
                lot.stored(entry.length)
            else:
                others.append(number)
        return others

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

    def _on_claimed(self, request: Request) -> None:
        self._finish(request, NOTHING)

    def _on_asking(self, request: Request, is_claimed: bool) -> bool:
        if not is_claimed:  # nobody could find what it brought
            self._finish(request, NOTHING)
        return is_claimed

    def _finish(self, request: Request, entry: Entry) -> None:
        wish = _wish_of(request)
        if request is wish and entry.has_parts and wish.feed:  # its size is known long before
            wish.feed.note(entry.length)
            self._has_split = True
        if entry.kind == OVERFLOWED:
            self._overflow.hold(request.key, entry, wish)
        super()._finish(request, entry)

    def _is_pointless(self, request: Request, entry: Entry) -> bool:
        wish, overflow, kept = _wish_of(request), self._overflow, self._store.kept
        feed = wish.feed
        assert feed
        if feed.has_passed(wish.step):
            return True
        if entry is not NOTHING:  # a reader who could not wait may have had it already
            was_fetched = not entry.is_stored and entry.checked > request.wanted_at
            if was_fetched or overflow.was_read_since(entry, request.wanted_at):
                return True
        if not (size := self._size(request, entry)):
            return False
        if size > overflow.share:
            return not kept.has_room_for(size)
        if kept.is_full and feed.is_paused():
            feed.take_again()
            return True
        return kept.is_full and feed.is_wasteful(overflow.share, self._state.unread)

    def _size(self, request: Request, entry: Entry) -> int:
        """Guess how much room a request's reply will need."""
        if request.blocks:
            return 0 if request.blocks.whole.is_standalone else request.ref.length
        if entry.is_stored and entry.kind != OVERFLOWED and request.can_use(entry):
            return 0  # it only has to be checked
        feed = _wish_of(request).feed
        size = max(request.ref.length, entry.length) or (feed.mean_size if feed else 0)
        if not size:
            return min(self._downloads.typical_size, self._overflow.share)
        return PART_SIZE if size > request.whole_up_to else size

    def _fits(self, size: int) -> bool:
        overflow = self._overflow
        if size and overflow.is_failing:
            return False
        if size > overflow.share:  # the open pack has room for one
            return not self._total_reserved
        return not size or overflow.used + self._total_reserved + size <= overflow.share
