"""Listing a folder of a mounted file system in few round trips."""

import contextlib
import ctypes
import errno
import os
import stat as modes
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ssdcache._base import mounts
from ssdcache._source.base import Listing, version_of_status
from ssdcache._source.revalidate import Revalidator

MOST_LOOKUP_THREADS = 64  #: in a process, for entries whose type a listing leaves out
SOURCE_TICK = 50_000_000  #: ns; two changes this close together may get the same times

_DT_UNKNOWN, _DT_DIR, _DT_REG, _DT_LNK = 0, 4, 8, 10
_BUFFER = 32 << 10
_ENTRY = struct.Struct("16xHB")  # a linux_dirent64 up to its name: its length and its type
_ROUND_TRIP = 100e-6  # seconds; a lookup that takes longer has left this machine
# Not those of videos or archives, after which folders of frames or members are often named.
_SAMPLE_SUFFIXES = (b".jpg", b".jpeg", b".png", b".bmp", b".webp", b".npy", b".wav", b".flac")

# os.scandir hides whether an entry came with its type, and asks for missing ones one at a time.
_libc = ctypes.CDLL(None, use_errno=True)
_getdents = getattr(_libc, "getdents64", None) or _libc.getdirentries64  # before glibc 2.30


def is_unsettled(status: os.stat_result) -> bool:
    """Where times are in whole seconds, a second write in this one would go unseen."""
    changed = status.st_ctime_ns or status.st_mtime_ns
    return changed % 10**9 == 0 and abs(time.time_ns() - changed) < 2 * 10**9


def has_changed_since(status: os.stat_result, opened: int) -> bool:
    """FUSE may answer `fstat` for the file that has been renamed over the one that was opened."""
    return 0 < opened <= status.st_ctime_ns <= time.time_ns()


def list_folder(folder: bytes, revalidator: Revalidator, threads: threading.Semaphore) -> Listing:
    types: dict[bytes, int] = {}
    versions: dict[bytes, int] = {}
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        status = os.fstat(descriptor)
        if with_versions := mounts.mount_of(status).lists_attributes:
            # Drop the client's copy of the listing. The server's renews every entry's attributes.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        for some in _entries(descriptor):
            types |= some
            if with_versions:  # now, since the client stops asking for attributes that go unused
                versions |= _versions(descriptor, some)
    finally:
        os.close(descriptor)
    targets: dict[bytes, bytes] = {}

    def look_up(name: bytes) -> None:
        path = os.path.join(folder, name)
        if types[name] == _DT_UNKNOWN:
            with contextlib.suppress(FileNotFoundError):
                types[name] = _type_of(os.lstat(path))
        if types[name] == _DT_LNK:
            revalidator.link(path)
            types[name] = _target_type(path)
            if types[name] == _DT_DIR:
                targets[name] = os.path.realpath(path)

    unclear = [name for name, kind in types.items() if kind in (_DT_UNKNOWN, _DT_LNK)]
    samples = {
        name
        for name in unclear
        if types[name] == _DT_UNKNOWN and name.lower().endswith(_SAMPLE_SUFFIXES)
    }
    _in_parallel(look_up, [name for name in unclear if name not in samples], threads)
    # A folder has a link for each subfolder and two more. If all are found, the rest are files.
    if samples and status.st_nlink == 2 + list(types.values()).count(_DT_DIR) - len(targets):
        types |= dict.fromkeys(samples, _DT_REG)
    else:
        _in_parallel(look_up, list(samples), threads)
    files = sorted(name for name, kind in types.items() if kind == _DT_REG)
    folders = sorted(name for name, kind in types.items() if kind == _DT_DIR)
    listed = [versions.get(name, 0) for name in files] if with_versions else []
    return Listing(files, listed, folders, [targets.get(name, b"") for name in folders])


def _entries(descriptor: int) -> Iterator[dict[bytes, int]]:
    """Yield names with their types, a buffer at a time."""
    buffer, position = ctypes.create_string_buffer(_BUFFER), ctypes.c_int64()
    unpack, header = _ENTRY.unpack_from, _ENTRY.size
    while size := _getdents(descriptor, buffer, ctypes.c_size_t(_BUFFER), ctypes.byref(position)):
        if size < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        data, at, some = buffer.raw, 0, {}
        while at < size:
            length, kind = unpack(data, at)
            some[data[at + header : data.index(0, at + header)]] = kind
            at += length
        some.pop(b".", None)
        some.pop(b"..", None)
        yield some


def _versions(descriptor: int, types: dict[bytes, int]) -> dict[bytes, int]:
    versions = {}
    for name, kind in types.items():
        # An entry without a type came without attributes too, so cached ones may be old.
        if kind != _DT_UNKNOWN:
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except (FileNotFoundError, PermissionError):
                continue  # reading it will say so
            if modes.S_ISREG(status.st_mode) and not is_unsettled(status):
                versions[name] = version_of_status(status)
    return versions


def _type_of(status: os.stat_result) -> int:
    return modes.S_IFMT(status.st_mode) >> 12


def _target_type(link: bytes) -> int:
    try:
        return _type_of(os.stat(link))
    except FileNotFoundError:
        return _DT_REG  # a lost sample must be an error when read, not a shorter dataset
    except OSError as error:
        if error.errno == errno.ELOOP:
            return _DT_UNKNOWN
        raise


def _in_parallel(
    call: Callable[[bytes], None], names: Sequence[bytes], threads: threading.Semaphore
) -> None:
    """Call for each name. Each call that waits adds a thread, so a local folder needs none."""
    todo, started = deque(names), deque[threading.Thread]()
    errors: list[Exception] = []

    def work() -> None:
        while not errors:
            try:
                name, began = todo.popleft(), time.monotonic()
            except IndexError:
                return
            try:
                call(name)
            except Exception as error:
                errors.append(error)
            if todo and time.monotonic() - began > _ROUND_TRIP and threads.acquire(blocking=False):
                thread = threading.Thread(target=work_and_release, daemon=True)
                try:
                    thread.start()
                    started.append(thread)
                except RuntimeError:  # the process is at its limit; the threads that it has will do
                    threads.release()

    def work_and_release() -> None:
        try:
            work()
        finally:
            threads.release()

    work()
    while started:
        started.popleft().join()
    if errors:
        raise errors[0]
