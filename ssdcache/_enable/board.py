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
STARTED_AT = 7  #: when a filler was last asked for
ALL_READ = 11  #: the bytes read through the hook, but for mapped ones that were cached
LENT = 12  #: the descriptors that are on their way to the filler
FETCHED = 13  #: the bytes that the filler has got from the source or from other nodes
CHARGED = 14  #: the bytes of reads that were counted as missed, which pay for FETCHED
ALL_MISSED = 15  #: of ALL_READ, those that readers took from the source themselves
LATER_EPOCHS = 16  #: it changes when a loader begins an epoch that is not its first
PEERS = 18  #: one of the four states below
FILLER = 19  #: its pid, or STARTING
CLUSTER = 20  #: a hash of the job's `cluster` file
HAS_OFFERS = 21  #: the filler has been asked to tell the other nodes of some marks
FROM_PEERS, CHARGED_TO_PEERS = 22, 23  #: the other nodes' share of FETCHED and of CHARGED
PEER_BYTES = 24  #: their share of SOURCE_BYTES
MAPPED_READ = 25  #: the cached bytes that were read through mappings
GUESSED = 30  #: the bytes that guesses have cost, or may yet
GUESSED_IN_EPOCH, UNSAVED = 31, 32  #: see `budget`
_SIZE = 4096 + (8 << 15)  # the hook's tallies of parts follow

NO_PEERS, MEETING, MET, ALONE = range(4)
STARTING = -1
#: ns. In a job of several nodes none caches a file this new, while word of it may be on its way.
YOUNG_FOR = 5 * 10**9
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
