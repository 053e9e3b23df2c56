"""Listing a tree, many folders at a time."""

import os
from collections.abc import Generator

from ssdcache._base.location import as_folder, is_url, show
from ssdcache._fetch.item import Item, Kind
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.session import Session
from ssdcache._source.base import Listing
from ssdcache._source.trees import Folder, Rules


def refuse_cache_inside(root: bytes, directory: str) -> None:
    if not is_url(root) and as_folder(os.fsencode(directory)).startswith(root):
        raise ValueError(
            f"The cache directory {directory} is inside the source {show(root)}. "
            "Choose one on this node's own disk, outside the data."
        )


def walk(
    session: Session, root: bytes, rules: Rules
) -> Generator[tuple[Folder, bytes], None, None]:
    """Yield each folder that the rules enter with its encoded listing, in no fixed order."""
    refuse_cache_inside(root, session.settings.directory)
    pump = Pump(session)
    outcomes = pump.run([Item.about(Kind.LISTING, root, session.source, ((), (root,)))])
    try:
        for item in outcomes:
            if item.error:
                raise item.error
            assert item.data is not None
            folder, real_paths = item.tag  # where this folder and those above it really are
            encoded = bytes(item.data)
            listing = Listing.decode(encoded)
            for name, target in zip(listing.folders, listing.targets):
                real = as_folder(target or real_paths[-1] + name)
                loops = target and any(above.startswith(real) for above in real_paths)
                if rules.enters((*folder, name)) and not (loops and rules.depth is None):
                    tag = ((*folder, name), (*real_paths, real))
                    location = item.location + name + b"/"
                    pump.todo.append(Item.about(Kind.LISTING, location, session.source, tag))
            yield folder, encoded
    finally:
        outcomes.close()
