"""One thing to get, and the source's reply to it.

Listings and resolved folders are cached like files. So they too are fetched in parallel, once per
node and run, and are there when the source is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ssdcache._base.location import show
from ssdcache._fetch.ref import Ref
from ssdcache._source.base import Stat, same_but_for_ctime
from ssdcache._store.blocks import Blocks, Piece
from ssdcache._store.entry import LARGEST_PACKED, NOTHING, SPARSE, Entry
from ssdcache._store.packs import Bytes


class Kind(Enum):
    """The names of the last four are part of their keys."""

    FILE = "the file"
    PART = "part of the file"
    LISTING = "the listing of"
    FOLDER = "the folder"
    SIZE = "the size of"
    VERSION = "the version of"  #: a file, or a mounted folder, whose location ends in a slash


class Goal(Enum):
    """What becomes of a large file. A small one is always fetched whole."""

    READ = "all its bytes are loaded"
    KEEP = "all its parts are stored in a standalone file, if that has room"
    AHEAD = "as for KEEP, or else its parts go into packs and overflow packs"
    LOCAL = "as for KEEP, and a small file is stored standalone too"
    OPEN = "only its size and version are found"


@dataclass(slots=True, eq=False)
class Request:
    ref: Ref
    key: bytes
    kind: Kind = Kind.FILE
    goal: Goal = Goal.READ
    since: int = 0  #: a check from before this time does not count, whatever the run allows
    wanted_at: int = 0  #: when a reader asked for it to be prefetched
    screened: bool = False  #: not to be stored if it holds credentials
    whole_up_to: int = LARGEST_PACKED  #: a larger file counts as large

    # Of a part, or of some pages of one.
    file: "Request | None" = None  #: the request that finishes with it
    blocks: Blocks | None = None
    start: int = 0
    is_in_member: bool = False  #: its file is a member of an archive
    pieces: Sequence[Piece] = ()  #: what the store has of it already

    # While it is under way.
    damaged: Entry = NOTHING  #: a copy whose bytes turned out to be gone
    outdated: Entry = NOTHING  #: a copy that the source is known to have replaced
    sparse: Entry = NOTHING  #: a copy in blocks, which stays if no standalone file has room
    slot: int = -1  #: of its row, if that held nothing before our claim
    began: float = 0.0
    size: int = 0  #: the bytes that the source is sending for it, once that is known
    crowd: int = 0  #: the most requests that its fetcher has awaited at once meanwhile
    done: bool = False

    # The outcome.
    entry: Entry = NOTHING  #: not stored if it had no room, or any of its parts had none
    data: bytes | Bytes | None = None
    error: OSError | None = None
    missed: bool = False  #: the source was read for it, now or by prefetching

    @property
    def name(self) -> bytes:
        """What it is called in the cache folder. A listing ends in "/" and a folder in "/."."""
        if self.blocks:
            return self.blocks.name
        return self.ref.name + b"." if self.kind is Kind.FOLDER else self.ref.name

    def can_use(self, entry: Entry) -> bool:
        """Tell whether an entry points at a copy that has not failed this request."""
        if entry.kind == SPARSE and self.goal is not Goal.OPEN:
            wants_one_file = self.goal in (Goal.KEEP, Goal.LOCAL)
            if wants_one_file or not entry.has_parts:
                return False
        return entry.is_stored and not (self.damaged.is_stored and entry.same_copy(self.damaged))

    def is_outdated(self, entry: Entry) -> bool:
        """Tell whether the source is known to have another version than this copy."""
        if self.outdated.is_stored and self.outdated.same_copy(entry):
            return True
        version = self.ref.version  # if only the ctime differs, the copy's version may lack one
        return (
            self.kind is Kind.FILE
            and version > 0
            and not same_but_for_ctime(version, entry.version)
        )

    def __str__(self) -> str:
        return f"{self.kind.value} {show(self.ref.location)}"


class Reply(NamedTuple):
    request: Request
    known: Entry  #: the cached copy, unless the source has shown it to be outdated
    asked: int  #: no change to the file before this time was missed
    seconds: float = 0.0
    stat: Stat = Stat(0, 0)
    data: bytes | None = None  #: or a view. None if the cached copy will do, or it comes in parts
    checksum: int = 0
    error: OSError | None = None
