"""Repositories on the Hugging Face Hub."""

import errno
import importlib
from collections.abc import Mapping
from typing import Any

from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, version_of
from ssdcache._source.generic import Generic, Info, listing_of

_TIMEOUT = 60  # seconds without a byte


class Hub(Generic):
    """A file's version is its hash, which a listing and a download's ETag both give.

    `HfFileSystem` answers `info` from listings that it keeps for good, and `cat_file` follows a
    branch as it moves. So each read asks where the file is now, and downloads from that commit.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._hub = importlib.import_module("huggingface_hub")  # which fsspec has just loaded

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        if self._is_in_bucket(location):
            return super().read(location, wanted, cached)
        stat, url = self._locate(location)
        return stat, self._download(url, stat, 0, stat.size) if wanted(stat) else None

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        if self._is_in_bucket(location):
            return super().read_range(location, stat, start, length)
        found, url = self._locate(location)
        if found != stat:
            raise ChangedError
        return self._download(url, stat, start, length)

    def list(self, folder: bytes) -> Listing:
        with self._client() as client:
            path = client.resolve_path(self._path(folder)).unresolve()
            return listing_of(path, map(_with_etag, client.ls(path, detail=True, refresh=True)))

    def _is_in_bucket(self, location: bytes) -> bool:
        return self._path(location).startswith("buckets/")  # which has mtimes, and no commits

    def _locate(self, location: bytes) -> tuple[Stat, str]:
        """Return a file's stat, and a URL whose bytes cannot change."""
        with self._client() as client:
            file = client.resolve_path(self._path(location))

            def url(revision: str) -> str:
                where = {"repo_type": file.repo_type, "endpoint": client.endpoint}
                name = file.path_in_repo
                return str(self._hub.hf_hub_url(file.repo_id, name, revision=revision, **where))

            try:
                found = self._hub.get_hf_file_metadata(url(file.revision), token=client.token)
            except self._hub.errors.EntryNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such file in the repository") from None
        if found.size is None or not found.commit_hash:
            raise OSError(errno.EPROTO, "The reply lacks a size or a commit; check HF_ENDPOINT")
        return Stat(found.size, version_of(found.size, found.etag)), url(found.commit_hash)

    def _download(self, url: str, stat: Stat, start: int, length: int) -> bytes:
        if not length:
            return b""
        with self._client() as client:
            headers = self._hub.utils.build_hf_headers(token=client.token)
            if length < stat.size:
                headers["Range"] = f"bytes={start}-{start + length - 1}"
            reply = self._hub.get_session().get(url, headers=headers, timeout=_TIMEOUT)
            self._hub.utils.hf_raise_for_status(reply)
        data: bytes = reply.content
        if len(data) == stat.size:  # all of it, whether or not that was asked for
            data = data[start : start + length]
        if len(data) != length:
            raise ChangedError
        return data


def _with_etag(info: Info) -> Info:
    large = info.get("lfs")
    return {**info, "ETag": large["sha256"] if large else info.get("blob_id")}
