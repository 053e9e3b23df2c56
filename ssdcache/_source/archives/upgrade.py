"""Bringing a table of revision 0 up to date, without scanning a tar again.

The scan that made it took any zeros in a tar for its end. It believed a zip's directory unchecked,
and kept the bytes of the names in it, whatever their encoding.

Such a table or index is upgraded on first use, even for an immutable source, and the cached members
stay. That reads the end of a tar and of each tar inside it, or a zip's directory and the header of
each cached member. If the archive is out of reach, a table that `looks_sound` is used as it is.
"""

import dataclasses

import numpy as np

from ssdcache._source.archives import tar
from ssdcache._source.archives.ending import check_the_end, could_be_padding
from ssdcache._source.archives.headers import BLOCK, Parser
from ssdcache._source.archives.members import (
    REVISION,
    ArchiveError,
    ArchiveFile,
    MemberKind,
    Members,
)

_IN_A_ZIP = [
    MemberKind.STORED,
    MemberKind.DEFLATED,
    MemberKind.ENCRYPTED,
    MemberKind.OTHER_METHOD,
    MemberKind.TOO_LARGE,
]
_MOST_OVERHEAD = 1024  # of a zip's member, beside its name: its header, fields and descriptor


def is_of_a_zip(members: Members) -> bool:
    return bool(np.isin(members.rows["kind"], _IN_A_ZIP).any())


def upgraded_tar(members: Members, file: ArchiveFile) -> Members | None:
    """Return a tar's table if it still holds, by a look at how it and each tar inside it end."""

    def holds(span: tuple[int, int, int]) -> bool:
        start, position, end = span
        parser = Parser(file._replace(size=end))
        if start == position and (end - start < BLOCK or not tar.is_tar(parser.peek(start, BLOCK))):
            return True  # only its name is a tar's
        try:
            while entry := parser.entry(position):
                if entry.member.kind == MemberKind.TAR and members.is_complete:
                    return False
                position = entry.end
            check_the_end(parser, start, position, end)
        except ArchiveError:
            return False
        return True

    is_sound = all(file.each(holds, _tars(members, file.size)))
    return dataclasses.replace(members, revision=REVISION) if is_sound else None


def looks_sound(members: Members, size: int) -> bool:
    """Judge a table by itself, for when its archive is out of reach."""
    if not is_of_a_zip(members):
        spans = _tars(members, size)
        return all(
            at == start or could_be_padding(end - at, end - start) for start, at, end in spans
        )
    # Members that the directory lost were counted to the one before them.
    own = members.rows[: members.own]
    room = own["size"] + own["size"] // 64 + np.diff(members.starts[: members.own + 1])
    is_utf8 = members.joined.decode(errors="ignore").encode() == members.joined
    return is_utf8 and bool((own["length"] <= room + _MOST_OVERHEAD).all())


def _tars(members: Members, size: int) -> list[tuple[int, int, int]]:
    """Return where each tar starts, where its last listed member ends, and where it ends."""
    rows = members.rows
    ends = rows["offset"] + rows["length"] + -rows["length"] % BLOCK
    spans = [(0, int(ends[: members.own].max(initial=0)), size)]
    inner = np.sort(ends[members.own :])
    unlistable = set(
        map(members.name, np.flatnonzero(rows["kind"] == MemberKind.UNLISTABLE).tolist())
    )
    for row in tar.inner_tars(members, [MemberKind.TAR]) if members.is_complete else ():
        if row < members.own and members.name(row)[:-4] not in unlistable:
            end = (member := members[row]).offset + member.length
            last = inner[: inner.searchsorted(end, "right")][-1:].max(initial=end - member.size)
            spans.append((end - member.size, int(last), end))
    return spans
