"""Quick local system calls that keep the GIL.

Beside a hundred fetching threads, a thread that lets go of the GIL waits up to a millisecond to
get it back. The thread that feeds them makes several small calls for each file, so it uses these.
"""

import ctypes
import fcntl
import functools
import os
import struct
from ctypes import c_char_p, c_int, c_int64, c_long, c_size_t, c_ssize_t
from typing import Any

_libc = ctypes.PyDLL(None, use_errno=True)
_FLOCK = struct.Struct("hhqqi4x")


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_libc, name)
    function.restype, function.argtypes = result, arguments
    return function


_pread = _function("pread", c_ssize_t, c_int, c_char_p, c_size_t, c_int64)
_pwrite = _function("pwrite", c_ssize_t, c_int, c_char_p, c_size_t, c_int64)
_fcntl = _function("fcntl", c_int, c_int, c_int, c_char_p)
_fadvise = _function("posix_fadvise", c_int, c_int, c_int64, c_int64, c_int)
_readlink = _function("readlink", c_ssize_t, c_char_p, c_char_p, c_size_t)
_lseek = _function("lseek", c_int64, c_int, c_int64, c_int)
_MFD_CLOEXEC = 1
_LARGEST_BLOCK_THAT_COUNTS = 30 << 20  # glibc learns nothing from one over 32 MiB
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def _error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def trim_memory() -> None:
    """Give freed memory back to the system. glibc keeps what other threads allocated."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


@functools.cache
def keep_freed_memory() -> None:
    """Once glibc has freed a large block, it keeps twice that much before it shrinks the heap.

    Otherwise each batch gives its buffers back to the kernel, and the next faults them in again.
    That can take a third of a reader's time.
    """
    bytes(_LARGEST_BLOCK_THAT_COUNTS)


def anonymous_file(name: str) -> int:
    """Open a file in memory. conda-forge's Python is built without `os.memfd_create`."""
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    else:  # before glibc 2.27; -1 gives ENOSYS
        number = c_long(_SYS_MEMFD_CREATE.get(os.uname().machine, -1))
        descriptor = _libc.syscall(number, name.encode(), c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise _error()
    return int(descriptor)


def pread(descriptor: int, length: int, offset: int) -> bytes:
    buffer = bytes(length)  # new and unshared, so it is ours to fill
    done = _pread(descriptor, buffer, length, offset)
    if done < 0:
        raise _error()
    return buffer[:done]


def pwrite(descriptor: int, data: bytes, offset: int) -> None:
    if _pwrite(descriptor, data, len(data), offset) < 0:
        raise _error()


def will_need(descriptor: int, offset: int, length: int) -> None:
    _fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def linked_size(descriptor: int) -> int:
    """Return an open file's size, or -1 once it has been deleted or replaced."""
    target = bytes(4096)
    length = _readlink(b"/proc/self/fd/%d" % descriptor, target, len(target))
    if length < 0 or target.endswith(b" (deleted)", 0, length):
        return -1
    return int(_lseek(descriptor, 0, os.SEEK_END))


def set_lock(descriptor: int, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
    """Take or drop a POSIX lock on one byte, without waiting."""
    return bool(_fcntl(descriptor, fcntl.F_SETLK, _FLOCK.pack(kind, 0, byte, 1, 0)) == 0)


def lock_holder(descriptor: int, byte: int) -> int | None:
    """Return the pid of another process that locks a byte: 0 if it is in another container."""
    query = _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0)
    if _fcntl(descriptor, fcntl.F_GETLK, query) < 0:
        return None
    kind, _, _, _, pid = _FLOCK.unpack(query)
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)
