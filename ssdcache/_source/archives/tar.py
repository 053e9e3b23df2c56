"""Scanning a tar, which has no directory: each header only says where the next one is.

Threads first *explore* stretches of the file, each from a block that looks like a header. They may
be fooled, by a tar inside a member for one, so what they find is only a memo of "the entry at this
position". One *walk* from byte 0 then follows the true chain, and parses what the memo lacks. An
entry depends on nothing but its position, so the result is that of a serial scan.
"""

import bisect
import contextlib
import dataclasses
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ssdcache._source.archives.ending import check_the_end
from ssdcache._source.archives.headers import (
    BLOCK,
    HARD_LINK,
    IGNORED,
    Parser,
    TarEntry,
    cut_off,
    first_header,
    is_header,
)
from ssdcache._source.archives.members import (
    ArchiveError,
    ArchiveFile,
    Builder,
    Member,
    MemberKind,
    Members,
    clean,
    in_batches,
    nest,
)

_SAMPLED = 16  #: entries that are read to estimate how far apart they lie
_LEAST_PER_STRETCH = 64  #: entries
_SEARCHED_SHARE = 16  #: at most one part in this many of a stretch is read to find a header
_SEARCH_STEP = 32 << 10
_MAGIC = (b"ustar\x0000", b"ustar  \0")  # at byte 257 of a header
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")


def is_compressed(head: bytes) -> bool:
    return head.startswith(_COMPRESSED) and not is_header(head)


def is_tar(head: bytes) -> bool:
    """Tell whether a block starts a tar, even a damaged one."""
    return is_header(head) or head == bytes(BLOCK) or head.startswith(_MAGIC, 257)


def is_inner_tar(name: bytes) -> bool:
    return name[-4:].lower() == b".tar" and not name.rpartition(b"/")[2].startswith(b".")


def scan(file: ArchiveFile, listed: Members | None = None) -> Members:
    """Find every member. With some that are `listed` already, only read between those."""
    memo = _Memo()
    if listed is not None:
        memo.add(_Found(_entries(listed)))
        stretches = _gaps(listed, file.size)
    else:
        stretches = _stretches(file, memo) if file.threads > 1 else []
    for found in file.each(lambda stretch: _Found(_explore(file, *stretch)), stretches):
        memo.add(found)
    memo.close()
    outer = _walk(file, memo, 0, file.size)

    def inner(row: int) -> Members:
        member = outer[row]
        end = member.offset + member.length
        return inside(outer.name(row), file, end - member.size, end, memo)

    return nest(outer, file.each(inner, inner_tars(outer, [MemberKind.TAR])))


def inner_tars(members: Members, kinds: Sequence[MemberKind]) -> list[int]:
    if not re.search(rb"\.[tT][aA][rR]\0", members.joined):
        return []
    names = itertools.chain.from_iterable(in_batches(members.joined))
    rows = [row for row, name in enumerate(names) if is_inner_tar(name)]
    return [row for row in rows if members[row].kind in kinds]


def inside(
    name: bytes, file: ArchiveFile, start: int, end: int, memo: "_Memo | None" = None
) -> Members:
    """Return the members of an inner tar, named as if it were a folder. Empty if it is no tar."""
    head = file.read(start, BLOCK) if end - start >= BLOCK else b""
    if not is_tar(head):
        return unlistable(name) if is_compressed(head) else Builder().build()
    try:
        return _walk(file, memo or _Memo(), start, end, name[:-4] + b"/")
    except ArchiveError:  # which must not keep the rest of the archive from being read
        return unlistable(name)


def unlistable(name: bytes) -> Members:
    table = Builder()
    table.add(name[:-4], Member(0, 0, 0, 0, MemberKind.UNLISTABLE))
    return table.build()


def _walk(
    file: ArchiveFile, memo: "_Memo", position: int, end: int, folder: bytes = b""
) -> Members:
    parser, table, start = Parser(file._replace(size=end)), Builder(), position
    if folder:
        table.add(folder, Member(0, 0, 0, 0, MemberKind.FOLDER))
    links: dict[int, bytes] = {}
    while entry := memo.get(position) or parser.entry(position):
        if entry.end > end:
            raise cut_off()
        if entry.member.kind == HARD_LINK:
            links[len(table)] = clean(folder + clean(entry.target))
        if entry.member.kind != IGNORED:
            name = folder + clean(entry.name) if folder else entry.name
            table.add(name, entry.member, entry.target)
        position = entry.end
    check_the_end(parser, start, position, end)
    return _with_hard_links(table.build(), links) if links else table.build()


