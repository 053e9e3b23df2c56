"""The samples of WebDataset shards."""

import fnmatch
import itertools
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from braceexpand import braceexpand
from numpy.typing import NDArray

from ssdcache._base.location import AnyPath, as_folder, is_url, location_of, parent, show
from ssdcache._fetch.request import Kind
from ssdcache._order.permutation import Indices
from ssdcache._read.reader import Reader
from ssdcache._samples.archives import Archive
from ssdcache._samples.manifest import Chunk, Packing
from ssdcache._samples.packed import readable
from ssdcache._samples.walk import relisted
from ssdcache._source.archives.members import Members
from ssdcache._source.archives.paths import (
    index_beside,
    index_candidates,
    index_in,
    is_archive_name,
)
from ssdcache._source.archives.shards import group
from ssdcache._source.archives.table import Indexes
from ssdcache._source.base import Listing, plain_name

MOST_SHARDS = 1_000_000
_RANGE = re.compile(r"\{(\d{1,30})\.\.(\d{1,30})")
_MAGIC = re.compile(rb"[*?[]")
_SHORT = 8  # bytes; extensions up to this long are told apart as integers

Mask = NDArray[np.bool_]


class MemberFilter(Protocol):
    """Picks among one shard's members and samples. Its `repr` is part of the manifest's key."""

    def __call__(
        self, extensions: Sequence[bytes], kinds: Indices, firsts: Indices
    ) -> tuple[Mask, Mask]:
        """Return which members and which samples to keep.

        Member m has `extensions[kinds[m]]`, and sample s has members `firsts[s]` to `firsts[s+1]`.
        """


class Grouped(NamedTuple):
    """One shard's samples. `MemberFilter` says what its last three fields mean."""

    keys: list[bytes]
    rows: Indices  #: of the members, in the archive's table
    extensions: list[bytes]
    kinds: Indices
    firsts: Indices


class Grouping(Protocol):
    """A rule that makes samples, in place of WebDataset's. Its `repr` is in the manifest's key."""

    @property
    def needs_every_member(self) -> bool: ...

    def __call__(self, shard: int, table: Members) -> Grouped: ...


@dataclass(frozen=True)
class Shards:
    """Each path is a shard, a folder of shards or a glob."""

    paths: tuple[bytes, ...]
    index_paths: tuple[bytes, ...] | None = None  #: one for each shard, or one folder
    choice: MemberFilter | None = None
    grouping: Grouping | None = field(default=None, repr=False)


def expanded(paths: AnyPath | Iterable[AnyPath]) -> tuple[bytes, ...]:
    """Return the locations of some paths, with their braces expanded."""
    found: list[bytes] = []
    for path in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
        text = os.fsdecode(path)
        count = math.prod(abs(int(b) - int(a)) + 1 for a, b in _RANGE.findall(text))
        for one in braceexpand(text, escape=False) if count <= MOST_SHARDS else ():
            if len(found) > MOST_SHARDS:
                break
            found.append(location_of(one))
        if max(count, len(found)) > MOST_SHARDS:
            raise ValueError(
                f"{show(location_of(path))} is past the limit of {MOST_SHARDS:,} shards."
            )
    return tuple(found)


def shard_locations(reader: Reader, paths: Sequence[bytes]) -> list[bytes]:
    """Put the shards in place of each folder and glob."""
    if not paths:
        raise ValueError("Name at least one shard.")
    found = []
    for path in paths:
        if path.startswith(b"http"):
            some = [path]
        elif _MAGIC.search(path):
            some = _glob(reader, path) or [path] * (not re.search(rb"[*?]", path))
        elif is_archive_name(path):
            some = [path]
        else:
            try:
                names = _listing(reader, as_folder(path)).files
                shown = [name for name in names if plain_name(name)[:1] != b"."]
                some = [as_folder(path) + name for name in shown if is_archive_name(name)]
            except (NotADirectoryError, FileNotFoundError):  # a shard with an unusual name
                some = [path]
        if not some:
            raise FileNotFoundError(f"No shard was found at {show(path)}.")
        found += some
    return found


def _listing(reader: Reader, folder: bytes) -> Listing:
    reader.fetch([request := reader.about(Kind.LISTING, folder)])
    assert request.data is not None
    encoded = bytes(request.data)
    if is_url(folder) and Listing.may_lack_keys(encoded):
        encoded = relisted(reader, folder) or encoded
    return Listing.decode(encoded)


def _matches(name: bytes, step: bytes) -> bool:
    return fnmatch.fnmatchcase(name, step) and (name[:1] != b"." or step[:1] == b".")


