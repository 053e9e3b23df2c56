"""Listing a tree, many folders at a time."""

import os
from collections.abc import Iterator

from ssdcache._base.location import as_folder, is_url, show
from ssdcache._fetch.reader import Reader
from ssdcache._fetch.request import Kind
from ssdcache._samples.trees import Rules, Subpath
from ssdcache._source.base import Listing


def refuse_cache_inside(root: bytes, directory: str) -> None:
    if not is_url(root) and as_folder(os.fsencode(directory)).startswith(root):
        raise ValueError(
            f"The cache directory {directory} is inside the source {show(root)}. "
            "Choose one on this node's own disk, outside the data."
        )


def walk(reader: Reader, root: bytes, rules: Rules) -> Iterator[tuple[Subpath, bytes]]:
    """Yield each folder that the rules enter with its encoded listing, in no fixed order."""
    fetcher, top = reader.fetcher(), reader.about(Kind.LISTING, root)
    # For each open request: its folder, and where that and the folders above it really are.
    pending: dict[object, tuple[Subpath, tuple[bytes, ...]]] = {top: ((), (root,))}
    for request in reader.fetched([top], fetcher):
        assert request.data is not None
        folder, real_paths = pending.pop(request)
        encoded = bytes(request.data)
        listing = Listing.decode(encoded)
        for name, target in zip(listing.folders, listing.targets):
            real = as_folder(target or real_paths[-1] + name)
            loops = target and any(above.startswith(real) for above in real_paths)
            if rules.enters((*folder, name)) and not (loops and rules.depth is None):
                below = reader.about(Kind.LISTING, request.ref.location + name + b"/")
                pending[below] = ((*folder, name), (*real_paths, real))
                fetcher.todo.append(below)
        yield folder, encoded
