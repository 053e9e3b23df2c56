"""What the node's checks have found of each folder, in rows without bytes.

One rank's check drops the copies that it finds outdated. So the others must learn from here.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ssdcache._store.entry import Entry
from ssdcache._store.index import Index


class History(NamedTuple):
    version: int = 0
    checked: int = 0  #: when the folder was last seen to have it
    steady_since: int = 0  #: no entry has been added, removed or renamed from this time on
    rewritten: int = 0  #: when a file in it was last found to have changed in place


def _key(folder: bytes) -> bytes:
    return xxh3_128_digest(b"HISTORY" + folder)


def load(index: Index, folders: Iterable[bytes]) -> list[History]:
    entries, _ = index.find_all(list(map(_key, folders)))
    return [History(one.version, one.checked, one.length, one.checksum) for one in entries]


def save(index: Index, news: Mapping[bytes, History]) -> None:
    """Merge with what another rank may have saved meanwhile."""
    with index.writing():
        for folder, new in news.items():
            old, slot = index.reserve(key := _key(folder))
            is_newer = new.steady_since and new.checked >= old.checked
            version = new.version if is_newer else old.version
            steady_since = max(old.length, new.steady_since)
            rewritten, checked = max(old.checksum, new.rewritten), max(old.checked, new.checked)
            index.put(key, Entry(0, steady_since, rewritten, version, checked), slot)
