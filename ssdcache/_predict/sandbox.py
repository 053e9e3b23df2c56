"""A forked copy of this process, in which the user's code can run without leaving a trace.

A fork keeps changes to memory, random generators included, to itself. What it would still share
is cut off here: file offsets, locks, sockets, shared memory, signal handlers and writing to files.

- Readable files are opened again, and all other descriptors become `/dev/null`. A trainer that
  holds a lock waits for this.
- Shared memory is copied if it is small, and else made private or read-only.
- On FUSE, a file that was renamed over shares the old one's page cache, so it is read directly.
- A seccomp filter fails writes, locks, signals and connections, or only reports success.
- The copy dies when a pipe from the trainer closes.
"""

import builtins
import contextlib
import ctypes
import fcntl
import gc
import io
import mmap
import os
import random
import resource
import signal
import stat
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

from ssdcache._base import mounts
from ssdcache._base.processes import started_at
from ssdcache._predict import efa, seccomp
from ssdcache._source.statx import fetch_attributes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_MREMAP_TO_ADDRESS, _MAP_FIXED, _MAP_NORESERVE = 3, 0x10, 0x4000
_MOST_COPIED = 1 << 20  # bytes of a shared mapping
_START_PATIENCE = 30.0  # seconds
_SERVER_CLOCK_LAG = 10**9  # ns, as when its times are in whole seconds
_CRASHES = (
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE),
    *(signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
)

_FileId = tuple[int, bytes]  # its inode and path, since the device in /proc/self/maps may differ


class Sandbox:
    """Runs `work(connection)` in the copy, until it returns or this object is closed or dropped.

    Raises OSError if there can be no copy. If the copy fails, `connection` just ends.
    """

    def __init__(self, work: Callable[[Connection], None]) -> None:
        if efa.forbids_forking():
            raise OSError("this process uses EFA and cannot fork; set FI_EFA_FORK_SAFE=1")
        self.connection, theirs = Pipe()
        their_end, lifeline = Pipe(duplex=False)
        _lifelines.add(lifeline)
        draws = random.getstate()  # Python reseeds a forked child
        started = started_at()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of forking with threads: a hang loses only hints
                pid = os.fork()
            if not pid:
                try:
                    _isolate(theirs, their_end, started)
                    random.setstate(draws)
                    work(theirs)
                finally:
                    os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            their_end.close()
        self.close = weakref.finalize(self, _end, pid, os.getpid(), lifeline)
        # Until it says so, the copy keeps alive the locks on files that the script may now close.
        if not self.connection.poll(_START_PATIENCE):
            self.close()
            raise TimeoutError("a forked copy of the process did not start")
        with contextlib.suppress(EOFError):
            self.connection.recv_bytes()


#: A copy is killed when its pipe closes, so no other child may hold one open.
_lifelines: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_unreaped: set[int] = set()


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        with contextlib.suppress(OSError):  # another thread was closing it
            lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def _end(pid: int, parent: int, lifeline: Connection) -> None:
    if os.getpid() == parent:
        _lifelines.discard(lifeline)
        lifeline.close()
        with contextlib.suppress(OSError):
            if os.waitpid(pid, os.WNOHANG) == (0, 0):
                os.kill(pid, signal.SIGKILL)
                _unreaped.add(pid)  # a large process takes a while to go, so it is not awaited
        for killed in list(_unreaped):
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(killed, os.WNOHANG) == (0, 0):
                    continue
            _unreaped.discard(killed)  # another thread may have been quicker


def _isolate(connection: Connection, lifeline: Connection, started: int) -> None:
    gc.freeze()  # the parent's garbage may have finalizers
    _crash_quietly()
    _die_with(lifeline)
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    mappings = _copy_small_mappings()
    offsets = _descriptors(but={connection.fileno(), lifeline.fileno()})
    # Opening files again may take a request each. The parent waits for that only if it must.
    if not (holds_a_lock := any(map(_is_locked, offsets))):
        connection.send_bytes(b"")
    _unshare_mappings(mappings, _unshare_descriptors(offsets, started))
    if holds_a_lock:
        connection.send_bytes(b"")
    _discard_output()
    seccomp.forbid_changes()


