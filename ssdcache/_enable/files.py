"""Python's own ways to open a file, and to change one."""

import builtins
import io
import os
import sys
from typing import Any

from ssdcache._enable import copies, patches, state

_READING = frozenset(("r", "rb", "br", "rt", "tr"))
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HARMLESS = os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOATIME | os.O_LARGEFILE
# For each function that changes files: the arguments with their names and their folders.
_BOTH = (("src", "src_dir_fd"), ("dst", "dst_dir_fd"))
_ONE = (("path", "dir_fd"),)
_CHANGES = {
    **dict.fromkeys(("rename", "replace"), _BOTH),
    **dict.fromkeys(("remove", "unlink", "truncate", "chmod"), _ONE),
}


def install() -> None:
    patches.when_imported("io", lambda io: patches.wrap(io, "open", _open, builtins))
    patches.when_imported("os", _patch_os)
    patches.when_imported("pathlib", _patch_pathlib)


def _patch_os(os: Any) -> None:
    patches.wrap(os, "open", _os_open)
    for name, arguments in _CHANGES.items():
        patches.wrap(os, name, lambda real, arguments=arguments: _changing(real, arguments))  # type: ignore[misc]
    for name in ("chdir", "fchdir"):
        patches.wrap(os, name, _chdir)


def _patch_pathlib(pathlib: Any) -> None:
    if accessor := vars(pathlib).get("_NormalAccessor"):  # Python 3.10 keeps the originals there
        patches.assign(accessor, "open", io.open)
        for name in vars(accessor).keys() & _CHANGES:
            patches.assign(accessor, name, getattr(os, name))


def _is_the_caches_own() -> bool:
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.startswith("ssdcache.") and not state.spy  # a sandbox wraps `open` once more


def _open(real: Any) -> Any:
    outside, fspath = state.outside, os.fspath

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
        if type(file) is str and file[: file.rfind("/") + 1] in outside:
            return real(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if isinstance(mode, str) and not _is_the_caches_own() and (path := state.locate(file)):
            if not set(mode).isdisjoint("wax+"):
                state.note_written(path)
            elif mode in _READING and closefd and opener is None:
                found = _cached(real, path, file, mode, buffering, encoding, errors, newline)
                if found is not None:
                    return found
        return real(file, mode, buffering, encoding, errors, newline, closefd, opener)

    return open


def _cached(real: Any, path: str, name: Any, mode: str, buffering: Any, *text: Any) -> Any:
    is_binary = "b" in mode
    if state.spy or buffering != -1 or (is_binary and text != (None, None, None)):
        # Python itself makes what is unusual, or refuses it.
        def opener(name: Any, flags: int) -> int:
            number = _descriptor(path)
            with state.unpatched():
                return os.open(name, flags) if number is None else number

        return real(name, mode, buffering, *text, opener=opener)
    if not (file := state.current and state.current.open(path)):
        return None
    from ssdcache._fetch.files import rebuffered

    buffered = rebuffered(file, lambda inner: copies.Raw(inner, path, name))
    if is_binary:
        return buffered
    wrapper = io.TextIOWrapper(buffered, *text)
    wrapper.mode = mode  # type: ignore[misc]
    return wrapper


def _descriptor(path: str) -> int | None:
    if state.spy:
        stand_in = state.spy(path)
        with state.unpatched():
            return os.open(stand_in, os.O_RDONLY)
    if not (file := state.current and state.current.open(path)):
        return None
    with file:
        return copies.descriptor(file, path)


def _os_open(real: Any) -> Any:
    outside = state.outside

    def open(path: Any, flags: Any, mode: Any = 0o777, *, dir_fd: Any = None) -> Any:
        if dir_fd is None and type(path) is str and path[: path.rfind("/") + 1] in outside:
            return real(path, flags, mode)
        if isinstance(flags, int) and not _is_the_caches_own():
            if flags & _WRITING:
                state.note_written(_under(dir_fd, path))
            elif not flags & ~_HARMLESS and (located := state.locate(_under(dir_fd, path))):
                number = _descriptor(located)
                if number is not None:
                    return number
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


def _changing(real: Any, names: tuple[tuple[str, str], ...]) -> Any:
    def change(*arguments: Any, **options: Any) -> Any:
        for place, (name, folder) in enumerate(names):
            path = arguments[place] if place < len(arguments) else options.get(name)
            state.note_written(_under(options.get(folder), path))
        return real(*arguments, **options)

    return change


def _chdir(real: Any) -> Any:
    def chdir(*arguments: Any, **options: Any) -> None:
        real(*arguments, **options)
        state.outside.clear()

    return chdir
