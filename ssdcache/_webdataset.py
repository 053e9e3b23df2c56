"""The samples of WebDataset shards, in any order, read through a cache."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from ssdcache._base import libc
from ssdcache._base.location import AnyPath, show
from ssdcache._cache import Cache, runtime_of
from ssdcache._dataset import Indexed, checked_indices, samples_of
from ssdcache._samples.lister import Recipe
from ssdcache._samples.shards import Grouping, MemberFilter, Shards, expanded
from ssdcache._samples.trees import Rules
from ssdcache._store.packs import Bytes

Paths = AnyPath | Iterable[AnyPath]


class WebDataset(Indexed):
    """The samples of tar or zip shards: neighbouring members whose names agree up to the first dot.

    `paths` is a shard, a pattern with braces, a glob, a folder of shards, or a list of those.
    `index_paths` names an index file for each shard in the same ways, or one folder of them.
    """

    def __init__(
        self, paths: Paths, *, index_paths: Paths | None = None, cache: Cache | None = None
    ) -> None:
        self._list(paths, index_paths, cache)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a sample's `__key__`, and each member's bytes by its extension in lower case."""
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return several samples, fetching the members that are missing in parallel."""
        if type(self).__getitem__ is not WebDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        return f"WebDataset({len(self._manifest.archives)} shards, {len(self)} samples)"

    def _list(
        self,
        paths: Paths,
        index_paths: Paths | None,
        cache: Cache | None,
        choice: MemberFilter | None = None,
        grouping: Grouping | None = None,
        ahead: bool = False,
    ) -> None:
        indexes = None if index_paths is None else expanded(index_paths)
        shards = Shards(expanded(paths), indexes, choice, grouping)
        self.cache = Cache() if cache is None else cache
        runtime = runtime_of(self.cache)
        if ahead:
            runtime.helper.start()
        self._samples = runtime.lister(Recipe(b"/", Rules(), shards=shards)).samples()

    def _read(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        libc.keep_freed_memory()
        runtime, manifest = runtime_of(self.cache), self._manifest
        checked = checked_indices(indices, len(manifest))
        refs = samples_of(self).refs(checked, runtime.resolver)
        fields = [os.fsdecode(extension).lower() for extension in manifest.extensions]
        kinds = manifest.members["extension"][manifest.member_rows(checked)].tolist()
        members, found = zip(refs, kinds, runtime.reader.read(refs)), []
        for key, count in zip(manifest.names(checked), manifest.member_counts(checked).tolist()):
            sample: dict[str, Any] = {"__key__": os.fsdecode(key)}
            for _ in range(count):
                ref, kind, data = next(members)
                if fields[kind] in sample:
                    raise ValueError(
                        f"The sample {sample['__key__']!r} has two members with the extension "
                        f"{fields[kind]!r} in {show(ref.location)}. Rename one."
                    )
                sample[fields[kind]] = _as_bytes(data)
            found.append(sample)
        return found


def _as_bytes(data: Bytes) -> bytes:
    """`Packs.copies` gives an array over a whole bytes object, which needs no copy."""
    base: object = data.base
    return base if type(base) is bytes and len(base) == len(data) else data.tobytes()


def make_webdataset(
    paths: Paths,
    index_paths: Paths | None,
    cache: Cache | None,
    choice: MemberFilter,
    grouping: Grouping | None = None,
) -> WebDataset:
    """Make a dataset for a reader that picks its own members, and is sure to prefetch them."""
    data = WebDataset.__new__(WebDataset)
    data._list(paths, index_paths, cache, choice, grouping, ahead=True)  # noqa: SLF001
    return data
