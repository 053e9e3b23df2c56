"""Getting space back: from dead writers, from replaced files, and from the least recently used.

A pack is only ever unlinked or cut off past its last file, so a reader's view stays valid.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ssdcache._store.entry import ALONE, NOTHING, PACKED, Entry
from ssdcache._store.index import pack_id
from ssdcache._store.space import Use, on_disk
from ssdcache._store.writer import File, parse_names, read_names, seal

if TYPE_CHECKING:
    from ssdcache._store.store import Store


@dataclass
class Pack:
    """The files on disk that share an id."""

    id: int
    files: list[str] = field(default_factory=list)
    size: int = 0
    used: float = 0.0  #: when a run last took it up
    alone: bool = False


def inventory(store: "Store", idle: bool = True) -> list[Pack]:
    """Return the packs, or those that nobody is writing, least recently used first."""
    packs: dict[int, Pack] = {}
    for name in store.folder.names("packs"):
        if number := pack_id(name):
            with contextlib.suppress(OSError):
                status = os.lstat(store.folder.at(f"packs/{name}"))
                pack = packs.setdefault(number, Pack(number))
                pack.files.append(f"packs/{name}")
                pack.size += on_disk(status.st_size)
                pack.used = max(pack.used, status.st_mtime)
                pack.alone |= name[16:].startswith("-file")
    chosen = (pack for pack in packs.values() if not (idle and store.locks.is_held(pack.id)))
    return sorted(chosen, key=lambda pack: pack.used)


def contents(store: "Store", pack: int) -> Iterator[tuple[bytes, bytes, Entry]]:
    """Yield the key, name and entry of each file whose current copy is in a pack."""
    names = {key: name for key, _, name in parse_names(read_names(store.folder, pack))}
    for key, name in names.items():
        entry = store.index.get(key)
        if entry.pack == pack and entry.kind in (PACKED, ALONE):
            yield key, name, entry


def holds_any(store: "Store", pack: Pack, roots: set[bytes]) -> bool:
    names = read_names(store.folder, pack.id) if roots else b""
    return any(b" " + root in names for root in roots)


def forget(store: "Store", keys: Sequence[bytes]) -> None:
    """Empty rows. A row that outlived its pack would be taken for damage."""
    for start in range(0, len(keys), 4096):
        with store.index.writing():
            for key in keys[start : start + 4096]:
                store.index.put(key, NOTHING)


def remove(store: "Store", pack: Pack) -> None:
    for name in pack.files:
        store.folder.remove(name)


def sweep(store: "Store") -> None:
    """Clear up after processes that ended without doing so."""
    for subfolder, ending in (("packs", ".open"), ("stream", ".pack"), ("lists", ".new")):
        for name in store.folder.names(subfolder):
            number = pack_id(name)
            if number and name[16:] == ending and not store.locks.is_held(number):
                if subfolder == "packs":
                    seal(store.folder, number)
                else:
                    store.folder.remove(f"{subfolder}/{name}")
    store.runs.sweep()


def compact(store: "Store", waste: float = 0.4) -> None:
    """Rewrite each pack of which more than the share `waste` is no longer indexed."""
    with store.mutex, store.locks.exclusive("reclaim", store.settings) as locked:
        if locked:
            _compact(store, waste)


def make_room(store: "Store", need: int, use: Use = Use.KEEP) -> None:
    """Free `need` bytes if that is possible without taking anything from a live job."""
    if need > store.space.limit(use):
        return
    with store.mutex, store.locks.exclusive("reclaim", store.settings) as locked:
        if not locked:
            return
        sweep(store)
        short = need - store.space.room(use)
        pinned, roots = store.runs.needed()
        for pack in inventory(store):
            if short > 0 and pack.id not in pinned and not holds_any(store, pack, roots):
                forget(store, [key for key, _, _ in contents(store, pack.id)])
                remove(store, pack)
                short -= pack.size
        if short > 0:
            remove_manifests(store, pinned)
            _compact(store, 0.25)


def remove_manifests(store: "Store", pinned: set[int]) -> None:
    for name in store.folder.names("lists"):
        if name.endswith(".manifest") and pack_id(name) not in pinned:
            store.folder.remove(f"lists/{name}")


def _compact(store: "Store", waste: float) -> None:
    packs = inventory(store)  # before the index is read, so that their rows are all there
    live = store.index.live_bytes()
    pinned, _ = store.runs.needed()
    for pack in packs:
        if pack.alone:  # A pinned one may be a local_path in use, even if it has been replaced.
            if pack.id not in pinned and not any(contents(store, pack.id)):
                remove(store, pack)
        elif live.get(pack.id, 0) < (1 - waste) * pack.size and _is_wasteful(store, pack, waste):
            move_out(store, pack)


def _is_wasteful(store: "Store", pack: Pack, waste: float) -> bool:
    written = sum(length + 1 for _, length, _ in parse_names(read_names(store.folder, pack.id)))
    kept = sum(entry.length + 1 for _, _, entry in contents(store, pack.id))
    return not kept or kept < (1 - waste) * written


def move_out(store: "Store", pack: Pack) -> None:
    remaining = list(contents(store, pack.id))
    while remaining:
        files, entries, size = [], [], 0
        while remaining and size < 32 << 20:
            key, name, entry = remaining.pop()
            if (data := store.packs.read(entry)) is not None:
                files.append(File(key, name, data))
                entries.append(entry)
                size += len(data)
        places = store.append(files, Use.SPARE)
        with store.index.writing():
            for file, old, place in zip(files, entries, places):
                now, row = store.index.reserve(file.key)
                if place and (now.pack, now.offset) == (old.pack, old.offset):
                    store.index.put(file.key, now._replace(pack=place[0], offset=place[1]), row)
        store.finish_pack(Use.SPARE)
        store.indexed()
        if None in places:
            return
    remove(store, pack)
    store.packs.drop_changed()
