"""Telling a source that is down from one that is slow.

Our own requests prove nothing by being late: they may be large, or queued behind each other. So a
reader that is kept waiting has the source probed, with a question that is one round trip, that no
cache can answer and that skips our queues: is there a file of this random name? The source is down
only while neither a probe nor any other request gets an answer.
"""

import contextlib
import os
import secrets
import time

from ssdcache._base import threads
from ssdcache._base.location import as_folder, is_url, parent
from ssdcache._base.mounts import remote_mount
from ssdcache._base.stall import LONGEST_GAP
from ssdcache._source.source import Backends, is_silence, retrying

# All in seconds.
SILENCE = 10.0  #: without any answer, before a source that hangs is down
_REFUSING = 1.0  # likewise, for a source whose probes fail
_CALM = 1.0  # after a probe was answered, before there is another
# A verdict stands on a probe that was sent lately and has had time to be answered.
_PROBE_EVERY, _PROBE_RIPE, _PROBE_STALE = 0.4, 0.5, 1.0
_MOST_HUNG_PROBES = 32  # each holds a thread; a mount answers them all when it is back


class _Doubt:
    """A server that has answered nothing since a reader began to wonder."""

    def __init__(self) -> None:
        self.silent_for, self.looked = 0.0, time.monotonic()
        self.sent = self.failed = float("-inf")  # when a probe last did
        self.hanging: list[float] = []  # when each unanswered probe was sent
        self.was_down = False

    def is_down(self, now: float) -> bool:
        self.silent_for += min(now - self.looked, LONGEST_GAP)
        self.looked = now
        if now - self.failed < _PROBE_STALE and self.silent_for >= _REFUSING:
            return True
        is_current = len(self.hanging) >= _MOST_HUNG_PROBES or any(
            _PROBE_RIPE <= now - sent <= _PROBE_STALE for sent in list(self.hanging)
        )
        return is_current and self.silent_for >= SILENCE

    def wants_probe(self, now: float) -> bool:
        if self.hanging and self.silent_for < SILENCE:  # more would only load a slow server
            return False
        return now - self.sent > _PROBE_EVERY and len(self.hanging) < _MOST_HUNG_PROBES


class SourceHealth:
    """One process's view of its sources. Any thread may call it, and no call waits."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._doubts: dict[bytes, _Doubt] = {}
        self._servers: dict[bytes, bytes] = {}  # by folder
        self._calm_until = 0.0

    @property
    def is_in_doubt(self) -> bool:
        """If not, there is no need to note answers."""
        return bool(self._doubts)

    def answered(self, location: bytes) -> None:
        """Note an answer of any kind, however late, a refusal included."""
        if self._doubts:
            self._doubts.pop(self._server(location), None)

    def is_down(self, location: bytes) -> bool:
        """Tell whether a location's server answers nothing at all. Ask often while waiting."""
        server, now = self._server(location), time.monotonic()
        if server not in self._doubts and now < self._calm_until:
            return False
        doubt = self._doubts.setdefault(server, _Doubt())
        if doubt.wants_probe(now):
            doubt.sent = now
            with contextlib.suppress(RuntimeError):  # out of threads
                threads.start(self._probe, server, doubt, now)
        is_down = doubt.is_down(now)
        doubt.was_down |= is_down
        return is_down

    def is_still_down(self, location: bytes) -> bool:
        """Like `is_down`, for a reader that has not waited: it raises no new doubt."""
        doubt = self._doubts.get(self._server(location)) if self._doubts else None
        return doubt is not None and doubt.was_down and self.is_down(location)

    def _probe(self, server: bytes, doubt: _Doubt, sent: float) -> None:
        location = server + b".ssdcache-probe-" + secrets.token_hex(8).encode()
        doubt.hanging.append(sent)
        try:
            retrying(
                location,
                lambda: self._backends.backend(location).read(location, lambda _: False, True),
                lambda *_: False,
            )
        except OSError as error:
            if is_silence(error):
                doubt.failed = time.monotonic()
                return
        finally:
            doubt.hanging.remove(sent)
        self._calm_until = time.monotonic() + _CALM
        self._doubts.pop(server, None)

    def _server(self, location: bytes) -> bytes:
        """Return the top folder of whatever serves a location."""
        if is_url(location):
            host = location.index(b"://", location.rfind(b"\x1f") + 1) + 3
            return location[: as_folder(location).index(b"/", host) + 1]
        folder = parent(location)
        if folder not in self._servers:
            if len(self._servers) > 10_000:
                self._servers = {}
            self._servers[folder] = as_folder(os.fsencode(remote_mount(os.fsdecode(folder))))
        return self._servers.get(folder, folder)
