"""A forked copy of this process, in which the user's code can run without leaving a trace.

A fork keeps changes to memory, random generators included, to itself. What it would still share
is cut off here: file offsets, sockets, shared memory, signal handlers and writing to files.
"""

import builtins
import contextlib
import ctypes
import errno
import gc
import io
import mmap
import os
import random
import signal
import stat
import struct
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_MREMAP_TO_ADDRESS = 3
_MOST_COPIED = 1 << 20  # a larger shared mapping is made read-only instead
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# For each machine: the opens, with the argument that holds their flags; the calls that fail
# (creat, openat2, execve, execveat, connect, mknod); and those that only seem to succeed (the
# kinds of kill, truncate, rename, mkdir, rmdir, link, unlink, symlink, chmod, chown and utime).
_SYSTEM_CALLS = {
    "x86_64": (
        {2: 1, 257: 2},
        (85, 437, 59, 322, 42, 133, 259),
        (62, 76, 82, 83, 84, 86, 87, 88, 90, 91, 92, 93, 94, 258, 260, *range(263, 267), 268, 280),
    ),
    "aarch64": ({56: 2}, (437, 221, 281, 203, 33), (129, 45, *range(34, 39), *range(52, 56), 88)),
}
_RENAMEAT2 = {"x86_64": 316, "aarch64": 276}


class Sandbox:
    """Runs `work(connection)` in the copy, until it returns or this object is closed or dropped.

    Raises OSError if there can be no copy. If the copy fails, `connection` just ends.
    """

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self.connection, theirs = Pipe()
        draws = random.getstate()  # Python reseeds a forked child
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of forking with threads: a hang loses only hints
                pid = os.fork()
            if not pid:
                try:
                    _isolate(theirs.fileno())
                    random.setstate(draws)
                    work(theirs)
                finally:
                    os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.close = weakref.finalize(self, _end, pid, os.getpid())


def _end(pid: int, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(OSError):
            if os.waitpid(pid, os.WNOHANG) == (0, 0):
                os.kill(pid, signal.SIGKILL)
                _unreaped.add(pid)  # a large process takes a while to go, so it is not awaited
        for killed in list(_unreaped):
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(killed, os.WNOHANG) == (0, 0):
                    continue
            _unreaped.discard(killed)  # another thread may have been quicker


_unreaped: set[int] = set()


def _isolate(kept: int) -> None:
    gc.freeze()  # the parent's garbage may have finalizers
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    _unshare_memory()
    _unshare_descriptors(kept)
    _discard_output()
    _forbid_writing()


def _prctl(*arguments: int) -> None:
    if _libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _unshare_memory() -> None:
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split() for line in maps if b" rw-s " in line]
    for fields in shared:
        start, end = (int(address, 16) for address in fields[0].split(b"-"))
        at, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        is_device = fields[-1].startswith(b"/dev/") and not fields[-1].startswith(b"/dev/shm/")
        if size.value > _MOST_COPIED or is_device:
            _libc.mprotect(at, size, mmap.PROT_READ)
        else:
            copy = mmap.mmap(-1, size.value, mmap.MAP_PRIVATE)
            _copies.append(copy)
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(copy)))
            ctypes.memmove(address, at, size.value)
            _libc.mremap(address, size, size, _MREMAP_TO_ADDRESS, at)


_copies: list[mmap.mmap] = []  # kept, or Python would unmap the addresses that they have left


def _unshare_descriptors(kept: int) -> None:
    """Give each readable file an offset of its own, and point all else at /dev/null."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {kept, nothing}:
        try:
            is_file = stat.S_ISREG(os.fstat(number).st_mode)
        except OSError:  # the listing's own
            continue
        own = nothing
        if is_file and number not in (1, 2):
            with contextlib.suppress(OSError):
                os.read(number, 0)
                own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number)
        if own != nothing:
            os.close(own)


def _discard_output() -> None:
    """Let code that opens a log, say, carry on. The filter would make its `open` fail."""
    real, nothing = builtins.open, os.open(os.devnull, os.O_RDWR)

    def open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not set(mode).isdisjoint("wax") and len(arguments) < 6:
            options["opener"] = lambda name, flags: os.dup(nothing)
        return real(file, mode, *arguments, **options)

    builtins.open = io.open = open


def _forbid_writing() -> None:
    """Install a seccomp filter, which binds C libraries too. It guards against accidents only."""
    load, if_equal, if_any_bit, answer = 0x20, 0x15, 0x45, 0x06
    allow, fail_with = 0x7FFF0000, 0x00050000
    machine = os.uname().machine
    opens, failing, pretended = _SYSTEM_CALLS[machine]
    program = [(load, 0, 0, 0)]
    for call, flags in opens.items():
        program += [(if_equal, 0, 4, call), (load, 0, 0, 16 + 8 * flags)]
        program += [(if_any_bit, 0, 1, _WRITING), (answer, 0, 0, fail_with | errno.EROFS)]
        program += [(answer, 0, 0, allow)]
    for calls, code in ((failing, errno.EPERM), ((*pretended, _RENAMEAT2[machine]), 0)):
        for call in calls:
            program += [(if_equal, 0, 1, call), (answer, 0, 0, fail_with | code)]
    program.append((answer, 0, 0, allow))
    code_buffer = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code_buffer))
    header_buffer = ctypes.create_string_buffer(header)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header_buffer))
