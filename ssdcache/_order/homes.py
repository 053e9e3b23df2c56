"""A sample's home: a hash of its name that says which part of the cluster keeps it."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from ssdcache._order.permutation import Hashes, mix, spread


class Homes(Protocol):
    homes: Hashes
    by_home: NDArray[np.uint32]  #: every sample's index, in the order of the homes


def homes_of(data: object, count: int) -> Homes | None:
    """Return the homes of a dataset of ours, or of a wrapper that passes on its attributes."""
    found: Any = getattr(data, "_manifest", None)
    # A user's dataset may have a `_manifest` of its own, or answer to every name.
    is_ours = type(found).__module__.startswith("ssdcache.") and hasattr(found, "by_home")
    return cast(Homes, found) if is_ours and len(found.by_home) == count else None


def are_alike(one: Homes | None, other: Homes | None) -> bool:
    """Tell whether two sets of homes give the same orders."""
    if one is other or one is None or other is None:
        return one is other
    return np.array_equal(one.by_home, other.by_home)


def digest_of(homes: Homes | None) -> str:
    return "indices" if homes is None else xxhash.xxh3_64_hexdigest(homes.by_home.tobytes())


def name_hashes(names: Sequence[bytes]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names))


def settle(hashes: Hashes) -> NDArray[np.uint32]:
    """Turn name hashes into homes, in place, and return the samples in the order of those.

    A name that is listed again gets another home for each occurrence.
    """
    order = np.argsort(hashes).astype(np.uint32)
    ranked = hashes[order]
    repeated = ranked[1:] == ranked[:-1]
    if not repeated.any():
        return order
    order = np.argsort(hashes, kind="stable").astype(np.uint32)
    again = np.flatnonzero(repeated) + 1
    occurrence = again - np.searchsorted(ranked, ranked[again])
    hashes[order[again]] = mix(ranked[again] + spread(occurrence))
    return np.argsort(hashes, kind="stable").astype(np.uint32)


def in_share(homes: Hashes, index: int, count: int) -> NDArray[np.bool_]:
    """Tell which homes lie in the index-th of `count` equal ranges."""
    half = np.uint64(32)
    inside: NDArray[np.bool_] = ((homes >> half) * np.uint64(count)) >> half == index
    return inside
