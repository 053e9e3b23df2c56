"""The cap. Every file of any size is presized here, under one lock, before it is filled."""

import contextlib
import os
import shutil
import struct
import time
from enum import Enum

from ssdcache._base.allowance import Allowance
from ssdcache._base.settings import Settings
from ssdcache._store import layout
from ssdcache._store.folder import CacheFolder
from ssdcache._store.locks import Locks

BLOCK = 4096
_REFUSED_FOR = 3.0  # seconds; looking for room again for every file would cost more than the files
_PAUSE_IN_SEARCHES = 20  # among very many files, looking takes at most a twentieth of the time
_OVERFLOW_SHARE, _LARGEST_OVERFLOW = 14, 8 << 30  # a fourteenth of the cap
_SPARE_SHARE = 50  # a fiftieth, for a compacted pack beside its original
# Two packs' worth stay free, or borrowed copies would take back the room that they have just left.
_UNBORROWED_SHARE = 32
# The margin holds what is not presized: folders, the catalog and the records of runs.
_MARGIN, _MARGIN_SHARE, _LARGEST_EXTRA_MARGIN = 192 << 10, 64, 16 << 20
_SMALLEST_CAP_WITH_NOTES, _MARGIN_WITHOUT_NOTES = 1 << 20, 48 << 10
# The count and its complement. It only ever errs upwards, since nothing is subtracted when a file
# goes; when it says that there is no room, the files are counted again.
_LEDGER = struct.Struct("<qq")


class Use(Enum):
    BORROW = "copies of what other nodes keep, which have the room that nothing else needs"
    KEEP = "samples and manifests, which leave room for the two below"
    SPARE = "a new index or a compacted pack, which briefly stands beside the old one"
    OVERFLOW = "overflow packs, which have a slice of the cap to themselves"


def on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Refusal:
    """The least that lately found no room."""

    def __init__(self) -> None:
        self._until, self._least = 0.0, 0

    def note(self, need: int, searched_for: float) -> None:
        pause = max(_REFUSED_FOR, _PAUSE_IN_SEARCHES * searched_for)
        self._until, self._least = time.monotonic() + pause, need

    def covers(self, need: int) -> bool:
        return need >= self._least and time.monotonic() < self._until

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._until - time.monotonic())

    @property
    def was_for_room(self) -> bool:
        return self._least > 0


class Space:
    def __init__(self, folder: CacheFolder, locks: Locks, settings: Settings) -> None:
        self._folder, self._locks, self._settings = folder, locks, settings
        self._allowance = Allowance.of(settings.directory, settings.max_size)
        self._refusals = {use: Refusal() for use in Use}

    def refuse(self, need: int, searched_for: float = 0.0, use: Use = Use.KEEP) -> None:
        """Remember for a while that this much could not be kept: 0 if the disk itself failed."""
        for one in {use, Use.BORROW}:
            self._refusals[one].note(need, searched_for)

    def is_refused(self, need: int, use: Use = Use.KEEP) -> bool:
        return self._refusals[use].covers(need)

    def refused_for(self) -> float:
        """Return the seconds until room is looked for again."""
        return self._refusals[Use.KEEP].seconds_left

    @property
    def lacked_room(self) -> bool:
        return self._refusals[Use.KEEP].was_for_room

    def cap(self, used: int | None = None) -> int:
        """Return the most that the folder may hold: the setting, or less on a crowded disk."""
        try:
            total, _, free = shutil.disk_usage(self._folder.at(""))
        except OSError:
            return 0
        return self._allowance.cap(total, free + (self._counted() if used is None else used))

    def overflow_slice(self, cap: int) -> int:
        return min(cap // _OVERFLOW_SHARE, _LARGEST_OVERFLOW)

    def has_room_for_notes(self) -> bool:
        """Tell whether the cap's margin holds the catalog and the records of runs."""
        return self.cap() >= _SMALLEST_CAP_WITH_NOTES

    def limit(self, use: Use, used: int | None = None) -> int:
        cap = self.cap(used)
        if use is Use.OVERFLOW:
            return self.overflow_slice(cap)
        margin = _MARGIN_WITHOUT_NOTES
        if cap >= _SMALLEST_CAP_WITH_NOTES:
            margin = _MARGIN + min(cap // _MARGIN_SHARE, _LARGEST_EXTRA_MARGIN)
        limit = cap - self.overflow_slice(cap) - margin
        if use is Use.SPARE:
            return limit
        limit -= max(2 * self._size(layout.INDEX), cap // _SPARE_SHARE)
        return limit - cap // _UNBORROWED_SHARE if use is Use.BORROW else limit

    def room(self, use: Use) -> int:
        used = self._sum(layout.OVERFLOW) if use is Use.OVERFLOW else self.recount()
        return self.limit(use, None if use is Use.OVERFLOW else used) - used

    def is_over_cap(self) -> bool:
        return self._counted() > self.limit(Use.SPARE) and self.room(Use.SPARE) < 0

    def create(self, use: Use, sizes: dict[str, int]) -> bool:
        """Create files of the given names and sizes if the cap allows. May raise OSError."""
        need = sum(map(on_disk, sizes.values()))
        with self._locks.exclusive("space", self._settings) as locked:
            if not locked:
                return False
            if use is Use.OVERFLOW:
                if need > self.room(use):
                    return False
            elif not self._charge(use, need):
                return False
            try:
                for name, size in sizes.items():
                    self._presize(name, size)
            except OSError:
                for name in sizes:
                    self._folder.remove(name)
                raise
        return True

    def grow(self, name: str, size: int) -> bool:
        """Presize more of a kept file if the cap allows. May raise OSError."""
        with self._locks.exclusive("space", self._settings) as locked:
            have = self._size(name)
            if not (locked and self._charge(Use.KEEP, max(0, on_disk(size) - have))):
                return False
            with open(self._folder.at(name), "r+b") as file:
                start = min(have, size - 1)
                os.posix_fallocate(file.fileno(), start, size - start)
        return True

    def recount(self) -> int:
        return sum(map(self._sum, ("", layout.PACKS, layout.LISTS)))

    def _charge(self, use: Use, need: int) -> bool:
        used = self._counted()
        if used + need > self.limit(use, used):
            used = self.recount()
        fits = used + need <= self.limit(use, used)
        used += need * fits
        descriptor = os.open(self._folder.at(layout.USAGE), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as ledger:
            ledger.write(_LEDGER.pack(used, ~used))
        return fits

    def _counted(self) -> int:
        with (
            contextlib.suppress(OSError, struct.error),
            open(self._folder.at(layout.USAGE), "rb") as f,
        ):
            used, complement = _LEDGER.unpack(f.read(_LEDGER.size))
            if used == ~complement:
                return int(used)
        return self.recount()

    def _presize(self, name: str, size: int) -> None:
        descriptor = os.open(self._folder.at(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if size:
                os.posix_fallocate(descriptor, 0, size)
        finally:
            os.close(descriptor)

    def _size(self, name: str) -> int:
        try:
            return on_disk(os.lstat(self._folder.at(name)).st_size)
        except OSError:
            return 0

    def _sum(self, subfolder: str) -> int:
        return sum(map(self._size, self._folder.names(subfolder)))
