"""The manifest: a dataset's names, labels and homes in one immutable, mapped file.

It starts with the N names, each ended by a NUL. These arrays follow, each at a multiple of 8:

    starts    N + 1 signed 64-bit offsets of the names, from the start of the file
    labels    N signed 64-bit labels. For DALI's reader of shards, the shards' numbers
    homes     N 64-bit hashes of the names. A name that comes again is scrambled each further time
    versions  N 64-bit versions, or none
    by_home   N 32-bit indices, in the order of the homes
    members   A `MEMBER` of 38 bytes for each, if samples lie in archives. Kind 252 is a name that
              the archive lacks, and 253 a folder
    firsts    For shards, whose names are the samples' keys: N + 1 signed 64-bit numbers, the rows
              at which each sample's members start

Then comes JSON with `classes`, `fingerprint`, `plain`, `secret` and `arrays`: each one's NumPy
type, count and offset. With members it also has `archives` (location, size and version) and
`extensions`, as Latin-1. The `_TRAILER` is last.

The fingerprint is the 128-bit hash of the names and then the labels, as they are stored.
"""

import contextlib
import json
import mmap
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ssdcache._base import libc
from ssdcache._base.location import holds_secret
from ssdcache._order.homes import name_hashes, settle
from ssdcache._order.permutation import Hashes, Indices
from ssdcache._samples.labels import numbered
from ssdcache._source.archives.members import ROW, Rows
from ssdcache._source.base import Stat
from ssdcache._store import layout
from ssdcache._store.descriptors import Held
from ssdcache._store.store import Store

MOST_SAMPLES = 200_000_000
_TRAILER = struct.Struct("<QQ")  # the length of the JSON before it; a checksum of all before that


#: A row of an archive's table, and its places among the manifest's archives and extensions.
MEMBER = np.dtype([*ROW.descr, ("archive", "<i4"), ("extension", "<u4")])
NO_ARCHIVE = -1


class Version(NamedTuple):
    """One version of an archive."""

    location: bytes
    stat: Stat


class Packing(NamedTuple):
    """What the members' rows refer to. It is whole once the last chunk has been given."""

    archives: list[Version]
    extensions: list[bytes]


def outside_any_archive(count: int) -> Rows:
    rows = np.zeros(count, MEMBER)
    rows["archive"] = NO_ARCHIVE
    return rows


class Chunk(NamedTuple):
    """Some consecutive samples."""

    names: Sequence[bytes]
    labels: Sequence[int] | Sequence[str] | Indices  #: texts are numbered in sorted order
    versions: Hashes | None = None
    members: Rows | None = None
    counts: Indices | None = None  #: of each sample's members, if it may have several


