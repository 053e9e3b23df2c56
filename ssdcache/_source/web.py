"""Web servers."""

import errno
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec
import fsspec.asyn

from ssdcache._base.location import decoded, show
from ssdcache._source.archives.members import ArchiveError
from ssdcache._source.base import BusyError, ChangedError, Listing, Stat, Wanted, version_of
from ssdcache._source.generic import NO_MEMORY
from ssdcache._source.replies import HoldOff, HttpReply, is_busy


class Http:
    endpoint = b""

    def __init__(self, url: str, options: Mapping[str, Any], connections: int) -> None:
        async def client(**arguments: Any) -> Any:
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)
            defaults = {"connector": aiohttp.TCPConnector(limit=connections), "timeout": timeout}
            return aiohttp.ClientSession(**{**defaults, **arguments})

        self.fs = fsspec.filesystem("http", **{"get_client": client, **options, **NO_MEMORY})
        self.without_ranges: set[bytes] = set()  #: the hosts that have sent a whole file for one

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        if cached:
            try:
                stat, _ = self._request("HEAD", location, lambda _: False)
                if stat.version and not wanted(stat):
                    return stat, None
            except PermissionError:  # a signed URL allows GET alone, and so do some servers
                pass
        return self._request("GET", location, wanted)

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        span = f"bytes={start}-{start + length - 1}"
        found, data = self._request("GET", location, stat.__eq__, Range=span)
        if data is not None and len(data) == stat.size:  # the server ignored the range
            if length < stat.size:
                self.without_ranges.add(urlsplit(location).netloc)
            data = data[start : start + length]
        if found != stat or data is None or len(data) != length:
            raise ChangedError
        return data

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        span = f"bytes={start}-{start + length - 1}"
        found, data = self._request("GET", location, stat.__eq__, length < stat.size, Range=span)
        if found != stat or data is None or len(data) != length:
            raise ChangedError
        return data

    def list(self, folder: bytes) -> Listing:
        raise OSError(errno.ENOTSUP, "A web server cannot be listed; give a file list")

    def _request(
        self, method: str, location: bytes, wanted: Wanted, is_ranged: bool = False, **extra: str
    ) -> tuple[Stat, bytes | None]:
        options = dict(self.fs.kwargs)
        headers = {"Accept-Encoding": "identity", **options.pop("headers", {}), **extra}
        hold_off = HoldOff.of(urlsplit(show(location)).netloc)
        hold_off.check()

        async def request() -> tuple[Stat, bytes | None]:
            session, url = await self.fs.set_session(), self.fs.encode_url(decoded(location))
            async with session.request(method, url, headers=headers, **options) as reply:
                hold_off.note(HttpReply(reply.status, reply.headers))
                _raise_for(reply.status, reply.reason)
                if is_ranged and reply.status != 206:
                    raise ArchiveError(
                        "The server does not send ranges, so it would send the whole archive for "
                        "each member. Fetch it once with `ssdcache warm`, and it is read from there"
                    )
                stamp = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
                total = reply.headers.get("Content-Range", "").partition("/")[2]
                size = int(total) if total.isdigit() else reply.content_length
                size = None if "Content-Encoding" in reply.headers else size
                stat = Stat(size or 0, 0 if size is None else version_of(size, stamp))
                ranged = stat.version and (extra or reply.headers.get("Accept-Ranges") == "bytes")
                # Without ranges of a known version, even a large file has to come in one piece.
                if method == "HEAD" or (ranged and not wanted(stat)):
                    return stat, None
                data = await reply.read()
                return (stat if size is not None else Stat(len(data), 0)), data

        return fsspec.asyn.sync(self.fs.loop, request)  # type: ignore[no-any-return]


def _raise_for(status: int, reason: str) -> None:
    if status == 416:
        raise ChangedError
    if is_busy(status):
        raise BusyError(errno.EIO, f"HTTP {status} {reason}")
    if status not in (200, 206):
        code = errno.ENOENT if status in (404, 410) else errno.EACCES
        raise OSError(code, f"HTTP {status} {reason}")
