"""A sample's small file in this process's own memory, which costs half of what a descriptor does.

It turns into a copy with a descriptor as soon as more is needed of it than its bytes.
"""

import contextlib
import errno
import io
import os
import threading
import weakref
from typing import Any

from ssdcache._enable import copies, state
from ssdcache._native import loops

_open_files: "weakref.WeakSet[_Raw]" = weakref.WeakSet()


def open_if_cached(path: str, name: Any, mode: str, *text: Any) -> Any:
    """Return what `open` would, or None. `text` is the encoding, errors and newline."""
    if not (found := loops.hook_read(encoded := os.fsencode(path))):
        return None
    return copies.buffered(_Raw(name, copies.SmallFile(encoded, *found)), mode, *text)


def give_descriptors() -> None:
    """Hand this thread's open files to the hook, which can replace them with the source's."""
    for file in list(_open_files) if _open_files else ():
        if file.thread == threading.get_ident():
            file.fileno()


class _Raw(io.RawIOBase):
    """Stands where a FileIO would."""

    mode, closefd = "rb", True

    def __init__(self, name: Any, contents: copies.SmallFile) -> None:
        self.name, self.thread = name, threading.get_ident()
        self._contents: copies.SmallFile | None = contents  # until it has a descriptor
        self._file: Any = io.BytesIO(contents.data)
        self._mutex = threading.RLock()
        _open_files.add(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._mutex:
            return self._current().readinto(buffer)  # type: ignore[no-any-return]

    def readall(self) -> bytes:
        with self._mutex:
            return self._current().read()  # type: ignore[no-any-return]

    def tell(self) -> int:
        with self._mutex:
            return self._file.tell()  # type: ignore[no-any-return]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._mutex:
            if whence > os.SEEK_END:  # holes and data
                self.fileno()
            file = self._current()
            if self._contents and offset + (0, file.tell(), len(self._contents.data))[whence] < 0:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return file.seek(offset, whence)  # type: ignore[no-any-return]

    def fileno(self) -> int:
        with self._mutex, state.unpatched():
            if contents := self._contents:
                real = io.FileIO(copies.descriptor_of(contents, loops.hook_adopt_copy))
                real.seek(self._file.tell())
                self._file, self._contents = real, None
                _open_files.discard(self)
            return self._file.fileno()  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._mutex:
            contents, self._contents = self._contents, None
            _open_files.discard(self)
            if contents and loops.hook_is_locked(contents.path, contents.version):
                with contextlib.suppress(OSError):  # which ends the lock, as without us
                    io.FileIO(contents.path).close()
            self._file.close()
            super().close()

    def _current(self) -> Any:
        if (contents := self._contents) and loops.hook_is_outdated(contents.path, contents.version):
            self.fileno()
        return self._file