class Manifest:
    def __init__(self, descriptor: int, path: str | None = None) -> None:
        """Take over a descriptor. Raise ValueError unless it is a whole manifest."""
        self._file, self._path = Held(descriptor), path
        self._map = memory = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        length, self.checksum = _TRAILER.unpack(memory[-_TRAILER.size :].rjust(_TRAILER.size))
        if _checksum(descriptor, len(memory) - 8) != self.checksum:
            raise ValueError("the manifest is damaged")
        facts = json.loads(memory[-_TRAILER.size - length : -_TRAILER.size])
        self.classes: list[str] = facts["classes"]
        self.fingerprint: str = facts["fingerprint"]
        self.is_plain: bool = facts["plain"]  #: every name lies under the root
        self.is_secret: bool = facts["secret"]  #: a name may hold a credential
        arrays = {
            name: np.frombuffer(memory, kind, count, start)
            for name, (kind, count, start) in facts["arrays"].items()
        }
        self._starts: Indices = arrays["starts"]
        self.labels: Indices = arrays["labels"]
        self.homes: Hashes = arrays["homes"]
        self.by_home: NDArray[np.uint32] = arrays["by_home"]
        self.versions: Hashes = arrays["versions"]  #: empty unless the listing gave them
        #: Empty unless some sample lies in an archive.
        self.members: Rows = arrays.get("members", np.empty(0, np.uint8)).view(MEMBER)
        #: For shards, the row at which each sample's members start, and lastly their count.
        self.firsts: Indices | None = arrays.get("firsts")
        self.archives = tuple(
            Version(location.encode("latin-1"), Stat(*stat))
            for location, *stat in facts.get("archives", ())
        )
        self.extensions = [text.encode("latin-1") for text in facts.get("extensions", ())]

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> bytes:
        return self._map[self._starts.item(index) : self._starts.item(index + 1) - 1]

    def names(self, indices: Indices | Sequence[int]) -> list[bytes]:
        if not isinstance(indices, np.ndarray):  # a few, for which NumPy is the slower way
            return list(map(self.name, indices))
        memory, ends = self._map, (self._starts[indices + 1] - 1).tolist()
        return [memory[start:end] for start, end in zip(self._starts[indices].tolist(), ends)]

    def member_counts(self, indices: Indices) -> Indices:
        if self.firsts is None:
            return np.ones(len(indices), np.int64)
        counts: Indices = self.firsts[indices + 1] - self.firsts[indices]
        return counts

    def member_rows(self, indices: Indices) -> Indices:
        """Return the rows of some samples' members, one sample after another."""
        if self.firsts is None:
            return indices
        counts = self.member_counts(indices)
        shifts = np.repeat(self.firsts[indices + 1] - np.cumsum(counts), counts)
        rows: Indices = shifts + np.arange(len(shifts))
        return rows

    def contents(self) -> mmap.mmap:
        return self._map

    def __reduce__(self) -> tuple[Any, ...]:
        # The second path still works when the cache was wiped, or never had room.
        paths = (self._path, f"/proc/{os.getpid()}/fd/{self._file.descriptor}")
        return _reopen, (paths, self.checksum)


class ManifestGoneError(FileNotFoundError):
    """A pickle has outlived both its process and the cache's copy of its manifest."""


def _checksum(descriptor: int, length: int) -> int:
    digest = xxhash.xxh3_64()
    for start in range(0, length, 1 << 20):
        digest.update(os.pread(descriptor, min(1 << 20, length - start), start))
    return digest.intdigest()


def _open(path: str, known_as: str | None) -> Manifest | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            return Manifest(os.open(path, os.O_RDONLY), known_as)
    return None


_reopened: "weakref.WeakValueDictionary[int, Manifest]" = weakref.WeakValueDictionary()


def _reopen(paths: Sequence[str | None], checksum: int) -> Manifest:
    if checksum in _reopened:
        return _reopened[checksum]
    for path in filter(None, paths):
        manifest = _open(path, paths[0])
        if manifest is not None and manifest.checksum == checksum:
            return _reopened.setdefault(checksum, manifest)
    raise ManifestGoneError(
        "This pickle's list of files is no longer in this node's cache, and the process that "
        "made it has ended. Make the Dataset again."
    )


def load(store: Store, number: int) -> Manifest | None:
    name = layout.manifest(number)
    manifest = _open(store.folder.at(name), os.path.join(store.folder.path, name))
    if manifest is not None:
        store.runs.pin(number)
    return manifest


def save(store: Store, number: int, manifest: Manifest) -> Manifest:
    """Copy a manifest from memory into the cache if it can go there; return the one to use."""
    if manifest.is_secret:
        return manifest
    try:
        with store.draft(len(manifest.contents())) as path:
            if path:
                with open(path, "r+b") as file:
                    file.write(manifest.contents())
                os.rename(path, store.folder.at(layout.manifest(number)))
                return load(store, number) or manifest
    except OSError as error:
        store.folder.unwritable(error)
    return manifest


