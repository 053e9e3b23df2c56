"""Making an NFS client ask its server what a path leads to.

Opening a file revalidates the file, but not the names that led to it. The client trusts those,
and names that it found missing, until their folder's cached attributes expire, for up to a minute.
Fetching a folder's attributes ends that trust if the folder has changed.
"""

import contextlib
import os
import stat as modes
import threading

from ssdcache._base import mounts
from ssdcache._source.statx import fetch_attributes

_MOST_LINKS = 40  # on one path, as in the kernel
_MOST_FOLDERS = 200_000  # that are remembered
_NO_SUCH_PATH = (FileNotFoundError, NotADirectoryError, PermissionError)


class Revalidator:
    """Revalidates each folder once, so it serves one run.

    A path that leads nowhere is no error here: the call that follows will say why.
    """

    def __init__(self) -> None:
        self._real: dict[bytes, bytes] = {}  # the folders that are done, and where each one is
        self._under_way: dict[bytes, threading.Lock] = {}

    def folder(self, path: bytes) -> None:
        """Revalidate a folder, and every folder and link on the way to it."""
        if (path := path.rstrip(b"/")) not in self._real and mounts.table().has_nfs:
            with contextlib.suppress(*_NO_SUCH_PATH):
                self._resolve(path, _MOST_LINKS)

    def has_folder_of(self, path: bytes) -> bool:
        return path[: path.rfind(b"/")] in self._real

    def link(self, path: bytes) -> None:
        """Revalidate the way to what a link points at."""
        with contextlib.suppress(*_NO_SUCH_PATH):
            for _ in range(_MOST_LINKS if mounts.table().has_nfs else 0):
                path = os.path.join(os.path.dirname(path), os.readlink(path))
                self.folder(os.path.dirname(path))
                if not modes.S_ISLNK(os.lstat(path).st_mode):
                    break

    def _resolve(self, path: bytes, links_left: int) -> bytes:
        if len(self._real) > _MOST_FOLDERS:
            self._real.clear()
        real = self._enter(b"/", links_left)
        for name in path.split(b"/"):
            if name == b"..":
                real = os.path.dirname(real)
            elif name not in (b"", b"."):
                real = self._enter(os.path.join(real, name), links_left)
        self._real[path] = real
        return real

    def _enter(self, path: bytes, links_left: int) -> bytes:
        """Return the real path of a name in a folder that is done."""
        if real := self._real.get(path):
            return real
        status = os.lstat(path)
        if modes.S_ISLNK(status.st_mode):
            if not links_left:
                raise FileNotFoundError(path)
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            real = self._real[path] = self._resolve(target, links_left - 1)
            return real
        if modes.S_ISDIR(status.st_mode) and mounts.mount_of(status).is_nfs:
            # A hundred threads come to a new folder together, and one request does for all.
            with self._under_way.setdefault(path, threading.Lock()):
                if path not in self._real and not fetch_attributes(path):
                    os.close(os.open(path, os.O_DIRECTORY))  # as good, but needs leave to list it
                self._real[path] = path
            self._under_way.pop(path, None)
        self._real[path] = path
        return path
