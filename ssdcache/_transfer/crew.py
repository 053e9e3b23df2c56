"""One channel's way to the threads in C, which read and check files and members on a mount."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ssdcache._source.base import ChangedError, same_but_for_ctime
from ssdcache._source.kept import OpenArchive
from ssdcache._source.posix import Posix
from ssdcache._transfer.archives import MemberGroup
from ssdcache._transfer.asks import NO_BYTES, Ask, FileAsk, Reply, VersionAsk

if TYPE_CHECKING:
    from ssdcache._native._loops import Crew

_CHANGED, _UNUSUAL, _VERSION_ONLY = -1, -2, -2  # as in file.h
_EVERY_TICKET, _SLASH = -1, ord("/")
_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


class Unfinished(NamedTuple):
    """A file that Python must go on with, since it alone retries, compares and words errors."""

    ticket: int
    failure: OSError | None
    is_outdated: bool = False


class _Range(NamedTuple):
    ticket: int  #: by which the C knows it: that of its first member
    group: MemberGroup
    archive: OpenArchive  #: which must stay open meanwhile


class CrewLine:
    def __init__(self, crew: "Crew", posix: Posix) -> None:
        port, self._posix = crew.port(), posix
        self._port, self.gather, self.wake = port, port.gather, port.wake
        self._ranges: dict[int, _Range] = {}  # by each ticket that is still wanted
        self._jobs: dict[int, _Range] = {}  # by the ticket that the C knows

    def send(self, asks: Iterable[tuple[int, Ask]]) -> list[tuple[int, Ask]]:
        """Queue those that C can answer, by their tickets. Return the others."""
        files, others, plan = [], [], self._posix.native_plan()
        allows = plan.allows
        for ticket, ask in asks:
            if type(ask) is FileAsk:
                path, largest, copy = ask
                if path[0] == _SLASH and (not copy or copy.version) and allows(path):
                    files.append((ticket, path, NO_BYTES if copy else largest))
                    continue
            elif type(ask) is VersionAsk and ask.location[0] == _SLASH != ask.location[-1]:
                files.append((ticket, ask.location, _VERSION_ONLY))
                continue
            others.append((ticket, ask))
        self._port.submit(files, plan.ways, plan.follows_links)
        return others

    def send_together(self, group: MemberGroup, archive: OpenArchive) -> None:
        one = _Range(next(iter(group.asks)), group, archive)
        self._ranges.update(dict.fromkeys(group.asks, one))
        self._jobs[one.ticket] = one
        total = group.first.archive.size if group.needs_confirming else -1
        length = group.end - group.start
        self._port.submit_range(one.ticket, archive.descriptor, group.start, length, total)

    def running(self) -> Iterator[tuple[int, float, int]]:
        """Yield the ticket of each ask that is being read, its `time.monotonic` and its size."""
        for ticket, began, size in self._port.running():
            if one := self._jobs.get(ticket):
                yield from ((own, began, ask.member.size) for own, ask in one.group.asks.items())
            else:
                yield ticket, began, size

    def cancel(self, ticket: int) -> None:
        if not (one := self._ranges.pop(ticket, None)):
            if ticket not in self._jobs:
                self._port.cancel(ticket)
        elif self._ranges.keys().isdisjoint(one.group.asks):
            self._port.cancel(self._jobs.pop(one.ticket).ticket)

    def take(self, timeout: float, asks: Mapping[int, Ask]) -> tuple[list[Reply], list[Unfinished]]:
        """Wait for the first outcome of some open asks, and return all that have come."""
        replies: list[Reply] = []
        unfinished: list[Unfinished] = []
        for ticket, outcome, asked, seconds, size, version, checksum, data in self._port.take(
            timeout
        ):
            if one := self._jobs.pop(ticket, None):
                wanted = [
                    own for own in one.group.asks if self._ranges.pop(own, None) and own in asks
                ]
                found = _members(one.group, data, version, asked, seconds)
                replies += [reply for reply in found if reply.ticket in wanted]
                unfinished += [] if found else [Unfinished(own, None) for own in wanted]
            elif (ask := asks.get(ticket)) is None:
                continue
            elif outcome:
                unfinished.append(Unfinished(ticket, _error(outcome)))
            elif type(ask) is FileAsk and ask.copy and version != ask.copy.version:
                may_be_an_upgrade = same_but_for_ctime(version, ask.copy.version)
                unfinished.append(Unfinished(ticket, None, not may_be_an_upgrade))
            else:
                fields = (ticket, None, asked, seconds, size, version, checksum, data)
                replies.append(_new(Reply, (*fields, False, False, False)))
        return replies, unfinished

    def close(self) -> None:
        self._port.cancel(_EVERY_TICKET)
        self._ranges, self._jobs = {}, {}


def _members(
    group: MemberGroup, data: memoryview | None, version: int, asked: int, seconds: float
) -> list[Reply]:
    """Return no reply if anything is amiss."""
    is_same = not group.needs_confirming or same_but_for_ctime(version, group.first.archive.version)
    with contextlib.suppress(Exception):
        if is_same and data is not None:
            return group.replies(data, asked, seconds)
    return []


def _error(outcome: int) -> OSError | None:
    if outcome == _CHANGED:
        return ChangedError()
    return None if outcome == _UNUSUAL else OSError(outcome, os.strerror(outcome))
