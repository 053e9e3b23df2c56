"""One channel's way to the threads in C, which read or check whole files on a mount."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ssdcache._source.base import ChangedError, same_but_for_ctime
from ssdcache._source.posix import Posix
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


class CrewLine:
    def __init__(self, crew: "Crew", posix: Posix) -> None:
        port, self._posix = crew.port(), posix
        self.gather, self.wake, self.running = port.gather, port.wake, port.running
        self._port, self.cancel = port, port.cancel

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

    def take(self, timeout: float, asks: Mapping[int, Ask]) -> tuple[list[Reply], list[Unfinished]]:
        """Wait for the first outcome of some open asks, and return all that have come."""
        replies, unfinished = [], []
        for ticket, outcome, asked, seconds, size, version, checksum, data in self._port.take(
            timeout
        ):
            if (ask := asks.get(ticket)) is None:
                continue
            if outcome:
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


def _error(outcome: int) -> OSError | None:
    if outcome == _CHANGED:
        return ChangedError()
    return None if outcome == _UNUSUAL else OSError(outcome, os.strerror(outcome))
