"""One thing to get from the source, and the request that gets it.

Listings and resolved folders are cached like files. So they too are fetched in parallel, once per
node and run, and are there when the source is not.
"""

import time
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ssdcache._base.location import public_name, show
from ssdcache._source.base import ChangedError, Stat
from ssdcache._source.posix import real_folder
from ssdcache._source.source import Source, is_silence, retrying
from ssdcache._store.entry import NOTHING, PART_SIZE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._watch.board import RETRIES

if TYPE_CHECKING:
    from ssdcache._fetch.session import Session

LARGEST_PACKED = 8 << 20


class Kind(Enum):
    FILE = "the file"
    PART = "part of the file"
    LISTING = "the listing of"
    FOLDER = "the folder"
    SIZE = "the size of"


@dataclass(slots=True, eq=False)
class Item:
    location: bytes
    key: bytes
    kind: Kind = Kind.FILE
    version: int = 0  #: as a listing of this run gave it
    tag: Any = None  #: for the caller
    whole: Entry = NOTHING  #: of a part
    number: int = 0  #: of a part
    alone: bool = False  #: to be stored as a file of its own
    screened: bool = False  #: not to be stored if it holds credentials

    # While it is under way.
    bad: Entry = NOTHING  #: an entry whose bytes turned out to be gone
    place: int = -1  #: of its row, if that held nothing before our claim
    outdated: Entry = NOTHING  #: a copy that the source is known to have replaced
    began: float = 0.0
    done: bool = False

    # The outcome. `data` stays None for a file that stands alone.
    entry: Entry = NOTHING
    data: bytes | Bytes | None = None
    error: OSError | None = None
    missed: bool = False  #: the source was read for it, now or ahead of need

    @classmethod
    def about(cls, kind: Kind, location: bytes, source: Source, tag: Any = None) -> "Item":
        key = xxh3_128_digest(kind.name.encode() + source.key(location))
        return cls(location, key, kind, tag=tag)

    @property
    def name(self) -> bytes:
        """What it is called in the cache folder. A listing ends in "/" and a folder in "/."."""
        return public_name(self.location) + (b"." if self.kind is Kind.FOLDER else b"")

    def __str__(self) -> str:
        return f"{self.kind.value} {show(self.location)}"


class Reply(NamedTuple):
    item: Item
    known: Entry  #: the cached copy, unless the source has shown it to be outdated
    asked: int  #: no change to the file before this time was missed
    seconds: float = 0.0
    stat: Stat = Stat(0, 0)
    data: bytes | None = None
    checksum: int = 0
    error: OSError | None = None


def ask(request: tuple["Session", Item, Entry]) -> Reply:
    """Ask the source, in a thread of the pool."""
    session, item, known = request
    asked, item.began = time.time_ns(), time.monotonic()
    if item.done:
        return Reply(item, known, asked)
    location = item.location

    def wanted(stat: Stat) -> bool:
        nonlocal known
        session.health.answered(location)
        if stat.version and stat.version == known.version:
            return False
        if known.kind:
            item.outdated, known = known, NOTHING
        return stat.size <= LARGEST_PACKED and item.kind is Kind.FILE

    def once() -> tuple[Stat, bytes | None]:
        backend = session.source.backend(location)
        if item.kind is Kind.FILE or item.kind is Kind.SIZE:
            return backend.read(location, wanted, bool(known.version) or item.kind is Kind.SIZE)
        if item.kind is Kind.PART:
            stat, start = Stat(item.whole.length, item.whole.version), item.number * PART_SIZE
            data = backend.read_range(location, stat, start, min(PART_SIZE, stat.size - start))
        elif item.kind is Kind.LISTING:
            data = backend.list(location).encode()
        else:
            data = real_folder(location)
        return Stat(len(data), 0), data

    def again(attempt: int, error: OSError) -> bool:
        if item.done or (item.kind is Kind.PART and isinstance(error, ChangedError)):
            return False
        if not is_silence(error):
            session.health.answered(location)
        elif known.kind and session.health.is_down(location):  # the cached copy will do
            return False
        session.board.row[RETRIES] += 1
        return True

    try:
        stat, data = retrying(location, once, again)
    except OSError as error:
        if not is_silence(error):
            session.health.answered(location)
        return Reply(item, known, asked, error=error)
    session.health.answered(location)
    checksum = 0 if data is None else xxh3_64_intdigest(data)
    return Reply(item, known, asked, time.monotonic() - item.began, stat, data, checksum)
