"""Repositories on the Hugging Face Hub."""

import contextlib
import errno
import importlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, version_of
from ssdcache._source.generic import Generic, Info, listing_of
from ssdcache._source.replies import reply_behind

_TIMEOUT = 60  # seconds without a byte
_MOST_REDIRECTS = 10
_MOST_ADDRESSES = 4096  # that a process remembers
_EXPIRED = (401, 403, 410)  # what a signed URL gets once it is too old


class _Response(NamedTuple):
    url: str
    headers: Mapping[str, str]
    body: Iterator[bytes] | None  #: unread; None for a HEAD or a redirect

    @property
    def size(self) -> str | None:
        return self.headers.get("x-linked-size") or self.headers.get("content-length")


class Hub(Generic):
    """A file's version is its hash, which a listing and a download's ETag both give.

    `HfFileSystem` answers `info` from listings that it keeps for good, and `cat_file` follows a
    branch as it moves. So a file is *resolved* by one request of our own, whose reply has its
    version, and either its bytes or an address whose bytes cannot change. The Hub's quota counts
    those requests, so the address is kept for the file's other ranges.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._hub = importlib.import_module("huggingface_hub")  # which fsspec has just loaded
        self._addresses: dict[tuple[bytes, Stat], str] = {}
        self._finding_repository = threading.Lock()  # or each thread would ask whether it exists

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        if self._is_in_bucket(location):
            return super().read(location, wanted, cached)
        with self._resolved(location, "HEAD" if cached else "GET") as (stat, reply, address):
            if not wanted(stat):
                self._remember(location, stat, address)
                return stat, None
            if reply.body:
                return stat, _body(reply, stat, 0, stat.size)
        return stat, self._download(address, stat, 0, stat.size) if stat.size else b""

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        if self._is_in_bucket(location):
            return super().read_range(location, stat, start, length)
        if address := self._addresses.get((location, stat)):
            try:
                return self._download(address, stat, start, length)
            except Exception as error:
                if not ((refused := reply_behind(error)) and refused.status in _EXPIRED):
                    raise
        with self._resolved(location, "HEAD") as (found, _, address):
            if found != stat:
                raise ChangedError
        self._remember(location, stat, address)
        return self._download(address, stat, start, length)

    def list(self, folder: bytes) -> Listing:
        with self._client() as client:
            path = client.resolve_path(self._path(folder)).unresolve()
            return listing_of(path, map(_with_etag, client.ls(path, detail=True, refresh=True)))

    def _is_in_bucket(self, location: bytes) -> bool:
        return self._path(location).startswith("buckets/")  # which has mtimes, and no commits

    def _remember(self, location: bytes, stat: Stat, address: str) -> None:
        if len(self._addresses) >= _MOST_ADDRESSES:
            self._addresses = {}
        self._addresses[location, stat] = address

    @contextlib.contextmanager
    def _resolved(self, location: bytes, method: str) -> Iterator[tuple[Stat, _Response, str]]:
        """Yield a file's stat, the reply that gave it, and the address of that version."""
        with self._client() as client, self._finding_repository:
            file = client.resolve_path(self._path(location))

        def url(revision: str) -> str:
            where = {"repo_type": file.repo_type, "endpoint": self.fs.endpoint}
            name = file.path_in_repo
            return str(self._hub.hf_hub_url(file.repo_id, name, revision=revision, **where))

        with contextlib.ExitStack() as stack:
            reply = stack.enter_context(self._following(method, url(file.revision), {}, True))
            if reply.body and not reply.size:  # it comes in chunks
                stack.close()
                reply = stack.enter_context(self._following("HEAD", url(file.revision), {}, True))
            headers, target = reply.headers, reply.headers.get("location")
            etag = headers.get("x-linked-etag") or headers.get("etag")
            if not (reply.size and etag and (commit := headers.get("x-repo-commit"))):
                raise OSError(errno.EPROTO, "The reply lacks a size or a commit; check HF_ENDPOINT")
            version = version_of(size := int(reply.size), etag.removeprefix("W/").strip('"'))
            is_pinned = target or "/resolve-cache/" in reply.url
            address = urljoin(reply.url, target or "") if is_pinned else url(commit)
            yield Stat(size, version), reply, address

    def _download(self, address: str, stat: Stat, start: int, length: int) -> bytes:
        span = {"Range": f"bytes={start}-{start + length - 1}"} if length < stat.size else {}
        with self._following("GET", address, span) as reply:
            return _body(reply, stat, start, length)

    @contextlib.contextmanager
    def _following(
        self, method: str, url: str, extra: Mapping[str, str], until_described: bool = False
    ) -> Iterator[_Response]:
        """Follow redirects, but `until_described` not one that has a file's size and version."""
        for _ in range(_MOST_REDIRECTS):
            with self._request(method, url, extra) as reply:
                target = reply.headers.get("location")
                if not target or (until_described and "x-linked-size" in reply.headers):
                    yield reply
                    return
            url = urljoin(url, target)
        raise OSError(errno.ELOOP, "The Hub redirects without end; check HF_ENDPOINT")

    @contextlib.contextmanager
    def _request(self, method: str, url: str, extra: Mapping[str, str]) -> Iterator[_Response]:
        hub = self._hub
        with self._client() as client, contextlib.ExitStack() as stack:
            hubs = (client.endpoint, hub.constants.HUGGINGFACE_CO_URL_HOME)  # a mirror may defer
            is_the_hub = any(urlsplit(url)[:2] == urlsplit(one)[:2] for one in hubs)
            headers = hub.utils.build_hf_headers(token=client.token if is_the_hub else False)
            headers |= {"Accept-Encoding": "identity", **extra}
            session, options = hub.get_session(), {"headers": headers, "timeout": _TIMEOUT}
            if callable(session.stream):  # httpx's, since huggingface_hub 1.0
                opening = session.stream(method, url, follow_redirects=False, **options)
                body = (reply := stack.enter_context(opening)).iter_bytes()
            else:
                opening = session.request(
                    method, url, allow_redirects=False, stream=True, **options
                )
                body = (reply := stack.enter_context(opening)).iter_content(1 << 20)
            if reply.headers.get("x-error-code") == "EntryNotFound":
                raise FileNotFoundError(errno.ENOENT, "No such file in the repository")
            if reply.status_code >= 400:
                hub.utils.hf_raise_for_status(reply)
            if method == "HEAD" or "location" in reply.headers:
                b"".join(body)  # or the connection could not be used again
                body = None
            yield _Response(url, reply.headers, body)


def _body(reply: _Response, stat: Stat, start: int, length: int) -> bytes:
    data = b"".join(reply.body or ())
    if len(data) == stat.size:  # all of it, whether or not that was asked for
        data = data[start : start + length]
    if len(data) != length:
        raise ChangedError
    return data


def _with_etag(info: Info) -> Info:
    large = info.get("lfs")
    return {**info, "ETag": large["sha256"] if large else info.get("blob_id")}
