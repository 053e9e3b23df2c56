"""Read-only copies of small files, which spare a loader's samples every request to the source."""

import contextlib
import errno
import functools
import io
import itertools
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ssdcache._enable import state

if TYPE_CHECKING:
    from ssdcache._runtime import Runtime

SMALL = 1 << 20  #: a larger file costs more to copy than to open
_MOST_IN_MEMORY = 256 << 20  # for a script that keeps many open; as in the hook
_TITLE = "ssdcache-copy"
#: Errors that show that the source is there.
_ANSWERS = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO),
    *(errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.EINVAL),
}

_numbers = itertools.count()


class SmallFile(NamedTuple):
    path: bytes  #: with its folder's links resolved
    data: Any
    version: int


def of_sample(current: state.State, path: str) -> int | None:
    """Return a descriptor of a copy, or None if the source's own is to be used."""
    if (descriptor := current.hook.fresh_copy(os.fsencode(path))) >= 0:
        return descriptor
    with contextlib.suppress(OSError, ValueError), state.unpatched():  # the source words the error
        if current.hook.copied() < _MOST_IN_MEMORY and (runtime := _runtime(current, path)):
            contents = _small(current, runtime, path, SMALL, is_samples=state.is_in_sample())
            return _descriptor(current, contents)
    return None


def in_outage(current: state.State, path: str, code: int) -> int | None:
    """Return a descriptor of a copy, if the source could not be opened because it is down."""
    from ssdcache._fetch.request import Goal

    with contextlib.suppress(OSError, ValueError), state.unpatched():
        if code not in _ANSWERS and (runtime := _runtime(current, path)):
            reader, (ref,) = runtime.reader, runtime.resolver.refs([os.fsencode(path)])
            if reader.entry(ref).is_kept:
                request = reader.request(ref, Goal.OPEN)
                request.since = time.time_ns()
                reader.fetch([request])
                if request.data is None:
                    return os.open(runtime.local_files.paths([ref])[0], os.O_RDONLY)
                reader.count([request])
                contents = SmallFile(ref.location, request.data, request.entry.version)
                return _descriptor(current, contents)
    return None


def of_version(current: state.State, path: str, status: os.stat_result) -> BinaryIO | None:
    """Open through the cache the version that a descriptor has, if the source still has it."""
    from ssdcache._read.files import fetch_opened, hand_out
    from ssdcache._source.base import version_of_status

    with state.unpatched():
        if not (status.st_size and (runtime := _runtime(current, path))):
            return None
        reader, (ref,) = runtime.reader, runtime.resolver.refs([os.fsencode(path)])
        ref = ref._replace(version=version_of_status(status), size=status.st_size)
        opened = fetch_opened(reader, ref, reader.entry(ref), SMALL)
        if opened.entry.version != ref.version:
            return None
        return hand_out(opened, lambda: current.runtime.reader)


@contextlib.contextmanager
def local_name(current: state.State, path: str) -> Iterator[str]:
    """Yield a name by which the dry run can read a file: that of a copy, if the file is small."""
    from ssdcache._cache import handle_of
    from ssdcache._store.entry import LARGEST_PACKED

    suffix = os.path.splitext(path)[1][:32]  # some libraries go by it
    name, found = f"{current.job.folder}/{_TITLE}-{os.getpid()}-{next(_numbers)}{suffix}", path
    try:
        with contextlib.suppress(OSError, ValueError), state.unpatched():
            # The script may end at any moment, and only its own reads may begin another run.
            runtime = current.cache and _is_ours(current, path) and handle_of(current.cache).latest
            is_open = runtime and not runtime.state.closed
            if runtime and is_open and (contents := _small(current, runtime, path, LARGEST_PACKED)):
                runtime.reader.uncount(len(contents.data))
                if _is_half_free(current.job.folder):
                    with open(name, "wb") as copy:
                        copy.write(contents.data)
                    found = name
        yield found
    finally:
        with contextlib.suppress(OSError):
            os.unlink(name)


def _runtime(current: state.State, path: str) -> "Runtime | None":
    return current.runtime if current.cache and _is_ours(current, path) else None


def _is_ours(current: state.State, path: str) -> bool:
    return not (current.is_written(path) or _is_in_an_archive(path.rpartition("/")[0]))


@functools.lru_cache(100_000)
def _is_in_an_archive(folder: str) -> bool:
    """The cache takes an archive for a folder, but the script expects the system's error."""
    from ssdcache._source.archives.paths import may_enter_archive

    return bool(may_enter_archive(os.fsencode(f"{folder}/file"))) and not os.path.isdir(folder)


def _small(
    current: state.State, runtime: "Runtime", path: str, most: int, is_samples: bool = False
) -> SmallFile | None:
    """Return a small file's contents. A larger one in a pack is checked, for the hook to copy."""
    from ssdcache._read.files import ALWAYS_WHOLE, fetch_opened
    from ssdcache._run.misses import Miss
    from ssdcache._store.entry import PACKED, SPARSE

    reader, (ref,) = runtime.reader, runtime.resolver.refs([os.fsencode(path)])
    entry = reader.entry(ref)
    if current.hook.is_locked(ref.location, entry.version):
        return None
    if entry.length > (most if entry.is_stored and entry.kind != SPARSE else ALWAYS_WHOLE):
        if entry.kind != PACKED or runtime.state.freshness().holds(entry):
            return None
    elif entry.is_stored and (data := reader.read_if_hit(ref)) is not None:
        if reader.entry(ref).same_contents(entry):
            return SmallFile(ref.location, data, entry.version)
        reader.uncount(len(data))  # it has only just come, so its version is yet to be learned
    request = fetch_opened(reader, ref, entry, most)
    if request.data is None:
        return None
    reader.count([request])
    if is_samples and request.ticket >= 0:  # it had to be asked for
        runtime.state.misses.add(Miss(len(request.data), ref.location))
        current.report_misses()
    return SmallFile(ref.location, request.data, request.entry.version)


def _descriptor(current: state.State, contents: SmallFile | None) -> int | None:
    if not contents or current.may_be_written(contents.version):
        return None
    from ssdcache._base import libc

    with io.BufferedWriter(io.FileIO(libc.anonymous_file(_TITLE), "w")) as memory:
        memory.write(contents.data)
        memory.flush()
        copy = os.open(f"/proc/self/fd/{memory.fileno()}", os.O_RDONLY)
        current.hook.adopt_copy(copy, contents.path, len(contents.data), contents.version)
    return copy


def buffered(raw: io.RawIOBase, mode: str, text: tuple[Any, Any, Any]) -> Any:
    """Return what `open` builds around a raw file. `text` is the encoding, errors and newline."""
    file = io.BufferedReader(raw)
    if "b" in mode:
        return file
    wrapper = io.TextIOWrapper(file, *text)
    wrapper.mode = mode  # type: ignore[misc]
    return wrapper


def _is_half_free(folder: str) -> bool:
    """The rest of /dev/shm is left for the batches that torch's workers pass through it."""
    space = os.statvfs(folder)
    return 2 * space.f_bavail >= space.f_blocks