def _with_hard_links(members: Members, links: dict[int, bytes]) -> Members:
    """Give each link the member that had its target's name when the link was added."""
    rows, latest = members.rows, dict.fromkeys(links.values(), -1)
    symlinks = dict(
        zip(np.flatnonzero(rows["kind"] == MemberKind.SYMLINK).tolist(), members.targets)
    )
    for row, name in enumerate(itertools.chain.from_iterable(in_batches(members.joined))):
        if row in links:
            target = latest[links[row]]
            found = members[target] if target >= 0 else Member(0, 0, 0, 0, MemberKind.DANGLING)
            rows[row] = found._replace(is_link=True)
            if target in symlinks:
                symlinks[row] = symlinks[target]
        if (path := clean(name)) in latest:
            latest[path] = row
    return dataclasses.replace(members, targets=[symlinks[row] for row in sorted(symlinks)])


def _stretches(file: ArchiveFile, memo: "_Memo") -> list[tuple[int, int]]:
    """Divide the file, so that finding a stretch's first header costs little beside the rest."""
    sample = list(itertools.islice(_explore(file, 0, file.size, searches=False), _SAMPLED))
    memo.add(_Found(sample))
    if len(sample) < _SAMPLED:
        return []
    start = _next(sample[-1])
    length = max(_LEAST_PER_STRETCH * start // _SAMPLED, file.size // (4 * file.threads), 1 << 20)
    length -= length % BLOCK
    return [(at, min(at + length, file.size)) for at in range(start, file.size, length)]


def _gaps(listed: Members, size: int) -> list[tuple[int, int]]:
    """Return the stretches that the listed members do not cover, joining those that lie close."""
    is_known = np.ones(len(listed), bool)
    is_known[inner_tars(listed, [MemberKind.TAR])] = False
    rows = listed.rows[is_known]
    starts = np.append(0, rows["offset"] + rows["length"] + -rows["length"] % BLOCK)
    ends = np.append(rows["offset"], size)
    gaps = np.flatnonzero(starts < ends)
    runs = np.split(gaps, np.flatnonzero((np.diff(gaps) > 2) | (np.diff(gaps // 256) > 0)) + 1)
    return [(int(starts[run[0]]), int(ends[run[-1]])) for run in runs if len(run)]


def _entries(listed: Members) -> Iterator[TarEntry]:
    for row, name in enumerate(itertools.chain.from_iterable(in_batches(listed.joined))):
        end = (member := listed[row]).offset + member.length
        yield TarEntry(name, member, b"", end + -end % BLOCK)


def _next(entry: TarEntry) -> int:
    """Return where to explore after an entry: inside it, if it is a tar."""
    member = entry.member
    is_entered = member.size and is_inner_tar(entry.name)
    return member.offset + member.length - member.size if is_entered else entry.end


def _explore(
    file: ArchiveFile, position: int, end: int, searches: bool = True
) -> Iterator[TarEntry]:
    parser, budget = Parser(file), max((end - position) // _SEARCHED_SHARE, _SEARCH_STEP)
    while position < end:
        entry = None
        with contextlib.suppress(ArchiveError):  # the walk will raise it, if it comes this way
            entry = parser.entry(position)
        if entry:
            yield entry
            position = _next(entry)
            continue
        position, found = position + BLOCK, None
        while found is None:
            if not searches or budget <= 0 or position >= end:
                return
            data = file.read(position, min(_SEARCH_STEP, end - position))
            found = first_header(data)
            passed = len(data) if found is None else found
            position, budget = position + passed, budget - passed - BLOCK


class _Found:
    """Entries in columns, since there may be millions."""

    def __init__(self, entries: Iterable[TarEntry]) -> None:
        self.numbers, self.texts = array("q"), bytearray()
        for name, member, target, end in entries:
            self.numbers.extend((*member[:5], end, len(self.texts), len(name), len(target)))
            self.texts += name + target

    def __getitem__(self, place: int) -> TarEntry:
        offset, length, size, check, kind, end, *text = self.numbers[9 * place : 9 * place + 9]
        both = bytes(self.texts[text[0] : sum(text)])
        return TarEntry(
            both[: text[1]], Member(offset, length, size, check, kind), both[text[1] :], end
        )


class _Memo:
    """Entries by position. Of two at one position, the one added later counts."""

    def __init__(self) -> None:
        self._found: list[_Found] = []
        self._firsts = [0]
        self._positions, self._order = np.empty(0, np.int64), np.empty(0, np.int64)

    def add(self, found: _Found) -> None:
        self._found.append(found)
        self._firsts.append(self._firsts[-1] + len(found.numbers) // 9)

    def close(self) -> None:
        columns = [np.frombuffer(found.numbers, np.int64)[::9] for found in self._found]
        positions = np.concatenate([self._positions, *columns])
        self._order = np.argsort(positions, kind="stable")
        self._positions = positions[self._order]

    def get(self, position: int) -> TarEntry | None:
        place = int(self._positions.searchsorted(position, "right")) - 1
        if place < 0 or self._positions.item(place) != position:
            return None
        number = self._order.item(place)
        which = bisect.bisect_right(self._firsts, number) - 1
        return self._found[which][number - self._firsts[which]]
