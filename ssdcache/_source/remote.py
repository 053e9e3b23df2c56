"""Object stores, web servers and other fsspec file systems."""

import errno
import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.asyn

from ssdcache._base.location import redact, url_of
from ssdcache._source.base import (
    Backend,
    BusyError,
    ChangedError,
    Listing,
    Stat,
    Wanted,
    version_of,
)
from ssdcache._source.replies import is_busy

_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created", "CRC")
_SECRET_OPTION = re.compile("key|secret|token|passw|credential|auth|header", re.IGNORECASE)
_NO_MEMORY = {"skip_instance_cache": True, "use_listings_cache": False}

os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)  # its own hook clears the wrong name


def connect(location: bytes, options: Mapping[str, Any], connections: int) -> Backend:
    url = url_of(location)
    protocol = url.partition("://")[0] if url == os.fsdecode(location) else "chained"
    if protocol in ("s3", "s3a"):
        return S3(url, options, connections)
    if protocol in ("http", "https"):
        return Http(url, options, connections)
    return Generic(url, options)


def _stat(info: Mapping[str, Any]) -> Stat:
    stamp = next((info[name] for name in _STAMPS if info.get(name)), None)
    return Stat(info["size"], version_of(info["size"], stamp))


class Generic:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.fs, _ = fsspec.core.url_to_fs(url, **{**options, **_NO_MEMORY})
        public = sorted(
            (name, value)
            for name, value in options.items()
            if isinstance(value, str | int) and not _SECRET_OPTION.search(name)
        )
        self.endpoint = repr(public).encode()

    def _path(self, location: bytes) -> str:
        return str(self.fs._strip_protocol(os.fsdecode(location.split(b"\x1f", 2)[-1])))

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        info = self.fs.info(self._path(location))
        if info["type"] == "directory":
            raise OSError(errno.EISDIR, "Not a regular file")
        stat = _stat(info)
        if not wanted(stat):
            return stat, None
        return stat, self.read_range(location, stat, 0, stat.size) if stat.size else b""

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        path = self._path(location)
        data: bytes = self.fs.cat_file(path, start=start, end=start + length)
        if len(data) != length or _stat(self.fs.info(path)) != stat:
            raise ChangedError
        return data

    def list(self, folder: bytes) -> Listing:
        path = self._path(folder).strip("/")
        files, folders = {}, set()
        for info in self.fs.ls(self._path(folder), detail=True):
            name = os.fsencode(info["name"].strip("/")[len(path) :].strip("/"))
            if not name and info["type"] == "file" and not info["name"].endswith("/"):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            if name and info["type"] == "directory":
                folders.add(name)
            elif name:  # what has no name is the marker that some tools leave for a folder
                files[name] = _stat(info).version
        names = sorted(files)
        return Listing(
            names, [files[name] for name in names], sorted(folders), [b""] * len(folders)
        )


class S3(Generic):
    """Calls the client itself, since `cat_file` sends a HEAD first and hides the ETag."""

    def __init__(self, url: str, options: Mapping[str, Any], connections: int) -> None:
        config = {"max_pool_connections": connections, **options.get("config_kwargs", {})}
        self.fs = fsspec.filesystem("s3", **{**options, **_NO_MEMORY, "config_kwargs": config})
        self.endpoint = redact(self.fs.s3.meta.endpoint_url).rstrip("/").encode()

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        if cached:
            stat, _ = self._request("head_object", location, lambda _: False)
            if not wanted(stat):
                return stat, None
        return self._request("get_object", location, wanted)

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        span = f"bytes={start}-{start + length - 1}"
        try:
            _, data = self._request("get_object", location, stat.__eq__, Range=span)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that the range is past the end
                raise
            data = None
        if data is None or len(data) != length:
            raise ChangedError
        return data

    def _request(
        self, method: str, location: bytes, wanted: Wanted, **extra: str
    ) -> tuple[Stat, bytes | None]:
        bucket, key, version = self.fs.split_path(os.fsdecode(location))
        extra |= {"Bucket": bucket, "Key": key, **self.fs.req_kw}
        extra |= {"VersionId": version} if version else {}

        async def request() -> tuple[Stat, bytes | None]:
            reply = await self.fs._call_s3(method, self.fs.kwargs, **extra)
            size = int(reply.get("ContentRange", "").partition("/")[2] or reply["ContentLength"])
            stat = Stat(size, version_of(size, reply.get("ETag")))
            try:
                return stat, await reply["Body"].read() if wanted(stat) else None
            finally:
                if "Body" in reply:
                    reply["Body"].close()

        return fsspec.asyn.sync(self.fs.loop, request)  # type: ignore[no-any-return]


class Http:
    endpoint = b""

    def __init__(self, url: str, options: Mapping[str, Any], connections: int) -> None:
        async def client(**arguments: Any) -> Any:
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)
            defaults = {"connector": aiohttp.TCPConnector(limit=connections), "timeout": timeout}
            return aiohttp.ClientSession(**{**defaults, **arguments})

        self.fs = fsspec.filesystem("http", **{"get_client": client, **options, **_NO_MEMORY})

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
            data = data[start : start + length]
        if found != stat or data is None or len(data) != length:
            raise ChangedError
        return data

    def list(self, folder: bytes) -> Listing:
        raise OSError(errno.ENOTSUP, "A web server cannot be listed; give a file list")

    def _request(
        self, method: str, location: bytes, wanted: Wanted, **extra: str
    ) -> tuple[Stat, bytes | None]:
        options = dict(self.fs.kwargs)
        headers = {"Accept-Encoding": "identity", **options.pop("headers", {}), **extra}

        async def request() -> tuple[Stat, bytes | None]:
            session, url = await self.fs.set_session(), self.fs.encode_url(os.fsdecode(location))
            async with session.request(method, url, headers=headers, **options) as reply:
                _raise_for(reply.status, reply.reason)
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
