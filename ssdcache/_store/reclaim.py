"""Getting space back: from dead writers, from replaced files, and from the least recently used.

A pack is only ever unlinked or cut off past its last file, so a reader's view stays valid.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ssdcache._store import layout
from ssdcache._store.appender import Appender
from ssdcache._store.entry import NOTHING, SPARSE, Entry
from ssdcache._store.folder import CacheFolder
from ssdcache._store.index import Index
from ssdcache._store.locks import Locks
from ssdcache._store.packs import Packs, checksum
from ssdcache._store.runs import Runs
from ssdcache._store.space import Space, Use, on_disk
from ssdcache._store.writer import NewFile, parse_names, read_names, seal

# The share of a pack that may be replaced files before it is worth rewriting.
_WASTE, _WASTE_WHEN_SHORT = 0.4, 0.25
# Finding room means looking at every pack. Among many, a sixteenth more is freed each time, so that
# the looks for each new file do not grow with their number.
_MANY_PACKS, _BATCH = 256, 16
_MOVED_AT_ONCE = 32 << 20  # bytes, which are held in memory
_FORGOTTEN_AT_ONCE = 4096  # rows, after which a rebuild of the index gets its turn
_ABANDONED_AFTER = 7 * 86400  # seconds without use, after which a pack's room counts as spare


@dataclass
class Pack:
    """The files on disk that share an id."""

    id: int
    files: list[str] = field(default_factory=list)
    size: int = 0
    used: float = 0.0  #: when a run last took it up
    is_standalone: bool = False

    @property
    def is_borrowed(self) -> bool:
        return layout.is_borrowed(self.id)


class Reclaimer:
    def __init__(
        self,
        folder: CacheFolder,
        locks: Locks,
        space: Space,
        index: Index,
        runs: Runs,
        packs: Packs,
        *,
        spare: Appender,
        exclusively: Callable[[], contextlib.AbstractContextManager[bool]],
    ) -> None:
        self._folder, self._locks, self._space = folder, locks, space
        self._index, self._runs, self._packs = index, runs, packs
        self._spare, self._exclusively = spare, exclusively

    def sweep(self) -> None:
        """Clear up after processes that ended without doing so."""
        for subfolder, naming in (
            (layout.PACKS, layout.open_names),
            (layout.OVERFLOW, layout.overflow_pack),
            (layout.LISTS, layout.draft),
        ):
            for name in self._folder.names(subfolder):
                number = layout.id_of(name)
                if name == naming(number) and not self._locks.is_held(number):
                    if subfolder == layout.PACKS:
                        seal(self._folder, number)
                    else:
                        self._folder.remove(name)
        self._runs.sweep()

    def compact(self) -> None:
        """Rewrite each pack of which much is no longer indexed."""
        with self._exclusively() as locked:
            if locked:
                self._compact(_WASTE)

    def make_room(self, need: int, use: Use = Use.KEEP, has_peers: bool = False) -> bool:
        """Free `need` bytes, taking only borrowed copies from live jobs. Tell if evicting did."""
        if need > self._space.limit(use):
            return False
        with self._exclusively() as locked:
            if not locked:
                return False
            self.sweep()
            short = need - self._space.room(use)
            pinned, roots = self._runs.needed()
            packs = self.inventory()
            spare = sum(pack.size for pack in packs) // _BATCH if len(packs) > _MANY_PACKS else 0
            for pack in self._evictable(packs, pinned, roots, use, has_peers) if short > 0 else ():
                self._evict(pack)
                if (short := short - pack.size) <= -spare:
                    break
            if short > 0 and use is not Use.BORROW:
                self.remove_manifests(pinned)
                self._compact(_WASTE_WHEN_SHORT)
        return short <= 0

    def will_have_room(self, need: int) -> bool:
        """Tell whether borrowed packs would make the room, once their writers have set the rows."""
        coming = sum(
            pack.size
            for pack in self.inventory(idle=False)
            if pack.is_borrowed
            and not pack.is_standalone
            and layout.names(pack.id) in pack.files
            and not self._locks.is_stuck(pack.id)
        )
        return coming > 0 and need <= coming + self._space.room(Use.KEEP)

    def inventory(self, idle: bool = True) -> list[Pack]:
        """Return the packs, or those that nobody is writing, least recently used first."""
        packs: dict[int, Pack] = {}
        for name in self._folder.names(layout.PACKS):
            if number := layout.id_of(name):
                with contextlib.suppress(OSError):
                    status = os.lstat(self._folder.at(name))
                    pack = packs.setdefault(number, Pack(number))
                    pack.files.append(name)
                    pack.size += on_disk(status.st_size)
                    pack.used = max(pack.used, status.st_mtime)
                    pack.is_standalone |= layout.is_standalone(name)
        chosen = (pack for pack in packs.values() if not (idle and self._locks.is_held(pack.id)))
        return sorted(chosen, key=lambda pack: pack.used)

    def records(self, pack: int) -> list[tuple[bytes, int, bytes]]:
        """Return the key, length and name of each file that was written to a pack."""
        return list(parse_names(read_names(self._folder, pack)))

    def holds_any(self, pack: Pack, roots: set[bytes]) -> bool:
        names = read_names(self._folder, pack.id) if roots else b""
        return any(b" " + root in names for root in roots)

    def forget(self, keys: Sequence[bytes]) -> None:
        """Empty rows. A row that outlived its pack would be taken for damage."""
        for start in range(0, len(keys), _FORGOTTEN_AT_ONCE):
            with self._index.writing():
                for key in keys[start : start + _FORGOTTEN_AT_ONCE]:
                    self._index.put(key, NOTHING)

    def remove(self, pack: Pack) -> None:
        for name in pack.files:
            self._folder.remove(name)

    def remove_manifests(self, pinned: set[int]) -> None:
        for name in self._folder.names(layout.LISTS):
            if name == layout.manifest(number := layout.id_of(name)) and number not in pinned:
                self._folder.remove(name)

    def move_out(self, pack: Pack) -> None:
        """Copy what is still indexed of a pack to new ones, and delete it if all of that fitted."""
        if pack.is_borrowed:  # in a new pack, its files would pass for this node's own
            return self._evict(pack)
        remaining = list(self._contents(pack.id))
        while remaining:
            files, entries, size = [], [], 0
            while remaining and size < _MOVED_AT_ONCE:
                key, name, entry = remaining.pop()
                if (data := self._packs.read(entry)) is not None:
                    files.append(NewFile(key, name, data))
                    entries.append(entry)
                    size += len(data)
            addresses = self._spare.append(files)
            with self._index.writing():
                for file, old, address in zip(files, entries, addresses):
                    now, slot = self._index.reserve(file.key)
                    if address and (now.pack, now.offset) == (old.pack, old.offset):
                        moved = now._replace(pack=address[0], offset=address[1])
                        self._index.put(file.key, moved, slot)
            self._spare.close()
            if None in addresses:
                return
        self.remove(pack)
        self._packs.drop_changed()

    def _evictable(
        self, packs: list[Pack], pinned: set[int], roots: set[bytes], use: Use, has_peers: bool
    ) -> Iterator[Pack]:
        """Yield the packs that may go for a use, those that would be missed least first."""

        def is_unneeded(pack: Pack) -> bool:
            return pack.id not in pinned and not self.holds_any(pack, roots)

        def is_spare(pack: Pack) -> bool:
            is_abandoned = pack.used < time.time() - _ABANDONED_AFTER
            return (pack.is_borrowed or is_abandoned) and is_unneeded(pack)

        def is_unread_copy(pack: Pack) -> bool:
            return pack.is_borrowed and pack.id not in pinned

        def is_copy(pack: Pack) -> bool:  # A pinned standalone file may be a local_path, or mapped.
            return is_unread_copy(pack) or (pack.is_borrowed and not pack.is_standalone)

        turns = [is_spare]
        if use is not Use.BORROW:
            turns += [is_copy, is_unneeded] if has_peers else [is_unneeded, is_unread_copy]
        gone: set[int] = set()
        for may_go in turns:
            for pack in packs:
                if pack.id not in gone and may_go(pack):
                    gone.add(pack.id)
                    yield pack

    def _evict(self, pack: Pack) -> None:
        self.forget([key for key, _, _ in self._contents(pack.id)])
        self.remove(pack)

    def _contents(self, pack: int) -> Iterator[tuple[bytes, bytes, Entry]]:
        """Yield the key, name and entry of each file whose current copy is in a pack."""
        for key, name in {key: name for key, _, name in self.records(pack)}.items():
            entry = self._index.get(key)
            if entry.pack == pack and entry.is_kept:
                yield key, name, entry
            elif entry.pack == pack and entry.kind == SPARSE:  # the pack holds none of its bytes
                yield key, name, entry._replace(length=0, checksum=checksum(b""))

    def _compact(self, waste: float) -> None:
        packs = self.inventory()  # before the index is read, so that their rows are all there
        live = self._index.live_bytes()
        pinned, _ = self._runs.needed()
        for pack in packs:
            if pack.is_standalone:  # A pinned one may be a local_path in use, even if replaced.
                if pack.id not in pinned and not any(self._contents(pack.id)):
                    self.remove(pack)
            elif live.get(pack.id, 0) < (1 - waste) * pack.size and self._is_wasteful(pack, waste):
                self.move_out(pack)

    def _is_wasteful(self, pack: Pack, waste: float) -> bool:
        written = sum(length + 1 for _, length, _ in self.records(pack.id))
        kept = sum(entry.length + 1 for _, _, entry in self._contents(pack.id))
        return not kept or kept < (1 - waste) * written
