"""Picking the backend for a location, and retrying what may pass."""

import errno
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from xxhash import xxh3_128_digest

from ssdcache._base.location import is_url, redact, show
from ssdcache._source.base import Backend, ChangedError
from ssdcache._source.posix import SIMULATED_LATENCY, Delayed, Posix

T = TypeVar("T")

ATTEMPTS = 8  # over about five seconds
_TRANSIENT = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO),
    *(errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ESHUTDOWN),
    *(errno.EMFILE, errno.ENFILE, errno.EINTR),
}
# aiohttp's and botocore's, by name since neither has to be installed
_NETWORK_ERRORS = {
    *("ClientConnectionError", "ClientPayloadError", "ConnectionError", "HTTPClientError"),
    *("IncompleteReadError", "TimeoutError"),
}
_jitter = random.SystemRandom()  # leaves the script's own generator alone


class Source:
    """One process's connections. They do not survive a fork."""

    def __init__(self, options: Mapping[str, Any], connections: int) -> None:
        self._options, self._connections = options, connections
        latency = options.get(SIMULATED_LATENCY)
        self._posix = Delayed(latency) if latency else Posix()
        self._remotes: dict[bytes, Backend] = {}
        self._connecting = threading.Lock()

    def backend(self, location: bytes) -> Backend:
        if not is_url(location):
            return self._posix
        start = location.rfind(b"\x1f") + 1
        server = location[: location.find(b"/", location.index(b"://", start) + 3) + 1]
        server = server.partition(b"://")[0] if server.startswith((b"s3", b"http")) else server
        with self._connecting:
            if server not in self._remotes:
                from ssdcache._source.remote import connect

                self._remotes[server] = connect(location, self._options, self._connections)
            return self._remotes[server]

    def key(self, location: bytes) -> bytes:
        if location[0] == 47:  # a slash: the same as below, for the hot path
            return xxh3_128_digest(location)
        return key_of(self.backend(location).endpoint, location)


def key_of(endpoint: bytes, location: bytes) -> bytes:
    return xxh3_128_digest(endpoint + b"\0" + location if is_url(location) else location)


def is_transient(error: OSError) -> bool:
    return error.errno in _TRANSIENT


def retrying(location: bytes, request: Callable[[], T], again: Callable[[int, OSError], bool]) -> T:
    """Make a request until it works or `again` says no. An error names the path and the cause."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return request()
        except Exception as cause:
            error = _explained(cause, location)
        if attempt == ATTEMPTS or not is_transient(error) or not again(attempt, error):
            break
        time.sleep(min(0.025 * 2**attempt, 2) * _jitter.uniform(0.5, 1.5))
    raise error  # without its cause, whose text may hold a signed URL


def _explained(cause: Exception, location: bytes) -> OSError:
    code, text = getattr(cause, "errno", None), getattr(cause, "strerror", None)
    if isinstance(cause, ChangedError):
        return ChangedError(code, text, show(location))
    if is_url(location) or not code:
        if _NETWORK_ERRORS & {kind.__name__ for kind in type(cause).__mro__}:
            code = code if code in _TRANSIENT else errno.EIO
        elif isinstance(cause, FileNotFoundError):
            code, text = errno.ENOENT, text or "No such file or directory"
        elif isinstance(cause, PermissionError):
            code = errno.EACCES
        text = redact(text or f"{type(cause).__name__}: {cause}")
    return OSError(code or errno.EINVAL, text, show(location))
