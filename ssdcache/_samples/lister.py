"""Turning a folder, a list file or a list of names into a manifest, once per node."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._base.location import (
    as_folder,
    encoded,
    is_absolute,
    is_url,
    join,
    parent,
    public_name,
    show,
    show_folder,
)
from ssdcache._fetch.ref import Ref, whole_files
from ssdcache._fetch.request import Goal, Kind
from ssdcache._order.homes import in_share, name_hashes
from ssdcache._order.permutation import Indices
from ssdcache._read.files import file_of
from ssdcache._read.reader import Reader
from ssdcache._samples import listfile, manifest, packed
from ssdcache._samples.archive_tree import MISSING
from ssdcache._samples.archives import ArchivePath
from ssdcache._samples.manifest import MOST_SAMPLES, Chunk, Manifest, Packing
from ssdcache._samples.odd_keys import OddKeys, without_idle_steps
from ssdcache._samples.resolver import Resolver
from ssdcache._samples.samples import Samples
from ssdcache._samples.shards import Shards, indexes_of, shard_chunks, shard_locations
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules, Subpath, matcher
from ssdcache._samples.walk import launch_time, refuse_cache_inside, walk
from ssdcache._source.archives.members import clean
from ssdcache._source.base import Listing
from ssdcache._source.source import Backends
from ssdcache._store import catalog, layout
from ssdcache._store.store import Store

_HASHED_AT_ONCE = 1 << 20
_FOUND_AT_ONCE = 256
#: Part of each manifest's key. Raise it when the same list or tree would give other samples.
REVISION = 3

Share = tuple[int, int]  #: the index of a range of homes, and the number of such ranges


@dataclass(frozen=True)
class Recipe:
    """What a dataset is made from. With neither a list file nor names, the root is listed."""

    root: bytes
    rules: Rules
    list_file: bytes | None = None
    form: Format = Format()  # noqa: RUF009
    loose: bool = False  #: the root is merely the working directory, and the files are anywhere
    shards: Shards | None = None  #: in place of all the above


class Lister:
    def __init__(
        self,
        recipe: Recipe,
        reader: Reader,
        resolver: Resolver,
        store: Store,
        backends: Backends,
        on_listed: Callable[[str], None],
        check: Callable[[], None],
    ) -> None:
        """`check` makes up for a listing that another rank made before this run began."""
        self._check, self._launched = check, 0
        self._recipe, self._reader, self._resolver = recipe, reader, resolver
        self._store, self._backends, self._on_listed = store, backends, on_listed
        self._listed = resolver.follow_run()
        self._place: ArchivePath | None = None  # of the root, if it is in an archive
        self._keys = OddKeys(backends)
        self.root = as_folder(recipe.root)
        if not (recipe.shards or self._enter_archive()):
            (self.root,) = resolver.resolve([self.root])
            self._enter_archive()  # to which a link may have led

    def _enter_archive(self) -> bool:
        (self._place,) = self._resolver.archives.locate([self.root])
        if self._place:
            archive, path = self._place
            top = archive.version.location + b"/"
            self.root = as_folder(join(top, clean(path) if b".." not in path else path))
        return bool(self._place)

    def samples(self) -> Samples:
        if self._recipe.list_file is not None:
            return self._from_list_file(self._recipe.list_file)
        if self._recipe.shards:
            samples = self._from_shards(self._recipe.shards)
        elif self._place:
            samples, self._place = self._from_archive(self._place), None
        else:
            return self._from_tree(dict(self._walk()))
        libc.trim_memory()  # of the tables, before workers are forked with it
        return samples

    def find(self, share: Share) -> Iterator[list[Ref]]:
        """Yield the Refs in one node's share as they are found, before the listing is whole."""
        recipe, tree = self._recipe, {}
        if recipe.list_file is not None or recipe.shards or self._place:
            try:
                samples = self.samples()
            except NotADirectoryError:
                if not self._place or recipe.list_file:
                    raise
                yield self._resolver.refs([recipe.root] if share[0] == 0 else [])  # one member
                return
            for some in _pieces(in_share(samples.manifest.homes, *share)):
                yield samples.refs(some, self._resolver)
            return
        try:
            for folder, data in self._walk():
                tree[folder] = data
                names, versions = recipe.rules.select(folder, Listing.decode(data))
                for some in map(np.ndarray.tolist, _pieces(in_share(name_hashes(names), *share))):
                    locations = [join(self.root, names[i]) for i in some]
                    yield whole_files(locations, [versions[i] for i in some] if versions else None)
        except OSError as error:
            is_a_file = isinstance(error, NotADirectoryError) or recipe.root.startswith(b"http")
            if tree or not is_a_file:
                raise
            yield self._resolver.refs([recipe.root] if share[0] == 0 else [])
        else:
            self._from_tree(tree)  # so that `status` knows the dataset

    def _walk(self) -> Iterator[tuple[Subpath, bytes]]:
        refuse_cache_inside(self.root, self._store.settings.directory)
        self._store.runs.protect(public_name(self.root))
        if not self._resolver.is_refreshed:
            self._launched = launch_time(self.root, self._listed)
        return walk(self._reader, self.root, self._recipe.rules, self._launched)

    def _from_tree(self, tree: dict[Subpath, bytes]) -> Samples:
        rules, digest = self._recipe.rules, xxhash.xxh3_128()
        for folder in sorted(tree):
            digest.update(b"%r %d %s" % (folder, len(tree[folder]), tree[folder]))
        chunks = (
            Chunk(names, np.full(len(names), label), np.array(versions, np.uint64))
            for names, versions, label in rules.samples(tree)
        )
        classes = list(map(os.fsdecode, rules.classes(tree)))
        return self._shared(
            digest.digest(), lambda: manifest.build(chunks, classes, is_listed=True)
        )

    def _from_archive(self, place: ArchivePath) -> Samples:
        archive, top = place

        def build() -> Manifest:
            archive.move_to_the_page_cache(self._store.packs)
            libc.trim_memory()  # of the scan, which this thread could not use again
            try:
                chunks, classes = packed.folder_chunks(archive, top, self._recipe.rules)
            except OSError as error:
                raise type(error)(error.errno, error.strerror, show_folder(self.root)) from None
            texts = list(map(os.fsdecode, classes))
            return manifest.build(chunks, texts, Packing([archive.version], []))

        return self._shared(b"%d" % archive.checksum, build)

    def _from_shards(self, shards: Shards) -> Samples:
        locations = self._resolver.resolve(shard_locations(self._reader, shards.paths))
        indexes = indexes_of(self._reader, locations, shards.index_paths)
        whole = bool(shards.grouping and shards.grouping.needs_every_member)
        archives = deque(self._resolver.archives.shards(locations, indexes, whole))
        self.root = parent(_common_start(locations)) or b"/"
        packing = Packing([archive.version for archive in archives], [])
        contents = repr([shards.grouping, *((a.version, a.checksum) for a in archives)]).encode()
        chunks = shard_chunks(archives, shards, packing)
        return self._shared(contents, lambda: manifest.build(chunks, (), packing))

    def _build_list(self, chunks: Iterable[Chunk]) -> Manifest:
        packing = Packing([], [])
        found = packed.with_members(chunks, self.root, self._resolver.archives, packing)
        return manifest.build(found, (), packing)

    def from_names(self, names: Sequence[bytes], labels: Sequence[int] | Sequence[str]) -> Samples:
        digest = xxhash.xxh3_128(b"\0".join(names) + repr(labels).encode()).digest()
        return self._shared(digest, lambda: self._build_list([self._chunk(names, labels)]), True)

    def _from_list_file(self, location: bytes) -> Samples:
        recipe = self._recipe
        with self._open(location) as file:
            digest, lines = xxhash.xxh3_128(), 0
            while block := file.read(_HASHED_AT_ONCE):
                digest.update(block)
                lines += (ends := block.count(b"\n"))
                if not ends and len(block) == _HASHED_AT_ONCE and b"\r" not in block:
                    break  # parsing will refuse this line, so the rest need not be read
                if lines > MOST_SAMPLES:
                    raise ValueError(
                        f"{show(location)} is past the limit of {MOST_SAMPLES:,} lines."
                    )
            file.seek(0)
            rows = listfile.ListFile(file, show(location), recipe.form).rows(self._exists)
            chunks = (self._chunk(listfile.encode(names), labels) for names, labels in rows)
            return self._shared(digest.digest(), lambda: self._build_list(chunks))

    def _open(self, location: bytes) -> BinaryIO:
        """Open a list file. One that is not part of an immutable source is always checked."""
        (ref,) = self._resolver.refs([location])
        request = self._reader.request(ref, Goal.OPEN)
        request.screened = True
        if not ref.member and (self._listed or not self._is_in_a_listed_folder(ref.location)):
            request.since = time.time_ns()
        self._reader.fetch([request])
        self._store.runs.pin(request.entry.pack)
        return file_of(request, lambda: self._reader)

    def _is_in_a_listed_folder(self, location: bytes) -> bool:
        listing = self._reader.about(Kind.LISTING, parent(location))
        return location.startswith(self.root) or self._store.index.get(listing.key).is_stored

    def _exists(self, name: str) -> bool:
        location = encoded(name)
        location = location if is_absolute(location) else join(self.root, location)
        with contextlib.suppress(OSError):
            if place := self._resolver.archives.locate([location])[0]:
                return place.archive.tree.find([place.path]) != [MISSING]
            self._reader.fetch([self._reader.about(Kind.SIZE, location)])
            return True
        return False

    def _chunk(self, names: Sequence[bytes], labels: Sequence[int] | Sequence[str]) -> Chunk:
        """Make names relative to the root where they are under it, and apply the filters."""
        joined = b"\0" + b"\0".join(names)
        if any(mark in joined for mark in (b"\0/", b"./", b"//")):
            names = list(map(self._relative, names))
        rules = self._recipe.rules
        if rules.file_filters is None:
            return Chunk(names, labels)
        matches = matcher(rules.file_filters, rules.case_sensitive)
        kept = [i for i, name in enumerate(names) if matches(name.rpartition(b"/")[2])]
        return Chunk([names[i] for i in kept], [labels[i] for i in kept])  # type: ignore[arg-type]

    def _relative(self, name: bytes) -> bytes:
        is_in_root, name = False, name.removeprefix(b"file://")
        for root in () if self._recipe.loose else (self.root, as_folder(self._recipe.root)):
            if name.startswith(root) and not root.startswith(b"http"):
                is_in_root, name = True, name[len(root) :]
                break
        if b"://" in name:
            return name
        if is_url(self.root) and not self._place and (key := self._keys.meant(self.root, name)):
            # Alone, a name that starts with a slash would be taken for a path on this node.
            return self.root + key if key.startswith(b"/") else key
        name = name.lstrip(b"/") if is_in_root else name
        if not (name.startswith(b".") or b"/./" in name or b"//" in name):
            return name
        return b"/" * name.startswith(b"/") + without_idle_steps(name)

    def _shared(
        self, contents: bytes, build: Callable[[], Manifest], is_given: bool = False
    ) -> Samples:
        """Return the node's manifest for these contents. One rank builds it while the rest wait."""
        store = self._store
        recipe = xxhash.xxh3_128_hexdigest(repr((self.root, self._recipe)).encode())
        key = f"{REVISION} {sys.getfilesystemencoding()} {recipe} ".encode() + contents
        number = xxhash.xxh3_64_intdigest(key) >> 4 | layout.ID_MARK
        if (found := self._load(number)) is None:
            with store.locks.exclusive("manifest", store.settings):
                if (found := self._load(number)) is None:
                    found = self._not_empty(build())
                    self._protect_for(found)
                    found = manifest.save(store, number, found)
        self._protect_for(found)
        if found.archives:
            self._resolver.archives.release()
        root = os.fsdecode(public_name(self.root))
        endpoint = self._backends.backend(self.root).endpoint.decode()
        record = {"root": root, "endpoint": endpoint, "manifest": number, "files": len(found)}
        # A new listing of a folder or list file supersedes the old one. Given names supersede none.
        catalog.remember(store, f"{recipe} {number:x}" if is_given else recipe, record)
        store.index.read_ahead()
        if len(found.versions):
            self._resolver.trust_listing(self._listed)
            if self._launched:
                self._check()
        self._on_listed(show_folder(self.root))
        return Samples(self.root, found, self._listed, self._recipe.loose)

    def _load(self, number: int) -> Manifest | None:
        """A list stays the same when an archive that it leads into does not."""
        found = manifest.load(self._store, number)
        return None if found is None or self._resolver.archives.changed(found.archives) else found

    def _protect_for(self, found: Manifest) -> None:
        if self._recipe.shards:
            names = [public_name(location + b"/") for location, _ in found.archives]
            if len(common := _common_start(names)) > 1:
                self._store.runs.protect(common)
        elif found.is_plain and self.root != b"/" and not self._recipe.loose:
            self._store.runs.protect(public_name(self.root))

    def _not_empty(self, found: Manifest) -> Manifest:
        if not len(found) and self._recipe.shards:
            raise NoFilesError(f"No sample was found in {show(self._recipe.shards.paths[0])}.")
        if not len(found):
            filters = self._recipe.rules.file_filters
            matching = f" that match {', '.join(filters)}" if filters else ""
            where = "in" if self._recipe.rules.root_files else "in the subfolders of"
            source = show_folder(self._recipe.list_file or self.root)
            raise NoFilesError(f"No files found {where} {source}{matching}.")
        return found


def _common_start(names: Sequence[bytes]) -> bytes:
    return os.path.commonprefix(names) or b""  # noqa: RUF071


def _pieces(chosen: NDArray[np.bool_]) -> Iterator[Indices]:
    indices = np.flatnonzero(chosen)
    for start in range(0, len(indices), _FOUND_AT_ONCE):
        yield indices[start : start + _FOUND_AT_ONCE]


class NoFilesError(FileNotFoundError, ValueError):
    """The source is there, but holds no sample."""