def _crash_quietly() -> None:
    """A core would hold the whole trainer. A limit alone does not stop one that is piped."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in _CRASHES:
        _libc.signal(number, _libc["_exit"])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _CRASHES)


def _die_with(lifeline: Connection) -> None:
    """PR_SET_PDEATHSIG would kill us as soon as the thread that forked has ended."""
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(0)


class _Mapping:
    """A line of /proc/self/maps."""

    def __init__(self, line: bytes) -> None:
        addresses, mode, offset, _, inode, *name = line.rstrip(b"\n").split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        self.start, self.size, self.offset = start, end - start, int(offset, 16)
        self.is_writable = b"w" in mode
        self.file: _FileId = int(inode), b"".join(name)

    @property
    def is_device(self) -> bool:
        _, path = self.file
        return path.startswith(b"/dev/") and not path.startswith((b"/dev/shm/", b"/dev/zero"))


_copies: list[mmap.mmap] = []  # kept, or Python would unmap the addresses that they have left


def _copy_small_mappings() -> list[_Mapping]:
    """Replace small shared memory, such as a semaphore, by a copy. Return the other mappings."""
    with open("/proc/self/maps", "rb") as maps:
        shared = [_Mapping(line) for line in maps if b" rw-s " in line or b" r--s " in line]
    others = []
    for mapping in shared:
        if mapping.size > _MOST_COPIED or mapping.is_device or not mapping.is_writable:
            others.append(mapping)
            continue
        _copies.append(copy := mmap.mmap(-1, mapping.size, mmap.MAP_PRIVATE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(copy)))
        at, size = ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.size)
        ctypes.memmove(address, at, mapping.size)
        _libc.mremap(address, size, size, _MREMAP_TO_ADDRESS, at)
    return others


def _unshare_mappings(mappings: list[_Mapping], descriptors: dict[_FileId, int]) -> None:
    """Map each file again, privately. Without a descriptor for it, it can only be made read-only.

    That also lets go of the parent's open file, and so of its locks.
    """
    for mapping in mappings:
        at, size = ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.size)
        _libc.mprotect(at, size, mmap.PROT_READ)
        if (number := descriptors.get(mapping.file)) is not None:
            access = mmap.PROT_READ | mmap.PROT_WRITE * mapping.is_writable
            flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            _libc.mmap(at, size, access, flags, number, ctypes.c_long(mapping.offset))


def _descriptors(but: set[int]) -> dict[int, int | None]:
    """Return the open descriptors, with the offsets of those that read a regular file."""
    offsets: dict[int, int | None] = {}
    for number in {*map(int, os.listdir("/proc/self/fd"))} - but:
        with contextlib.suppress(OSError):  # the listing's own is closed
            is_file = stat.S_ISREG(os.fstat(number).st_mode)
            offsets[number] = None
            if is_file and number not in (1, 2):
                os.read(number, 0)
                offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
    return offsets


def _is_locked(number: int) -> bool:
    with open(f"/proc/self/fdinfo/{number}", "rb") as details:
        return b"\nlock:" in details.read()


def _may_be_another_file(number: int, started: int) -> bool:
    """FUSE may open a file again by its path, and give the script what we then read of it.

    That is because a file and the one that is renamed over it can share their page cache.
    """
    if not mounts.mount_of(os.fstat(number)).kind.startswith("fuse"):
        return False
    fetch_attributes(descriptor=number)
    return os.fstat(number).st_ctime_ns >= started - _SERVER_CLOCK_LAG


def _unshare_descriptors(offsets: dict[int, int | None], started: int) -> dict[_FileId, int]:
    """Open each readable file again, and point all else at /dev/null. Return the files."""
    nothing, files = os.open(os.devnull, os.O_RDWR), {}
    for number, offset in offsets.items():
        own = nothing
        if offset is not None:
            with contextlib.suppress(OSError):
                own = os.open(link := b"/proc/self/fd/%d" % number, os.O_RDONLY)
                os.lseek(own, offset, os.SEEK_SET)
                file = os.fstat(own).st_ino, os.readlink(link)
                if not _may_be_another_file(own, started):
                    files[file] = number
                else:  # its mappings stay the script's, unless they would keep a lock alive
                    fcntl.fcntl(own, fcntl.F_SETFL, os.O_DIRECT)
                    if _is_locked(number):
                        files[file] = os.open("/dev/zero", os.O_RDONLY)
        os.dup2(own, number)
        if own != nothing:
            os.close(own)
    return files


def _discard_output() -> None:
    """Let code that opens a log, say, carry on. The filter would make its `open` fail."""
    real, nothing = builtins.open, os.open(os.devnull, os.O_RDWR)

    def open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not set(mode).isdisjoint("wax") and len(arguments) < 6:
            options["opener"] = lambda name, flags: os.dup(nothing)
        return real(file, mode, *arguments, **options)

    builtins.open = io.open = open