def _glob(reader: Reader, pattern: bytes) -> list[bytes]:
    if not (magic := _MAGIC.search(pattern)):
        return [pattern]
    folder = parent(pattern[: magic.start()])
    found, steps = [folder], pattern[len(folder) :].split(b"/")
    for depth, step in enumerate(steps, 1):
        above, found, is_last = found, [], depth == len(steps)
        for folder in above:
            listing = _listing(reader, folder)
            names = listing.files if is_last else listing.folders
            shown = [name for name in names if _matches(plain_name(name), step)]
            found += [folder + name + b"/" * (not is_last) for name in shown]
    return found


def indexes_of(
    reader: Reader, shards: Sequence[bytes], index_paths: Sequence[bytes] | None
) -> list[Indexes]:
    """Return where to look for each shard's index. The shards' links must have been resolved."""
    if not index_paths:
        return [Indexes(index_candidates(shard)) for shard in shards]
    if len(index_paths) == 1 and (names := _names_in(reader, index_paths[0])) is not None:
        folder, found = as_folder(index_paths[0]), []
        for shard in shards:
            ours, name = index_in(folder, shard), shard[len(parent(shard)) :]
            others = (index_beside(name), name.partition(b".")[0] + b".idx", name + b".idx")
            there = [folder + one for one in (ours[len(folder) :], *others) if one in names]
            found.append(Indexes(there[:1] or [ours], is_required=True))
        return found
    files = [one for path in index_paths for one in _index_glob(reader, path)]
    if len(files) != len(shards):
        raise ValueError(f"There are {len(shards)} shards but {len(files)} index files.")
    return [Indexes([file], is_required=True) for file in files]


def _index_glob(reader: Reader, path: bytes) -> list[bytes]:
    return [path] if path.startswith(b"http") else _glob(reader, path) or [path]


def _names_in(reader: Reader, path: bytes) -> set[bytes] | None:
    if path.startswith(b"http") or path.endswith((b".idx", b".ssdindex")):
        return None
    try:
        return set(_listing(reader, as_folder(path)).files)
    except (NotADirectoryError, FileNotFoundError):
        return None


def shard_chunks(archives: deque[Archive], shards: Shards, packing: Packing) -> Iterator[Chunk]:
    """Yield each shard's samples, named by their keys, and let go of its table.

    Their extensions are added to `packing`.
    """
    numbers: dict[bytes, int] = {}
    choice, grouping = shards.choice, shards.grouping
    for number in range(len(archives)):
        archive = archives.popleft()
        table = archive.table.members
        grouped = grouping(number, table) if grouping else _grouped(table)
        names, rows, extensions, kinds, firsts = grouped
        counts = np.diff(firsts)
        if choice:
            members, samples = choice(extensions, kinds, firsts)
            members = members & np.repeat(samples, counts)
            counts = np.diff(np.append(0, np.cumsum(members))[firsts])[samples]
            rows, kinds = rows[members], kinds[members]
            names = list(itertools.compress(names, samples.tolist()))
        found = readable(archive, rows, number)
        known = [numbers.setdefault(extension, len(numbers)) for extension in extensions]
        found["extension"] = np.array(known, np.uint32)[kinds]
        # A sample may have no chosen member left to tell its shard by, so its label does.
        yield Chunk(names, np.full(len(names), number if choice else -1), None, found, counts)
    packing.extensions.extend(numbers)


def _grouped(table: Members) -> Grouped:
    rows, firsts, dots = group(table)
    joined, bounds = table.joined, zip(table.starts[rows[firsts]].tolist(), dots[firsts].tolist())
    extensions, kinds = _extensions(table, dots + 1, table.starts[rows + 1] - 1)
    keys = [joined[start:end] for start, end in bounds]
    return Grouped(keys, rows, extensions, kinds, np.append(firsts, len(rows)))


def _extensions(table: Members, starts: Indices, ends: Indices) -> tuple[list[bytes], Indices]:
    """Return the different texts among some pieces of the names, and which each piece is."""
    joined, lengths = table.joined, ends - starts
    if lengths.max(initial=0) > _SHORT:
        numbers: dict[bytes, int] = {}
        pieces = zip(starts.tolist(), ends.tolist())
        kinds = [numbers.setdefault(joined[start:end], len(numbers)) for start, end in pieces]
        return list(numbers), np.array(kinds, np.int64)
    words = np.ndarray(len(joined) + 1, "<u8", joined + bytes(_SHORT), strides=(1,))[starts]
    words &= np.array([256**length - 1 for length in range(_SHORT + 1)], np.uint64)[lengths]
    different, which = np.unique(words, return_inverse=True)
    return [word.to_bytes(_SHORT, "little").rstrip(b"\0") for word in different.tolist()], which
