"""The same calls from Python and from a C library, under the names that `os` gives them."""

import ctypes
import fcntl
import mmap
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

#: As a library's author builds it, and as a distribution does: other symbols, bound another way.
BUILDS = {
    "c": ["-O0", "-Wl,-z,lazy"],
    "c64": ["-O2", "-D_FILE_OFFSET_BITS=64", "-fno-plt", "-Wl,-z,relro,-z,now"],
}
MAPPINGS = {
    "read": (mmap.MAP_SHARED, mmap.PROT_READ),
    "read privately": (mmap.MAP_PRIVATE, mmap.PROT_READ),
    "copy": (mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE),
    "write": (mmap.MAP_SHARED, mmap.PROT_READ | mmap.PROT_WRITE),
}
_STAT = ("st_size", "st_mode", "st_nlink", "st_mtime", "st_dev", "st_ino")
_LOCKS = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}


def build(folder):
    for name, flags in BUILDS.items():
        command = ["gcc", "-shared", "-fPIC", *flags, Path(__file__).with_name("calls.c")]
        subprocess.run([*command, "-o", folder / f"{name}.so"], check=True)


def load(folder):
    return {"python": Python()} | {name: C(f"{folder}/{name}.so") for name in BUILDS}


class Python:
    def __getattr__(self, name):
        return getattr(fcntl if name in ("flock", "lockf") else os, name)

    def open(self, path, flags, dir_fd=None):
        return os.open(path, flags, 0o644, dir_fd=dir_fd)

    def stream(self, path, mode, buffering):
        return open(path, mode, buffering)

    def map(self, descriptor, at, size, access):
        return mmap.mmap(descriptor, size, *MAPPINGS[access], offset=at)


def _for_c(value):
    if isinstance(value, int):
        return ctypes.c_long(value)
    if isinstance(value, bytearray):
        return (ctypes.c_char * len(value)).from_buffer(value)
    return os.fsencode(value) if isinstance(value, str | Path) else value


class C:
    def __init__(self, path):
        self._library = ctypes.CDLL(path, use_errno=True)

    def call(self, name, *arguments, failure=-1):
        function = getattr(self._library, f"via_{name}")
        function.restype = ctypes.c_long
        if (result := function(*map(_for_c, arguments))) == failure:
            raise OSError(ctypes.get_errno(), name)
        return result

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, *arguments)

    def open(self, path, flags, dir_fd=None):
        if dir_fd is None:
            return self.call("open", path, flags)
        return self.call("openat", dir_fd, path, flags)

    def stream(self, path, mode, buffering):
        return Stream(self, self.call("fopen", path, mode, failure=0))

    def map(self, descriptor, at, size, access):
        return Mapping(self, self.call("mmap", descriptor, size, *MAPPINGS[access], at), size)

    def fill(self, name, file, size, *more):
        into = bytearray(size)
        return into[: self.call(name, file, into, size, *more)]

    def read(self, descriptor, size):
        return self.fill("read", descriptor, size)

    def pread(self, descriptor, size, at):
        return self.fill("pread", descriptor, size, at)

    def readv(self, descriptor, pair):
        return self.call("readv", descriptor, pair[0], len(pair[0]), pair[1], len(pair[1]))

    def write(self, descriptor, data):
        return self.call("write", descriptor, data, len(data))

    def pwrite(self, descriptor, data, at):
        return self.call("pwrite", descriptor, data, len(data), at)

    def lockf(self, descriptor, how):
        self.call("fcntl", descriptor, _LOCKS[how & ~fcntl.LOCK_NB])

    def stat(self, file):
        fields = (ctypes.c_long * len(_STAT))()
        self.call("fstat" if isinstance(file, int) else "stat", file, fields)
        return SimpleNamespace(**dict(zip(_STAT, fields)))

    fstat = stat


class Stream:
    """A `FILE`, with the methods of Python's files."""

    def __init__(self, side, address):
        self._side, self._address = side, address

    def _call(self, name, *arguments):
        return self._side.call(name, self._address, *arguments)

    def read(self, size):
        return self._side.fill("fread", self._address, size)

    def readinto(self, buffer):
        return self._call("fread", buffer, len(buffer))

    def write(self, data):
        self.seek(0, os.SEEK_CUR)  # which C demands between a read and a write
        return self._call("fwrite", data, len(data))

    def seek(self, by, whence=os.SEEK_SET):
        self._call("fseeko", by, whence)
        return self.tell()

    def tell(self):
        return self._call("ftello")

    def flush(self):
        self._call("fflush")

    def fileno(self):
        return self._call("fileno")

    def close(self):
        self._call("fclose")


class Mapping:
    """Memory from C's `mmap`, with the methods of Python's."""

    def __init__(self, side, address, size):
        self._side, self._address, self._size = side, address, size

    def __getitem__(self, span):
        return ctypes.string_at(self._address + span.start, span.stop - span.start)

    def __setitem__(self, span, data):
        ctypes.memmove(self._address + span.start, data, len(data))

    def close(self):
        self._side.munmap(self._address, self._size)
