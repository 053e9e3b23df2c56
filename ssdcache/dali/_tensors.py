"""Making DALI's batches, in ways that it exports for C++ operators but not for Python.

Python can make a batch of unequal samples only from an object for each, and cannot set
`source_info`. Each C++ function is tried out before it is relied on. Its mangled name fixes the
layout of its arguments too.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache import _native
from ssdcache._order.permutation import Indices
from ssdcache.dali import _versions

Texts = NDArray[np.uint8]  #: one for each sample, each ended by a NUL

# A string is a pointer, a length, and two words that a reader of it never looks at.
_STRING, _WORDS_IN_A_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", 4
_NAME_TENSOR = f"_ZN4dali6TensorINS_10CPUBackendEE13SetSourceInfoE{_STRING}"
_NAME_SAMPLE = f"_ZN4dali10TensorListINS_10CPUBackendEE13SetSourceInfoEi{_STRING}"
# A list of shapes is a vector of all their sides, and then two ints: how many, and how long.
_RESIZE = "_ZN4dali10TensorListINS_10CPUBackendEE6ResizeERKNS_15TensorListShapeILin1EEE"
_CPP_POINTER_AT = object.__basicsize__  # pybind11 keeps it right after Python's header


def owning(arrays: NDArray[Any] | Sequence[NDArray[Any]]) -> Any:
    """Return a copy of a batch in memory of DALI's, which lasts as long as DALI needs it."""
    from nvidia.dali.tensors import TensorCPU, TensorListCPU

    is_whole = isinstance(arrays, np.ndarray)
    return owned(TensorListCPU(arrays) if is_whole else list(map(TensorCPU, arrays)))


def owned(batch: Any) -> Any:
    """Like `owning`, for one of DALI's batches or a list of its tensors."""
    from nvidia.dali.tensors import TensorListCPU

    return TensorListCPU(batch) if isinstance(batch, list) else batch._make_copy()


def named_tensors(arrays: Iterable[NDArray[Any]], names: Texts) -> list[Any]:
    """Return a view of each array."""
    from nvidia.dali.tensors import TensorCPU

    tensors = list(map(TensorCPU, arrays))
    if setter := _setter():
        _name_tensors(setter, tensors, names)
    return tensors


def named_batch(joined: NDArray[Any], sizes: Indices, names: Texts) -> Any:
    """Return a view of 1-D samples that lie end to end, or None if this DALI cannot make one."""
    functions = _batch_functions()
    return functions and _batch(*functions, joined, sizes, names)


def can_set_source_info() -> bool:
    return _setter() is not None


def _name_tensors(setter: Any, tensors: list[Any], names: Texts) -> None:
    strings = _strings(names)
    deque(map(setter, map(_pointer, tensors), _addresses(strings)), 0)


def _batch(resize: Any, setter: Any, joined: NDArray[Any], sizes: Indices, names: Texts) -> Any:
    from nvidia.dali.tensors import TensorListCPU

    sizes = np.ascontiguousarray(sizes, np.int64)
    assert sizes.sum() == len(joined)  # or C++ would throw
    assert len(sizes) == len(names) - np.count_nonzero(names)
    pointer = _pointer(batch := TensorListCPU(joined[None]))
    start = sizes.ctypes.data
    end = start + sizes.nbytes
    resize(pointer, (ctypes.c_int64 * 4)(start, end, end, len(sizes) | 1 << 32))
    if _native.IS_USED:
        address: Any = ctypes.cast(setter, ctypes.c_void_p).value
        _native.loops.name_samples(address, pointer.value or 0, names)
    else:
        strings = _strings(names)
        deque(map(setter, repeat(pointer), range(len(sizes)), _addresses(strings)), 0)
    return batch


def _strings(names: Texts) -> Indices:
    ends = np.flatnonzero(names == 0)
    strings = np.zeros((len(ends), _WORDS_IN_A_STRING), np.int64)
    strings[1:, 0] = ends[:-1] + 1
    strings[:, 1] = ends - strings[:, 0]
    strings[:, 0] += names.ctypes.data
    return strings


def _addresses(rows: Indices) -> range:
    first = rows.ctypes.data
    return range(first, first + rows.nbytes, rows.strides[0])


def _pointer(wrapper: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(wrapper) + _CPP_POINTER_AT)


def _function(name: str, *parameters: Any) -> Any:
    import nvidia.dali

    try:
        function = ctypes.PyDLL(str(Path(nvidia.dali.__file__).with_name("libdali.so")))[name]
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p, *parameters], None
    return function


@functools.cache
def _setter() -> Any:
    from nvidia.dali.tensors import TensorCPU

    setter = _function(_NAME_TENSOR, ctypes.c_void_p)
    tensor = TensorCPU(array := np.zeros(1, np.uint8))
    # Nothing is written until the pointer is seen to lead to this tensor, which holds the array.
    address = _pointer(tensor).value
    if not (setter and address):
        return None
    if array.ctypes.data not in (ctypes.c_void_p * 32).from_address(address):
        return None
    _name_tensors(setter, [tensor], np.frombuffer(b"trial\0", np.uint8))
    return setter if tensor.source_info() == "trial" else None


@functools.cache
def _batch_functions() -> tuple[Any, Any] | None:

    resize = _function(_RESIZE, ctypes.c_void_p)
    setter = _function(_NAME_SAMPLE, ctypes.c_int, ctypes.c_void_p)
    if not (_versions.installed().has_known_layout and _setter() and resize and setter):
        return None
    joined, names = np.frombuffer(b"abc", np.uint8), np.frombuffer(b"x\0y\0", np.uint8)
    trial = _batch(resize, setter, joined, np.array([1, 2]), names)
    found = [(np.array(one).tobytes(), one.source_info()) for one in trial]
    return (resize, setter) if found == [(b"a", "x"), (b"bc", "y")] else None
