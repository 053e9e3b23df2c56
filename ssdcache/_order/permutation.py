"""A keyed shuffle that can be evaluated at any position.

Saved checkpoints and published seeds depend on every constant in this file.
"""

import functools
import math

import numpy as np
import xxhash
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_SORTED_UP_TO = 2048
_RUN = 4096  # positions; NumPy takes about as long over these as over a few


def mix(values: Hashes) -> Hashes:
    """Scramble 64-bit values one to one, with the SplitMix64 finaliser."""
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def spread(values: Indices, key: int = 0) -> Hashes:
    return mix((values.astype(np.uint64) + np.uint64(1)) * _GOLDEN + np.uint64(key))


def shuffle_key(*numbers: int) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, numbers)).encode())


def permute(positions: Indices, count: int, key: int) -> Indices:
    """Return the values at `positions` of the permutation of range(count) that `key` selects."""
    if count <= _SORTED_UP_TO:  # A Feistel network is far from uniform on a tiny set.
        order: Indices = np.argsort(spread(np.arange(count), key))
        return order[positions]
    values = _feistel(positions.astype(np.uint64), count, key)
    while (outside := np.flatnonzero(values >= count)).size:
        values[outside] = _feistel(values[outside], count, key)
    return values.astype(np.int64)


def permute_range(start: int, stop: int, count: int, key: int) -> Indices:
    """Like `permute`, for neighbouring positions. It is quickest if the next call goes on there."""
    if not 0 < stop - start < _RUN:
        return permute(np.arange(start, stop), count, key)
    runs = [_run(number, count, key) for number in range(start // _RUN, (stop - 1) // _RUN + 1)]
    first = start % _RUN
    return (runs[0] if len(runs) == 1 else np.concatenate(runs))[
        first : first + stop - start
    ].copy()


@functools.lru_cache(32)
def _run(number: int, count: int, key: int) -> Indices:
    return permute(np.arange(number * _RUN, min((number + 1) * _RUN, count)), count, key)


def _feistel(values: Hashes, count: int, key: int) -> Hashes:
    """Permute the smallest square of numbers that holds range(count)."""
    side, half = np.uint64(math.isqrt(count - 1) + 1), np.uint64(32)
    left = values // side
    right = values - left * side
    for round_key in spread(np.arange(_ROUNDS), key):
        left += ((mix(right + round_key) >> half) * side) >> half
        np.minimum(left, left - side, out=left)  # modulo side: the difference wraps if negative
        left, right = right, left
    return left * side + right
