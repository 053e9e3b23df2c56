"""Comparing and pickling whatever a sampler gives, without consuming it or running its code."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SCALARS = (int, str, bytes, float, slice)
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


def flat(batch: Any, batched: bool) -> list[Any]:
    """Return the indices of one step. This uses up a batch that is an iterator."""
    return list(batch) if batched or isinstance(batch, list) else [batch]


def can_look_into(batch: Any, batched: bool) -> bool:
    """Tell whether `flat` would leave a batch as it is."""
    return type(batch) in (list, tuple, range, torch.Tensor, np.ndarray) or not (
        batched or isinstance(batch, list)
    )


def values(indices: Sequence[Any]) -> list[Any]:
    """Return a list that equals that of a copy of the indices."""
    return [index if type(index) is int else _value(index) for index in indices]


def _value(index: Any) -> Any:
    if isinstance(index, _ARRAYS):
        return index.tolist()
    if isinstance(index, _SCALARS):
        return index
    if isinstance(index, list | tuple):
        return values(index)
    if isinstance(index, dict):
        return values(list(index.values()))
    return None  # its own class alone could tell, so any two of these count as equal


def pickled(indices: Any) -> bytes:
    """Pickle each tensor as its own elements, where torch would add the whole that it is cut from.

    It stays a tensor, since a dataset may call `index.item()`.
    """
    _Pickler(buffer := io.BytesIO()).dump(indices)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _tensor, (value.tolist(), value.dtype)
        return NotImplemented


def _tensor(elements: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(elements, dtype=dtype, device="cpu")
