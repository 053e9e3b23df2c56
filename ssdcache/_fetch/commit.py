"""Writing a batch of replies through to the store: first their bytes, then their rows."""

import errno
from collections.abc import Callable, Sequence

from ssdcache._base.location import holds_secret
from ssdcache._fetch.request import Goal, Kind, Reply, Request
from ssdcache._run.counters import REPLACED, Counters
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
)
from ssdcache._store.store import Store
from ssdcache._store.writer import File

Append = Callable[[Sequence[File]], list[Address | None]]


_COUNTED = (Kind.FILE, Kind.PART)
_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


def _entry_at(reply: Reply, address: Address | None, kind: int, unread: bool) -> Entry:
    _, _, asked, _, (_, version), data, checksum, _ = reply
    assert data is not None
    if not address:
        return Entry(0, len(data), checksum, version, asked)
    pack, offset = address
    return _new(Entry, (pack, len(data), checksum, version, asked, offset, 0, 0, kind, 0, unread))


class Committer:
    def __init__(self, store: Store, counters: Counters, overflow: Append | None = None) -> None:
        """`overflow` takes what has no room to be kept. Only prefetching has one."""
        self._store, self._counters, self._overflow = store, counters, overflow

    def write(self, replies: Sequence[Reply]) -> list[Entry]:
        """Store the replies' bytes, and return the entry for each: not stored if none fit."""
        self._count(replies)
        entries, unread = [NOTHING] * len(replies), self._overflow is not None
        numbers, files, local = [], [], Goal.LOCAL
        for number, reply in enumerate(replies):
            request, known, _, _, _, data, _, _ = reply
            is_special = request.blocks or request.screened or request.goal is local
            is_usual = data is not None and known is NOTHING and not is_special
            if not is_usual and (entry := self._settle(reply)) is not None:
                entries[number] = entry
            else:
                numbers.append(number)
                files.append(_new(File, (request.key, request.name, data)))
        for kind, append in ((PACKED, self._store.kept.append), (OVERFLOWED, self._overflow)):
            if not (files and append):
                continue
            addresses = append(files)
            for number, address in zip(numbers, addresses):
                entries[number] = _entry_at(replies[number], address, kind, unread)
            left = [at for at, address in enumerate(addresses) if not address]
            numbers, files = [numbers[at] for at in left], [files[at] for at in left]
            if any(replies[number].request.kind in _COUNTED for number in numbers):
                self._store.warn_full()
        return entries

    def index(self, replies: Sequence[Reply], entries: list[Entry]) -> list[Entry]:
        """Set the rows, inside `index.writing`, which ends the claims. Return them as stored."""
        keys = [reply.request.key for reply in replies]
        slots = [-1 if reply.error else reply.request.slot for reply in replies]
        slots = self._store.index.put_at(keys, entries, slots)
        return [
            self._index_one(reply, entry) if slot < 0 else entry
            for reply, entry, slot in zip(replies, entries, slots)
        ]

    def _index_one(self, reply: Reply, entry: Entry) -> Entry:
        index, key, slot = self._store.index, reply.request.key, reply.request.slot
        if slot < 0 or reply.error:
            now, slot = index.reserve(key)
            entry = self._merged(reply, entry, now)
        return entry if index.put(key, entry, slot) else entry._replace(kind=ABSENT)

    def _count(self, replies: Sequence[Reply]) -> None:
        latencies, checks, size = [], 0, 0
        for request, _, _, seconds, _, data, _, error in replies:
            if not error and request.kind in _COUNTED:
                latencies.append(seconds)
                checks += data is None
                size += len(data) if data else 0
                for piece in request.pieces:
                    size -= len(piece.data)
        if latencies:
            self._counters.add_fetches(latencies, size, checks)

    def _settle(self, reply: Reply) -> Entry | None:
        """Return a reply's entry, or None if its bytes have yet to go into a pack."""
        request, known, asked, _, stat, data, checksum, error = reply
        store = self._store
        if error or request.kind is Kind.SIZE:
            return Entry(length=stat.size)
        if request.kind is Kind.VERSION:
            return Entry(0, stat.size, checksum, stat.version, asked)
        is_same = data is None or (known.kind == PACKED and known.checksum == checksum)
        if is_same and known.is_stored:
            if known.is_standalone and known.version != stat.version:
                upgrade.move_parts(store, request.key, known, stat.version)
            return known.confirmed(stat.version, asked)
        if data is None:
            return self._settle_large(request, Entry(0, stat.size, 0, stat.version, asked))
        if request.screened and holds_secret(data):
            return NOTHING
        if blocks := request.blocks:
            whole, number = blocks.whole, request.start // PART_SIZE
            if not whole.is_standalone:
                is_part = blocks.size_at(request.start, request.start + len(data)) == PART_SIZE
                return None if is_part else blocks.write(store, request.start, data)
            if store.write_part(whole, request.name, number, data):
                return Entry(whole.pack, len(data), checksum, offset=number, kind=PART)
            return NOTHING
        if request.goal is Goal.LOCAL:
            entry = Entry(version=stat.version, checked=asked)
            return store.write_standalone(File(request.key, request.name, data), entry) or entry
        return None

    def _settle_large(self, request: Request, entry: Entry) -> Entry:
        """Find a place for a file of which only the size and version are known."""
        store = self._store
        if request.goal is not Goal.OPEN:
            if pack := store.create_standalone(request.key, request.name, entry.length):
                return entry.stored_at(pack, 0, STANDALONE, False)
            store.warn_full()
        if not entry.version:  # nothing says that the blocks of an earlier copy are this one's
            entry = entry._replace(checksum=layout.new_id())
        if request.goal in (Goal.KEEP, Goal.LOCAL):
            is_same = request.sparse.is_stored and request.sparse.same_contents(entry)
            return request.sparse.confirmed(entry.version, entry.checked) if is_same else entry
        (address,) = store.kept.append([File(request.key, request.name, b"")])
        return entry.stored_at(*address, SPARSE, False) if address else entry

    def _merged(self, reply: Reply, entry: Entry, now: Entry) -> Entry:
        """Reconcile a reply with what others have made of its row while it was on its way."""
        if reply.error:
            is_gone = reply.error.errno in (errno.ENOENT, errno.ENOTDIR)
            is_outdated = reply.request.outdated.is_stored and reply.request.is_outdated(now)
            return NOTHING if is_gone or is_outdated else now.unclaimed()
        is_confirmed = (entry.pack, entry.offset) == (reply.known.pack, reply.known.offset)
        if not (now.is_stored and reply.known.is_stored and is_confirmed):
            self._counters.row[REPLACED] += now.is_kept
        elif now.same_contents(reply.known):  # the copy that was checked, which may have moved
            return now.confirmed(entry.version, entry.checked)
        return entry
