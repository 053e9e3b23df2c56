"""What a process and its node server say to each other. Wants and answers also go between nodes.

Every message is MessagePack of a fixed type, and is checked against that type when it is decoded.
"""

import socket
import struct
from enum import IntEnum

import msgspec

from ssdcache._source.archives.members import Member

_LENGTH = struct.Struct("<I")


class Want(msgspec.Struct, array_like=True, gc=False):
    """For a whole file, for a range of one if `length` is set, or for a `member` of one."""

    location: bytes
    largest: int = 0  #: of a larger file or member, only the size and version come
    version: int = 0  #: the file's. Only a whole file can do without, and is then checked instead
    size: int = 0  #: the file's, with the version
    start: int = 0
    length: int = 0
    path: bytes = b""  #: the member's own location
    member: Member | None = None
    is_own: bool = False  #: the asker's node keeps it, so only a node that has it already is tried
    is_table: bool = False  #: in place of a whole file, its table of members


class Outcome(IntEnum):
    FOUND = 0
    LACKING = 1  #: for whatever reason, which the source will tell if it is the source's
    AGAIN = 2  #: the response had no room for it


class Answer(msgspec.Struct, array_like=True, gc=False):
    outcome: Outcome
    size: int = 0
    version: int = 0
    checksum: int = 0
    age: int = 0  #: the nanoseconds since the source was last seen to have this version
    data: memoryview | None = None


class Terms(msgspec.Struct, array_like=True, frozen=True):
    """How fresh a copy must be, by times in ns. 0 sets no bound."""

    since: int = 0  #: it was checked since then
    pass_began: int = 0  #: its node has made the check of a pass since then


class Greeting(msgspec.Struct, array_like=True, tag=True):
    """From a process, first."""

    roots: list[bytes]  #: those of `run` or `enable`, if it has any


class Welcome(msgspec.Struct, array_like=True, tag=True):
    pid: int  #: the server's


class Wants(msgspec.Struct, array_like=True, tag=True):
    """From a process. Its times count from 1970. With no wants, it tells of a new pass."""

    pid: int
    first: int  #: the number of the first, by which its answer is known. The others follow on
    wants: list[Want]
    terms: Terms
    typical_size: int
    url_options: int  #: a hash of the process's `storage_options`
    endpoints: set[bytes]  #: where the process finds the URLs among them


class Offer(msgspec.Struct, array_like=True, tag=True):
    """From a filler: the other nodes are to learn what its job has marked as written.

    The answer comes once they have. It is lacking if there are none.
    """

    number: int
    folder: str  #: the job's


class Answers(msgspec.Struct, array_like=True, tag=True):
    numbers: list[int]
    answers: list[Answer]
    sent: int = 0  #: when the call to the peer began, in ns since 1970. Ages count back from this
    transit: float = 0.0  #: the seconds that the call took, less the peer's wait for the source
    is_from_peer: bool = False  #: else this node's server had it, or fetched it


class Alone(msgspec.Struct, array_like=True, tag=True):
    """From the server: why this node shares with none, or not with all. Empty if it does."""

    reason: str


ToServer = Greeting | Wants | Offer
ToProcess = Welcome | Answers | Alone

encode = msgspec.msgpack.encode


def send(line: socket.socket, message: ToServer | ToProcess) -> None:
    frame = bytearray(_LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    line.sendall(frame, socket.MSG_NOSIGNAL)


def receive(line: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(_exactly(line, _LENGTH.size))
    return _exactly(line, length)


def _exactly(line: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (more := line.recv(length - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data
