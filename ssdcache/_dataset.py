"""A list of labelled files, read through a cache."""

import functools
import operator
import os
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ssdcache._base.location import AnyPath, as_folder, location_of, parent, show, show_folder
from ssdcache._base.settings import resolve_settings
from ssdcache._cache import Cache
from ssdcache._fetch.item import Item, Kind
from ssdcache._fetch.read import Read, Tally, read_many
from ssdcache._fetch.samples import Samples
from ssdcache._fetch.survey import Recipe, Survey
from ssdcache._fetch.walk import refuse_cache_inside
from ssdcache._order.permutation import Indices
from ssdcache._order.schedule import Schedule
from ssdcache._source.table import Format
from ssdcache._source.trees import Rules, patterns
from ssdcache._store.manifest import MOST_SAMPLES, Manifest
from ssdcache._store.packs import Bytes, Packs


class Dataset:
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
        self._survey(
            root, file_list, files, labels, rules, Format(name_column, label_column), cache
        )

    @classmethod
    def _make(cls, *arguments: Any, ahead: bool = False) -> "Dataset":
        """Make a dataset by the rules of a reader that it replaces. Takes what `_survey` does."""
        data = cls.__new__(cls)
        data._survey(*arguments, ahead=ahead)
        return data

    def _survey(
        self,
        root: AnyPath | None,
        file_list: AnyPath | None,
        files: Iterable[AnyPath] | None,
        labels: Iterable[int] | Iterable[str] | None,
        rules: Rules,
        form: Format,
        cache: Cache | None,
        *,
        ahead: bool = False,
    ) -> None:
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
        self.cache = Cache() if cache is None else cache
        if ahead:  # it is sure to be fetched ahead, so the helper starts while we list
            self.cache._session.link.send((b"", []))
        survey = Survey(self.cache, Recipe(folder, rules, list_file, form, not (root or list_file)))
        self._samples: Samples = survey.samples() if named is None else survey.from_names(*named)

    @property
    def root(self) -> str:
        """The folder that names are relative to, with links resolved."""
        return show_folder(self._samples.root)

    @property
    def classes(self) -> list[str]:
        """The text that each label stands for. Empty if the labels were given as numbers."""
        return list(self._manifest.classes)

    @property
    def fingerprint(self) -> str:
        """A hash of the names and labels, in order. It does not depend on where the root is."""
        return self._manifest.fingerprint

    def __len__(self) -> int:
        return len(self._manifest)

    def __getitem__(self, index: int) -> tuple[Bytes, int]:
        """Return a sample's bytes, as a read-only array, and its label."""
        return self._one(index, Packs.view)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Bytes, int]]:
        """Return several samples, fetching those that are missing in parallel."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[index] for index in indices]
        return self._several(indices, Packs.view)

    def name(self, index: int) -> str:
        """Return a sample's name, relative to the root if it lies under it."""
        return self._samples.name(self._index(index))

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start fetching samples, in this order, and return at once."""
        if len(checked := self._indices(indices)):
            self.cache._session.link.send((self._subject, checked))

    def shard_sizes(self, schedule: Schedule, epoch: int = 0) -> list[dict[str, int]]:
        """Return the `count`, `bytes` and `largest` sample of each shard in an epoch.

        The source is asked for the size of each file that is not cached.
        """
        if schedule._count != len(self):
            raise ValueError(f"The schedule is for {schedule._count} samples, not {len(self)}.")
        sizes = np.concatenate(
            [
                self._sizes(np.arange(start, min(start + 8192, len(self))))
                for start in range(0, len(self), 8192)
            ]
        )
        report = []
        for shard in range(schedule.num_shards):
            steps = [sizes[schedule._real(epoch, step, shard)] for step in range(len(schedule))]
            own = np.concatenate([sizes[:0], *steps])
            totals = {"bytes": int(own.sum()), "largest": int(own.max(initial=0))}
            report.append({"shard": shard, "count": len(own), **totals})
        return report

    def __repr__(self) -> str:
        return f"Dataset({self.root!r}, {len(self)} samples)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_subject"}

    @property
    def _manifest(self) -> Manifest:
        return self._samples.manifest

    @functools.cached_property
    def _subject(self) -> bytes:
        return pickle.dumps(self._samples)

    def _path(self, index: int) -> str:
        return show(self._samples.location(self._manifest.name(index)))

    def _one(self, index: int, read: Read) -> tuple[Bytes, int]:
        index, samples, session = self._index(index), self._samples, self.cache._session
        locations = samples.locations(session, [samples.manifest.name(index)])
        (data,) = read_many(session, locations, samples.versions(session, [index]), read=read)
        return data, samples.manifest.labels.item(index)

    def _several(self, indices: Sequence[int], read: Read) -> list[tuple[Bytes, int]]:
        checked = self._indices(indices)
        return list(zip(self._read(checked, read), self._manifest.labels[checked].tolist()))

    def _read(self, indices: Indices, read: Read, tally: Tally | None = None) -> list[Bytes]:
        samples, session = self._samples, self.cache._session
        locations = samples.locations(session, samples.manifest.names(indices))
        return read_many(session, locations, samples.versions(session, indices), tally, read=read)

    def _sizes(self, indices: Indices) -> Indices:
        session = self.cache._session
        items = []
        for location in self._samples.locations(session, self._manifest.names(indices)):
            items.append(Item.about(Kind.SIZE, location, session.source))
            items[-1].entry = session.store.index.get(session.source.key(location))
        session.fetch([item for item in items if not item.entry.kind])
        return np.array([item.entry.length for item in items], np.int64)

    def _index(self, index: int) -> int:
        index, count = operator.index(index), len(self._samples.manifest.labels)
        if not -count <= index < count:
            raise IndexError(f"There is no sample {index} among {count}.")
        return index % count

    def _indices(self, indices: Iterable[int]) -> Indices:
        array = np.asarray(indices if isinstance(indices, np.ndarray) else list(indices))
        if not array.size:
            return np.empty(0, np.int64)
        if array.dtype.kind not in "iu":
            raise TypeError(f"Sample indices are integers, not {array.dtype}.")
        self._index(array.min())
        self._index(array.max())
        return array.astype(np.int64).ravel() % len(self._manifest)


def _named(
    files: Iterable[AnyPath], labels: Iterable[int] | Iterable[str] | None
) -> tuple[list[bytes], list[int] | list[str]]:
    if isinstance(files, str | bytes | os.PathLike):
        files = [files]
    if operator.length_hint(files) > MOST_SAMPLES:
        raise ValueError(f"A dataset holds at most {MOST_SAMPLES:,} samples.")
    names = list(map(os.fsencode, files))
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
