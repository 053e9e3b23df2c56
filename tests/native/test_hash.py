"""The extension's hash, with the xxhash package as the oracle."""

import ctypes
import random
import subprocess

import pytest
import xxhash

from tests.support.files import REPOSITORY

#: XXH3 has other code up to 3, 8, 16, 128 and 240 bytes, and then works in blocks of 1,024.
SIZES = [*range(2200), 65_535, 65_536, (4 << 20) + 1]


class Hash128(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


@pytest.mark.parametrize("flags", [[], ["-march=native"]], ids=["any CPU", "this CPU"])
def test_it_gives_the_values_of_the_package(tmp_path, flags):
    source, built = REPOSITORY / "ssdcache/_native/hash.c", tmp_path / "hash.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", *flags, source, "-o", built], check=True)
    library = ctypes.CDLL(built)
    library.xxh3.restype, library.xxh3_128.restype = ctypes.c_uint64, Hash128
    noise = random.Random(0).randbytes(max(SIZES) + 64)
    first = ctypes.cast(noise, ctypes.c_void_p).value
    for size in SIZES:
        start = size % 61  # at every alignment
        data = noise[start : start + size]
        arguments = ctypes.c_void_p(first + start), ctypes.c_size_t(size)
        assert library.xxh3(*arguments) == xxhash.xxh3_64_intdigest(data)
        wide = library.xxh3_128(*arguments)
        assert wide.high << 64 | wide.low == xxhash.xxh3_128_intdigest(data)
