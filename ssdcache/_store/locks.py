"""Locks between the processes that share a cache folder.

They are POSIX byte locks, because flock and OFD locks outlive a killed holder through its forked
children. Closing any descriptor of the file drops them all, so a process opens it only once.

Each has a mutex for threads. A stopped holder is not waited for: checksums guard correctness, not
locks. Take them in this order: `manifest` or `adopt`; the store's mutex; `reclaim`; `catalog`;
`index`; one bucket; `space`; the pool's mutex; `throttle` or the mutex of the threads in C; the
run's memory.
"""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator

from ssdcache._base import libc
from ssdcache._base.processes import is_working
from ssdcache._base.settings import Settings
from ssdcache._base.stall import Stall
from ssdcache._store import layout
from ssdcache._store.descriptors import Fixed
from ssdcache._store.folder import CacheFolder

_BYTES = ("index", "space", "throttle", "catalog", "manifest", "reclaim", "adopt")
_GATES = 64  # where they start in the lock file
_PATIENCE = 30.0  # seconds, with a holder that is at work
_LOOK_AT_HOLDER_AFTER = 0.2  # which is dear, and most waits are far shorter
_PATIENCE_IF_GIVEN_UP = 0.002  # with a holder that was found stuck before
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.02
_PATIENCE_WITH_STRANGERS = 3.0  # we cannot see whether a process in another container is stopped


class Locks:
    def __init__(self) -> None:
        self._file = Fixed()
        self.descriptor = self._file.descriptor
        self._usable = False
        self.forget()

    def forget(self) -> None:
        """Start with nothing held, as a forked child does."""
        self._mutexes = {name: threading.Lock() for name in (*_BYTES, "open")}
        self._held: set[int] = set()
        self._given_up: dict[str, int] = {}

    def open(self, folder: CacheFolder) -> bool:
        """Make sure that the lock file is the current one. Return False if it had been deleted."""
        with self._mutexes["open"]:
            if self._usable and libc.linked_size(self.descriptor) >= 0:
                return True
            was_usable, self._usable = self._usable, False
            try:
                # The spare descriptor is closed before any lock is taken.
                self._file.take(os.open(folder.at(layout.LOCK), os.O_RDWR | os.O_CREAT, 0o600))
                self._usable = True
                for number in list(self._held):
                    libc.set_lock(self.descriptor, number)
            except OSError as error:
                folder.unwritable(error)
            return not was_usable

    def hold(self, number: int) -> None:
        """Show that a pack's writer or a run is alive, until `release` or this process's end."""
        self._held.add(number)
        libc.set_lock(self.descriptor, number)

    def release(self, number: int) -> None:
        self._held.discard(number)
        self.drop(number)

    def is_held(self, number: int) -> bool:
        return number in self._held or libc.lock_holder(self.descriptor, number) is not None

    def is_stuck(self, number: int) -> bool:
        """Tell whether waiting would not free an id: we hold it, or a process that is stopped."""
        holder = libc.lock_holder(self.descriptor, number)
        return number in self._held or (holder is not None and not is_working(holder))

    @contextlib.contextmanager
    def exclusive(self, name: str, settings: Settings) -> Iterator[bool]:
        """Take a lock, and yield whether that worked: a stuck holder is not waited for."""
        byte = _BYTES.index(name)
        with self._mutexes[name]:
            try:
                yield self.take(byte, name, settings)
            finally:
                self.drop(byte)

    @contextlib.contextmanager
    def shared(self, name: str, settings: Settings) -> Iterator[None]:
        """Take a lock beside other processes. Threads still take turns."""
        with self._mutexes[name]:
            try:
                self._through_gate(name, settings, fcntl.F_RDLCK)
                yield
            finally:
                self.drop(_BYTES.index(name))

    @contextlib.contextmanager
    def upgraded(self, name: str, settings: Settings) -> Iterator[None]:
        """Inside `shared`, have the lock alone. It is let go first, or two would deadlock."""
        self.drop(_BYTES.index(name))
        self._through_gate(name, settings, fcntl.F_WRLCK)
        try:
            yield
        finally:
            libc.set_lock(self.descriptor, _BYTES.index(name), fcntl.F_RDLCK)

    def take(self, byte: int, name: str, settings: Settings, kind: int = fcntl.F_WRLCK) -> bool:
        """Lock a byte against other processes. Keeping threads apart is up to the caller."""
        return libc.set_lock(self.descriptor, byte, kind) or self._wait(byte, name, settings, kind)

    def drop(self, byte: int) -> None:
        libc.set_lock(self.descriptor, byte, fcntl.F_UNLCK)

    def _through_gate(self, name: str, settings: Settings, kind: int) -> None:
        """Whoever waits to be alone keeps the gate shut, or sharers would keep it out for ever."""
        byte = _BYTES.index(name)
        try:
            self.take(_GATES + byte, f"{name} gate", settings, kind)
            self.take(byte, name, settings, kind)
        finally:
            self.drop(_GATES + byte)

    def _wait(self, byte: int, name: str, settings: Settings, kind: int) -> bool:
        holder = None
        stall = Stall(settings, lambda: f"the cache's {name} lock, held by process {holder}")
        while self._usable:
            holder = libc.lock_holder(self.descriptor, byte)
            waited = stall.seconds
            was_stuck = holder is not None and holder == self._given_up.get(name)
            if was_stuck and waited > _PATIENCE_IF_GIVEN_UP:
                return False
            patience = _PATIENCE if holder else _PATIENCE_WITH_STRANGERS
            is_stopped = holder and waited > _LOOK_AT_HOLDER_AFTER and not is_working(holder)
            if waited > patience or is_stopped:
                self._given_up[name] = holder or 0
                return False
            stall.check()
            time.sleep(min(_LONGEST_SLEEP, _SHORTEST_SLEEP + waited / 8))
            if libc.set_lock(self.descriptor, byte, kind):
                self._given_up.pop(name, None)
                return True
        return False


_by_folder: "weakref.WeakValueDictionary[str, Locks]" = weakref.WeakValueDictionary()


def locks_of(folder: CacheFolder) -> Locks:
    locks = _by_folder.setdefault(folder.path, Locks())
    locks.open(folder)
    return locks


def _after_fork() -> None:
    for locks in _by_folder.values():
        locks.forget()


os.register_at_fork(after_in_child=_after_fork)
