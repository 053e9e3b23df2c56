"""What a web server or an object store said when it turned a request down."""

import contextlib
import errno
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from ssdcache._source.base import BusyError

LONGEST_HOLD_OFF = 300  #: seconds that a server may ask for at a time, as long as the Hub's window
LONGEST_WAIT = 6 * LONGEST_HOLD_OFF  #: of a request in all, since others may use up a new quota too
# What remains of a quota, and the seconds until it is reset
_QUOTA = re.compile(r";\s*([rt])\s*=\s*(\d{1,9})")


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]  #: found by their names in lower case


def is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def reply_behind(error: BaseException | None) -> HttpReply | None:
    """Return the reply that made a client library raise an error, if there was one."""
    while error is not None:
        response: Any = getattr(error, "response", None)
        if isinstance(response, dict) and "ResponseMetadata" in response:  # botocore
            about = response["ResponseMetadata"]
            return HttpReply(about.get("HTTPStatusCode", 0), about.get("HTTPHeaders", {}))
        if hasattr(response, "status_code"):  # requests and httpx
            return HttpReply(response.status_code, response.headers)
        if isinstance(status := getattr(error, "status", None), int):  # aiohttp
            return HttpReply(status, getattr(error, "headers", None) or {})
        error = error.__cause__
    return None


class HeldOffError(BusyError):
    """The pause that the server asked for has yet to pass."""

    def __init__(self, seconds: float) -> None:
        text = f"The server is busy, and asks for no requests for another {seconds:.0f} s"
        super().__init__(errno.EIO, text)
        self.seconds = seconds


class HoldOff:
    """The pause that one server has asked for, which all of this process's requests honour."""

    def __init__(self) -> None:
        self._until = self._forgotten = 0.0

    @staticmethod
    def of(server: str) -> "HoldOff":
        return _hold_offs.get(server) or _hold_offs.setdefault(server, HoldOff())

    def check(self) -> None:
        """Raise rather than wait, so that the caller never takes the pause for silence."""
        if (now := time.monotonic()) < min(self._until, self._forgotten):
            raise HeldOffError(self._until - now)

    def note(self, reply: HttpReply | None) -> None:
        """Take in a reply, and raise if it begins a pause."""
        if reply and is_busy(reply.status) and (seconds := _pause(reply)) > 0:
            now = time.monotonic()
            self._until = max(now + seconds, self._until if now < self._forgotten else 0)
            self._forgotten = now + LONGEST_HOLD_OFF  # or one wild reply would bar it for good
            self.check()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround a call to a library that shows the server's replies only in its errors."""
        self.check()
        try:
            yield
        except Exception as error:
            self.note(reply_behind(error))
            raise


_hold_offs: dict[str, HoldOff] = {}


def _pause(reply: HttpReply) -> float:
    """Return the seconds that a busy server asks for, by Retry-After or else by RateLimit."""
    if "retry-after" in reply.headers or reply.status != 429:  # any reply may have a RateLimit
        return _retry_after(reply.headers)
    quotas = [dict(_QUOTA.findall(one)) for one in reply.headers.get("ratelimit", "").split(",")]
    resets = [(int(one.get("r", 0)), -int(one["t"])) for one in quotas if "t" in one]
    return max(-min(resets)[1], 1) if resets else 0  # of the emptiest, and then the last to refill


def _retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(text)
    until, sent = parsedate_tz(text), parsedate_tz(headers.get("date", ""))
    # By the server's own clock, which ours may be far from.
    return mktime_tz(until) - (mktime_tz(sent) if sent else time.time()) if until else 0
