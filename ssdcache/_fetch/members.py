"""Asking the source for an archive's members, and for their table, in the threads of the pool."""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ssdcache._base.location import show
from ssdcache._fetch.ref import Ref, member_ref, table_key
from ssdcache._fetch.request import Request
from ssdcache._fetch.staged import Staged
from ssdcache._source.archives import tar, upgrade
from ssdcache._source.archives.extract import Data, StaleIndexError, check_headers, extract, refusal
from ssdcache._source.archives.indexes import Origin
from ssdcache._source.archives.members import (
    LARGEST_WHOLE,
    ArchiveError,
    File,
    Kind,
    Member,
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
from ssdcache._store.entry import NOTHING, Entry
from ssdcache._store.store import Store

T = TypeVar("T")

NOT_THERE, A_FOLDER = 252, 253  #: in place of a Member's kind, for a path that names no file
COMPLETED = b"completed"  #: the variant of a table that wds2idx's file left incomplete
_ATTEMPTS_IN_A_SCAN = 4
_LONGEST_RUN = 512 << 10  # of members that one read brings; more would cost parallelism
_LOOKED_UP_AT_ONCE = 4096
_WIDEST_GAP = 2048  # padding, and the PAX header that wds2idx leaves out
_TAR, _DEFLATED = int(Kind.TAR), int(Kind.DEFLATED)


class ArchiveChangedError(ChangedError):
    def __init__(self, *arguments: object) -> None:
        text = "The archive has changed since its members were listed. Make the dataset again"
        super().__init__(*(arguments or (errno.ESTALE, text)))


@dataclasses.dataclass(slots=True, eq=False)
class TableRequest(Request):
    """For the listing of an archive, whose location is the archive's with a slash added.

    Its data is an encoded Table, or empty if the location is a folder.
    """

    indexes: Indexes = Indexes()  # noqa: RUF009
    threads: int = 1
    listed: Table | None = None  #: an incomplete table, which is to be completed
    #: The checksum of an outdated table, if `listed` is that one and is to be brought up to date.
    upgrades: int | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)


def neighbours(
    requests: Sequence[tuple[Request, Entry]],
) -> tuple[list[list[Request]], list[tuple[Request, Entry]]]:
    """Group the small members that follow each other in an archive, as a sample's do.

    Return the groups, and the other requests with their cached copies.
    """
    runs: list[list[Request]] = []
    others, archive, first, end = [], (b"", 0), 0, 0
    for asking in requests:
        request, known = asking
        location, _, size, version, _, member = request.ref
        is_small = size <= _LONGEST_RUN and size <= request.whole_up_to
        if not (member and is_small and known is NOTHING and member[1][4] <= _DEFLATED):
            others.append(asking)
            continue
        offset, length = member[1][:2]
        is_next = (location, version) == archive and 0 <= offset - end <= _WIDEST_GAP
        if is_next and offset + length - first <= _LONGEST_RUN:
            runs[-1].append(request)
        else:
            runs.append([request])
            archive, first = (location, version), offset
        end = offset + length
    return runs, others


