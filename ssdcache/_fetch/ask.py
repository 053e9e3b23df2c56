"""Putting one request to the source. This runs in the threads of the pool."""

import os
import time
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest

from ssdcache._base.location import is_url
from ssdcache._fetch.health import SourceHealth
from ssdcache._fetch.listings import SharedListing
from ssdcache._fetch.members import MemberAsker, TableRequest
from ssdcache._fetch.parts import completed
from ssdcache._fetch.request import Kind, Reply, Request
from ssdcache._run.counters import RETRIES, Counters
from ssdcache._source.base import ChangedError, Stat
from ssdcache._source.posix import is_upgrade, real_folder, version_of_folder
from ssdcache._source.source import Backends, is_silence, retrying
from ssdcache._store.entry import LARGEST_PACKED, NOTHING, PART_SIZE, Entry
from ssdcache._store.store import Store


class Asker:
    def __init__(
        self, backends: Backends, health: SourceHealth, counters: Counters, store: Store
    ) -> None:
        self._backends, self._health, self._counters = backends, health, counters
        self._archives = MemberAsker(backends, store)

    def ask_together(self, run: list[Request]) -> list[Reply]:
        """Fetch members that `neighbours` has grouped with one read, or failing that one by one."""
        asked, began = time.time_ns(), time.monotonic()
        if all(request.done for request in run):
            return [Reply(request, NOTHING, asked) for request in run]
        for request in run:
            request.began, request.size = began, request.ref.length
        try:
            found: list[Any] = self._archives.run([request.ref for request in run])
        except Exception:
            return [self.ask(request, NOTHING) for request in run]
        self._health.answered(run[0].ref.location)
        seconds, version = time.monotonic() - began, run[0].ref.version
        return [
            Reply(
                one,
                NOTHING,
                asked,
                seconds,
                Stat(len(data), version),
                data,
                xxh3_64_intdigest(data),
            )
            for one, data in zip(run, found)
        ]

    def ask(self, request: Request, known: Entry, failure: OSError | None = None) -> Reply:
        """Return the source's reply, given the copy that the cache has. It never raises.

        `failure` is what came of a first attempt that was made elsewhere.
        """
        asked, request.began = time.time_ns(), time.monotonic()
        if request.done:
            return Reply(request, known, asked)
        ref, kind, health, posix = request.ref, request.kind, self._health, self._backends.posix

        checksum = 0

        def wanted(stat: Stat) -> bool:
            nonlocal known
            if stat.version and stat.version == known.version:
                return False
            if known.is_stored:
                path = ref.location.rstrip(b"/")  # of a table, its archive
                is_mounted = ref.is_whole and not is_url(path)
                if is_mounted and is_upgrade(path, stat, known.version, known.checked):
                    return False
                request.outdated, known = known, NOTHING
                health.answered(ref.location)
            is_wanted = stat.size <= request.whole_up_to and kind is Kind.FILE
            request.size = stat.size * is_wanted
            return is_wanted

        def once() -> tuple[Stat, bytes | None]:
            nonlocal failure, asked, checksum
            if failure:
                first, failure = failure, None
                raise first
            if ref.member:
                return self._archives.member(ref, wanted)
            if isinstance(request, TableRequest):
                return self._archives.table(request, wanted, known)
            backend = self._backends.backend(ref.location)
            if isinstance(request, SharedListing):
                version = posix.folder_version(ref.location)
                if request.accepts(known, version):
                    asked = known.checked  # the files' own versions are no newer than that
                    return Stat(known.length, version), None
                data = backend.list(ref.location).encode()
                return Stat(len(data), version), data
            if kind is Kind.VERSION and backend is posix:
                stat, checksum = posix.look_again(ref.location)
                return stat, None
            if kind is Kind.VERSION:
                return backend.read(ref.location, lambda _: False, True)
            if kind is Kind.LISTING:
                version = posix.folder_version(ref.location, False) if backend is posix else 0
                data = backend.list(ref.location).encode()
            elif kind is Kind.FOLDER:
                data = real_folder(ref.location)
                version = version_of_folder(os.stat(data))
            elif ref.is_whole:
                return backend.read(ref.location, wanted, bool(known.version) or kind is Kind.SIZE)
            else:
                stat, file = Stat(ref.length, ref.version), Stat(ref.size, ref.version)
                is_in_member = request.is_in_member
                read = self._archives.read if is_in_member else backend.read_range
                if request.file and backend is posix and not is_in_member:
                    read = posix.read_part
                if request.pieces:
                    return stat, completed(request, partial(read, ref.location, file))
                is_small_read = kind is Kind.PART and not request.file and ref.length < PART_SIZE
                is_kept_open = ref.size > LARGEST_PACKED and not is_url(ref.location)
                if is_small_read and is_kept_open and not is_in_member:
                    # More will follow, so the file stays open as an archive does.
                    data = backend.read_in_archive(ref.location, file, ref.offset, ref.length)
                    self._backends.confirm(ref.location, file)
                    return stat, data
                if kind is Kind.PART or wanted(stat):
                    return stat, read(ref.location, file, ref.offset, ref.length)
                return stat, None
            return Stat(len(data), version), data

        def again(attempt: int, error: OSError) -> bool:
            if request.done or (isinstance(error, ChangedError) and not ref.is_whole):
                return False
            if not is_silence(error):
                health.answered(ref.location)
            elif known.is_stored and health.is_down(ref.location):  # the cached copy will do
                return False
            self._counters.row[RETRIES] += 1
            return True

        try:
            stat, data = retrying(ref.path, once, again)
        except OSError as error:
            if not is_silence(error):
                health.answered(ref.location)
            return Reply(request, known, asked, error=error)
        health.answered(ref.location)
        checksum = checksum if data is None else xxh3_64_intdigest(data)
        return Reply(request, known, asked, time.monotonic() - request.began, stat, data, checksum)
