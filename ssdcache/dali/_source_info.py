"""The `source_info` of a sample: its name as the native reader spells it.

People take labels from it, and DALI's decoder keys its cache by it. Python has no setter, so we
call the one that DALI's library exports for C++ operators.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdcache._base.location import AnyPath
from ssdcache._dataset import Dataset, samples_of
from ssdcache._order.permutation import Indices
from ssdcache._samples import listfile
from ssdcache._samples.table import Format

# void dali::Tensor<dali::CPUBackend>::SetSourceInfo(const std::__cxx11::string&). The name fixes
# the string's layout too: a pointer, a length, and two words that a reader of it never looks at.
_SETTER = (
    "_ZN4dali6TensorINS_10CPUBackendEE13SetSourceInfo"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
_WORDS_IN_A_STRING = 4
_CPP_POINTER_AT = object.__basicsize__  # pybind11 keeps it right after Python's header


class Spelling(NamedTuple):
    """How to get back from a dataset's names, which are tidied, to the names as they were given."""

    prefix: bytes = b""  #: what every name began with
    in_root: bytes = b""  #: what goes before a file that lies directly in the root
    verbatim: Sequence[bytes] = ()  #: every name, if no prefix describes them

    @classmethod
    def of(
        cls, data: Dataset, file_list: AnyPath | None, files: list[AnyPath] | None, form: Format
    ) -> "Spelling":
        if files is not None:
            if _may_be_tidied(b"\n".join(map(os.fsencode, files))):
                return cls._from(data, lambda: map(os.fsencode, files))
        elif file_list:
            with data.cache.open(file_list) as file:
                blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
                is_plain = not any(map(_may_be_tidied, blocks))
            if not is_plain:
                return cls._from(data, lambda: _names_in(data, file_list, form))
        return cls()

    @classmethod
    def _from(cls, data: Dataset, given: Callable[[], Iterable[bytes]]) -> "Spelling":
        def pairs() -> Iterator[tuple[bytes, bytes]]:
            for name, spelt in zip(map(samples_of(data).manifest.name, range(len(data))), given()):
                yield name, spelt if _may_be_tidied(spelt) else name

        name, spelt = next(pairs())
        prefix = spelt.removesuffix(name)
        if all(prefix + name == spelt for name, spelt in pairs()):
            return cls(prefix)
        return cls(verbatim=[spelt for _, spelt in pairs()])

    def joined(self, indices: Indices, names: list[bytes]) -> NDArray[np.uint8]:
        """Return the texts for a batch as one array, each ended by a NUL."""
        if self.verbatim:
            names = [self.verbatim[index] for index in indices.tolist()]
        elif self.in_root:
            names = [name if b"/" in name else self.in_root + name for name in names]
        return np.frombuffer(self.prefix + (b"\0" + self.prefix).join(names) + b"\0", np.uint8)


def _may_be_tidied(lines: bytes) -> bool:
    starts_at_root = lines.removeprefix(b"\xef\xbb\xbf").startswith(b"/")
    return starts_at_root or b"\n/" in lines or b"./" in lines or b"//" in lines


def _names_in(data: Dataset, file_list: AnyPath, form: Format) -> Iterator[bytes]:
    with data.cache.open(file_list) as file:
        for names, _ in listfile.ListFile(file, os.fsdecode(file_list), form).rows(lambda _: False):
            yield from listfile.encode(names)


def can_set_source_info() -> bool:
    return _setter() is not None


def set_source_info(tensors: list[Any], joined: NDArray[np.uint8]) -> None:
    if setter := _setter():
        _set(setter, tensors, joined)


def _set(setter: Any, tensors: list[Any], joined: NDArray[np.uint8]) -> None:
    ends = np.flatnonzero(joined == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    strings = np.zeros((len(ends), _WORDS_IN_A_STRING), np.int64)
    strings[:, 0], strings[:, 1] = joined.ctypes.data + starts, ends - starts
    first, pointer_at = strings.ctypes.data, ctypes.c_void_p.from_address
    for tensor, string in zip(tensors, range(first, first + strings.nbytes, strings.strides[0])):
        setter(pointer_at(id(tensor) + _CPP_POINTER_AT), string)


@functools.cache
def _setter() -> Any:
    """Return DALI's setter, or None unless a trial shows that it works as we call it."""
    import nvidia.dali
    from nvidia.dali.tensors import TensorCPU

    try:
        library = ctypes.PyDLL(str(Path(nvidia.dali.__file__).with_name("libdali.so")))
        setter = getattr(library, _SETTER)
    except (OSError, AttributeError):
        return None
    setter.argtypes, setter.restype = [ctypes.c_void_p, ctypes.c_void_p], None
    tensor = TensorCPU(array := np.zeros(1, np.uint8))
    # Nothing is written until the pointer is seen to lead to this tensor, which holds the array.
    address = ctypes.c_void_p.from_address(id(tensor) + _CPP_POINTER_AT).value
    if not address or array.ctypes.data not in (ctypes.c_void_p * 32).from_address(address):
        return None
    _set(setter, [tensor], np.frombuffer(b"trial\0", np.uint8))
    return setter if tensor.source_info() == "trial" else None
