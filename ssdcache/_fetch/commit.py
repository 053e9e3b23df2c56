"""Writing a batch of replies through to the store: first their bytes, then their rows."""

import errno
import time
from collections.abc import Callable, Sequence

from ssdcache._base.location import holds_secret
from ssdcache._fetch.request import Goal, Kind, PartRequest, Request
from ssdcache._run.counters import BYTES_FROM_PEERS, PEER_HITS, REPLACED, Counters
from ssdcache._run.state import RunState
from ssdcache._store import layout, upgrade
from ssdcache._store.appender import Address
from ssdcache._store.entry import (
    ABSENT,
    NOTHING,
    OVERFLOWED,
    PACKED,
    PART,
    PART_SIZE,
    SPARSE,
    STANDALONE,
    Entry,
    new_entry,
)
from ssdcache._store.packs import checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile
from ssdcache._transfer.asks import Reply

Append = Callable[[Sequence[NewFile]], list[Address | None]]

_COUNTED = (Kind.FILE, Kind.PART)
_NOWHERE = (0, 0)
_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


class Committer:
    def __init__(
        self, store: Store, state: RunState, counters: Counters, overflow: Append | None = None
    ) -> None:
        """`overflow` takes what has no room to be kept. Only prefetching has one."""
        self._store, self._state, self._counters, self._overflow = store, state, counters, overflow
        self._peer_mark = state.peer_mark()

    def write(self, requests: Sequence[Request], replies: list[Reply]) -> list[Entry]:
        """Store the replies' bytes, and return the entry for each: not stored if none fit.

        The reply for a part that has pieces is replaced by one with all of its bytes.
        """
        self._count(requests, replies)
        entries = [NOTHING] * len(replies)
        kept: dict[int, NewFile] = {}
        borrowed: dict[int, NewFile] = {}
        local, store = Goal.LOCAL, self._store
        for number, (request, reply) in enumerate(zip(requests, replies)):
            if reply.is_outdated:
                request.outdated, request.known = request.known, NOTHING
            is_part = type(request) is PartRequest
            if is_part:
                reply = replies[number] = _with_its_pieces(request, reply)
            is_new = reply.data is not None and request.known is NOTHING
            is_usual = is_new and not (is_part or request.screened or request.goal is local)
            if not is_usual and (entry := self._settle(request, reply)) is not None:
                entries[number] = entry
            else:
                files = borrowed if reply.is_borrowed and request.goal is not Goal.KEEP else kept
                files[number] = _new(NewFile, (request.key, request.name, reply.data))
        left = self._append(store.kept.append, PACKED, kept, replies, entries)
        if any(requests[number].kind in _COUNTED for number in left):
            store.warn_full()
        left |= self._append(store.borrowed.append, PACKED, borrowed, replies, entries)
        if left and self._overflow:
            in_order = {number: left[number] for number in sorted(left)}
            self._append(self._overflow, OVERFLOWED, in_order, replies, entries)
        return entries

    def index(
        self, requests: Sequence[Request], replies: Sequence[Reply], entries: list[Entry]
    ) -> list[Entry]:
        """Set the rows, inside `index.writing`, which ends the claims. Return them as stored."""
        slots = [-1 if reply.error else request.slot for request, reply in zip(requests, replies)]
        slots = self._store.index.put_at([request.key for request in requests], entries, slots)
        return [
            self._index_one(request, reply, entry) if slot < 0 else entry
            for request, reply, entry, slot in zip(requests, replies, entries, slots)
        ]

    def _append(
        self,
        append: Append,
        kind: int,
        files: dict[int, NewFile],
        replies: Sequence[Reply],
        entries: list[Entry],
    ) -> dict[int, NewFile]:
        """Store files, by their replies' numbers, and set their entries. Return those left over."""
        left, is_ahead = {}, self._overflow is not None
        for number, address in zip(files, append([*files.values()]) if files else ()):
            reply = replies[number]
            contents = reply.size, reply.checksum, reply.version
            if address:
                unread = is_ahead and (self._peer_mark if reply.is_from_peer else 1)
                entries[number] = new_entry(address, kind, *contents, reply.asked, unread)
            else:
                # Such a row says when a reader had the file, and a peer's check may be far older.
                had = time.time_ns() if reply.is_from_peer else reply.asked
                entries[number] = new_entry(_NOWHERE, ABSENT, *contents, had, False)
                left[number] = files[number]
        return left

    def _index_one(self, request: Request, reply: Reply, entry: Entry) -> Entry:
        index, key, slot = self._store.index, request.key, request.slot
        if slot < 0 or reply.error:
            now, slot = index.reserve(key)
            entry = self._merged(request, reply, entry, now)
        return entry if index.put(key, entry, slot) else entry._replace(kind=ABSENT)

    def _count(self, requests: Sequence[Request], replies: Sequence[Reply]) -> None:
        """Before the rows, or the count would lag behind a reader, and a kill would lose it."""
        counted = [
            reply
            for request, reply in zip(requests, replies)
            if not reply.error and request.kind in _COUNTED
        ]
        if from_peers := [reply for reply in counted if reply.is_from_peer]:
            counted = [reply for reply in counted if not reply.is_from_peer]
            sizes = [reply.size for reply in from_peers if reply.data is not None]
            self._counters.row[PEER_HITS] += len(sizes)
            self._counters.row[BYTES_FROM_PEERS] += sum(sizes)
        if counted:
            sizes = [reply.size for reply in counted if reply.data is not None]
            latencies = [reply.seconds for reply in counted]
            self._counters.add_fetches(latencies, sum(sizes), len(counted) - len(sizes))

    def _settle(self, request: Request, reply: Reply) -> Entry | None:
        """Return a reply's entry, or None if its bytes have yet to go into a pack."""
        store, known, data = self._store, request.known, reply.data
        if reply.error or request.kind is Kind.SIZE:
            return Entry(length=reply.size)
        seen = Entry(length=reply.size, version=reply.version, checked=reply.asked)
        if request.kind is Kind.VERSION:
            return seen._replace(checksum=reply.checksum)
        is_same = data is None or (known.kind == PACKED and known.checksum == reply.checksum)
        if is_same and known.is_stored:
            if known.is_standalone and known.version != reply.version:
                upgrade.move_parts(store, request.key, known, reply.version)
            return known.confirmed(reply.version, reply.asked)
        if data is None:
            return self._settle_large(request, seen)
        if request.screened and holds_secret(bytes(data)):
            return NOTHING
        if isinstance(request, PartRequest):
            return self._settle_part(request, data, reply)
        if request.goal is Goal.LOCAL:
            file, entry = NewFile(request.key, request.name, data), seen._replace(length=0)
            return store.write_standalone(file, entry, reply.is_borrowed) or entry
        return None

    def _settle_part(self, part: PartRequest, data: bytes, reply: Reply) -> Entry | None:
        blocks, number = part.blocks, part.start // PART_SIZE
        if not blocks.whole.is_standalone:
            if blocks.size_at(part.start, part.stop) == PART_SIZE:
                return None
            return blocks.write(self._store, part.start, data, reply.is_borrowed)
        if self._store.write_part(blocks.whole, part.name, number, data):
            return Entry(blocks.whole.pack, len(data), reply.checksum, offset=number, kind=PART)
        return NOTHING

    def _settle_large(self, request: Request, entry: Entry) -> Entry:
        """Find a place for a file of which only the size and version are known."""
        store = self._store
        # Its parts then have different owners, and only in packs can the borrowed ones go alone.
        is_spread = store.has_peers and entry.version != 0 and not self._state.reads_by_home()
        needs_one_file = request.goal in (Goal.KEEP, Goal.LOCAL)
        if needs_one_file or not (is_spread or request.goal is Goal.OPEN):
            key, is_borrowed = request.key, is_spread and request.goal is Goal.LOCAL
            if pack := store.create_standalone(key, request.name, entry.length, 0, is_borrowed):
                return entry.stored_at(pack, 0, STANDALONE, False)
            store.warn_full()
        if not entry.version:  # nothing says that the blocks of an earlier copy are this one's
            entry = entry._replace(checksum=layout.new_id())
        if needs_one_file:
            is_same = request.sparse.is_stored and request.sparse.same_contents(entry)
            return request.sparse.confirmed(entry.version, entry.checked) if is_same else entry
        (address,) = store.kept.append([NewFile(request.key, request.name, b"")])
        return entry.stored_at(*address, SPARSE, False) if address else entry

    def _merged(self, request: Request, reply: Reply, entry: Entry, now: Entry) -> Entry:
        """Reconcile a reply with what others have made of its row while it was on its way."""
        if reply.error:
            is_gone = reply.error.errno in (errno.ENOENT, errno.ENOTDIR)
            is_outdated = request.outdated.is_stored and request.is_outdated(now)
            return NOTHING if is_gone or is_outdated else now.unclaimed()
        known = request.known
        is_confirmed = (entry.pack, entry.offset) == (known.pack, known.offset)
        if is_confirmed and layout.is_borrowed(known.pack) and not now.is_stored:  # it was evicted
            return NOTHING
        if not (now.is_stored and known.is_stored and is_confirmed):
            self._counters.row[REPLACED] += now.is_kept
        elif now.same_contents(known):  # the copy that was checked, which may have moved
            return now.confirmed(entry.version, entry.checked)
        return entry


def _with_its_pieces(part: Request, reply: Reply) -> Reply:
    if not (isinstance(part, PartRequest) and part.pieces and reply.data is not None):
        return reply
    data = part.completed(reply.data)
    return reply._replace(data=data, size=len(data), checksum=checksum(data))
