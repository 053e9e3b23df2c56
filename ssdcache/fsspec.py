"""The `ssdcache::` protocol, by which any fsspec client reads through the cache."""

import errno
import os
from typing import Any, BinaryIO, NoReturn

import fsspec
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.implementations.local import LocalFileSystem

from ssdcache._base.location import location_of
from ssdcache._cache import Cache, runtime_of

__all__ = ["CacheFileSystem"]


class CacheFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """A read-only view of another file system. Other keywords are those of `Cache`.

    fsspec reuses an instance for equal arguments, and an instance is one run of its cache:
    `invalidate_cache()` starts the next.
    """

    protocol = "ssdcache"
    _strip_tokenize_options = ("fo",)

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        fo: str | None = None,
        cache: Cache | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        options = target_options or {}
        self.fs = fsspec.filesystem(
            target_protocol or "file", **{"use_listings_cache": False, **options}
        )
        if cache is not None and options and not runtime_of(cache).run.settings.storage_options:
            raise ValueError("With cache=, give the source's options as its storage_options too.")
        self.cache = cache or Cache(**{"storage_options": options, **settings})

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        text = os.fspath(path).removeprefix("ssdcache://").removeprefix("ssdcache::")
        return text.rstrip("/") or text[:1]

    def _url(self, path: str) -> str:
        inner: str = self.fs._strip_protocol(self._strip_protocol(path))
        return inner if isinstance(self.fs, LocalFileSystem) else self.fs.unstrip_protocol(inner)

    def _fresh_size(self, url: str) -> int | None:
        """Return a file's size if the source need not be asked."""
        runtime = runtime_of(self.cache)
        entry = runtime.reader.entry(*runtime.resolver.refs([location_of(url)]))
        return entry.length if entry.is_stored and runtime.state.freshness().holds(entry) else None

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        return self.fs.ls(self._strip_protocol(path), detail=detail, **options)

    def info(self, path: str, **options: Any) -> Any:
        inner = self.fs._strip_protocol(self._strip_protocol(path))
        if (size := self._fresh_size(self._url(path))) is not None:
            return {"name": inner, "size": size, "type": "file"}
        return self.fs.info(inner, **options)

    def modified(self, path: str) -> Any:
        return self.fs.modified(self._strip_protocol(path))

    def invalidate_cache(self, path: str | None = None) -> None:
        self.cache.refresh()

    def _open(self, path: str, mode: str = "rb", *arguments: Any, **options: Any) -> BinaryIO:
        if mode != "rb":
            self._refuse(path)
        file: Any = self.cache.open(self._url(path))
        file.size, file.path, file.fs = file.seek(0, os.SEEK_END), path, self  # as clients expect
        file.seek(0)
        return file  # type: ignore[no-any-return]

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "ssdcache is read-only; write to the source itself")

    mkdir = makedirs = rmdir = rm = rm_file = _rm = cp_file = mv = touch = _refuse
    put = put_file = pipe_file = _refuse
