"""Any fsspec file system."""

import contextlib
import errno
import inspect
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem

from ssdcache._base.location import decoded, encoded
from ssdcache._source.base import ChangedError, Listing, Stat, Wanted, plain_name, version_of
from ssdcache._source.replies import HoldOff

NO_MEMORY = {"skip_instance_cache": True, "use_listings_cache": False}
MOST_CLIENTS = 8  #: of a file system that is not thread-safe; sshd refuses more than 10 at once

_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created", "CRC")
_SECRET_OPTION = re.compile("key|secret|token|passw|credential|auth|header", re.IGNORECASE)
_AFTER_IDLE_STEPS = re.compile(r"((?:\.?/)+(?!\.(?:/|$))[^/]+)(/?)")
# Besides all that are asynchronous
_THREAD_SAFE = {"file", "memory", "hdfs", "webhdfs", "github", "dbfs", "oci", "hf"}

Info = Mapping[str, Any]


def endpoint_of(options: Mapping[str, Any]) -> bytes:
    public = sorted(
        (name, value)
        for name, value in options.items()
        if isinstance(value, str | int) and not _SECRET_OPTION.search(name)
    )
    return repr(public).encode()


def stat_of(info: Info) -> Stat:
    stamp = next((info[name] for name in _STAMPS if info.get(name)), None)
    return Stat(info["size"], version_of(info["size"], stamp))


def listing_of(
    path: str, entries: Iterable[Info], below: Callable[[str], Iterable[Info]] = lambda _: ()
) -> Listing:
    """An object store's key may have an *idle step*, as `a//b` and `a/./b` do.

    A download would put `b` in `a`. So it is listed there, as `/b` or `./b`, which leads back to
    its key. `below` returns what follows such a step.
    """
    files, folders, idle_steps = {}, set(), set()
    for info in entries:
        name = encoded(info["name"].strip("/")[len(path.strip("/")) :].strip("/"))
        if not name and info["type"] == "file" and not info["name"].endswith("/"):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if info["type"] == "directory" and name in (b"", b"."):
            idle_steps.add(name.decode() + "/")
        elif info["type"] == "directory":
            folders.add(name)
        elif name:  # what has no name is the marker that some tools leave for a folder
            files[name] = stat_of(info).version
    top = path.strip("/") + "/"
    for info in itertools.chain.from_iterable(map(below, idle_steps)):
        key = info["name"]
        if key.startswith(top) and (match := _AFTER_IDLE_STEPS.match(key, len(top))):
            if match[2] or info["type"] == "directory":
                folders.add(encoded(match[1]))
            else:
                files[encoded(match[1])] = stat_of(info).version
    names = sorted(files)
    if idle_steps:
        names.sort(key=plain_name)
    return Listing(names, [files[name] for name in names], sorted(folders), [b""] * len(folders))


class Generic:
    """Lends each thread a client to itself, unless the file system is known to be thread-safe.

    fsspec's zip fills its table of members while other threads look at it, its tar has one
    position in the file for all of them, and FTP and SFTP have one conversation.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.endpoint = endpoint_of(options)
        self._url, self._options = url, options
        self._protocols = re.findall(r"(?:^|(?<=::))([\w+.-]+)(?=://|::)", url)
        self._hold_off = HoldOff.of(f"{self._protocols} {self.endpoint!r}")
        self.fs = self._connect()
        kinds = {name: fsspec.get_filesystem_class(name) for name in self._protocols}
        self._is_shared = all(k.async_impl or name in _THREAD_SAFE for name, k in kinds.items())
        # A second client of an archive would read its index again, or download all of it.
        is_archive = any(issubclass(kind, AbstractArchiveFileSystem) for kind in kinds.values())
        self._turns = threading.Semaphore(1 if is_archive or len(kinds) > 1 else MOST_CLIENTS)
        self._idle = [self.fs]

    def _connect(self) -> Any:
        options = {**self._options, **NO_MEMORY}
        # Each link of a chain would otherwise be an instance that the script itself may be using.
        for protocol in self._protocols[1:]:
            options[protocol] = {**options.get(protocol, {}), **NO_MEMORY}
        return fsspec.core.url_to_fs(self._url, **options)[0]

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        if self._is_shared:
            with self._hold_off.watching():
                yield self.fs
            return
        with self._turns, self._hold_off.watching():
            try:
                client = self._idle.pop()
            except IndexError:
                client = self._connect()
            try:
                yield client
            finally:
                self._idle.append(client)

    def _path(self, location: bytes) -> str:
        return str(self.fs._strip_protocol(decoded(location.split(b"\x1f", 2)[-1])))

    def _stat(self, path: str) -> Stat:
        with self._client() as client:
            info = client.info(path)
        if info["type"] == "directory":
            raise OSError(errno.EISDIR, "Not a regular file")
        return stat_of(info)

    def read(self, location: bytes, wanted: Wanted, cached: bool) -> tuple[Stat, bytes | None]:
        stat = self._stat(self._path(location))
        if not wanted(stat):
            return stat, None
        return stat, self.read_range(location, stat, 0, stat.size) if stat.size else b""

    def read_range(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        path = self._path(location)
        with self._client() as client:
            data: bytes = client.cat_file(path, start=start, end=start + length)
        if len(data) != length or self._stat(path) != stat:
            raise ChangedError
        return data

    def read_in_archive(self, location: bytes, stat: Stat, start: int, length: int) -> bytes:
        return self.read_range(location, stat, start, length)

    def list(self, folder: bytes) -> Listing:
        with self._client() as client:
            path = self._path(folder)

            def below(step: str) -> Iterable[Info]:
                is_a_store = "prefix" in inspect.signature(client.find).parameters
                return client.find(path, prefix=step, detail=True).values() if is_a_store else ()

            return listing_of(path, client.ls(path, detail=True), below)
