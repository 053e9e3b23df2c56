"""What a web server or an object store said when it turned a request down."""

from collections.abc import Mapping
from typing import Any, NamedTuple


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