def build(
    chunks: Iterable[Chunk],
    classes: Sequence[str] = (),
    packing: Packing | None = None,
    is_listed: bool = False,
) -> Manifest:
    """Write a manifest to anonymous memory. Names that were listed lie under the root."""
    starts, numbers, homes, listed = (_Column(kind) for kind in ("<i8", "<i8", "<u8", "<u8"))
    starts.add([0])
    texts: dict[Any, int] = {}
    fingerprint = xxhash.xxh3_128()
    plain, secret = True, False
    packed = _PackedColumns()
    with open(libc.anonymous_file("ssdcache-manifest"), "w+b") as file:
        for names, labels, versions, members, counts in chunks:
            if not names:
                continue
            joined = b"\0".join(names) + b"\0"
            ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0) + 1 + file.tell()
            if len(ends) != len(names):
                raise ValueError("A file name holds a NUL character.")
            if len(numbers) + len(names) > MOST_SAMPLES:
                raise ValueError(f"A dataset holds at most {MOST_SAMPLES:,} samples.")
            if isinstance(labels[0], str):
                labels = [texts.setdefault(text, len(texts)) for text in labels]
            packed.add(len(names), members, counts)
            starts.add(ends)
            numbers.add(labels)
            homes.add(name_hashes(names))
            if versions is not None:
                listed.add(versions)
            plain &= is_listed or not (
                b"://" in joined or b"../" in joined or b"\0/" in b"\0" + joined
            )
            secret |= holds_secret(joined)
            fingerprint.update(joined)
            file.write(joined)
        places: dict[str, tuple[str, int, int]] = {}

        def write(name: str, array: NDArray[Any]) -> None:
            file.write(bytes(-file.tell() % 8))
            places[name] = (array.dtype.str, len(array), file.tell())
            file.write(array.data)

        # The order is fixed, since a pickle knows its manifest by the checksum.
        write("starts", starts.take())
        array = numbers.take()
        if texts:
            classes, renumbered = numbered(list(texts))
            array[:] = np.array(renumbered)[array]
        fingerprint.update(array.data)
        write("labels", array)
        by_home = settle(array := homes.take())
        write("homes", array)
        write("versions", listed.take())
        write("by_home", by_home)
        for name, array in packed.arrays():
            write(name, array)
        facts: dict[str, Any] = {"classes": list(classes), "fingerprint": fingerprint.hexdigest()}
        if packing and packing.archives:
            archives, extensions = packing
            secret |= any(holds_secret(location) for location, _ in archives)
            facts["archives"] = [[one.decode("latin-1"), *stat] for one, stat in archives]
            facts["extensions"] = [extension.decode("latin-1") for extension in extensions]
        text = json.dumps({**facts, "plain": plain, "secret": secret, "arrays": places}).encode()
        file.write(text + struct.pack("<Q", len(text)))
        file.flush()
        file.write(struct.pack("<Q", _checksum(file.fileno(), file.tell())))
        file.flush()
        return Manifest(os.dup(file.fileno()))


class _Column:
    """It grows where it is, and gives all its memory back. In the heap it would do neither."""

    def __init__(self, kind: DTypeLike) -> None:
        self._kind, self._memory = np.dtype(kind), mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def __len__(self) -> int:
        return self._memory.tell() // self._kind.itemsize

    def add(self, values: ArrayLike) -> None:
        data = np.ascontiguousarray(values, self._kind).data
        if (end := self._memory.tell() + data.nbytes) > len(self._memory):
            self._memory.resize(end + end // 8)
        self._memory.write(data)

    def take(self) -> NDArray[Any]:
        """The column is of no use afterwards."""
        array = np.frombuffer(self._memory, self._kind, len(self))
        del self._memory
        return array


class _PackedColumns:
    """They stay empty for as long as no sample lies in an archive."""

    def __init__(self) -> None:
        self._members, self._counts, self._outside = _Column(np.uint8), _Column("<i8"), 0
        self._counts.add([0])

    def add(self, samples: int, members: Rows | None, counts: Indices | None) -> None:
        self._outside += samples if members is None else 0
        if members is not None or self._members:
            if self._outside:
                self._members.add(outside_any_archive(self._outside).view(np.uint8))
            if members is not None:
                self._members.add(members.view(np.uint8))
            self._outside = 0
        if counts is not None:
            self._counts.add(counts)

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        if self._members:
            yield "members", self._members.take()
        if len(self._counts) > 1:
            yield "firsts", self._counts.take().cumsum()
