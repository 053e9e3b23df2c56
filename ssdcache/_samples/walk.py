"""Listing a tree, many folders at a time."""

import contextlib
import os
import time
from collections.abc import Iterator

from ssdcache._base.launcher import ranks_or_alone
from ssdcache._base.location import as_folder, is_url, show
from ssdcache._base.processes import started_at
from ssdcache._fetch.request import Kind, Request
from ssdcache._read.reader import Reader
from ssdcache._samples.trees import Rules, Subpath
from ssdcache._source.base import Listing

_OLDEST_SHARED = 300 * 10**9  # ns before a run began
_listed: set[bytes] = set()  # the roots that this process has walked


def refuse_cache_inside(root: bytes, directory: str) -> None:
    if not is_url(root) and as_folder(os.fsencode(directory)).startswith(root):
        raise ValueError(
            f"The cache directory {directory} is inside the source {show(root)}. "
            "Choose one on this node's own disk, outside the data."
        )


def launch_time(root: bytes, since: int) -> int:
    """Return from when the listings of a job's other ranks count for this one, or 0 if none do.

    They only count the first time: whoever lists a tree again wants to see what has changed.
    """
    is_first = root not in _listed
    _listed.add(root)
    if is_first and not is_url(root) and ranks_or_alone().local_size > 1:
        tick = 10**9 // os.sysconf("SC_CLK_TCK")  # to which the start is rounded down
        return max(started_at() + tick, since - _OLDEST_SHARED)
    return 0


def relisted(reader: Reader, folder: bytes) -> bytes | None:
    """Return a new listing even of an immutable folder, if the source gives one."""
    request = reader.about(Kind.LISTING, folder)
    request.since = time.time_ns()
    with contextlib.suppress(OSError):
        reader.fetch([request])
    return None if request.error or request.data is None else bytes(request.data)


def walk(
    reader: Reader, root: bytes, rules: Rules, launched: int = 0
) -> Iterator[tuple[Subpath, bytes]]:
    """Yield each folder that the rules enter with its encoded listing, in no fixed order."""

    def listing_of(folder: bytes) -> Request:
        request = reader.about(Kind.LISTING, folder)
        request.shared_since = launched
        return request

    fetcher, top, may_relist = reader.fetcher(), listing_of(root), is_url(root)
    # For each open request: its folder, and where that and the folders above it really are.
    pending: dict[object, tuple[Subpath, tuple[bytes, ...]]] = {top: ((), (root,))}
    for request in reader.fetched([top], fetcher):
        assert request.data is not None
        folder, real_paths = pending.pop(request)
        encoded = bytes(request.data)
        if may_relist and Listing.may_lack_keys(encoded):
            encoded = relisted(reader, request.ref.location) or encoded
            may_relist = not Listing.may_lack_keys(encoded)  # or each folder would wait in vain
        listing = Listing.decode(encoded)
        for name, target in zip(listing.folders, listing.targets):
            real = as_folder(target or real_paths[-1] + name)
            loops = target and any(above.startswith(real) for above in real_paths)
            if rules.enters((*folder, name)) and not (loops and rules.depth is None):
                below = listing_of(request.ref.location + name + b"/")
                pending[below] = ((*folder, name), (*real_paths, real))
                fetcher.todo.append(below)
        yield folder, encoded
