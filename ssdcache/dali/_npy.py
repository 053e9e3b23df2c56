"""NumPy files as views of their bytes. The header is matched, never evaluated."""

import functools
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._store.packs import Bytes

_LONGEST_HEADER = 1 << 16


def view_of(data: Bytes) -> NDArray[Any]:
    """Return a file's array in C order and native byte order, copying it only to get there."""
    header = data[:128].tobytes()  # nearly always the whole of it
    if header[6:10] != b"\x01\x00v\x00":
        start = 10 if header[6:7] == b"\x01" else 12
        length = int.from_bytes(header[8:start], "little")
        header = data[: start + min(length, _LONGEST_HEADER)].tobytes()
    shape, dtype, order, size, is_plain = _layout(header)
    if len(data) < len(header) + size:
        raise ValueError(f"it is cut short: its array needs {size} bytes")
    array: NDArray[Any] = np.ndarray(shape, dtype, data, len(header), None, order)
    return array if is_plain else array.astype(dtype.newbyteorder("="), order="C")


@functools.lru_cache(maxsize=4096)
def _layout(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], Any, int, bool]:
    if not re.match(rb"\x93NUMPY[\x01-\x03]", header):
        raise ValueError("it is not an NPY file of version 1, 2 or 3")
    kind = re.search(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?(?:b1|[iu][1248]|f[248]))['"]""", header)
    order = re.search(rb"""['"]fortran_order['"]\s*:\s*(True|False)""", header)
    sides = re.search(rb"""['"]shape['"]\s*:\s*\(([\d\sL,]*)\)""", header)
    if not (order and sides and header.endswith(b"\n")):
        raise ValueError("its header is damaged")
    if not kind:
        raise ValueError("DALI takes only arrays of booleans, integers and floats")
    dtype = np.dtype(kind[1].decode())
    shape = tuple(map(int, re.findall(rb"\d+", sides[1])))
    fortran = order[1] == b"True"
    is_plain = dtype.isnative and not fortran and len(header) % dtype.itemsize == 0
    return shape, dtype, "F" if fortran else "C", math.prod(shape) * dtype.itemsize, is_plain
