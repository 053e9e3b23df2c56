"""Listing a folder once for all the ranks of a job on a node.

Each rank begins a run of its own, and a listing from just before a run would not count in it. So a
rank also takes one that was made after its process started, unless the folder's mtime has moved.
"""

from dataclasses import dataclass

from ssdcache._fetch.request import Request
from ssdcache._store.entry import Entry


@dataclass(slots=True, eq=False)
class SharedListing(Request):
    """Its entry's version is that of the folder, from just before it was listed."""

    launched: int = 0  #: in ns since 1970

    def accepts(self, known: Entry, version: int) -> bool:
        return 0 < version == known.version and self.launched <= known.checked
