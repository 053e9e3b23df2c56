"""Reading past the page cache, safely in a process that forks.

The kernel writes a direct read into the physical pages that the buffer had when the read began. If
another thread forks meanwhile, private pages become copy-on-write, and the next write to one gives
this process a copy that never receives the bytes. Shared pages are never copied. So every direct
read in Python goes through `read_directly`, and into shared pages.
"""

import contextlib
import errno
import fcntl
import mmap
import os
from collections import defaultdict

# New shared pages cost more than the read, so buffers are used again: so many bytes of each size.
_LARGEST_REUSED, _SPARE_BYTES = 4 << 20, 16 << 20
_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
os.register_at_fork(after_in_child=_spare.clear)  # or both processes would read into the same pages


def go_direct(descriptor: int) -> None:
    """Have a descriptor bypass the page cache, if its file system can."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)


def read_directly(descriptor: int, start: int, length: int) -> bytes:
    """Return a range, or less at the file's end. If it must be aligned, stop being direct."""
    size = max(1 << (length - 1).bit_length(), mmap.PAGESIZE)
    try:
        buffer = _spare[size].pop()
    except IndexError:
        buffer = mmap.mmap(-1, size, mmap.MAP_SHARED)
    with memoryview(buffer) as view:
        try:
            count = _fill(descriptor, start, view[:length])
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            count = _fill(descriptor, start, view[:length])
    data = buffer[:count]
    if size <= _LARGEST_REUSED and len(_spare[size]) * size < _SPARE_BYTES:
        _spare[size].append(buffer)
    return data


def _fill(descriptor: int, start: int, view: memoryview) -> int:
    done = 0
    while done < len(view) and (more := os.preadv(descriptor, [view[done:]], start + done)):
        done += more
    return done
