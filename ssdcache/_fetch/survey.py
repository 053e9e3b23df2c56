"""Turning a folder, a list file or a list of names into a manifest, once per node."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import xxhash

from ssdcache._base.location import as_folder, join, parent, public_name, show, show_folder
from ssdcache._fetch.item import Item, Kind
from ssdcache._fetch.samples import Samples
from ssdcache._fetch.walk import walk
from ssdcache._source import listfile
from ssdcache._source.table import Format
from ssdcache._source.trees import Rules, matcher
from ssdcache._store import catalog, manifest
from ssdcache._store.manifest import MOST_SAMPLES, Chunk, Manifest
from ssdcache._watch.board import SINCE

if TYPE_CHECKING:
    from ssdcache._cache import Cache


@dataclass(frozen=True)
class Recipe:
    """What a dataset is made from. With neither a list file nor names, the root is listed."""

    root: bytes
    rules: Rules
    list_file: bytes | None = None
    form: Format = Format()  # noqa: RUF009
    loose: bool = False  #: the root is merely the working directory, and the files are anywhere


class Survey:
    def __init__(self, cache: "Cache", recipe: Recipe) -> None:
        self._cache, self._session, self._recipe = cache, cache._session, recipe
        self._listed = self._session.board.header[SINCE]
        (self.root,) = self._session.resolve([as_folder(recipe.root)])

    def samples(self) -> Samples:
        if self._recipe.list_file is not None:
            return self._from_list_file(self._recipe.list_file)
        self.protect()
        return self.from_tree(dict(walk(self._session, self.root, self._recipe.rules)))

    def protect(self) -> None:
        self._session.store.runs.protect(public_name(self.root))

    def from_tree(self, tree: dict[tuple[bytes, ...], bytes]) -> Samples:
        rules, digest = self._recipe.rules, xxhash.xxh3_128()
        for folder in sorted(tree):
            digest.update(b"%r %d %s" % (folder, len(tree[folder]), tree[folder]))
        chunks = (
            Chunk(names, np.full(len(names), label), np.array(versions, np.uint64))
            for names, versions, label in rules.samples(tree)
        )
        classes = list(map(os.fsdecode, rules.classes(tree)))
        return self._shared(digest.digest(), lambda: manifest.build(chunks, classes))

    def from_names(self, names: Sequence[bytes], labels: Sequence[int] | Sequence[str]) -> Samples:
        digest = xxhash.xxh3_128(b"\0".join(names) + repr(labels).encode()).digest()
        return self._shared(digest, lambda: manifest.build([self._chunk(names, labels)]), True)

    def _from_list_file(self, location: bytes) -> Samples:
        recipe = self._recipe
        with self._open(location) as file:
            digest, lines = xxhash.xxh3_128(), 0
            while block := file.read(1 << 20):
                digest.update(block)
                lines += (ends := block.count(b"\n"))
                if not ends and len(block) == 1 << 20 and b"\r" not in block:
                    break  # parsing will refuse this line, so the rest need not be read
                if lines > MOST_SAMPLES:
                    raise ValueError(
                        f"{show(location)} is past the limit of {MOST_SAMPLES:,} lines."
                    )
            file.seek(0)
            rows = listfile.ListFile(file, show(location), recipe.form).rows(self._exists)
            chunks = (self._chunk(listfile.encode(names), labels) for names, labels in rows)
            return self._shared(digest.digest(), lambda: manifest.build(chunks))

    def _open(self, location: bytes) -> BinaryIO:
        """Open a list file. One that is not part of an immutable source is always checked."""
        session = self._session
        (location,) = session.resolve([location])
        item = Item(location, session.source.key(location), screened=True)
        trusted = not self._listed and self._is_in_a_listed_folder(location)
        session.fetch([item], since=0 if trusted else time.time_ns())
        return self._cache._reader(item)

    def _is_in_a_listed_folder(self, location: bytes) -> bool:
        listing = Item.about(Kind.LISTING, parent(location), self._session.source)
        listed = self._session.store.index.get(listing.key).kind
        return location.startswith(self.root) or bool(listed)

    def _exists(self, name: str) -> bool:
        location = os.fsencode(name)
        location = location if location.startswith(b"/") else join(self.root, location)
        with contextlib.suppress(OSError):
            self._session.fetch([Item.about(Kind.SIZE, location, self._session.source)])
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
        name = name.removeprefix(b"file://")
        for root in () if self._recipe.loose else (self.root, as_folder(self._recipe.root)):
            if name.startswith(root) and not root.startswith(b"http"):
                name = name[len(root) :]
                break
        if b"://" in name or not (name.startswith(b".") or b"/./" in name or b"//" in name):
            return name
        parts = [part for part in name.split(b"/") if part not in (b"", b".")]
        return b"/" * name.startswith(b"/") + b"/".join(parts)

    def _shared(
        self, contents: bytes, build: Callable[[], Manifest], is_given: bool = False
    ) -> Samples:
        """Return the node's manifest for these contents. One rank builds it while the rest wait."""
        session, store = self._session, self._session.store
        recipe = xxhash.xxh3_128_hexdigest(repr((self.root, self._recipe)).encode())
        number = xxhash.xxh3_64_intdigest(recipe.encode() + contents) >> 4 | 1 << 60
        if (found := manifest.load(store, number)) is None:
            with store.locks.exclusive("manifest", session.settings):
                if (found := manifest.load(store, number)) is None:
                    found = self._not_empty(build())
                    self._protect_for(found)
                    found = manifest.save(store, number, found)
        self._protect_for(found)
        root = os.fsdecode(public_name(self.root))
        endpoint = session.source.backend(self.root).endpoint.decode()
        record = {"root": root, "endpoint": endpoint, "manifest": number, "files": len(found)}
        # A new listing of a folder or list file supersedes the old one. Given names supersede none.
        catalog.remember(store, f"{recipe} {number:x}" if is_given else recipe, record)
        store.index.read_ahead()
        if self._cache._monitor and show_folder(self.root) not in self._cache._monitor.datasets:
            self._cache._monitor.datasets.append(show_folder(self.root))
        return Samples(self.root, found, self._listed, self._recipe.loose)

    def _protect_for(self, found: Manifest) -> None:
        if found.is_plain and self.root != b"/" and not self._recipe.loose:
            self.protect()

    def _not_empty(self, found: Manifest) -> Manifest:
        if not len(found):
            filters = self._recipe.rules.file_filters
            matching = f" that match {', '.join(filters)}" if filters else ""
            where = "in" if self._recipe.rules.root_files else "in the subfolders of"
            source = show_folder(self._recipe.list_file or self.root)
            raise NoFilesError(f"No files found {where} {source}{matching}.")
        return found


class NoFilesError(FileNotFoundError, ValueError):
    """The source is there, but holds no sample."""
