"""One thing to get, from the store if it can be, and else by an ask."""

from collections.abc import Sequence
from enum import Enum

from ssdcache._base.location import show
from ssdcache._fetch.ref import Ref
from ssdcache._source.base import Stat, same_but_for_ctime
from ssdcache._store.blocks import Blocks, Piece, gaps
from ssdcache._store.entry import LARGEST_PACKED, NOTHING, PART_SIZE, SPARSE, Entry
from ssdcache._store.packs import Bytes
from ssdcache._transfer.asks import (
    NO_BYTES,
    Ask,
    Copy,
    FileAsk,
    FolderAsk,
    ListingAsk,
    MemberAsk,
    Purpose,
    RangeAsk,
    VersionAsk,
)

_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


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


class Request:
    """For a file or a member. There is one for each miss, so making it sets only what it must."""

    kind = Kind.FILE
    since = 0  #: a check from before this time does not count, whatever the run allows
    screened = False  #: not to be stored if it holds credentials
    whole_up_to = LARGEST_PACKED  #: a larger file counts as large

    # The copies that it has met.
    known = NOTHING  #: the one that the cache had when it was asked for
    damaged = NOTHING  #: one whose bytes turned out to be gone
    outdated = NOTHING  #: one that the source is known to have replaced
    sparse = NOTHING  #: one in blocks, which stays if no standalone file has room

    # While it is asked for.
    ticket = -1
    slot = -1  #: of its row, if that held nothing before our claim

    # The outcome.
    done = False
    entry = NOTHING  #: not stored if it had no room, or any of its parts had none
    data: bytes | Bytes | None = None
    error: OSError | None = None
    missed = False  #: the source or a peer was read for it, now or by prefetching
    from_peers = 0  #: how many of its bytes they sent

    def __init__(self, ref: Ref, key: bytes, goal: Goal = Goal.READ) -> None:
        self.ref, self.key, self.goal = ref, key, goal

    @property
    def name(self) -> bytes:
        """What it is called in the cache folder."""
        return self.ref.name

    @property
    def copy(self) -> Copy | None:
        if (known := self.known) is NOTHING:
            return None
        return _new(Copy, (known.version, known.checked, known.length, known.checksum))

    @property
    def is_private(self) -> bool:
        """No other node may answer it: it may hold credentials, or needs the source's word now."""
        is_pinned = self.ref.is_whole and self.ref.size > 0
        return self.screened or self.since > 0 or is_pinned or self.outdated.is_stored

    def ask(self) -> Ask:
        ref, largest, copy = self.ref, self.whole_up_to, self.copy
        if ref.member:
            archive = _new(Stat, (ref.size, ref.version))
            return _new(
                MemberAsk, (ref.location, archive, ref.path, ref.listed, largest, self.copy)
            )
        return _new(FileAsk, (ref.location, largest, copy))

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


class Inquiry(Request):
    """For a listing, a resolved folder, a size or a version."""

    #: Each rank begins a run of its own, and a listing from just before a run would not count in
    #: it. So a rank also takes one that was made since this time, unless the folder has changed.
    shared_since = 0

    def __init__(self, location: bytes, key: bytes, kind: Kind) -> None:
        super().__init__(Ref(location), key)
        self.kind = kind

    @property
    def name(self) -> bytes:
        """A listing's ends in "/" and a folder's in "/."."""
        return self.ref.name + b"." if self.kind is Kind.FOLDER else self.ref.name

    def ask(self) -> Ask:
        location = self.ref.location
        if self.kind is Kind.LISTING:
            return ListingAsk(location, self.shared_since, self.copy)
        if self.kind is Kind.FOLDER:
            return FolderAsk(location, self.copy)
        return FileAsk(location, NO_BYTES) if self.kind is Kind.SIZE else VersionAsk(location)


class PartRequest(Request):
    """For whole pages within one part of a file. It goes by its first block's key."""

    kind = Kind.PART
    pieces: Sequence[Piece] = ()  #: what the store has of it already

    #: The request for the whole file, if that finishes only when all its parts have.
    file: Request | None = None

    def __init__(self, of: Request, start: int, stop: int, is_exact: bool = False) -> None:
        """`of` has found the file's version. Unless it `is_exact`, a chmod does not change that."""
        ref, blocks = of.ref, Blocks(of.key, of.name, of.entry)
        size = of.entry.length if ref.is_whole else ref.size
        span = Ref(ref.location, ref.offset + start, stop - start, of.entry.version, size)
        super().__init__(span, blocks.key_at(start, blocks.size_at(start, stop)))
        self.blocks, self.start, self.stop, self.screened = blocks, start, stop, of.screened
        self._purpose = Purpose.ONE_READ
        if ref.member:
            self._purpose = Purpose.MEMBER
        elif is_exact:
            self._purpose = Purpose.WHOLE_FILE
        elif stop - start < PART_SIZE and size > LARGEST_PACKED:
            self._purpose = Purpose.MANY_READS

    @property
    def name(self) -> bytes:
        return self.blocks.name

    def ask(self) -> Ask:
        ref, shift = self.ref, self.ref.offset - self.start
        spans = tuple((shift + start, stop - start) for start, stop in self.missing())
        return RangeAsk(ref.location, Stat(ref.size, ref.version), spans, self._purpose)

    def missing(self) -> list[tuple[int, int]]:
        return gaps(self.pieces, self.start, self.stop)

    def completed(self, fetched: bytes) -> bytes:
        """Return its bytes, given those that its `pieces` lack, end to end."""
        pieces = list(self.pieces)
        for start, stop in self.missing():
            pieces.append(Piece(start, fetched[: stop - start]))
            fetched = fetched[stop - start :]
        pieces.sort(key=lambda piece: piece.start)
        return b"".join([piece.data for piece in pieces])  # type: ignore[misc,unused-ignore]
