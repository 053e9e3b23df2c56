"""Settings for a process that is ours alone, and does nothing but fetch."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # as in glibc's malloc.h


def tune_for_fetching() -> None:
    """Call it after the imports, and before any thread or fork."""
    gc.freeze()
    gc.set_threshold(50_000)  # it makes many short-lived objects, and hardly a cycle
    # Or glibc gives each reply's memory back to the kernel, and faults it in again for the next.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)
        set_option(_M_MMAP_THRESHOLD, 16 << 20)
        set_option(_M_TRIM_THRESHOLD, 64 << 20)
