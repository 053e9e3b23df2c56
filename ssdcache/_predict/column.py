"""Finding where a dataset keeps the name of each sample's file, so that no sample has to run."""

import contextlib
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_TABLES = (list, tuple, dict, np.ndarray)  # exactly: indexing these runs none of the user's code
_DEEPEST, _MOST_OBJECTS, _WIDEST_ROW = 4, 10_000, 32
_NOT_ITS_OWN = (type, types.ModuleType, types.FunctionType)
_WHOLE_ROW = object()


class Column(NamedTuple):
    """The names in a table. Each begins with `head`, for which its path has `folder`."""

    table: Any
    field: Any
    head: str
    folder: str

    def path(self, index: Any) -> str | None:
        name = _name(self.table, index, self.field)
        if name is None or not name.startswith(self.head):
            return None
        return self.folder + name[len(self.head) :]


def find(dataset: Any, paths: Mapping[Any, str]) -> Column | None:
    """Return a column that leads from each of some indices to its path."""
    if len(set(paths.values())) < 2:
        return None
    first, path = next(iter(paths.items()))
    for table in _tables(dataset):
        for field in _fields(table, first):
            name = rest = _name(table, first, field) or ""
            while rest and not path.endswith(rest):  # it spells the folder in another way
                rest = rest.partition("/")[2]
            column = Column(table, field, name.removesuffix(rest), path.removesuffix(rest))
            if rest and all(column.path(index) == one for index, one in paths.items()):
                return column
    return None


def _tables(dataset: Any) -> Iterator[Any]:
    """Yield the tables among a dataset's attributes, and theirs, the nearest first."""
    level, seen = [dataset], {id(dataset)}
    for _ in range(_DEEPEST):
        owners, level = level, []
        for owner in owners:
            with contextlib.suppress(AttributeError):
                for value in list(object.__getattribute__(owner, "__dict__").values()):
                    if id(value) not in seen and len(seen) < _MOST_OBJECTS:
                        seen.add(id(value))
                        level += [] if issubclass(type(value), _NOT_ITS_OWN) else [value]
        yield from (value for value in level if type(value) in _TABLES)


def _fields(table: Any, index: Any) -> list[Any]:
    with contextlib.suppress(LookupError, TypeError):
        if type(row := table[index]) in (list, tuple, dict):
            return list(row if type(row) is dict else range(len(row)))[:_WIDEST_ROW]
        return [_WHOLE_ROW]
    return []


def _name(table: Any, index: Any, field: Any) -> str | None:
    with contextlib.suppress(LookupError, TypeError):
        return os.fsdecode(table[index] if field is _WHOLE_ROW else table[index][field])
    return None
