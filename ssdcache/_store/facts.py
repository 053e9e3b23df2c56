"""What the source has said about a path, stored as a small file is, with a version of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ssdcache._store.blocks import BLOCK_ENDING
from ssdcache._store.entry import PACKED, Entry
from ssdcache._store.packs import checksum
from ssdcache._store.store import Store
from ssdcache._store.writer import NewFile


class Fact(NamedTuple):
    title: bytes
    path: bytes
    version: int  #: it holds for whoever expects this one
    data: bytes = b""

    @property
    def key(self) -> bytes:
        return xxh3_128_digest(b"%s %s" % (self.title, self.path))


def status(path: bytes, version: int, mounts: int, data: bytes = b"") -> Fact:
    """A file's `struct stat`. `mounts` is a hash of the roots' devices, which a remount changes."""
    return Fact(b"STAT", path, version ^ mounts, data)


def is_saved(store: Store, fact: Fact) -> bool:
    entry = store.index.get(fact.key)
    return entry.kind == PACKED and entry.version == fact.version and store.packs.exists(entry, b"")


def load(store: Store, fact: Fact, saved_before: int) -> bytes | None:
    entry = store.index.get(fact.key)
    if entry.kind != PACKED or entry.version != fact.version or entry.checked >= saved_before:
        return None
    return None if (data := store.packs.read(entry)) is None else bytes(data)


def save(store: Store, facts: Sequence[Fact], at: int = 0) -> None:
    if not facts:
        return
    files = [NewFile(fact.key, fact.path + BLOCK_ENDING, fact.data) for fact in facts]
    addresses = store.kept.append(files)
    with store.index.writing():
        for fact, file, address in zip(facts, files, addresses):
            if address:
                entry = Entry(0, len(fact.data), checksum(fact.data), fact.version, at)
                store.index.put(file.key, entry.stored_at(*address, PACKED, False))
    store.kept.indexed()
