"""A list of labelled files, read through a cache."""

import functools
import operator
import os
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ssdcache._base.location import (
    AnyPath,
    as_folder,
    encoded,
    location_of,
    parent,
    show_folder,
)
from ssdcache._base.settings import resolve_settings
from ssdcache._cache import Cache, runtime_of
from ssdcache._fetch.request import Kind
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule, require_size, unpadded_batch
from ssdcache._prefetch.passes import announce
from ssdcache._run.counters import Tally
from ssdcache._samples.lister import Recipe
from ssdcache._samples.manifest import MOST_SAMPLES, Manifest
from ssdcache._samples.samples import Samples
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules, patterns
from ssdcache._samples.walk import refuse_cache_inside
from ssdcache._store.packs import Bytes, Load, Packs

_SIZED_AT_ONCE = 8192


class Indexed:
    """What schedules, samplers and loaders need of a dataset."""

    cache: Cache
    _samples: Samples

    @property
    def fingerprint(self) -> str:
        """A hash of the names and labels, in order. It does not depend on where the root is."""
        return self._manifest.fingerprint

    def __len__(self) -> int:
        return len(self._manifest)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching samples, in this order, and return at once."""
        if len(checked := checked_indices(indices, len(self._manifest))):
            announce(runtime_of(self.cache).helper.send, self._subject, checked)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_subject"}

    @property
    def __ssdcache__(self) -> Samples:
        return self._samples

    @property
    def _manifest(self) -> Manifest:
        """Schedules and loaders look for this name, also through wrappers that pass names on."""
        return self._samples.manifest

    @functools.cached_property
    def _subject(self) -> bytes:
        return pickle.dumps(self._samples)


class Dataset(Indexed):
    """The files under `root`, or those that `file_list` or `files` name, with their labels.

    On its own, `root` gives every file at any depth, hidden names aside, sorted by folder and then
    name. The label is the index of the top folder, or -1 for a file directly in `root`.

    With a list, names are relative to `root`, or if that is None to the list file's folder or the
    working directory. Text labels are numbered in sorted order, and no label is -1. A table's
    columns are found by their usual names, or by `name_column` and `label_column`.
    """

    def __init__(
        self,
        root: AnyPath | None = None,
        *,
        file_list: AnyPath | None = None,
        files: Iterable[AnyPath] | None = None,
        labels: Iterable[int] | Iterable[str] | None = None,
        file_filters: str | Sequence[str] | None = None,
        cache: Cache | None = None,
        name_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        rules = Rules(patterns(file_filters, "file_filters"))
        form = Format(name_column, label_column)
        self.cache, self._samples = _list(root, file_list, files, labels, rules, form, cache)

    @property
    def root(self) -> str:
        """The folder that names are relative to, with links resolved."""
        return show_folder(self._samples.root)

    @property
    def classes(self) -> list[str]:
        """The text that each label stands for. Empty if the labels were given as numbers."""
        return list(self._manifest.classes)

    def __getitem__(self, index: int) -> tuple[Bytes, int]:
        """Return a sample's bytes, as a read-only array, and its label."""
        return read_sample(self, index, Packs.views)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Bytes, int]]:
        """Return several samples, fetching those that are missing in parallel."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[index] for index in indices]
        return read_samples(self, indices, Packs.views)

    def name(self, index: int) -> str:
        """Return a sample's name, relative to the root if it lies under it."""
        return self._samples.name(_checked_index(index, len(self._manifest)))

    def shard_sizes(self, schedule: Schedule, epoch: int = 0) -> list[dict[str, int]]:
        """Return the `count`, `bytes` and `largest` sample of each shard in an epoch.

        The source is asked for the size of each file that is not cached.
        """
        require_size(schedule, len(self))
        sizes = np.concatenate(
            [
                self._sizes(np.arange(start, min(start + _SIZED_AT_ONCE, len(self))))
                for start in range(0, len(self), _SIZED_AT_ONCE)
            ]
        )
        report = []
        for shard in range(schedule.num_shards):
            steps = (unpadded_batch(schedule, epoch, step, shard) for step in range(len(schedule)))
            own = np.concatenate([sizes[:0], *(sizes[step] for step in steps)])
            totals = {"bytes": int(own.sum()), "largest": int(own.max(initial=0))}
            report.append({"shard": shard, "count": len(own), **totals})
        return report

    def __repr__(self) -> str:
        return f"Dataset({self.root!r}, {len(self)} samples)"

    def _sizes(self, indices: Indices) -> Indices:
        runtime = runtime_of(self.cache)
        reader, refs, requests = runtime.reader, self._samples.refs(indices, runtime.resolver), []
        for ref in refs:
            if ref.is_whole:
                requests.append(reader.about(Kind.SIZE, ref.location))
                requests[-1].entry = reader.entry(ref)
        reader.fetch([request for request in requests if not request.entry.is_stored])
        sizes = (request.entry.length for request in requests)
        return np.array([next(sizes) if ref.is_whole else ref.length for ref in refs], np.int64)


