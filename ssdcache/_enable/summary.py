"""The line that a node prints at the end of a job."""

import enum
import json
import os
from array import array
from collections.abc import Callable

from ssdcache._base.shares import Shares
from ssdcache._base.units import size
from ssdcache._enable.board import (
    CHARGED,
    CHARGED_TO_PEERS,
    FETCHED,
    FROM_PEERS,
    PEER_BYTES,
    READ_BYTES,
    WAITED,
)

_MOST_REASONS, _MOST_FILES = 4, 3
_LONG_WAIT, _LONG_SHARE, _LITTLE_MISSED = 10**9, 0.1, 0.01  # ns; of the job's time; of its bytes
_CHECKS = (
    "That wait went on checking cached files against the source. "
    "If they never change, --immutable skips the checks."
)


class Unserved(enum.Enum):
    """Why a file under a root was read from the source, in the order of _native/hook/hook.h."""

    WAS_WRITTEN = "the job wrote to it"
    MAPPED_TO_WRITE = "it is mapped for writing"
    UNMOVABLE = "its mapping cannot be moved"
    DIRECT = "it is opened with O_DIRECT"
    CHANGED = "it changed while it was open"
    NO_ROOM = "the cache has no room for all of it"

    def record(self, path: bytes, length: int) -> bytes:
        return b"%d %d %s\0" % (length, list(Unserved).index(self), path)


def summary(facts: Callable[[str], list[bytes]], roots: list[str], took: int = 0) -> str:
    """`facts` gives the contents of the job's files whose names start in some way.

    `took` is the job's time in ns.
    """
    counts = [json.loads(data) for data in facts("counts-")]
    boards = [array("q", data) for data in facts("board-")]
    counts += [[*board[READ_BYTES : WAITED + 1], board[PEER_BYTES]] for board in boards]
    read, missed, waited, from_peers = (sum(one[column] for one in counts) for column in range(4))
    # The filler's parts arrive in any order, so a reader may have had one before it was counted.
    uncharged = sum(max(0, board[FETCHED] - board[CHARGED]) for board in boards)
    uncharged = max(0, min(read - missed, uncharged))
    of_peers = sum(max(0, board[FROM_PEERS] - board[CHARGED_TO_PEERS]) for board in boards)
    missed, from_peers = missed + uncharged, from_peers + min(uncharged, of_peers)
    reasons = [*_unserved(b"".join(facts("unserved"))), *map(os.fsdecode, facts("why-"))]
    reasons = reasons[:_MOST_REASONS]
    if read := max(read, missed):
        whys: list[str] = list(map(json.loads, facts("peers-")))
        shares = Shares(read, missed, from_peers).describe(has_peers=bool(whys))
        line = f"read {size(read)}: {shares}; waited {waited / 1e9:.1f} s."
        is_slowed = took and waited > max(_LONG_WAIT, took * _LONG_SHARE)
        if is_slowed and missed < read * _LITTLE_MISSED and not facts("immutable"):
            reasons.insert(0, _CHECKS)
        if whys and all(whys):  # the longest comes from a process that stayed to learn the cause
            reasons.insert(0, max(whys, key=len))
    elif not facts("python"):
        line = (
            "nothing was read through the cache: no Python on this node loaded ssdcache. "
            "It must be installed there, keep PYTHONPATH, and run without -E, -I or -S."
        )
    else:
        line = f"nothing was read through the cache: no file under {' or '.join(roots)} was read."
        reasons += map(os.fsdecode, facts("elsewhere"))
    return " ".join([line, *reasons, *map(os.fsdecode, facts("no-hook"))])


def _unserved(records: bytes) -> list[str]:
    lengths: dict[bytes, int] = {}
    why: dict[bytes, Unserved] = {}
    for record in records.split(b"\0")[:-1]:
        length, reason, path = record.split(b" ", 2)
        if path not in lengths:
            lengths[path], why[path] = int(length), list(Unserved)[int(reason)]
    largest = sorted(lengths, key=lengths.__getitem__, reverse=True)[:_MOST_FILES]
    named = [f"{os.fsdecode(path)} ({size(lengths[path])}: {why[path].value})" for path in largest]
    more = " and smaller files" * (len(lengths) > len(largest))
    return [f"Not served: {', '.join(named)}{more}."] if lengths else []
