"""Which paths lie under the roots, and which of those the job has written."""

import contextlib
import functools
import os
import struct
import zlib
from collections.abc import Iterator

from ssdcache._base.marks import MARKS, OFFERED, OFFERS_AT, SIZE_WITH_OFFERS, SLOTS, TOLD
from ssdcache._enable import shared

_MOST_FOLDERS = 100_000


def _as_folder(path: str) -> str:
    return path.rstrip("/") + "/"


class Roots:
    def __init__(self, roots: list[str]) -> None:
        self.real_names = {_as_folder(one): _as_folder(os.path.realpath(one)) for one in roots}
        self.excluded: tuple[str, ...] = ()
        self._prefixes = (*self.real_names, *self.real_names.values())
        self._links = [pair for pair in self.real_names.items() if pair[0] != pair[1]]
        self._real: dict[str, str] = {}

    @functools.cached_property
    def mounts(self) -> int:
        """A hash of the roots' device numbers, which change when they are mounted again."""
        with contextlib.suppress(OSError):
            devices = sorted({os.stat(root).st_dev for root in self.real_names})
            return int(shared.digest(repr(devices)), 16)
        return 0

    def exclude(self, folder: str) -> None:
        self.excluded = tuple({*self.excluded, _as_folder(folder)})

    def locate(self, path: str) -> str | None:
        """If a path is under a root, as written or through links, give it the root's real name."""
        if not path.startswith("/"):
            path = f"{os.getcwd()}/{path}"
        if not path.startswith(self._prefixes) or "/." in path or "//" in path:
            folder, _, name = path.rpartition("/")
            is_within = os.path.normpath(path).startswith(self._prefixes) and "/../" not in path
            folder = os.path.normpath(folder) if is_within else os.path.realpath(folder or "/")
            path = f"{folder}/{name}"
        for link, real in self._links:
            if path.startswith(link):
                path = real + path[len(link) :]
                break
        is_inside = path.startswith(self._prefixes) and not path.startswith(self.excluded)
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
    """The files and folders that a process of the job has written, renamed or deleted.

    A path is added before the change and stays, so no reader can be told too late. It is a Bloom
    filter in shared memory: a false answer only sends a read to the source.
    """

    def __init__(self, job_folder: str, with_offers: bool = False) -> None:
        import mmap

        size = SIZE_WITH_OFFERS if with_offers else OFFERS_AT
        with open(self.create(job_folder, size), "r+b") as file:
            self._marks = mmap.mmap(file.fileno(), size)

    @staticmethod
    def create(job_folder: str, size: int = OFFERS_AT) -> str:
        os.close(shared.create(path := f"{job_folder}/{MARKS}", size))
        return path

    def __bool__(self) -> bool:
        return bool(self._marks[SLOTS])

    def add(self, path: str) -> None:
        for slot in (*_slots(os.fsencode(path)), SLOTS):
            self._marks[slot] = 1

    def add_any(self) -> None:
        self._marks[SLOTS] = 1

    def add_version(self, version: int) -> None:
        for slot in _slots(_as_text(version)):
            self._marks[slot] = 1

    def add_device(self, device: int) -> None:
        """Say that a root lies on it, so that its other files may be linked from there."""
        for slot in _slots(_as_text(device, "h")):
            self._marks[slot] = 1

    def has_device(self, device: int) -> bool:
        return all(self._marks[slot] for slot in _slots(_as_text(device, "h")))

    def offer(self, paths: list[str], version: int) -> bool:
        """Have some paths and a version sent to the other nodes. Tell whether they have them."""
        texts = [*map(os.fsencode, paths), *[_as_text(version)] * bool(version)]
        slots = [SLOTS, *(slot for text in texts for slot in _slots(text))]
        untold = [slot for slot in slots if self._marks[OFFERS_AT + slot] != TOLD]
        for slot in untold:
            self._marks[OFFERS_AT + slot] = OFFERED
        return not untold

    def has_version(self, version: int) -> bool:
        """Tell whether the job has changed a file that had this version, by whatever name."""
        return all(self._marks[slot] for slot in _slots(_as_text(version)))

    def __contains__(self, path: str) -> bool:
        while path:
            if all(self._marks[slot] for slot in _slots(os.fsencode(path))):
                return True
            path = path.rpartition("/")[0]
        return False


def _as_text(number: int, mark: str = "o") -> bytes:
    return struct.pack("=QQQ", ord(mark), number, 0)


def _slots(data: bytes) -> Iterator[int]:
    first, step = zlib.crc32(data), zlib.crc32(data[::-1])
    return ((first + number * step) % SLOTS for number in range(4))
