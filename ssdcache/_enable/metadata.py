"""Python's `stat`, its relatives and its listings. They need the C extension.

A sample's checked file costs no request. A walk is listed ahead. An immutable source's answers are
saved. All else, and every error, comes from the real call.
"""

import errno
import functools
import genericpath
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from ssdcache import _native
from ssdcache._enable import patches, state

if TYPE_CHECKING:
    from ssdcache._enable.walks import Walk

_WRAPPERS = ("os", "posixpath", "genericpath", "pathlib", "glob", __name__)
_ABSENT = b"absent"
_SHORTEST_LISTING = 48  # bytes, of "." and ".."

_real_listdir = os.listdir


def install() -> None:
    patches.wrap(os, "lstat", _lstat)
    patches.wrap(os, "access", _access)
    for name in ("scandir", "listdir"):
        patches.wrap(os, name, _listing)
    for name in ("mkdir", "rmdir", "link", "symlink"):
        patches.wrap(os, name, _changing_a_folder)
    for name in ("exists", "isfile", "getsize"):
        patches.wrap(genericpath, name, functools.partial(_of_a_file, name == "getsize"), os.path)


def _located(path: Any, ending: str = "") -> str | None:
    """Like `state.locate`, but never for the cache's own code."""
    try:
        name = state.locate(os.fsdecode(path) + ending)
    except TypeError:
        return None
    frame: Any = name and sys._getframe(1)
    while frame and (caller := str(frame.f_globals.get("__name__"))):
        if not (caller in _WRAPPERS or caller.startswith(("pathlib.", "ssdcache._enable.files"))):
            return None if caller.startswith("ssdcache.") else name
        frame = frame.f_back
    return name


def _checked_size(path: Any) -> int:
    if not state.is_in_sample() or state.spy or not (name := _located(path)):
        return -1
    return _native.loops.hook_checked_size(os.fsencode(name))


def _of_a_file(gives_size: bool, real: Any) -> Any:
    def ask(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or options or not state.is_in_sample():
            return real(*arguments, **options)
        if (size := _checked_size(arguments[0])) >= 0:
            return size if gives_size else True
        if state.spy or (state.current and state.current.is_immutable):
            return real(*arguments)
        with state.unpatched():  # or the helper would save every file's whole `stat`
            return real(*arguments)

    return ask


def _access(real: Any) -> Any:
    def access(*arguments: Any, **options: Any) -> Any:
        is_to_read = len(arguments) == 2 and not options and arguments[1] in (os.F_OK, os.R_OK)
        return (is_to_read and _checked_size(arguments[0]) >= 0) or real(*arguments, **options)

    return access


def _lstat(real: Any) -> Any:
    def lstat(path: Any, *, dir_fd: Any = None) -> Any:
        return (dir_fd is None and status_of(path, False)) or real(path, dir_fd=dir_fd)

    return lstat


def status_of(path: Any, follows_links: bool) -> os.stat_result | None:
    """Return None where the real call is to be made."""
    current, walk = state.current, state.this_thread.walk
    walk = walk if walk and walk.is_ahead else None
    is_samples = follows_links and state.is_in_sample()
    if not (current and (is_samples or walk or current.is_immutable) and (name := _located(path))):
        return None
    if state.spy:  # the dry run would wait for each file that is looked at before it is opened
        is_opened = is_samples and os.path.splitext(name)[1] in state.suffixes_in_dry_run
        stand_in = state.spy(name) if is_opened else name
        return _result(_native.loops.source_status(os.fsencode(stand_in), follows_links), path)
    encoded = os.fsencode(name)
    if is_samples:
        found = _native.loops.hook_sample_status(encoded, not current.is_immutable)
        if type(found) is bytes or not current.is_immutable:
            return _result(found, path)
    if answers := current.answers():
        from ssdcache._store.answers import LINK_STATUS, STATUS

        title = STATUS if follows_links else LINK_STATUS
        if data := answers.load(title, encoded, _trusted_before(current)):
            return _result(errno.ENOENT if data == _ABSENT else data, path)
    listed = walk.peek(name) if walk else None
    if walk and listed and (follows_links or not listed.is_link):
        found = listed.status
    elif answers:
        found = _native.loops.source_status(encoded, follows_links)
    else:
        return None
    # What is absent outside a sample may be about to be downloaded, by a program that we don't see.
    if answers and (type(found) is bytes or (found == errno.ENOENT and state.is_in_sample())):
        answers.save(title, encoded, found if type(found) is bytes else _ABSENT)
    if walk and listed:
        walk.leave()
    return _result(found, path)


def _trusted_before(current: state.State) -> int:
    """Outside its samples, a job asks again about what it has asked about itself."""
    return time.time_ns() if state.is_in_sample() else current.plan.began


def _result(found: bytes | int, path: Any) -> os.stat_result | None:
    if isinstance(found, int):
        if found == errno.ENOENT:
            raise FileNotFoundError(found, os.strerror(found), os.fspath(path))
        return None
    head, times, tail = _native.loops.status_fields(found)
    whole, exact = [s for s, _ in times], [s * 10**9 + ns for s, ns in times]
    return os.stat_result((*head, *whole, *(s + 1e-9 * ns for s, ns in times), *exact, *tail))


def _listing(real: Any) -> Any:
    def list_folder(*arguments: Any, **options: Any) -> Any:
        is_named = len(arguments) == 1 and not options and arguments[0] and not state.spy
        if not (is_named and (name := _located(arguments[0], "/x")) and _can_replay()):
            return real(*arguments, **options)
        walk = _walk_at(folder := name.removesuffix("/x"))
        try:
            _native.loops.hook_replay(os.fsencode(arguments[0]), _entries(walk, folder))
            return real(*arguments)
        finally:
            _native.loops.hook_replay()
            walk.leave()

    return list_folder


@functools.cache
def _can_replay() -> bool:
    with state.unpatched():
        from ssdcache._enable.walks import can_replay

        return can_replay(_real_listdir)


def _walk_at(folder: str) -> "Walk":
    from ssdcache._enable.walks import Walk

    roots = state.current.roots.real_names.values() if state.current else ()
    root = next(filter(f"{folder}/".startswith, roots), "")
    if not (walk := state.this_thread.walk) or walk.is_over(root):
        walk = state.this_thread.walk = Walk(root, folder)
    return walk


def _entries(walk: "Walk", folder: str) -> bytes | None:
    if not ((current := state.current) and (answers := current.answers())):
        return (listed := walk.visit(folder)) and listed.entries
    from ssdcache._enable.walks import list_now
    from ssdcache._store.answers import LISTING

    if entries := answers.load(LISTING, os.fsencode(folder), _trusted_before(current)):
        return entries
    listed = walk.visit(folder) or list_now(folder)
    if listed and len(listed.entries) > _SHORTEST_LISTING:  # an empty one is yet to be filled
        answers.save(LISTING, os.fsencode(folder), listed.entries)
    return listed and listed.entries


def _changing_a_folder(real: Any) -> Any:
    def change(*arguments: Any, **options: Any) -> None:
        real(*arguments, **options)
        if walk := state.this_thread.walk:
            walk.interrupt()
        current = state.current
        if current and current.is_immutable and any(map(_located, arguments)):
            current.note_a_change()

    return change
