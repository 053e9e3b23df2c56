"""What readers tell the filler, as in _native/hook/notes.c. Each note takes one connection."""

import contextlib
import enum
import struct
from typing import NamedTuple

_HEAD = struct.Struct("=qqqQq")
_SPAN = struct.Struct("=qqq")
LONGEST = 8192
#: The end of a process waits at most this long for what it has read to be cached.
SETTLE_SECONDS = 10.0


class What(enum.IntFlag):
    USED = 1  #: the cache's copy is being read, so it must stay
    MISSED = 2  #: the source is being read
    OWED = 4  #: a quarter of a part has come from the source
    NEEDS_A_FILE = 8  #: it is mapped, which a file in a pack cannot be
    UNCHECKED = 16  #: the copy needs checking; with MISSED, a part has failed its checksum
    RELEASE = 32  #: the sender waits until it is closed: for good, if `part` is 1
    SETTLE = 64  #: a process is ending. It waits until all that is owed is cached
    STATUS = 128  #: a sample's file has this `struct stat`
    # In a job of several nodes. The first three have a span, and their sender waits for a verdict.
    BRING = 256  #: a read waits until its first part is cached
    RELAY = 512  #: a read waits for just its own bytes, which follow the verdict
    MAPPED = 1024  #: a new mapping waits for its parts, if the filler sees fit
    TELL = 2048  #: marks are on offer. If `part` is 1, the sender waits until all nodes have them


class Trait(enum.IntFlag):
    """The detail of a mapping's span."""

    PRIVATE = 1
    WRITABLE = 2


class Verdict(enum.IntEnum):
    REFUSED, GRANTED, SENT_BY_A_PEER = range(3)


class ReadSpan(NamedTuple):
    start: int
    stop: int
    detail: int


class Note(NamedTuple):
    what: int
    part: int = 0
    size: int = 0
    version: int = 0
    opened_at: int = 0  #: the source had this version at some time after that
    path: bytes = b""
    status: bytes = b""  #: or a span

    @property
    def span(self) -> ReadSpan:
        return ReadSpan._make(_SPAN.unpack(self.status))

    @classmethod
    def decode(cls, data: bytes) -> "Note":
        return cls._make((*_HEAD.unpack_from(data), *data[_HEAD.size :].partition(b"\0")[::2]))


def bare(what: What, part: int = 0) -> bytes:
    return _HEAD.pack(what, part, 0, 0, 0)


def settle(address: str) -> None:
    import socket

    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.settimeout(SETTLE_SECONDS)
        line.connect(address)
        line.send(bare(What.SETTLE), socket.MSG_NOSIGNAL)
        line.recv(1)
