"""Driving the C extension's hook, which serves the descriptors and mappings of every library."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ssdcache._base.marks import WATCHERS
from ssdcache._enable import filler, notes, patches
from ssdcache._enable.board import IS_OWED, LATER_EPOCHS, Board, Place, booted
from ssdcache._enable.job import Job, JobPlan
from ssdcache._enable.roots import Roots, Written
from ssdcache._native import loops

if TYPE_CHECKING:
    from ssdcache._runtime import Runtime

_AT_FDCWD = -100
_COUNTS = 8

os.register_at_fork(after_in_child=loops.hook_after_fork)


def install() -> None:
    for name in ("create_dynamic", "exec_dynamic"):
        patches.wrap(sys.modules["_imp"], name, _loading_a_library)
    patches.when_imported("ctypes", lambda one: patches.wrap(one, "_dlopen", _loading_a_library))


def _loading_a_library(real: Any) -> Any:
    def load(*arguments: Any, **options: Any) -> Any:
        loaded = real(*arguments, **options)
        loops.hook_libraries()
        return loaded

    return load


def _listed(folders: list[str]) -> bytes:
    return b"".join(os.fsencode(folder) + b"\0" for folder in folders)


class Hook:
    """`nohook.NoHook` does in Python what it can of this."""

    fresh_copy = staticmethod(loops.hook_fresh_copy)
    adopt_copy = staticmethod(loops.hook_adopt_copy)
    copy_of = staticmethod(loops.hook_copy_of)
    copied = staticmethod(loops.hook_copied)
    will_change = staticmethod(loops.hook_will_change)
    set_loading = staticmethod(loops.hook_loading)
    end_batch = staticmethod(loops.hook_end_batch)
    has_files = staticmethod(loops.hook_has_files)
    is_locked = staticmethod(loops.hook_is_locked)
    count = staticmethod(loops.hook_count)
    stop = staticmethod(loops.hook_stop)

    def __init__(self, plan: JobPlan, job: Job, roots: Roots) -> None:
        self._plan, self._job, self._roots = plan, job, roots
        self._board: Board | None = None

    def start(self, place: Place, runtime: "Runtime | None") -> None:
        """Serve from a cache. In a run, its checks count, and the reads count in it."""
        from ssdcache._store import layout
        from ssdcache._store.folder import folder_path

        folder = self._job.folder
        self._place, self._board = place, Board(folder, place)
        self._board.create()
        cache = folder_path(place.directory)
        pins = f"{cache}/{layout.run_file(runtime.run.id, layout.PINS)}" if runtime else ""
        paths = [cache, self._board.socket, f"{folder}/unserved", f"{folder}/{WATCHERS}", pins]
        paths += self._board.path, Written.create(folder)
        loops.hook_start(
            _listed([one for pair in self._roots.real_names.items() for one in pair]),
            _listed(list(self._roots.excluded)),
            tuple(map(os.fsencode, paths)),
            self._plan.began,
            booted(),
            self._roots.mounts,
            place.immutable,
            runtime.memory.descriptor if runtime else -1,
            _offsets() if runtime else (0,) * (1 + _COUNTS),
            self.start_the_filler,
        )
        loops.hook_libraries()

    def open(self, name: bytes, flags: int, mode: int, folder: int | None) -> int:
        """Return a descriptor, or an errno below zero."""
        descriptor = loops.hook_open(_AT_FDCWD if folder is None else folder, name, flags, mode)
        self.start_the_filler()
        return descriptor

    def begin_dry_run(self, spy: Callable[[str], str]) -> None:
        loops.hook_dry_run(lambda path: os.fsencode(spy(os.fsdecode(path))))

    def start_the_filler(self) -> None:
        """The hook asks the main thread for this, but that may be waiting for another."""
        if (listener := loops.hook_listener()) >= 0:
            filler.spawn(self._plan, self._place, listener)
            loops.hook_keep_the_filler()  # a writer may be owed its wait

    def keep_the_filler(self) -> None:
        """In a job of several nodes, start one unless it is there."""
        loops.hook_keep_the_filler()
        self.start_the_filler()

    def begin_later_epoch(self) -> None:
        with contextlib.suppress(OSError):
            if self._board:
                self._board.words()[LATER_EPOCHS] += 1

    def settle(self) -> None:
        """Wait until what the job has read is cached."""
        self.start_the_filler()
        with contextlib.suppress(OSError):
            if self._board and self._board.words()[IS_OWED]:
                notes.settle(self._board.socket)


def _offsets() -> tuple[int, ...]:
    from ssdcache._run import counters as c
    from ssdcache._run.memory import offset_of

    counts = c.HITS, c.MISSES, c.BYTES_READ, c.BYTES_MISSED, c.BYTES_FETCHED, c.SOURCE_WAIT
    return offset_of("state"), *map(
        c.shared_offset, (*counts, c.MISSED_FROM_PEERS, c.BYTES_FROM_PEERS)
    )
