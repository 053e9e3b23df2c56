"""Python's own ways to open a file, to look at an open one, and to change one."""

import builtins
import functools
import io
import os
import sys
from typing import Any

from ssdcache import _native
from ssdcache._enable import copies, metadata, patches, state
from ssdcache._native import loops

_READING = frozenset(("r", "rb", "br", "rt", "tr"))
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AS_AUDITED = os.O_RDONLY | os.O_CLOEXEC
_HARMLESS = os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOATIME | os.O_LARGEFILE
# For each function that changes files: the arguments with their names and their folders.
_BOTH = (("src", "src_dir_fd"), ("dst", "dst_dir_fd"))
_ONE = (("path", "dir_fd"),)
_CHANGES = {
    **dict.fromkeys(("rename", "replace"), _BOTH),
    **dict.fromkeys(("remove", "unlink", "truncate", "chmod", "chown", "utime"), _ONE),
}


def install() -> None:
    patches.when_imported("io", lambda io: patches.wrap(io, "open", _open, builtins))
    patches.when_imported("os", _patch_os)
    patches.when_imported("pathlib", _patch_pathlib)


def _patch_os(os: Any) -> None:
    patches.wrap(os, "open", _os_open)
    for name, arguments in _CHANGES.items():
        patches.wrap(os, name, functools.partial(_changing, arguments, name == "truncate"))
    for name in ("chdir", "fchdir"):
        patches.wrap(os, name, _chdir)
    patches.wrap(os, "fstat", _fstat)
    patches.wrap(os, "stat", _stat)
    if _native.IS_USED:
        metadata.install()
        io.RawIOBase.register(loops.SampleFile)


def _patch_pathlib(pathlib: Any) -> None:
    if accessor := vars(pathlib).get("_NormalAccessor"):  # Python 3.10 keeps the originals there
        patches.assign(accessor, "open", io.open)
        for name in vars(accessor).keys() & _CHANGES:
            patches.assign(accessor, name, getattr(os, name))


def _is_the_caches_own() -> bool:
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.startswith("ssdcache.") and not state.spy  # a sandbox wraps `open` once more


