"""Checking and evicting on request."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ssdcache._store import catalog, layout
from ssdcache._store.blocks import BLOCK_ENDING
from ssdcache._store.entry import PACKED, PART
from ssdcache._store.store import Store

_EXAMPLES = 20


@dataclass
class Verified:
    checked: int = 0  #: files, parts of large files, and listings
    bytes: int = 0
    damaged: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class Evicted:
    files: int = 0
    bytes_freed: int = 0
    bytes_spared: int = 0  #: in use by live jobs


def is_file(name: bytes) -> bool:
    """Tell a file from a listing, a resolved folder or a block, by the name that it has here."""
    return not name.endswith((b"/", b"/.", BLOCK_ENDING))


def verify(store: Store) -> Verified:
    """Read everything that the index points at, and drop what fails its checksum."""
    result = Verified()
    files = store.folder.names(layout.PACKS)
    on_disk = {layout.id_of(name): name for name in files if layout.is_standalone(name)}
    present = set(map(layout.id_of, files))
    lost: dict[int, list[bytes]] = {}
    for key, entry, sound in store.index.entries():
        name = os.fsencode(on_disk.get(entry.pack, ""))
        if sound and entry.is_standalone:
            sound = store.packs.exists(entry, name)
        elif sound and (entry.kind == PACKED or (entry.kind == PART and name)):
            result.checked += 1
            result.bytes += entry.length
            sound = store.packs.read(entry, name) is not None
        if not sound:
            store.index.refresh()
            now = store.index.get(key)
            if now.pack == entry.pack or not now.crc:  # it has not just been moved or evicted
                result.damaged += 1
                if entry.pack in present:
                    lost.setdefault(entry.pack, []).append(key)
    for pack, keys in lost.items():
        names = {key: name for key, _, name in store.reclaimer.records(pack)}
        named = names.values() if pack in on_disk else [names[key] for key in keys if key in names]
        result.examples += list(map(os.fsdecode, named))[: _EXAMPLES - len(result.examples)]
    if store.index.is_malformed:
        result.damaged += 1
    if result.damaged:
        with store.index.writing():
            store.index.rebuild()
    for keys in lost.values():  # only now can a row be found whose key was damaged
        store.reclaimer.forget(keys)
    return result


def holds(store: Store, sources: Sequence[bytes]) -> bool:
    """Tell whether anything is cached at or under any of the sources."""
    folders = tuple(source.rstrip(b"/") + b"/" for source in sources)
    return any(
        name.startswith(folders) or name in sources
        for pack in store.reclaimer.inventory(idle=False)
        for _, _, name in store.reclaimer.records(pack.id)
    )


def evict(store: Store, sources: Sequence[bytes], unused_for: float) -> Evicted:
    """Delete what lies under any of the sources, if given, and has not been used for so long."""

    def is_meant(name: bytes) -> bool:
        return not sources or name.startswith(folders) or name in sources

    folders = tuple(source.rstrip(b"/") + b"/" for source in sources)
    result = Evicted()
    with store.reclaiming():
        store.reclaimer.sweep()
        before = store.space.recount()
        pinned, roots = store.runs.needed()
        left: set[bytes] = set()
        for pack in store.reclaimer.inventory(idle=False):
            records = store.reclaimer.records(pack.id)
            meant = [(key, length, name) for key, length, name in records if is_meant(name)]
            in_use = pack.id in pinned or store.locks.is_held(pack.id)
            if records and not meant:
                continue
            if pack.used > time.time() - unused_for and unused_for:
                left.update(name[: name.rfind(b"/") + 1] for _, _, name in meant)
            elif in_use or store.reclaimer.holds_any(pack, roots):
                result.bytes_spared += sum(length for _, length, _ in meant)
                left.update(name[: name.rfind(b"/") + 1] for _, _, name in meant)
            else:
                result.files += sum(is_file(name) for _, _, name in meant)
                if len(meant) == len(records):
                    store.reclaimer.remove(pack)
                else:
                    own = [key for key, _, _ in meant if store.index.get(key).pack == pack.id]
                    store.reclaimer.forget(own)
                    store.reclaimer.move_out(pack)
        with store.index.writing():
            store.index.rebuild()

        def is_gone(dataset: dict[str, object]) -> bool:
            root = os.fsencode(str(dataset["root"]))
            in_use = dataset["manifest"] in pinned or any(one.startswith(root) for one in left)
            return is_meant(root) and not in_use

        catalog.forget(store, is_gone)
        if not (sources or unused_for):
            store.reclaimer.remove_manifests(pinned)
        result.bytes_freed = max(0, before - store.space.recount())
    return result
