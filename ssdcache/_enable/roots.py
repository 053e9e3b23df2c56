"""Which paths lie under the roots, and which of those the job has written."""

import mmap
import os
import zlib
from collections.abc import Iterator

_MOST_FOLDERS = 100_000
_SLOTS = 1 << 22


def _as_folder(path: str) -> str:
    return path.rstrip("/") + "/"


class Roots:
    def __init__(self, roots: list[str]) -> None:
        self._prefixes = tuple(map(_as_folder, {*roots, *map(os.path.realpath, roots)}))
        self._excluded: tuple[str, ...] = ()
        self._real: dict[str, str] = {}

    def exclude(self, folder: str) -> None:
        self._excluded += (_as_folder(folder),)

    def locate(self, path: str) -> str | None:
        """Return an absolute name for a path, if it is under a root as written or through links."""
        if not path.startswith("/"):
            path = f"{os.getcwd()}/{path}"
        if not path.startswith(self._prefixes) or "/." in path or "//" in path:
            folder, _, name = path.rpartition("/")
            is_within = os.path.normpath(path).startswith(self._prefixes) and "/../" not in path
            folder = os.path.normpath(folder) if is_within else os.path.realpath(folder or "/")
            path = f"{folder}/{name}"
        is_inside = path.startswith(self._prefixes) and not path.startswith(self._excluded)
        return path if is_inside else None

    def aliases(self, path: str) -> set[str]:
        """Return a located path, and the same with its folder's links resolved."""
        folder, _, name = path.rpartition("/")
        if folder not in self._real:
            if len(self._real) > _MOST_FOLDERS:
                self._real.clear()
            self._real[folder] = os.path.realpath(folder)
        return {path, f"{self._real.get(folder, folder)}/{name}"}


class Written:
    """The files and folders that a process of the job has written, renamed or deleted on this node.

    A path is added before the change and stays, so no reader can be told too late. It is a Bloom
    filter in shared memory: a false answer only sends a read to the source.
    """

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, 1 + _SLOTS)  # else a full /dev/shm would be SIGBUS
            self._marks = mmap.mmap(descriptor, 1 + _SLOTS)
        finally:
            os.close(descriptor)

    def __bool__(self) -> bool:
        return bool(self._marks[_SLOTS])

    def add(self, path: str) -> None:
        for slot in (*_slots(path), _SLOTS):
            self._marks[slot] = 1

    def __contains__(self, path: str) -> bool:
        while path:
            if all(self._marks[slot] for slot in _slots(path)):
                return True
            path = path.rpartition("/")[0]
        return False


def _slots(path: str) -> Iterator[int]:
    data = os.fsencode(path)
    first, step = zlib.crc32(data), zlib.crc32(data[::-1])
    return ((first + number * step) % _SLOTS for number in range(4))
