"""What can be asked of the source, and its reply.

Listings and resolved folders are asked for like files. So they too are fetched in parallel, once
per node and run, and are there when the source is not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ssdcache._source.archives.members import Member
from ssdcache._source.archives.table import Indexes, Table
from ssdcache._source.base import Stat

NO_BYTES = -1  #: as the `largest` of an ask that wants only the size and version


class Copy(NamedTuple):
    """What the asker has already. While the source has the same, it sends no bytes."""

    version: int
    checked: int  #: when the source was last seen to have it, in ns since 1970
    length: int
    checksum: int


class FileAsk(NamedTuple):
    location: bytes
    largest: int  #: of a larger file, only the size and version come
    copy: Copy | None = None


class MemberAsk(NamedTuple):
    """For a member's contents. The reply has the member's size and the archive's version."""

    location: bytes  #: the archive's
    archive: Stat
    path: bytes  #: the member's own location
    member: Member
    largest: int
    copy: Copy | None = None


class Purpose(Enum):
    """Why a range is read, which decides what counts as a change and if the file stays open."""

    WHOLE_FILE = "the asker can start again, so even a new ctime is a change"
    ONE_READ = "the asker cannot start again, so a chmod must not stop it"
    MANY_READS = "as for ONE_READ, and more small ranges will follow"
    MEMBER = "it lies in a member of an archive"


class RangeAsk(NamedTuple):
    """For some ranges of one version of a file. Their bytes come end to end."""

    location: bytes
    file: Stat
    spans: tuple[tuple[int, int], ...]  #: the start and length of each
    purpose: Purpose

    @property
    def length(self) -> int:
        return sum(length for _, length in self.spans)


class VersionAsk(NamedTuple):
    """For the server's own word on a file, or on a mounted folder, whose location ends in a slash.

    The reply is as from `Posix.look_again`, with the older form of the version as its checksum.
    """

    location: bytes


class ListingAsk(NamedTuple):
    """For an encoded Listing. Its version is that of the folder, from just before it was listed."""

    location: bytes
    #: If not 0, a copy that was made since this time will do, unless the folder's mtime has moved.
    shared_since: int = 0
    copy: Copy | None = None


class FolderAsk(NamedTuple):
    """For the path of a mounted folder, with its links resolved."""

    location: bytes
    copy: Copy | None = None


class TableAsk(NamedTuple):
    """For the encoded Table of an archive, which is empty if the location is a folder."""

    location: bytes  #: the archive's, with a slash added
    indexes: Indexes
    threads: int
    listed: Table | None  #: an incomplete table, which is to be completed
    #: The checksum of an outdated table, if `listed` is that one and is to be brought up to date.
    upgrades: int | None
    warn: Callable[[str], None]
    copy: Copy | None = None


Ask = FileAsk | MemberAsk | RangeAsk | VersionAsk | ListingAsk | FolderAsk | TableAsk


class Reply(NamedTuple):
    ticket: int  #: its ask's, as `Channel.send` gave it
    error: OSError | None
    asked: int  #: no change to the file before this time was missed
    seconds: float = 0.0
    size: int = 0  #: of the data if there is any, else of the file
    version: int = 0
    checksum: int = 0
    data: bytes | None = None  #: or a view. None if the copy will do, or the file is too large
    is_outdated: bool = False  #: the source no longer has the version of the ask's copy
    is_from_peer: bool = False
    is_borrowed: bool = False  #: a peer or the node server keeps it for the job


@dataclass(slots=True)
class Attempt:
    """What is known of an ask while it is being answered. Any thread may look."""

    ticket: int
    began: float = 0.0  #: by `time.monotonic`; 0 while it waits for a thread
    size: int = 0  #: the bytes that are being sent for it, once that is known
    crowd: int = 0  #: the most asks that its channel has had open at once meanwhile
    is_outdated: bool = False  #: as in a Reply
    is_repeated: bool = False
    is_over: bool = False  #: it has had a reply, or was cancelled
