"""Picking the backend for a location, and retrying what may pass."""

import errno
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from xxhash import xxh3_128_digest

from ssdcache._base.location import is_url, redact, show
from ssdcache._source.archives.members import ArchiveError
from ssdcache._source.base import Backend, BusyError, ChangedError, Stat
from ssdcache._source.posix import SIMULATED_LATENCY, Delayed, Posix
from ssdcache._source.replies import (
    LONGEST_HOLD_OFF,
    LONGEST_WAIT,
    HeldOffError,
    is_busy,
    reply_behind,
)

T = TypeVar("T")

ATTEMPTS = 8  # over about five seconds
_HOLD_OFF_STEP = 2.0  # seconds; `again` hears this often that the server is busy, and may give up
_SILENCE = {
    *(errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EPIPE),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
_TRANSIENT = {
    *_SILENCE,
    *(errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO),  # the server's answers
    *(errno.EMFILE, errno.ENFILE, errno.EINTR),  # this process's own trouble
}
# Those of aiohttp, botocore and httpx, by name since none has to be installed
_NO_REPLY = {
    *("ClientConnectionError", "ConnectionError", "HTTPClientError", "TimeoutError"),
    "TransportError",
}
_BROKEN_REPLY = {"ClientPayloadError", "IncompleteReadError", "ResponseStreamingError"}
_SLASH = ord("/")
mounted_key = xxh3_128_digest  #: gives the key of a file on a mount, from its path
_jitter = random.SystemRandom()  # leaves the script's own generator alone


class Backends:
    """One process's connections. They do not survive a fork."""

    def __init__(self, options: Mapping[str, Any], connections: int) -> None:
        self._options, self._connections = options, connections
        latency = options.get(SIMULATED_LATENCY)
        self.posix = Delayed(latency) if latency else Posix(connections)
        self._remotes: dict[bytes, Backend] = {}
        self._connecting = threading.Lock()
        self._since: int | None = None

    def begin_run(self, since: int) -> None:
        """Forget what was learned of the source before the run that began at this time.

        That is which NFS folders were revalidated, and the archives that are held open.
        """
        if since != self._since:
            self.posix.forget()
            with self._connecting:
                self._remotes.clear()
        self._since = since

    def backend(self, location: bytes) -> Backend:
        if not is_url(location):
            return self.posix
        start = location.rfind(b"\x1f") + 1
        server = location[: location.find(b"/", location.index(b"://", start) + 3) + 1]
        server = server.partition(b"://")[0] if server.startswith((b"s3", b"http")) else server
        with self._connecting:
            if server not in self._remotes:
                from ssdcache._source.remote import connect

                self._remotes[server] = connect(location, self._options, self._connections)
            return self._remotes[server]

    def sends_ranges(self, location: bytes) -> bool:
        """Tell whether a small range is cheap, as far as this process has seen."""
        hosts = getattr(self.backend(location), "without_ranges", None)
        return not hosts or urlsplit(location).netloc not in hosts

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        """Read one of many ranges of a file. They are of this version once `confirm` returns."""
        return self.backend(location).read_in_archive(location, stat, start, length)

    def read_and_confirm(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        data = self.read_in_archive(location, stat, start, length)
        self.confirm(location, stat)
        return data

    def confirm(self, location: bytes, stat: Stat) -> None:
        if not is_url(location):  # a server names the version in each reply
            self.posix.confirm(location, stat)

    def close_archives(self) -> None:
        self.posix.archives.clear()

    def key(self, location: bytes) -> bytes:
        if location[0] == _SLASH:
            return mounted_key(location)
        return file_key(self.backend(location).endpoint, location)


def file_key(endpoint: bytes, location: bytes) -> bytes:
    return mounted_key(endpoint + b"\0" + location if is_url(location) else location)


def is_transient(error: OSError) -> bool:
    return error.errno in _TRANSIENT


def is_silence(error: OSError) -> bool:
    """Tell whether nothing answered at all. A server that says "slow down" or "failed" is up."""
    return error.errno in _SILENCE and not isinstance(error, BusyError)


def retrying(location: bytes, request: Callable[[], T], again: Callable[[int, OSError], bool]) -> T:
    """Make a request until it works or `again` says no. An error names the path and the cause."""
    attempt, give_up = 1, time.monotonic() + LONGEST_WAIT
    while True:
        held_off = 0.0
        try:
            return request()
        except HeldOffError as cause:
            error, held_off = _explained(cause, location), cause.seconds
        except Exception as cause:
            error = _explained(cause, location)
        if held_off > LONGEST_HOLD_OFF or (held_off and time.monotonic() + held_off > give_up):
            limit = f"{LONGEST_HOLD_OFF} s at a time or {LONGEST_WAIT} s in all"
            text = f"{error.strerror}, which is past the limit of {limit}. Try again later"
            error = BusyError(error.errno, text, error.filename)
            break
        is_last = attempt == ATTEMPTS and not held_off
        if is_last or not is_transient(error) or not again(attempt, error):
            break
        if held_off:  # which costs no attempt
            time.sleep(min(held_off, _HOLD_OFF_STEP) + _jitter.uniform(0, 0.1))
        else:
            time.sleep(min(0.025 * 2**attempt, 2) * _jitter.uniform(0.5, 1.5))
            attempt += 1
    raise error  # without its cause, whose text may hold a signed URL


def _explained(cause: Exception, location: bytes) -> OSError:
    code, text = getattr(cause, "errno", None), getattr(cause, "strerror", None)
    if isinstance(cause, ArchiveError):
        return type(cause)(code, text, show(location))
    if isinstance(cause, ChangedError | BusyError):
        kind = BusyError if isinstance(cause, BusyError) else ChangedError
        return kind(code, text, show(location))
    if code and not is_url(location):
        return OSError(code, text, show(location))
    kinds, reply = {kind.__name__ for kind in type(cause).__mro__}, reply_behind(cause)
    if isinstance(cause, FileNotFoundError):
        text = text or "No such file or directory"
    text = redact(text or f"{type(cause).__name__}: {cause}")
    if kinds & _BROKEN_REPLY or (reply and (is_busy(reply.status) or code in _TRANSIENT)):
        return BusyError(code if code in _TRANSIENT else errno.EIO, text, show(location))
    if kinds & _NO_REPLY:
        code = code if code in _TRANSIENT else errno.EIO
    elif isinstance(cause, FileNotFoundError):
        code = errno.ENOENT
    elif isinstance(cause, PermissionError) or (reply and reply.status in (401, 403)):
        code = errno.EACCES
    return OSError(code or errno.EINVAL, text, show(location))
