"""Asking the source for an archive's members, and for their table, in the threads of the pool."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from xxhash import xxh3_64_intdigest

from ssdcache._base.location import show
from ssdcache._source.archives import tar, upgrade
from ssdcache._source.archives.extract import Data, StaleIndexError, check_headers, extract, refusal
from ssdcache._source.archives.indexes import Origin
from ssdcache._source.archives.members import (
    LARGEST_WHOLE,
    LONGEST_RUN,
    ArchiveError,
    ArchiveFile,
    MemberKind,
    Members,
    glued,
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
from ssdcache._source.kept import OpenArchive
from ssdcache._source.source import Backends, retrying
from ssdcache._transfer.asks import Ask, Copy, MemberAsk, Reply, TableAsk

T = TypeVar("T")

NOT_THERE, A_FOLDER = 252, 253  #: in place of a Member's kind, for a path that names no file
_ATTEMPTS_IN_A_SCAN = 4
_TAR, _DEFLATED = int(MemberKind.TAR), int(MemberKind.DEFLATED)


class ArchiveChangedError(ChangedError):
    def __init__(self, *arguments: object) -> None:
        text = "The archive has changed since its members were listed. Make the dataset again"
        super().__init__(*(arguments or (errno.ESTALE, text)))


class CachedArchives(Protocol):
    """What this node has of archives already."""

    def read(self, archive: bytes, version: int, start: int, length: int) -> bytes | None:
        """Return a range of an archive, if there is a sound copy of it in that version."""

    def has_a_copy(self, archive: bytes, version: int) -> bool:
        """Tell whether there is a copy of any of it."""

    def cached_rows(self, archive: bytes, stat: Stat, members: Members) -> Iterator[int]:
        """Yield the numbers of the members that have copies."""

    def forget_tables(self, archive: bytes) -> None: ...


class MemberGroup:
    """Small members that follow each other in an archive, as a sample's do. One read brings all."""

    __slots__ = ("asks", "end", "first", "start")

    def __init__(self, ticket: int, first: MemberAsk) -> None:
        self.first, self.asks = first, {ticket: first}  # by ticket
        self.start, self.end = first.member.offset, first.member.offset + first.member.length

    def add(self, ticket: int, ask: MemberAsk) -> bool:
        """Take in a member if it comes next."""
        end = ask.member.offset + ask.member.length
        is_alike = ask.location == self.first.location and ask.archive == self.first.archive
        if is_alike and ask.member.comes_next(self.end) and end - self.start <= LONGEST_RUN:
            self.asks[ticket], self.end = ask, end
            return True
        return False

    @property
    def needs_confirming(self) -> bool:
        """In a zip, each member's CRC already proves that it is of this version."""
        return any(ask.member.kind == _TAR for ask in self.asks.values())

    def replies(self, data: Data, asked: int, seconds: float) -> list[Reply]:
        """Cut the members out of what the read has brought."""
        view, version, replies = memoryview(data), self.first.archive.version, []
        for ticket, ask in self.asks.items():
            at = ask.member.offset - self.start
            own: Any = extract(ask.member, b"", view[at : at + ask.member.length])
            checksum = xxh3_64_intdigest(own)
            replies.append(Reply(ticket, None, asked, seconds, len(own), version, checksum, own))
        return replies


def neighbours(asks: Iterable[tuple[int, Ask]]) -> tuple[list[MemberGroup], list[tuple[int, Ask]]]:
    """Return the groups among some asks, which come with their tickets, and the other asks."""
    groups: list[MemberGroup] = []
    others: list[tuple[int, Ask]] = []
    for ticket, ask in asks:
        if not (isinstance(ask, MemberAsk) and _may_share_a_read(ask)):
            others.append((ticket, ask))
        elif not (groups and groups[-1].add(ticket, ask)):
            groups.append(MemberGroup(ticket, ask))
    return groups, others


def _may_share_a_read(ask: MemberAsk) -> bool:
    size = ask.member.size
    return (
        size <= LONGEST_RUN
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

    def together(self, group: MemberGroup) -> bytes:
        first, length = group.first, group.end - group.start
        return self.read(first.location, first.archive, group.start, length, group.needs_confirming)

    def for_direct_reads(self, ask: MemberAsk) -> OpenArchive | None:
        """Return a member's archive if it is open, and reading it is all that `read` would do."""
        posix = self._backends.posix
        archive = posix.may_read_directly and posix.archives.if_open(ask.location, ask.archive)
        if archive and not self._cached.has_a_copy(ask.location, ask.archive.version):
            return archive
        return None

    def table(self, ask: TableAsk, copy_of: Callable[[Stat], Copy | None]) -> tuple[Stat, Any]:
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
            return stat, glued(Table(stat, self.members(archive, stat, *how)).pieces())
        listed = ask.listed.members
        with self._file(archive, stat, ask.threads) as file:
            if ask.upgrades is None:
                members = tar.scan(file, listed)
            elif upgrade.is_of_a_zip(listed):  # a hit would not show that a name is damaged
                members = scan(file, functools.partial(self._cached.cached_rows, archive, own))
            else:
                members = upgrade.upgraded_tar(listed, file) or scan(file)
        return stat, glued(Table(own, members).pieces())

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
