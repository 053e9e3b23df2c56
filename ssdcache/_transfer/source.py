"""Putting asks to the source, with retries. This runs in the threads of the pool."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from ssdcache._base.location import is_url
from ssdcache._run.counters import RETRIES, Counters
from ssdcache._source.base import ChangedError, Stat, Wanted
from ssdcache._source.posix import is_upgrade, real_folder, version_of_folder
from ssdcache._source.source import Backends, is_silence, retrying
from ssdcache._transfer.archives import MemberGroup, SourceArchives
from ssdcache._transfer.asks import (
    NO_BYTES,
    Ask,
    Attempt,
    Copy,
    FileAsk,
    FolderAsk,
    ListingAsk,
    MemberAsk,
    Purpose,
    RangeAsk,
    Reply,
    TableAsk,
    VersionAsk,
)
from ssdcache._transfer.health import SourceHealth

_Found = tuple[Stat, bytes | None]


class _Exchange:
    """One ask on its way, through all its retries."""

    def __init__(self, ask: Ask, attempt: Attempt, failure: OSError | None) -> None:
        self.attempt, self.failure = attempt, failure
        self.asked, attempt.began = time.time_ns(), time.monotonic()
        self.checksum, self.is_outdated = 0, attempt.is_outdated
        self.copy: Copy | None = None if self.is_outdated else getattr(ask, "copy", None)

    def reply(self, stat: Stat, data: bytes | None, error: OSError | None = None) -> Reply:
        checksum = self.checksum
        if data is not None:
            stat, checksum = Stat(len(data), stat.version), xxh3_64_intdigest(data)
        seconds, ticket = time.monotonic() - self.attempt.began, self.attempt.ticket
        return Reply(ticket, error, self.asked, seconds, *stat, checksum, data, self.is_outdated)


class SourceAsker:
    def __init__(
        self,
        backends: Backends,
        health: SourceHealth,
        counters: Counters,
        archives: SourceArchives,
    ) -> None:
        self._backends, self._health, self._counters = backends, health, counters
        self._posix, self.archives = backends.posix, archives
        self._ways: dict[type, Callable[[Any, _Exchange], _Found]] = {
            FileAsk: self._file,
            MemberAsk: self._member,
            RangeAsk: self._range,
            VersionAsk: self._version,
            ListingAsk: self._listing,
            FolderAsk: self._folder,
            TableAsk: self._table,
        }

    def answer(self, ask: Ask, attempt: Attempt, failure: OSError | None = None) -> list[Reply]:
        """Return the reply, unless it is no longer wanted. It never raises.

        `failure` is what came of a first try that was made elsewhere.
        """
        if attempt.is_over:
            return []
        exchange, health, location = _Exchange(ask, attempt, failure), self._health, ask.location

        def once() -> _Found:
            if first := exchange.failure:
                exchange.failure = None
                raise first
            return self._ways[type(ask)](ask, exchange)

        def again(_: int, error: OSError) -> bool:
            is_of_one_version = isinstance(ask, MemberAsk | RangeAsk)
            if attempt.is_over or (isinstance(error, ChangedError) and is_of_one_version):
                return False
            if not is_silence(error):
                health.answered(location)
            elif exchange.copy and health.is_down(location):  # the copy will do
                return False
            self._counters.row[RETRIES] += 1
            return True

        try:
            found = retrying(ask.path if isinstance(ask, MemberAsk) else location, once, again)
        except OSError as error:
            if not is_silence(error):
                health.answered(location)
            return [exchange.reply(Stat(0, 0), None, error)]
        health.answered(location)
        return [exchange.reply(*found)]

    def answer_together(self, group: MemberGroup, attempts: Sequence[Attempt]) -> list[Reply]:
        """Fetch members with one read, or failing that one by one."""
        if all(attempt.is_over for attempt in attempts):
            return []
        asked, began = time.time_ns(), time.monotonic()
        pairs = list(zip(group.asks.values(), attempts))
        for ask, attempt in pairs:
            attempt.began, attempt.size = began, ask.member.size
        try:
            data = self.archives.together(group)
            replies = group.replies(data, asked, time.monotonic() - began)
        except Exception:
            return [reply for ask, attempt in pairs for reply in self.answer(ask, attempt)]
        self._health.answered(group.first.location)
        return replies

    def _wanted(self, exchange: _Exchange, location: bytes, largest: int, is_file: bool) -> Wanted:
        """Return the test of whether bytes are to be sent, which also finds an outdated copy."""

        def wanted(stat: Stat) -> bool:
            if copy := exchange.copy:
                if stat.version and stat.version == copy.version:
                    return False
                is_mounted = is_file and not is_url(location)
                if is_mounted and is_upgrade(location, stat, copy.version, copy.checked):
                    return False
                exchange.copy = None
                exchange.is_outdated = exchange.attempt.is_outdated = True
                self._health.answered(location)
            is_wanted = stat.size <= largest
            exchange.attempt.size = stat.size * is_wanted
            return is_wanted

        return wanted

    def _file(self, ask: FileAsk, exchange: _Exchange) -> _Found:
        wanted = self._wanted(exchange, ask.location, ask.largest, True)
        is_unlikely = ask.largest == NO_BYTES or bool(exchange.copy and exchange.copy.version)
        return self._backends.backend(ask.location).read(ask.location, wanted, is_unlikely)

    def _member(self, ask: MemberAsk, exchange: _Exchange) -> _Found:
        return self.archives.member(ask, self._wanted(exchange, ask.location, ask.largest, False))

    def _table(self, ask: TableAsk, exchange: _Exchange) -> _Found:
        def copy_of(stat: Stat) -> Copy | None:
            self._wanted(exchange, ask.location[:-1], NO_BYTES, True)(stat)
            return exchange.copy

        return self.archives.table(ask, copy_of)

    def _range(self, ask: RangeAsk, exchange: _Exchange) -> _Found:
        location, file, purpose = ask.location, ask.file, ask.purpose
        backend, exchange.attempt.size = self._backends.backend(location), ask.length
        read: Callable[[bytes, Stat, int, int], bytes] = backend.read_range
        if purpose is Purpose.MEMBER:
            read = self.archives.read
        elif backend is self._posix and purpose is Purpose.WHOLE_FILE:
            read = self._posix.read_part
        elif backend is self._posix and purpose is Purpose.MANY_READS:
            read = self._backends.read_and_confirm
        data = b"".join([read(location, file, *span) for span in ask.spans])
        return Stat(len(data), file.version), data

    def _version(self, ask: VersionAsk, exchange: _Exchange) -> _Found:
        if (backend := self._backends.backend(ask.location)) is not self._posix:
            return backend.read(ask.location, lambda _: False, True)
        stat, exchange.checksum = self._posix.look_again(ask.location)
        return stat, None

    def _listing(self, ask: ListingAsk, exchange: _Exchange) -> _Found:
        backend, version = self._backends.backend(ask.location), 0
        if backend is self._posix:
            version = self._posix.folder_version(ask.location, bool(ask.shared_since))
        copy = exchange.copy
        if copy and 0 < version == copy.version and 0 < ask.shared_since <= copy.checked:
            exchange.asked = copy.checked  # the files' own versions are no newer than that
            return Stat(copy.length, version), None
        data = backend.list(ask.location).encode()
        return Stat(len(data), version), data

    def _folder(self, ask: FolderAsk, _: _Exchange) -> _Found:
        data = real_folder(ask.location)
        return Stat(len(data), version_of_folder(os.stat(data))), data
