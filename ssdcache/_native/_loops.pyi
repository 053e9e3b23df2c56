import io
from collections.abc import Callable
from typing import Any, TypeVar

_Entry = TypeVar("_Entry", bound=tuple[int, ...])
_Table = tuple[int, int, int]  # its descriptor, its buckets and the base of its slots

def find_rows(table: _Table, keys: list[bytes], nothing: _Entry) -> tuple[list[_Entry], list[int]]:
    """`Index.find` for each key."""

def claim_rows(
    table: _Table, keys: list[bytes], crcs: list[int], locks: int, pid: int, now: int
) -> list[int]:
    """As `Index.claim`, for each key for which that takes no waiting."""

def sort_names(names: bytes, folders: dict[bytes, int]) -> tuple[bytes, list[tuple[int, bytes]]]:
    """Return each mounted file's key, place and folder's number, and the other records by place."""

def put_rows(table: _Table, keys: list[bytes], rows: list[_Entry], slots: list[int]) -> list[int]:
    """Write each row at its slot. Return the slots, with -1 where that failed."""

def find_items(table: _Table, keys: list[bytes]) -> bytearray:
    """Like `find_rows`, as an array of `FOUND`."""

def mark_rows(table: _Table, keys: list[bytes], slots: list[int]) -> None:
    """Clear `unread` in each row."""

def survey(found: Any, since: int, until: int) -> tuple[int, int, int, dict[int, int]]:
    """Sum up some rows.

    Return whether all are in packs and were checked between those times, whether any is unread,
    their total length, and the kind of each of their packs.
    """

def copy_hits(found: Any, descriptors: dict[int, int], memory: Any) -> bool:
    """Read the rows' bytes end to end, given each pack's descriptor. Tell whether all are sound."""

def name_samples(setter: int, batch: int, names: Any) -> None:
    """Call the C++ function at an address with the batch, each number and each name."""

class Crew:
    """Threads that read whole files outside the GIL. In a forked child it does nothing."""

    def __init__(self, idle_seconds: float) -> None: ...
    def port(self) -> Port: ...
    def load(self) -> tuple[int, int]:
        """Return how many files are queued, and how many are being read."""

    def set_width(self, width: int) -> None:
        """Read this many files at once. If no thread can be started, read one here."""

class Port:
    """One fetcher's files. Each is known by a ticket, a number of the caller's choice."""

    def submit(
        self,
        files: list[tuple[int, bytes, int]],
        ways: dict[int, tuple[int, bool]],
        follows_links: bool,
    ) -> None:
        """Queue each ticket with its path, and the size up to which the file is to be read."""

    def submit_range(
        self, ticket: int, descriptor: int, start: int, length: int, total: int, /
    ) -> None:
        """Queue a range. Unless `total` is -1, also get the version of a file of that size."""

    def gather(self, count: int, timeout: float) -> None:
        """Wait until this many files are done."""

    def take(
        self, timeout: float
    ) -> list[tuple[int, int, int, float, int, int, int, memoryview | None]]:
        """Wait for files, and return the `Result` of each."""

    def wake(self) -> None:
        """End the current or next wait."""

    def cancel(self, ticket: int) -> None:
        """Forget a file, or with -1 all of them."""

    def running(self) -> list[tuple[int, float, int]]:
        """Return the ticket of each file that is being read, its `time.monotonic` and its size."""

# The hook for open files, which _enable/hook.py drives.
def hook_start(
    roots: bytes,
    excluded: bytes,
    paths: tuple[bytes, ...],
    began: int,
    booted: int,
    mounts: int,
    is_immutable: bool,
    run_memory: int,
    offsets: tuple[int, ...],
    start_the_filler: Callable[[], None],
    /,
) -> None: ...
def hook_stop() -> None: ...
def hook_after_fork() -> None: ...
def hook_libraries() -> None:
    """Put the hook into the libraries that were loaded since the last call."""

def hook_loading(this_thread: bool, this_process: bool, /) -> None:
    """Say whether a loader's samples are being read."""

def hook_end_batch() -> None:
    """Give the source's own descriptor for each copy that this thread still has open."""

def hook_has_files() -> bool:
    """Tell whether this process has a file under a root open or mapped."""

def hook_is_locked(path: bytes, version: int, /) -> bool:
    """Tell whether this process may hold a POSIX lock on a file, which a fetch would end."""

def hook_dry_run(spy: Callable[[bytes], bytes], /) -> None:
    """From now on, open for each path the one that `spy` gives."""

def hook_open(folder: int, path: bytes, flags: int, mode: int, /) -> int:
    """Like `openat`. An errno is returned negative."""

def hook_fresh_copy(path: bytes, /) -> int:
    """Return a descriptor of a copy that needs no request to the source, or -1."""

class SampleFile(io.RawIOBase): ...

def open_sample_file(path: str, name: object, /) -> SampleFile | None:
    """Open a small file whose path names a root outright, if that needs no request."""

def give_descriptors() -> None:
    """Hand this thread's SampleFiles to the hook, which can replace them with the source's."""

def hook_adopt_copy(descriptor: int, path: bytes, size: int, version: int, /) -> None: ...
def hook_copy_of(descriptor: int, /) -> tuple[bytes, int] | None:
    """Return the path and version of the file that a descriptor is a copy of."""

def hook_copied() -> int:
    """Return the size of the copies that are open in memory."""

def hook_will_change(path: bytes, is_in_place: bool, /) -> None: ...
def hook_count() -> int:
    """Count what has been read of live mappings, and return all that this process has read."""

def hook_listener() -> int:
    """Hand over the socket for a filler that has yet to be started, or return -1."""

def hook_keep_the_filler() -> None:
    """In a job of several nodes, ask for a filler if none is working."""

def hook_recall_mappings(generation: memoryview, watchers: int, /) -> None:
    """Wait until a job's processes have moved back the mappings that its marks now rule out."""

def hook_replay(path: bytes = ..., entries: bytes | None = None, /) -> int:
    """Give this thread's next listing of a path its entries. Return how many such are open."""

def hook_checked_size(path: bytes, /) -> int:
    """Return the size of a file whose copy needs no check, or -1."""

def hook_sample_status(path: bytes, may_ask: bool, /) -> bytes | int:
    """Return a checked file's saved `struct stat`, or else the source's answer, or an errno."""

def source_status(path: bytes, follows_links: bool, /) -> bytes | int:
    """Return a `struct stat`, or an errno."""

def status_fields(
    status: bytes, /
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...], tuple[int, ...]]:
    """Return those of a `stat_result` before its times, the times in s and ns, and the rest."""

def look_start(path: bytes, most: int, /) -> object:
    """Start a thread on a file's `stat` or, given `most`, on a listing of up to that many bytes."""

def look_is_done(look: object, /) -> bool: ...
def look_outcome(look: object, /) -> tuple[int, bytes, bytes, bool, int] | None:
    """Wait for the version, `struct stat`, entries, whether it is a link, and when it ended."""
