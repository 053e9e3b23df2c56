"""S3 and the object stores that speak its protocol."""

import errno
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import fsspec.asyn

from ssdcache._base.location import decoded, redact
from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, version_of
from ssdcache._source.generic import NO_MEMORY, Info, listing_of
from ssdcache._source.replies import HoldOff, HttpReply


class S3:
    """Calls the client itself, since `cat_file` sends a HEAD first and hides the ETag."""

    def __init__(self, url: str, options: Mapping[str, Any], connections: int) -> None:
        config = {"max_pool_connections": connections, **options.get("config_kwargs", {})}
        self.fs = fsspec.filesystem("s3", **{**options, **NO_MEMORY, "config_kwargs": config})
        self.endpoint = redact(self.fs.s3.meta.endpoint_url).rstrip("/").encode()
        hold_off = HoldOff.of(self.endpoint.decode())

        def note(response_dict: Mapping[str, Any] | None, **_: object) -> None:
            if response_dict:
                hold_off.note(HttpReply(response_dict["status_code"], response_dict["headers"]))

        # At this level, because botocore and s3fs each retry by themselves and ignore Retry-After.
        self.fs.s3.meta.events.register("before-send.s3", lambda **_: hold_off.check())
        self.fs.s3.meta.events.register("response-received.s3", note)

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

    read_in_archive = read_range

    def list(self, folder: bytes) -> Listing:
        path = self.fs._strip_protocol(decoded(folder))
        bucket, _, top = decoded(folder).partition("://")[2].partition("/")
        top = top.removesuffix("/") + "/" if top else ""

        def under(prefix: str) -> list[Info]:
            """`ls` would strip the slashes from both ends of the prefix."""
            found = fsspec.asyn.sync(self.fs.loop, self.fs._lsdir, bucket, True, prefix=prefix)
            return list(found)

        def below(steps: str) -> Iterator[Info]:
            for info in under(top + steps):
                name = info["name"].removeprefix(f"{bucket}/{top}{steps}")
                is_idle = info["type"] == "directory" and name in ("", ".")
                yield from below(f"{steps}{name}/") if is_idle else [info]

        entries = bucket and under(top)
        return listing_of(path, entries or self.fs.ls(path, detail=True), below)

    def _request(
        self, method: str, location: bytes, wanted: Wanted, **extra: str
    ) -> tuple[Stat, bytes | None]:
        bucket, key, version = self.fs.split_path(decoded(location))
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
