"""One process's handle on the cache folder. No method raises because the disk failed."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from xxhash import xxh3_128_digest

from ssdcache._base.settings import Settings
from ssdcache._store import reclaim
from ssdcache._store.entry import ALONE, PACKED, PART, PART_SIZE, STREAMED, Entry
from ssdcache._store.folder import Folder, ForeignFolderError, Warn, new_id
from ssdcache._store.index import Index
from ssdcache._store.locks import locks_of
from ssdcache._store.packs import Bytes, Packs, checksum, file_name
from ssdcache._store.runs import Runs
from ssdcache._store.space import Space, Use
from ssdcache._store.writer import File, PackWriter, name_record, padded, write_all
from ssdcache._watch.board import Notice

_SMALLEST_PACK, _LARGEST_PACK = 4 << 20, 1 << 30
_RETRY_AFTER = 3.0

Place = tuple[int, int]  #: a pack and an offset in it


def part_key(key: bytes, whole: Entry, number: int) -> bytes:
    return xxh3_128_digest(b"%s %d %d %d" % (key, whole.pack, whole.version, number))


def part_count(whole: Entry) -> int:
    return -(-whole.length // PART_SIZE)


class Store:
    def __init__(self, settings: Settings, warn: Warn, run: int = 0) -> None:
        self.settings, self._warn = settings, warn
        self.folder = Folder(settings.directory, warn)
        self.locks = locks_of(self.folder)
        self.space = Space(self.folder, self.locks, settings)
        self.index = Index(self.folder, self.locks, self.space, settings)
        self.runs = Runs(self.folder, self.locks, run)
        self.packs = Packs(self.folder, settings.mmap, self.runs.pin)
        self.mutex = threading.RLock()
        self._writers: dict[Use, PackWriter] = {}
        self._finished: set[int] = set()  # packs that are full, but still held
        self._unindexed: dict[int, set[int]] = {}  # by thread: the packs in which it owes rows
        self._written = 0
        self._refused: tuple[float, int] = (0.0, 0)  # until when there is no room, and for what
        self._next_tend = 0.0
        self.is_full = False  #: a file could not be kept, and no room has come since

    def tend(self, now: bool = False) -> None:
        """Notice, twice a second, what others have deleted or replaced."""
        if now or time.monotonic() > self._next_tend:
            self._next_tend = time.monotonic() + 0.5
            with contextlib.suppress(ForeignFolderError):  # ours is gone, so every read misses
                self.folder.open()
            if not self.locks.open(self.folder):
                self.folder.damaged("its files were deleted")
            self.index.refresh()
            self.packs.drop_changed()

    def append(self, files: Sequence[File], use: Use = Use.KEEP) -> list[Place | None]:
        """Write files to this process's pack. Return where each went, if there was room."""
        places: list[Place | None] = []
        with self.mutex:
            try:
                fresh = False
                while len(places) < len(files):
                    writer = self._writers.get(use)
                    if writer and (offsets := writer.append(files[len(places) :])):
                        places += [(writer.pack, offset) for offset in offsets]
                        self._unindexed.setdefault(threading.get_ident(), set()).add(writer.pack)
                        fresh = False
                    elif fresh or not (fresh := self._start_pack(use, files[len(places) :])):
                        places.append(None)
                        fresh = False
            except OSError as error:
                self._failed(error)
                self.finish_pack(use)
        places += [None] * (len(files) - len(places))
        self.is_full |= use is Use.KEEP and None in places
        return places

    def finish_pack(self, use: Use) -> None:
        with self.mutex:
            if writer := self._writers.pop(use, None):
                writer.close()
                if use is not Use.STREAM:  # a temporary pack lives as long as its lock
                    self._finished.add(writer.pack)

    def indexed(self) -> None:
        """Say that what this thread appended has its rows.

        A full pack is held until every thread has said so, or it would look like waste.
        """
        with self.mutex:
            self._unindexed.pop(threading.get_ident(), None)
            for pack in self._finished.difference(*self._unindexed.values()):
                self._finished.remove(pack)
                self.locks.release(pack)

    def has_room_for(self, size: int) -> bool:
        """Tell whether a file of this size can be kept now, and if so reserve the room."""
        with self.mutex:
            writer = self._writers.get(Use.KEEP)
            if writer and writer.size - writer.used >= size:
                return True
            try:
                return self._start_pack(Use.KEEP, [File(bytes(16), bytes(256), bytes(size))])
            except OSError as error:
                self._failed(error)
                return False

    def refused_for(self) -> float:
        """Return the seconds until room is looked for again, after none was found."""
        return max(0.0, self._refused[0] - time.monotonic())

    def remove_streamed(self, pack: int) -> None:
        with self.mutex:
            if Use.STREAM in self._writers and self._writers[Use.STREAM].pack == pack:
                self.finish_pack(Use.STREAM)
        self.folder.remove(file_name(Entry(pack, kind=STREAMED)))
        self.locks.release(pack)

    def create_alone(self, key: bytes, name: bytes, length: int) -> int:
        """Presize a file that stands alone, and return its id, or 0 if there is no room."""
        pack = new_id()
        record = name_record(key, length, name)
        names = f"packs/{pack:016x}.names"
        self.runs.pin(pack)
        if self.create({file_name(Entry(pack, kind=ALONE), name): length, names: len(record)}):
            try:
                with open(self.folder.at(names), "r+b") as file:
                    file.write(record)
                return pack
            except OSError as error:
                self._failed(error)
        return 0

    def write_part(self, whole: Entry, name: bytes, number: int, data: bytes | Bytes) -> bool:
        if not whole.pack:
            return False
        try:
            with open(self.folder.at(file_name(whole, name)), "r+b", buffering=0) as file:
                write_all(file.fileno(), [data], number * PART_SIZE)
        except FileNotFoundError:
            return False
        except OSError as error:
            self._failed(error)
            return False
        return True

    def write_alone(self, file: File, entry: Entry) -> Entry | None:
        """Give bytes a file of their own and index its parts. The caller indexes the whole."""
        pack = self.create_alone(file.key, file.name, len(file.data))
        whole = Entry(pack, len(file.data), 0, entry.version, entry.checked, kind=ALONE)
        for number in range(part_count(whole)):
            data = file.data[number * PART_SIZE : (number + 1) * PART_SIZE]
            if not self.write_part(whole, file.name, number, data):
                return None
            part = Entry(pack, len(data), checksum(data), offset=number, kind=PART)
            with self.index.writing():
                self.index.put(part_key(file.key, whole, number), part)
        return whole if pack else None

    def create(self, sizes: dict[str, int]) -> bool:
        """Presize files that are to be kept, evicting for them if need be."""
        need = sum(sizes.values())
        if self._is_refused(need):
            return False
        try:
            if self.space.create(Use.KEEP, sizes):
                return True
            self.tend(now=True)
            reclaim.make_room(self, need + 8192 * len(sizes))
            if self.space.create(Use.KEEP, sizes):
                return True
        except OSError as error:
            self._failed(error)
            return False
        self._refuse(need)
        return False

    def close(self) -> None:
        for use in Use:
            self.finish_pack(use)
        self._unindexed.clear()
        self.indexed()
        self.packs.close()

    def _start_pack(self, use: Use, files: Sequence[File]) -> bool:
        first = files[0]
        least = max(padded(len(first.data)), 4096)
        record = len(name_record(first.key, least, first.name))

        def names_size(size: int) -> int:
            return min(size // 8, 2 * record * size // least) + record + 2048

        if least >= 1 << 31 or (use is Use.KEEP and self._is_refused(least + names_size(least))):
            return False
        if writer := self._writers.get(use):
            self._written += writer.used
        cap = self.space.cap()
        if use is Use.STREAM:
            size = min(self.space.stream_slice(cap) // 32, 64 << 20)
        elif use is Use.SPARE:
            size = sum(padded(len(file.data)) for file in files)
        else:  # Doubling keeps the packs few; what is unused counts against the cap until sealed.
            size = min(max(self._written, _SMALLEST_PACK), cap // 64, _LARGEST_PACK)
        for attempt in self._pack_sizes(use, size, least):
            if self._presize_pack(use, pack := new_id(), attempt, names_size(attempt)):
                self.finish_pack(use)
                self.is_full &= use is not Use.KEEP
                kind = STREAMED if use is Use.STREAM else PACKED
                self._writers[use] = PackWriter(
                    self.folder, pack, kind, attempt, names_size(attempt)
                )
                return True
        if least <= 64 << 10:
            self.finish_pack(use)
        return False

    def _pack_sizes(self, use: Use, size: int, least: int) -> Iterator[int]:
        """Yield sizes to try. Halving what room is left keeps the last packs few."""
        yield max(size // least, 1) * least  # whole files, since each pack's end is waste
        if (half := min(size, self.space.room(use)) // 2 // least * least) > least:
            yield half
        if size >= 2 * least:
            yield least

    def _presize_pack(self, use: Use, pack: int, size: int, names_size: int) -> bool:
        self.locks.hold(pack)
        sizes = {f"packs/{pack:016x}.open": names_size, f"packs/{pack:016x}.pack": size}
        if use is Use.STREAM:
            sizes = {f"stream/{pack:016x}.pack": size}
        if not (self.create(sizes) if use is Use.KEEP else self.space.create(use, sizes)):
            self.locks.release(pack)
            return False
        if use is not Use.STREAM:
            self.runs.pin(pack)
        return True

    def _is_refused(self, need: int) -> bool:
        until, least = self._refused
        return need >= least and time.monotonic() < until

    def _refuse(self, need: int) -> None:
        self._refused = (time.monotonic() + _RETRY_AFTER, need)

    def _failed(self, error: OSError) -> None:
        self.folder.unwritable(error)
        if isinstance(error, FileNotFoundError):  # a cleaner took the folder
            self.tend(now=True)
        else:
            self._refuse(0)

    def warn_full(self) -> None:
        if self._refused[1] == 0:  # the disk failed or was wiped, which has its own warning
            return
        self._warn(
            Notice.FULL,
            f"The cache in {self.folder.path} has no more room within its cap of "
            f"{self.space.cap():,} bytes. What does not fit is read from the source each time; "
            "raise SSDCACHE_MAX_SIZE or free some disk to keep more.",
        )