def _open(real: Any) -> Any:
    outside, fspath, thread = state.outside, os.fspath, state.this_thread

    def open(
        file: Any,
        mode: Any = "r",
        buffering: Any = -1,
        encoding: Any = None,
        errors: Any = None,
        newline: Any = None,
        closefd: Any = True,
        opener: Any = None,
    ) -> Any:
        if type(file) is not str and hasattr(file, "__fspath__"):
            file = fspath(file)
        is_read = type(file) is type(mode) is str and mode in _READING
        if is_read and file[: file.rfind("/") + 1] in outside:
            return real(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if isinstance(mode, str) and not _is_the_caches_own():
            text = encoding, errors, newline
            is_usual = mode in _READING and buffering == -1 and closefd is True and opener is None
            is_tried = is_usual and is_read and thread.is_loading and not thread.is_ours
            if is_tried and (opened := _in_memory(file, file, mode, text)):  # as most samples are
                return opened
            if opener is None and (path := state.locate(file)):
                is_worth_a_try = (
                    is_usual and state.is_in_sample() and not (is_tried and path == file)
                )
                if is_worth_a_try and (opened := _in_memory(path, file, mode, text)):
                    return opened
                opener = functools.partial(_descriptor, path)
                if not _native.IS_USED and mode in _READING and not state.spy:
                    opened = real(file, mode, buffering, *text, closefd, opener)
                    return _without_hook(opened, path, mode, text)
            elif not set(mode).isdisjoint("wax+"):
                state.will_change(file, is_in_place=True)
        return real(file, mode, buffering, encoding, errors, newline, closefd, opener)

    return open


def _in_memory(path: str, name: Any, mode: str, text: tuple[Any, Any, Any]) -> Any:
    is_valid = "b" not in mode or text == (None, None, None)
    if not (is_valid and _native.IS_USED and (raw := loops.open_sample_file(path, name))):
        return None
    sys.audit("open", name, "r", _AS_AUDITED)
    return copies.buffered(raw, mode, text)


def _descriptor(
    path: str, name: Any, flags: int, mode: int = 0o666, folder: int | None = None
) -> int:
    """Open a file under a root, which the script calls `name`."""
    current, is_plain = state.current, not flags & ~_HARMLESS
    if current is None:
        return os.open(name, flags, mode, dir_fd=folder)
    if state.spy:
        state.suffixes_in_dry_run.update(filter(None, os.path.splitext(path)[1:]))
        if is_plain and (stand_in := state.spy(path)) != path:
            with state.unpatched():
                return os.open(stand_in, flags)
    elif flags & _WRITING and not _native.IS_USED:
        state.will_change(path, is_in_place=True)
    elif is_plain and (state.is_in_sample() or current.is_immutable):
        copy = copies.of_sample(current, path)
        if copy is not None:
            return copy
    if (descriptor := current.hook.open(os.fsencode(name), flags, mode, folder)) >= 0:
        return descriptor
    copy = copies.in_outage(current, path, -descriptor) if is_plain and not state.spy else None
    if copy is not None:
        return copy
    raise OSError(-descriptor, os.strerror(-descriptor), name)


def _without_hook(file: Any, path: str, mode: str, text: tuple[Any, Any, Any]) -> Any:
    """Build a newly opened file again around a FileIO that reads from the cache."""
    from ssdcache._enable.nohook import CachedFileIO

    current = state.current
    if not current or current.hook.copy_of(file.fileno()):
        return file
    with file:
        open_version = functools.partial(copies.of_version, current, path)
        raw = CachedFileIO(file.name, os.dup(file.fileno()), open_version)
    return raw if isinstance(file, io.FileIO) else copies.buffered(raw, mode, text)


def _os_open(real: Any) -> Any:
    outside = state.outside

    def open(path: Any, flags: Any, mode: Any = 0o777, *, dir_fd: Any = None) -> Any:
        is_read = type(path) is str and type(flags) is int and not flags & _WRITING
        if is_read and dir_fd is None and path[: path.rfind("/") + 1] in outside:
            return real(path, flags, mode)
        if isinstance(flags, int) and isinstance(mode, int) and not _is_the_caches_own():
            if not flags & os.O_DIRECTORY and (located := state.locate(_under(dir_fd, path))):
                sys.audit("open", path, None, flags | os.O_CLOEXEC)
                return _descriptor(located, os.fspath(path), flags, mode, dir_fd)
            if flags & _WRITING:
                state.will_change(_under(dir_fd, path), is_in_place=True)
        return real(path, flags, mode, dir_fd=dir_fd)

    return open


def _under(folder: Any, name: Any) -> Any:
    """Return the path that a name has in the folder with a descriptor, if one is given."""
    if folder is None:
        return name
    try:
        return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(name))
    except (OSError, TypeError):  # for the real call to raise
        return None


def _fstat(real: Any) -> Any:
    def fstat(fd: Any) -> Any:
        status = real(fd)
        if state.current and (copy := state.current.hook.copy_of(fd)):
            return _status_of_the_source(*copy) or status
        return status

    return fstat


def _stat(real: Any) -> Any:
    def stat(path: Any, *, dir_fd: Any = None, follow_symlinks: Any = True) -> Any:
        is_plain = _native.IS_USED and dir_fd is None
        if is_plain and (known := metadata.status_of(path, bool(follow_symlinks))):
            return known
        status = real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        return os.fstat(path) if type(path) is int else status

    return stat


def _status_of_the_source(path: bytes, version: int) -> os.stat_result | None:
    from ssdcache._source.base import holds_status

    try:
        return status if holds_status(version, status := os.stat(path)) else None
    except OSError:
        return None


def _changing(names: tuple[tuple[str, str], ...], is_in_place: bool, real: Any) -> Any:
    def change(*arguments: Any, **options: Any) -> Any:
        for place, (name, folder) in enumerate(names):
            path = arguments[place] if place < len(arguments) else options.get(name)
            state.will_change(_under(options.get(folder), path), is_in_place)
        return real(*arguments, **options)

    return change


def _chdir(real: Any) -> Any:
    def chdir(*arguments: Any, **options: Any) -> None:
        real(*arguments, **options)
        state.outside.clear()

    return chdir
