"""A cached file in the forms that readers need: a file object, a descriptor or a path.

A small file lives inside a pack, so its descriptor or path is that of a copy in memory. A large one
has a file of its own in the cache.
"""

import contextlib
import errno
import io
import itertools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from ssdcache._enable import state

SMALL = 8 << 20
_MOST_IN_MEMORY = 512 << 20  # for a script that keeps many small files open or mapped
_TITLE = "ssdcache-copy"

_numbers = itertools.count()
_in_memory = 0  # at most this many bytes of our anonymous files are open


def _size(file: BinaryIO) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def _staged(path: str) -> str:
    cache = state.current and state.current.cache
    with state.unpatched(), contextlib.suppress(OSError):
        return os.fspath(cache.local_path(path)) if cache else path
    return path


def _has_memory_for(size: int) -> bool:
    global _in_memory
    if _in_memory + size > _MOST_IN_MEMORY:
        _in_memory = 0
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if _TITLE in os.readlink(entry.path):
                    _in_memory += entry.stat().st_size
    if has_room := _in_memory + size <= _MOST_IN_MEMORY:
        _in_memory += size
    return has_room


def descriptor(file: BinaryIO, path: str) -> int:
    """Return a read-only descriptor with the contents of `file`, which the cache has opened."""
    from ssdcache._base import libc

    with state.unpatched():
        if (size := _size(file)) > SMALL or not _has_memory_for(size):
            return os.open(_staged(path), os.O_RDONLY)
        with io.FileIO(libc.anonymous_file(_TITLE), "w") as copy:
            if copy.write(file.read()) != size:
                return os.open(path, os.O_RDONLY)
            if not state.is_in_sample():  # the source has just been asked, so the kernel knows
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
                    os.fchmod(copy.fileno(), status.st_mode & 0o777 | 0o400)
            return os.open(f"/proc/self/fd/{copy.fileno()}", os.O_RDONLY)


@contextlib.contextmanager
def local_name(path: str | None, is_sample: bool = False) -> Iterator[str | None]:
    """Give a located file's contents a path that lasts for the block, or None if they have none."""
    if path and state.spy:
        yield state.spy(path)
    elif not (path and state.current and (file := state.current.open(path, is_sample))):
        yield None
    else:
        suffix = os.path.splitext(path)[1][:32]  # some libraries go by it
        folder = state.current.job.folder
        name = f"{folder}/{_TITLE}-{os.getpid()}-{next(_numbers)}{suffix}"
        try:
            with file:
                fits = (size := _size(file)) <= SMALL and _has_memory_for(size)
                found = _copied(file, name) if fits and _is_half_free(folder) else _staged(path)
            yield found
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)


def _is_half_free(folder: str) -> bool:
    """The rest of /dev/shm is left for the batches that torch's workers pass through it."""
    with contextlib.suppress(OSError):
        space = os.statvfs(folder)
        return 2 * space.f_bavail >= space.f_blocks
    return False


def _copied(file: BinaryIO, name: str) -> str | None:
    with contextlib.suppress(OSError):
        with open(name, "wb") as copy:
            copy.write(file.read())
        return name
    return None


class Raw(io.RawIOBase):
    """Stands where a FileIO would. It gets a descriptor only if asked, and then reads from that."""

    mode = "rb"
    closefd = True

    def __init__(self, file: BinaryIO, path: str, name: Any) -> None:
        self._file: Any = file
        self._path, self.name = path, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)  # type: ignore[no-any-return]

    def readall(self) -> bytes:
        return self._file.read()  # type: ignore[no-any-return]

    def tell(self) -> int:
        return self._file.tell()  # type: ignore[no-any-return]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence > os.SEEK_END:  # holes and data
            self.fileno()
        elif offset < 0:  # which a file in memory would take for its start
            here = self._file.tell()
            if offset + self._file.seek(0, whence) < 0:
                self._file.seek(here)
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            self._file.seek(here)
        return self._file.seek(offset, whence)  # type: ignore[no-any-return]

    def fileno(self) -> int:
        if not isinstance(self._file, io.FileIO):
            position = self._file.tell()
            real = io.FileIO(descriptor(self._file, self._path))
            real.seek(position)
            self._file.close()
            self._file = real
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()
        super().close()