# The package's own ways behind a dataset.


def make_dataset(*arguments: Any, ahead: bool = False) -> Dataset:
    """Make a dataset by the rules of a reader that it replaces. Takes what `_list` does."""
    data = Dataset.__new__(Dataset)
    vars(data).update(zip(("cache", "_samples"), _list(*arguments, ahead=ahead)))
    return data


def samples_of(data: Indexed) -> Samples:
    return data.__ssdcache__


def read_bytes(
    data: Indexed, indices: Indices | Sequence[int], load: Load, tally: Tally | None = None
) -> list[Bytes]:
    """Return the bytes of each Ref of some samples, whose indices are known to be good."""
    runtime = runtime_of(data.cache)
    return runtime.reader.read(samples_of(data).refs(indices, runtime.resolver), load, tally)


def read_sample(data: Dataset, index: int, load: Load) -> tuple[Bytes, int]:
    labels = samples_of(data).manifest.labels
    index = _checked_index(index, len(labels))
    return read_bytes(data, [index], load)[0], labels.item(index)


def read_samples(data: Dataset, indices: Iterable[int], load: Load) -> list[tuple[Bytes, int]]:
    labels = samples_of(data).manifest.labels
    checked = checked_indices(indices, len(labels))
    return list(zip(read_bytes(data, checked, load), labels[checked].tolist()))


def checked_indices(indices: Iterable[int], count: int) -> Indices:
    array = np.asarray(indices if isinstance(indices, np.ndarray) else list(indices))
    if not array.size:
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Sample indices are integers, not {array.dtype}.")
    _checked_index(array.min(), count)
    _checked_index(array.max(), count)
    return array.astype(np.int64).ravel() % count


def _checked_index(index: int, count: int) -> int:
    if not -count <= (index := operator.index(index)) < count:
        raise IndexError(f"There is no sample {index} among {count}.")
    return index % count


def _list(
    root: AnyPath | None,
    file_list: AnyPath | None,
    files: Iterable[AnyPath] | None,
    labels: Iterable[int] | Iterable[str] | None,
    rules: Rules,
    form: Format,
    cache: Cache | None,
    *,
    ahead: bool = False,
) -> tuple[Cache, Samples]:
    """With `ahead`, the data is sure to be prefetched, so the helper starts while we list."""
    if files is not None and file_list is not None:
        raise ValueError("Give files or file_list, not both.")
    if labels is not None and files is None:
        raise ValueError("labels goes with files.")
    if root is None and files is None and file_list is None:
        raise ValueError("Give a root folder, a file_list or files.")
    if file_list is None and (form.name_column or form.label_column):
        raise ValueError("name_column and label_column go with file_list.")
    list_file = None if file_list is None else location_of(file_list)
    folder = location_of(root) if root else parent(list_file) if list_file else os.getcwdb()
    if cache is None and files is None and list_file is None:
        refuse_cache_inside(as_folder(folder), resolve_settings().directory)
    named = None if files is None else _named(files, labels)
    cache = Cache() if cache is None else cache
    runtime = runtime_of(cache)
    if ahead:
        runtime.helper.start()
    lister = runtime.lister(Recipe(folder, rules, list_file, form, not (root or list_file)))
    return cache, lister.samples() if named is None else lister.from_names(*named)


def _named(
    files: Iterable[AnyPath], labels: Iterable[int] | Iterable[str] | None
) -> tuple[list[bytes], list[int] | list[str]]:
    if isinstance(files, str | bytes | os.PathLike):
        files = [files]
    if operator.length_hint(files) > MOST_SAMPLES:
        raise ValueError(f"A dataset holds at most {MOST_SAMPLES:,} samples.")
    names = list(map(encoded, files))
    given: list[Any] = [-1] * len(names) if labels is None else list(labels)
    if len(given) != len(names):
        raise ValueError(f"There are {len(names)} files but {len(given)} labels.")
    if not all(names):
        raise ValueError(f"The name at position {names.index(b'')} of files is empty.")
    if all(isinstance(label, str) for label in given):
        return names, list(map(str, given))
    try:
        numbers = list(map(operator.index, given))
    except TypeError:
        raise ValueError("labels must all be whole numbers, or all be text.") from None
    if not -(2**31) <= min(numbers) <= max(numbers) < 2**31:
        raise ValueError("labels must fit in 32 bits.")
    return names, numbers
