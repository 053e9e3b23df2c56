"""Which members make a sample for DALI's own WebDataset reader, which `run` must reproduce.

WebDataset's rule leaves out hidden files, those without an extension and those under a name like
`__meta__`. DALI's does not, and with index files it takes each line for a sample.
"""

import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_128

from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache
from ssdcache._samples.shards import Grouped
from ssdcache._source.archives.headers import BLOCK
from ssdcache._source.archives.members import MemberKind, Members

#: A sample's key, and the extension and row of each of its members.
_Sample = tuple[bytes, list[tuple[bytes, int]]]


@dataclass(frozen=True)
class ByScan:
    """The samples that DALI finds in tars without index files."""

    cache: Cache = field(repr=False)
    paths: Sequence[AnyPath] = field(repr=False)
    needs_every_member = True

    def __call__(self, shard: int, table: Members) -> Grouped:
        own, names = table.rows[: table.own], table.joined.split(b"\0")
        is_file = np.isin(own["kind"], [MemberKind.TAR, MemberKind.SPARSE]) & ~own["is_link"]
        files = [(names[row], row) for row in np.flatnonzero(is_file).tolist()]
        # One program wrote the tar, so one name of each sort tells how all of them are stored.
        long = [row for name, row in files if len(name) > tarfile.LENGTH_NAME]
        not_ascii = [row for name, row in files if not name.isascii()]
        for row in long[:1] + not_ascii[:1]:
            self._require_legible(self.paths[shard], table, row)
        return _grouped(_runs(files))

    def _require_legible(self, path: AnyPath, table: Members, row: int) -> None:
        """DALI ignores PAX headers, so for it a name that only they hold is cut or garbled."""
        member = table[row]
        with self.cache.open(path) as file:
            file.seek(member.offset)
            headers = file.read(member.length - member.size)
        first, last = (
            tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            for block in (headers[:BLOCK], headers[-BLOCK:])
        )
        name = table.name(row).decode("utf-8", "surrogateescape")
        if first.type == tarfile.XHDTYPE and last.name != name:
            raise ValueError(
                f"DALI takes {name!r} in {os.fsdecode(path)} for {last.name!r}. "
                "Pack the tar again in GNU format."
            )


def _runs(files: list[tuple[bytes, int]]) -> Iterator[_Sample]:
    """The first file begins a sample even if it is skipped, and a tar without one has one too."""
    current, _ = _split(next((name for name, _ in files), b""))
    members: list[tuple[bytes, int]] = []
    for name, row in files:
        key, extension = _split(name)
        if key:
            if key != current:
                yield current, members
                current, members = key, []
            members.append((extension, row))
    yield current, members


def _split(name: bytes) -> tuple[bytes, bytes]:
    """A name without a dot is both its own key and its own extension."""
    dot = name.find(b".", name.rfind(b"/") + 1)
    return name[:dot] if dot >= 0 else name, name[dot + 1 :]


class ByIndex:
    """The samples that index files list, which may have been filtered or reordered."""

    needs_every_member = False

    def __init__(self, cache: Cache, paths: Sequence[AnyPath]) -> None:
        self._cache, self._paths, self._digest = cache, paths, xxh3_128()
        cache.prefetch(paths)
        for path in paths:
            self._digest.update(cache.read(path))

    def __repr__(self) -> str:
        return f"ByIndex({self._digest.hexdigest()})"

    def __call__(self, shard: int, table: Members) -> Grouped:
        try:
            return _grouped(_listed(self._cache.read(self._paths[shard]), table))
        except (LookupError, ValueError):
            index = os.fsdecode(self._paths[shard])
            raise ValueError(f"The index {index} does not fit its tar. Make it again.") from None


def _listed(index: bytes, table: Members) -> Iterator[_Sample]:
    starts = table.rows["offset"] + table.rows["length"] - table.rows["size"]
    places = zip(starts.tolist(), table.rows["size"].tolist(), table.rows["is_link"].tolist())
    rows = {(start, size): row for row, (start, size, is_link) in enumerate(places) if not is_link}
    names, lines = table.joined.split(b"\0"), index.split(b"\n")
    version, count = lines[0].split()[:2]
    fields = {b"v1.1": 3, b"v1.2": 4}[version]
    for line in range(1, int(count) + 1):
        words = lines[line].split()
        members = [
            (words[at], rows[int(words[at + 1]), int(words[at + 2])])
            for at in range(0, len(words), fields)
        ]
        yield _split(names[members[0][1]])[0], members


def _grouped(samples: Iterable[_Sample]) -> Grouped:
    keys, rows, kinds, firsts = [], [], [], [0]
    numbers: dict[bytes, int] = {}
    for key, members in samples:
        for extension, row in members:
            rows.append(row)
            kinds.append(numbers.setdefault(extension, len(numbers)))
        keys.append(key)
        firsts.append(len(rows))
    return Grouped(keys, np.array(rows, int), list(numbers), np.array(kinds, int), np.array(firsts))
