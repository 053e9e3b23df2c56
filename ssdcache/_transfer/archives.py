"""Asking the source for an archive's members, and for their table, in the threads of the pool."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ssdcache._base.location import show
from ssdcache._source.archives import tar, upgrade
from ssdcache._source.archives.extract import Data, StaleIndexError, check_headers, extract, refusal
from ssdcache._source.archives.indexes import Origin
from ssdcache._source.archives.members import (
    LARGEST_WHOLE,
    ArchiveError,
    ArchiveFile,
    MemberKind,
    Members,
)
from ssdcache._source.archives.paths import place_of
from ssdcache._source.archives.scan import scan
from ssdcache._source.archives.table import (
    LARGEST_INDEX,
    Indexes,
    Table,
    find_members,
)
from ssdcache._source.base import ChangedError, Stat, Wanted, same_but_for_ctime
from ssdcache._source.source import Backends, retrying
from ssdcache._transfer.asks import Ask, Attempt, Copy, MemberAsk, TableAsk

T = TypeVar("T")

NOT_THERE, A_FOLDER = 252, 253  #: in place of a Member's kind, for a path that names no file
_ATTEMPTS_IN_A_SCAN = 4
_LONGEST_RUN = 512 << 10  # of members that one read brings; more would cost parallelism
_WIDEST_GAP = 2048  # padding, and the PAX header that wds2idx leaves out
_TAR, _DEFLATED = int(MemberKind.TAR), int(MemberKind.DEFLATED)


class ArchiveChangedError(ChangedError):
    def __init__(self, *arguments: object) -> None:
        text = "The archive has changed since its members were listed. Make the dataset again"
        super().__init__(*(arguments or (errno.ESTALE, text)))


class CachedArchives(Protocol):
    """What this node has of archives already."""

    def read(self, archive: bytes, version: int, start: int, length: int) -> bytes | None:
        """Return a range of an archive, if there is a sound copy of it in that version."""

    def cached_rows(self, archive: bytes, stat: Stat, members: Members) -> Iterator[int]:
        """Yield the numbers of the members that have copies."""

    def forget_tables(self, archive: bytes) -> None: ...


def neighbours(
    asks: Sequence[tuple[Ask, Attempt]],
) -> tuple[list[list[tuple[MemberAsk, Attempt]]], list[tuple[Ask, Attempt]]]:
    """Group the small members that follow each other in an archive, as a sample's do.

    Return the groups, and the other asks.
    """
    runs: list[list[tuple[MemberAsk, Attempt]]] = []
    others, archive, first, end = [], None, 0, 0
    for ask, attempt in asks:
        if not (isinstance(ask, MemberAsk) and _may_share_a_read(ask)):
            others.append((ask, attempt))
            continue
        offset, length = ask.member.offset, ask.member.length
        is_next = (ask.location, ask.archive) == archive and 0 <= offset - end <= _WIDEST_GAP
        if is_next and offset + length - first <= _LONGEST_RUN:
            runs[-1].append((ask, attempt))
        else:
            runs.append([(ask, attempt)])
            archive, first = (ask.location, ask.archive), offset
        end = offset + length
    return runs, others


def _may_share_a_read(ask: MemberAsk) -> bool:
    size = ask.member.size
    return (
        size <= _LONGEST_RUN
        and size <= ask.largest
        and ask.member.kind <= _DEFLATED
        and not ask.copy
    )


class SourceArchives:
    def __init__(self, backends: Backends, cached: CachedArchives) -> None:
        self._backends, self._cached = backends, cached

    def member(self, ask: MemberAsk, wanted: Wanted) -> tuple[Stat, bytes | None]:
        """Return a member's bytes, unless they are not wanted or will come in parts."""
        location, file, member = ask.location, ask.archive, ask.member
        name, stat = ask.path[len(location) + 1 :], Stat(member.size, file.version)
        if member.kind >= NOT_THERE:
            code = errno.ENOENT if member.kind == NOT_THERE else errno.EISDIR
            raise OSError(code, "The archive has no such file")
        if error := refusal(name, member.kind):
            raise error
        try:
            # Parts can only be cut from a member whose data lies in the archive as it is.
            is_large = member.kind == MemberKind.STORED and member.size > LARGEST_WHOLE
            if wanted(stat) or not (member.kind == MemberKind.TAR or is_large):
                data = self.read(location, file, member.offset, member.length)
                return stat, bytes(extract(member, name, data))
            if member.kind == MemberKind.TAR:
                headers = self.read(location, file, member.offset, member.length - member.size)
                check_headers(member, name, headers)
            return stat, None
        except StaleIndexError:  # so that the remedy, a new index or none, takes effect
            self._cached.forget_tables(location)
            raise

    def together(self, asks: Sequence[MemberAsk]) -> list[Data]:
        """Return the contents of neighbouring members, from one read."""
        members, location, file = [ask.member for ask in asks], asks[0].location, asks[0].archive
        start, end = members[0].offset, members[-1].offset + members[-1].length
        # In a zip, each member's CRC already proves that it is of this version.
        confirm = any(member.kind == _TAR for member in members)
        data = memoryview(self.read(location, file, start, end - start, confirm))
        return [extract(one, b"", data[one.offset - start :][: one.length]) for one in members]

    def table(
        self, ask: TableAsk, copy_of: Callable[[Stat], Copy | None]
    ) -> tuple[Stat, bytes | None]:
        """Return an archive's encoded table, unless the asker has a `copy_of` that version."""
        archive = ask.location[:-1]
        try:
            stat = self.version(archive)
        except IsADirectoryError:
            return Stat(0, 0), b""
        except FileNotFoundError as error:
            if ask.upgrades is None:
                raise
            # An immutable source may be gone, and ENOENT would make the cache drop its table.
            raise OSError(errno.ENODATA, error.strerror) from None
        if (copy := copy_of(stat)) and copy.checksum != ask.upgrades:
            return stat, None
        # A table from before versions held the ctime keeps its own, which is in its members' keys.
        own = ask.listed.stat if ask.listed else Stat(0, 0)
        may_be_listed = copy or ask.upgrades is None
        if not (ask.listed and may_be_listed and same_but_for_ctime(own.version, stat.version)):
            how = (ask.indexes, ask.threads, ask.warn)
            return stat, Table(stat, self.members(archive, stat, *how)).encode()
        listed = ask.listed.members
        with self._file(archive, stat, ask.threads) as file:
            if ask.upgrades is None:
                members = tar.scan(file, listed)
            elif upgrade.is_of_a_zip(listed):  # a hit would not show that a name is damaged
                members = scan(file, functools.partial(self._cached.cached_rows, archive, own))
            else:
                members = upgrade.upgraded_tar(listed, file) or scan(file)
        return stat, Table(own, members).encode()

    def version(self, archive: bytes) -> Stat:
        stat, _ = self._backends.backend(archive).read(archive, lambda _: False, True)
        if not stat.version:
            raise ArchiveError(
                "The server gives no ETag or date, so a changed archive could not be told from "
                "this one. Download the archive, and use the copy"
            )
        return stat

    def members(
        self, archive: bytes, stat: Stat, where: Indexes, threads: int, warn: Callable[[str], None]
    ) -> Members:
        with self._file(archive, stat, threads) as file:
            return find_members(file, Origin(*stat, place_of(archive)), where, self._index, warn)

    @contextlib.contextmanager
    def _file(self, archive: bytes, stat: Stat, threads: int) -> Iterator[ArchiveFile]:
        def read(start: int, length: int) -> bytes:
            # A blip must not start a long scan again.
            return _persist(archive, lambda: self.read(archive, stat, start, length, False))

        try:
            yield ArchiveFile(read, stat.size, threads)
        finally:  # an archive that is being written looks damaged
            self._backends.confirm(archive, stat)

    def _index(self, location: bytes) -> bytes:
        backend = self._backends.backend(location)
        _, data = _persist(
            location, lambda: backend.read(location, lambda stat: stat.size <= LARGEST_INDEX, False)
        )
        if data is None:
            raise ArchiveError(f"The index {show(location)} is past the limit of 8 GiB")
        return data

    def read(
        self, archive: bytes, stat: Stat, start: int, length: int, confirm: bool = True
    ) -> bytes:
        """Return a range of an archive, from the cache's copy of it if there is one."""
        if (data := self._cached.read(archive, stat.version, start, length)) is not None:
            return data
        read = self._backends.read_and_confirm if confirm else self._backends.read_in_archive
        try:
            return read(archive, stat, start, length)
        except ChangedError:
            raise ArchiveChangedError from None


def _persist(location: bytes, request: Callable[[], T]) -> T:
    def again(attempt: int, error: OSError) -> bool:
        return attempt < _ATTEMPTS_IN_A_SCAN and not isinstance(error, ChangedError)

    return retrying(location, request, again)
