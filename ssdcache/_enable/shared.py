"""Files in a job's folder, which all its processes on a node name alike and may map."""

import os
import zlib


def digest(text: str) -> str:
    data = os.fsencode(text)
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


def create(path: str, size: int) -> int:
    """Open a file of zeros, or the one that another process has made."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(descriptor).st_size < size:
            os.posix_fallocate(descriptor, 0, size)  # else a full /dev/shm would be SIGBUS
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
