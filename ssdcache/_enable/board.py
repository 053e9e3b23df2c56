"""What a job's readers on one node share with their filler. _native/hook/hook.h has the same names.

The *filler* is the process that caches what the job reads from the source's own descriptors.
"""

import os
import time
from typing import TYPE_CHECKING, NamedTuple

from ssdcache._enable.shared import create, digest

if TYPE_CHECKING:
    from ssdcache._base.settings import Settings

# The words of a board. Times are in ns since 1970.
READ_BYTES, SOURCE_BYTES, WAITED = 0, 1, 2  #: counted by processes that have opened no cache
BUSY_AT = 3  #: when a reader last waited for the source
FILLED = 4  #: it grows whenever a mapping may have more parts to move
WRITING_UNTIL = 5  #: no later change to a file of the cache is the filler's
IS_OWED = 6  #: the job has read enough of some part for that to be cached before the job ends
ALL_READ = 11  #: the bytes read through the hook, but for mapped ones that were cached
LENT = 12  #: the descriptors that are on their way to the filler
FETCHED = 13  #: the bytes that the filler has read from the source
CHARGED = 14  #: the bytes of reads that were counted as the source's, which pay for FETCHED
ALL_MISSED = 15  #: of ALL_READ, those that readers took from the source themselves
LATER_EPOCHS = 16  #: it changes when a loader begins an epoch that is not its first
_SIZE = 4096 + (8 << 15)  # the hook's tallies of parts follow

LISTENER = 3  #: the filler's descriptor of its socket
CLOCK_TICK = 20_000_000  #: ns; a write this close to some moment may get an earlier time


def booted() -> int:
    """Return when the node started, before which no check of a part counts."""
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class Place(NamedTuple):
    """The settings that the hook and the filler need."""

    directory: str
    max_size: int | float | None
    immutable: bool

    @classmethod
    def of(cls, settings: "Settings") -> "Place":
        return cls(settings.directory, settings.max_size, settings.immutable)


class Board:
    """A job has one for each cache that it uses."""

    def __init__(self, job_folder: str, place: Place) -> None:
        name = digest(place.directory)
        self.path, self.socket = f"{job_folder}/board-{name}", f"{job_folder}/filler-{name}"

    def create(self) -> None:
        os.close(create(self.path, _SIZE))

    def words(self) -> "memoryview[int]":
        import mmap

        with open(self.path, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("q")
