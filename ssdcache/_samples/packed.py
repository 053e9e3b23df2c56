"""The columns of a manifest that say where in which archive each sample's members lie."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._base.location import is_absolute, join, location_of, show
from ssdcache._order.permutation import Indices
from ssdcache._samples.archives import Archive, Archives
from ssdcache._samples.manifest import MEMBER, Chunk, Packing, Version, outside_any_archive
from ssdcache._samples.trees import Rules
from ssdcache._source.archives.extract import refusal
from ssdcache._source.archives.members import ROW, MemberKind, Rows
from ssdcache._source.archives.paths import may_enter_archive

_TRIMMED_EVERY = 50_000  # samples


def widened(rows: Rows, archive: Any) -> Rows:
    """Turn rows of an archive's table into those of a manifest."""
    members = np.zeros(len(rows), MEMBER)
    # As bytes, since NumPy copies records one field at a time.
    _bytes_of(members)[:, : ROW.itemsize] = _bytes_of(rows)
    members["archive"] = archive
    return members


def _bytes_of(rows: Rows) -> NDArray[np.uint8]:
    return rows.view(np.uint8).reshape(len(rows), rows.itemsize)


def readable(archive: Archive, rows: Indices, number: int) -> Rows:
    """Return some members as a manifest has them, or refuse now rather than in mid-epoch."""
    found = archive.rows.take(rows)
    for row in rows[found["kind"] > MemberKind.DANGLING][:1].tolist():
        table = archive.table.members
        if error := refusal(table.name(row), table[row].kind):
            raise type(error)(error.errno, error.strerror, show(archive.version.location))
    return widened(found, number)


def folder_chunks(
    archive: Archive, top: bytes, rules: Rules
) -> tuple[Iterator[Chunk], list[bytes]]:
    """Return the samples and the classes of a folder in an archive."""
    tree = {folder: listing.encode() for folder, listing in archive.tree.walk(top, rules)}
    archive.shrink()
    libc.trim_memory()

    def chunks() -> Iterator[Chunk]:
        untrimmed = 0
        for names, rows, label in rules.samples(tree):
            members = readable(archive, np.array(rows, int), 0)
            yield Chunk(names, np.full(len(names), label), None, members)
            if (untrimmed := untrimmed + len(names)) > _TRIMMED_EVERY:
                untrimmed = 0
                libc.trim_memory()  # of the listings, as the manifest's columns grow

    return chunks(), rules.classes(tree)


def with_members(
    chunks: Iterable[Chunk], root: bytes, archives: Archives, packing: Packing
) -> Iterator[Chunk]:
    """Find the members that a list's names lead to. Their archives are added to `packing`."""
    numbers: dict[Version, int] = {}
    for chunk in chunks:
        if may_enter_archive(root) or may_enter_archive(b"\0".join(chunk.names)):
            places = archives.locate(_locations(root, chunk.names))
            inside = [number for number, place in enumerate(places) if place]
            if found := list(filter(None, places)):
                which = [numbers.setdefault(one.archive.version, len(numbers)) for one in found]
                members = outside_any_archive(len(places))
                members[inside] = widened(np.array(archives.members(found), ROW), which)
                chunk = chunk._replace(members=members)
        yield chunk
    packing.archives.extend(numbers)


def _locations(root: bytes, names: Sequence[bytes]) -> list[bytes]:
    return [location_of(name) if is_absolute(name) else join(root, name) for name in names]
