"""One process's handle on the cache folder. No method raises because the disk failed."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from ssdcache._base.notices import Notice, Warn
from ssdcache._base.settings import Settings
from ssdcache._store import layout
from ssdcache._store.appender import Appender, Presizer
from ssdcache._store.entry import PART, PART_SIZE, STANDALONE, Entry, part_key
from ssdcache._store.folder import CacheFolder, ForeignFolderError
from ssdcache._store.index import Index
from ssdcache._store.locks import locks_of
from ssdcache._store.packs import Bytes, Packs, checksum
from ssdcache._store.reclaim import Reclaimer
from ssdcache._store.runs import Runs
from ssdcache._store.slices import Slices
from ssdcache._store.space import BLOCK, Space, Use
from ssdcache._store.writer import NewFile, name_record, write_all

_REFRESH_EVERY = 0.5  # seconds
_MOST_SEARCHES = 8  # for room, while other writers take what was made, or hold what could go
_FIRST_PAUSE = 0.01  # seconds between those, doubling


class Store:
    def __init__(self, settings: Settings, warn: Warn, run: int = 0) -> None:
        self.settings, self._warn = settings, warn
        #: Other nodes stand behind its borrowed copies, so even those that are in use may go.
        self.has_peers = False
        self.folder = CacheFolder(settings.directory, warn)
        self.locks = locks_of(self.folder)
        self.space = Space(self.folder, self.locks, settings)
        self.index = Index(self.folder, self.locks, self.space, settings)
        self.runs = Runs(self.folder, self.locks, run)
        self.packs = Packs(self.folder, settings.mmap, self.runs.pin)
        self._mutex = threading.RLock()  # for appending and reclaiming, which call each other
        self.kept, self.borrowed, self.overflow, self._spare = map(
            self._appender, (Use.KEEP, Use.BORROW, Use.OVERFLOW, Use.SPARE)
        )
        self.slices = Slices(self.folder, self.index, self.packs, self.kept, self.runs.pin)
        self.reclaimer = Reclaimer(
            *(self.folder, self.locks, self.space, self.index, self.runs, self.packs),
            spare=self._spare,
            exclusively=functools.partial(Store.reclaiming, weakref.proxy(self)),
        )
        self._refresh_at = 0.0
        self.vetted: set[int] = set()  #: the standalone files that `upgrade` has looked at

    def refresh(self, now: bool = False) -> None:
        """Notice, twice a second, what others have deleted or replaced."""
        if now or time.monotonic() > self._refresh_at:
            self._refresh_at = time.monotonic() + _REFRESH_EVERY
            with contextlib.suppress(ForeignFolderError):  # ours is gone, so every read misses
                self.folder.open()
            if not self.locks.open(self.folder):
                self.folder.damaged("its files were deleted")
            self.index.refresh()
            self.packs.drop_changed()

    @property
    def is_full(self) -> bool:
        """Some files are being turned away, if only those of other nodes."""
        return self.kept.is_full or self.borrowed.is_full

    def indexed(self) -> None:
        """Say that what this thread appended to `kept` or `borrowed` has its rows."""
        self.kept.indexed()
        self.borrowed.indexed()

    @contextlib.contextmanager
    def reclaiming(self) -> Iterator[bool]:
        """Be the only one who deletes or moves packs, and yield whether that worked."""
        with self._mutex, self.locks.exclusive("reclaim", self.settings) as locked:
            yield locked

    def create(self, sizes: dict[str, int], use: Use = Use.KEEP) -> bool:
        """Presize files that are to be kept, evicting for them if need be."""
        make = functools.partial(self.space.create, use, sizes)
        return self._with_room(sum(sizes.values()), len(sizes), make, use)

    def extend(self, whole: Entry, name: bytes, size: int) -> int:
        """Grow a standalone file to a size if that fits, and return the size that it has."""
        file = whole.file_name(name)
        try:
            now = os.stat(self.folder.at(file)).st_size
        except OSError:
            return 0
        grow = functools.partial(self.space.grow, file, size)
        return size if now < size and self._with_room(size - now, 1, grow) else now

    def _with_room(
        self, need: int, files: int, make: Callable[[], bool], use: Use = Use.KEEP
    ) -> bool:
        if self.space.is_refused(need, use):
            return False
        began = time.thread_time()
        try:
            if make():
                return True
            self.refresh(now=True)
            room, may_wait = need + 2 * BLOCK * files, self.has_peers and use is Use.KEEP
            for search in range(_MOST_SEARCHES):
                had_room = self.reclaimer.make_room(room, use, self.has_peers)
                if make():
                    return True
                if not had_room:
                    if not (may_wait and self.reclaimer.will_have_room(room)):
                        break
                    time.sleep(_FIRST_PAUSE * 2**search)
        except OSError as error:
            self._failed(error)
            return False
        self.space.refuse(need, time.thread_time() - began, use)
        return False

    @contextlib.contextmanager
    def draft(self, size: int) -> Iterator[str | None]:
        """Yield the path of a new file of this size, if it fits. It goes unless it is renamed."""
        self.locks.hold(number := layout.new_id())
        name = layout.draft(number)
        try:
            yield self.folder.at(name) if self.create({name: size}) else None
        finally:
            self.folder.remove(name)
            self.locks.release(number)

    def create_standalone(
        self, key: bytes, name: bytes, length: int, size: int = 0, is_borrowed: bool = False
    ) -> int:
        """Presize a standalone file or its first `size` bytes. Return its id, or 0 without room.

        One that `is_borrowed` gets its room like any other, but keeps it only while it is pinned.
        """
        pack = layout.new_id(is_borrowed)
        record = name_record(key, length, name)
        self.runs.pin(pack)
        sizes = {layout.standalone(pack, name): size or length, layout.names(pack): len(record)}
        if self.create(sizes):
            try:
                with open(self.folder.at(layout.names(pack)), "r+b") as file:
                    file.write(record)
                return pack
            except OSError as error:
                self._failed(error)
        return 0

    def write_part(self, whole: Entry, name: bytes, number: int, data: bytes | Bytes) -> bool:
        end = number * PART_SIZE + len(data)
        if not whole.pack or self.extend(whole, name, end) < end:
            return False
        try:
            with open(self.folder.at(whole.file_name(name)), "r+b", buffering=0) as file:
                write_all(file.fileno(), [data], number * PART_SIZE)
        except FileNotFoundError:
            return False
        except OSError as error:
            self._failed(error)
            return False
        return True

    def write_standalone(
        self, file: NewFile, entry: Entry, is_borrowed: bool = False
    ) -> Entry | None:
        """Give bytes a file of their own and index its parts. The caller indexes the whole."""
        is_borrowed |= layout.is_borrowed(entry.pack)
        pack = self.create_standalone(file.key, file.name, len(file.data), 0, is_borrowed)
        whole = Entry(pack, len(file.data), 0, entry.version, entry.checked, kind=STANDALONE)
        for number in range(whole.part_count):
            data = file.data[number * PART_SIZE : (number + 1) * PART_SIZE]
            if not self.write_part(whole, file.name, number, data):
                return None
            part = Entry(pack, len(data), checksum(data), offset=number, kind=PART)
            with self.index.writing():
                self.index.put(part_key(file.key, whole, number), part)
        return whole if pack else None

    def warn_full(self) -> None:
        if self.space.lacked_room:  # else the disk failed or was wiped, which has its own warning
            self._warn(
                Notice.FULL,
                f"The cache in {self.folder.path} has no more room within its cap of "
                f"{self.space.cap():,} bytes. What does not fit is read from the source each time; "
                "raise SSDCACHE_MAX_SIZE or free some disk to keep more.",
            )

    def close(self) -> None:
        for appender in (self.kept, self.borrowed, self.overflow, self._spare):
            appender.close()
        self.packs.close()

    def _appender(self, use: Use) -> Appender:
        store = weakref.proxy(self)  # a cycle would keep its descriptors open after its last use
        create, failed = Store._create_pack, Store._failed
        presizer = Presizer(functools.partial(create, store, use), functools.partial(failed, store))
        return Appender(use, self.folder, self.locks, self.space, presizer, self._mutex)

    def _create_pack(self, use: Use, sizes: dict[str, int]) -> bool:
        may_evict = use in (Use.KEEP, Use.BORROW)
        is_made = self.create(sizes, use) if may_evict else self.space.create(use, sizes)
        if is_made and use is not Use.OVERFLOW:
            self.runs.pin(layout.id_of(next(iter(sizes))))
        return is_made

    def _failed(self, error: OSError) -> None:
        self.folder.unwritable(error)
        if isinstance(error, FileNotFoundError):  # a cleaner took the folder
            self.refresh(now=True)
        else:
            self.space.refuse(0)