class MemberAsker:
    def __init__(self, backends: Backends, store: Store) -> None:
        self._backends, self._store, self._staged = backends, store, Staged(store, backends)

    def member(self, ref: Ref, wanted: Wanted) -> tuple[Stat, bytes | None]:
        """Return a member's bytes, unless they are not wanted or will come in parts."""
        assert ref.member
        member, stat = Member._make(ref.member[1][:6]), Stat(ref.length, ref.version)
        name, file = ref.member[0][len(ref.location) + 1 :], Stat(ref.size, ref.version)
        if member.kind >= NOT_THERE:
            code = errno.ENOENT if member.kind == NOT_THERE else errno.EISDIR
            raise OSError(code, "The archive has no such file")
        if error := refusal(name, member.kind):
            raise error
        try:
            # Parts can only be cut from a member whose Ref is exactly the range of its data.
            is_large = member.kind == Kind.STORED and member.size > LARGEST_WHOLE
            if wanted(stat) or not (member.kind == Kind.TAR or is_large):
                data = self.read(ref.location, file, member.offset, member.length)
                return stat, bytes(extract(member, name, data))
            if member.kind == Kind.TAR:
                headers = self.read(ref.location, file, member.offset, member.length - member.size)
                check_headers(member, name, headers)
            return stat, None
        except StaleIndexError:  # so that the remedy, a new index or none, takes effect
            keys = [table_key(self._backends, ref.location, one) for one in (b"", COMPLETED)]
            self._store.reclaimer.forget(keys)
            raise

    def run(self, refs: Sequence[Ref]) -> list[Data]:
        """Return the contents of neighbouring members, from one read."""
        members = [Member._make(ref.member[1][:6]) for ref in refs if ref.member]
        start, end = members[0].offset, members[-1].offset + members[-1].length
        location, _, _, version, size, _ = refs[0]
        # In a zip, each member's CRC already proves that it is of this version.
        confirm = any(member.kind == _TAR for member in members)
        data = memoryview(self.read(location, Stat(size, version), start, end - start, confirm))
        return [extract(one, b"", data[one.offset - start :][: one.length]) for one in members]

    def table(
        self, request: TableRequest, wanted: Wanted, known: Entry
    ) -> tuple[Stat, bytes | None]:
        """Return an archive's encoded table, unless the copy that is `known` will do."""
        archive = request.ref.location[:-1]
        try:
            stat = self.version(archive)
        except IsADirectoryError:
            return Stat(0, 0), b""
        except FileNotFoundError as error:
            if request.upgrades is None:
                raise
            # An immutable source may be gone, and ENOENT would make the cache drop its table.
            raise OSError(errno.ENODATA, error.strerror) from None
        wanted(stat)
        is_current = known.is_stored and not request.outdated.is_stored
        if is_current and known.checksum != request.upgrades:
            return stat, None
        # A table from before versions held the ctime keeps its own, which is in its members' keys.
        own = request.listed.stat if request.listed else Stat(0, 0)
        may_be_listed = is_current or request.upgrades is None
        if not (request.listed and may_be_listed and same_but_for_ctime(own.version, stat.version)):
            how = (request.indexes, request.threads, request.warnings.append)
            return stat, Table(stat, self.members(archive, stat, *how)).encode()
        listed = request.listed.members
        with self._file(archive, stat, request.threads) as file:
            if request.upgrades is None:
                members = tar.scan(file, listed)
            elif upgrade.is_of_a_zip(listed):  # a hit would not show that a name is damaged
                members = scan(file, functools.partial(self._cached_rows, archive, own))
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
    def _file(self, archive: bytes, stat: Stat, threads: int) -> Iterator[File]:
        def read(start: int, length: int) -> bytes:
            # A blip must not start a long scan again.
            return _persist(archive, lambda: self.read(archive, stat, start, length, False))

        try:
            yield File(read, stat.size, threads)
        finally:  # an archive that is being written looks damaged
            self._backends.confirm(archive, stat)

    def _cached_rows(self, archive: bytes, stat: Stat, members: Members) -> Iterator[int]:
        key = self._backends.key(archive)
        for first in range(0, len(members), _LOOKED_UP_AT_ONCE):
            rows = members.rows[first : first + _LOOKED_UP_AT_ONCE].tolist()
            keys = [member_ref((archive, stat), b"", row).key_within(key) for row in rows]
            entries, _ = self._store.index.find_all(keys)
            yield from (row for row, entry in enumerate(entries, first) if entry.is_stored)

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
        if (data := self._staged.read(archive, stat.version, start, length)) is not None:
            return data
        try:
            data = self._backends.read_in_archive(archive, stat, start, length)
            if confirm:
                self._backends.confirm(archive, stat)
        except ChangedError:
            raise ArchiveChangedError from None
        return data


def _persist(location: bytes, request: Callable[[], T]) -> T:
    def again(attempt: int, error: OSError) -> bool:
        return attempt < _ATTEMPTS_IN_A_SCAN and not isinstance(error, ChangedError)

    return retrying(location, request, again)
