"""Writing the source's replies through to the store."""

import errno
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ssdcache._base.location import holds_secret
from ssdcache._fetch.item import Kind, Reply
from ssdcache._store.entry import ABSENT, ALONE, NOTHING, PACKED, PART, STREAMED, Entry
from ssdcache._store.store import Place
from ssdcache._store.writer import File
from ssdcache._watch.board import BYTES_FETCHED, CHECKS, FETCHES, REPLACED

if TYPE_CHECKING:
    from ssdcache._fetch.session import Session

Overflow = Callable[[Sequence[File]], list[Place | None]]


def write(session: "Session", replies: Sequence[Reply], overflow: Overflow | None) -> list[Entry]:
    """Store the replies' bytes, and return the entry for each. Its kind is ABSENT if none fit."""
    store = session.store
    entries, loose, ahead = [], [], overflow is not None
    for number, reply in enumerate(replies):
        entry = _count_and_settle(session, reply)
        if entry is None:
            assert reply.data is not None
            entry = Entry(0, len(reply.data), reply.checksum, reply.stat.version, reply.asked)
            loose.append((number, File(reply.item.key, reply.item.name, reply.data)))
        entries.append(entry)
    for kind, append in ((PACKED, store.append), (STREAMED, overflow)):
        if loose and append:
            places = append([file for _, file in loose])
            for (number, _), place in zip(loose, places):
                if place:
                    facts = entries[number][1:5]
                    entries[number] = Entry(place[0], *facts, place[1], 0, 0, kind, 0, ahead)
            loose = [one for one, place in zip(loose, places) if not place]
            if any(replies[number].item.kind is Kind.FILE for number, _ in loose):
                store.warn_full()
    return entries


def _count_and_settle(session: "Session", reply: Reply) -> Entry | None:
    """Return a reply's entry, or None if its bytes have yet to go into a pack."""
    item, known, asked, seconds, stat, data, checksum, error = reply
    store, board = session.store, session.board
    if error or item.kind is Kind.SIZE:
        return Entry(length=stat.size)
    if item.kind is Kind.FILE or item.kind is Kind.PART:
        board.add_latency(seconds)
        board.row[CHECKS if data is None else FETCHES] += 1
        board.row[BYTES_FETCHED] += len(data or b"")
    if known.kind and (data is None or (known.kind == PACKED and known.checksum == checksum)):
        return Entry(*known[:3], stat.version, asked, known.offset, 0, 0, known.kind)
    if data is None:
        pack = store.create_alone(item.key, item.name, stat.size)
        if not pack:
            store.warn_full()
        return Entry(pack, stat.size, 0, stat.version, asked, kind=ALONE if pack else ABSENT)
    if item.screened and holds_secret(data):
        return NOTHING
    if item.kind is Kind.PART:
        if store.write_part(item.whole, item.name, item.number, data):
            return Entry(item.whole.pack, len(data), checksum, offset=item.number, kind=PART)
        return NOTHING
    if item.alone:
        entry = Entry(version=stat.version, checked=asked)
        return store.write_alone(File(item.key, item.name, data), entry) or entry
    return None


def index(session: "Session", reply: Reply, entry: Entry) -> Entry:
    """Set a reply's row, which ends the claim on it. Return the entry as stored."""
    place = reply.item.place
    if place < 0 or reply.error:
        now, place = session.store.index.reserve(reply.item.key)
        entry = _merged(session, reply, entry, now)
    is_stored = session.store.index.put(reply.item.key, entry, place)
    return entry if is_stored else entry._replace(kind=ABSENT)


def _merged(session: "Session", reply: Reply, entry: Entry, now: Entry) -> Entry:
    if reply.error:
        gone = reply.error.errno in (errno.ENOENT, errno.ENOTDIR)
        gone |= bool(reply.item.outdated.kind) and reply.item.outdated.version == now.version
        entry = NOTHING if gone else now._replace(claimant=0, claimed=0)
    elif now.kind and reply.known.kind and entry.pack == reply.known.pack:
        if now[1:4] == reply.known[1:4]:  # the same copy, which may have been moved since
            entry = Entry(*now[:3], entry.version, entry.checked, now.offset, 0, 0, now.kind)
    else:
        session.board.row[REPLACED] += now.kind in (PACKED, ALONE)
    return entry
