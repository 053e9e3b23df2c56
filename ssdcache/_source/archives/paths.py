"""Where a path may enter an archive, and where an archive's index may be."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from xxhash import xxh3_64_intdigest

from ssdcache._base.location import (
    as_folder,
    decoded,
    is_url,
    location_of,
    parent,
    public_name,
    url_of,
)

INDEX_SUFFIX = b".ssdindex"
INDEX_FOLDER_VARIABLE = "SSDCACHE_INDEX_DIR"
# The compressed kinds are here so that they get an error that says what to do.
_SUFFIX = rb"\.(?:tar|zip|tgz|tar\.(?:gz|bz2|xz|zst|lz4))"
_NAME = re.compile(_SUFFIX + rb"\Z", re.IGNORECASE)
_ON_THE_WAY = re.compile(_SUFFIX + rb"(?:\?[^/\0]*)?/", re.IGNORECASE)

#: Takes a path, or several that are joined by NULs.
may_enter_archive = _ON_THE_WAY.search


def is_archive_name(name: bytes) -> bool:
    return bool(_NAME.search(public_name(name) if b"://" in name else name))


def is_zip_name(location: bytes) -> bool:
    return public_name(location).lower().endswith(b".zip")


def splits(location: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each way to read a location as an archive and a path in it, outermost first.

    Only the source can tell whether `x.tar` is an archive or a folder.
    """
    start = 0
    if is_url(location):
        if url_of(location) != decoded(location):
            return  # a chained URL, which fsspec opens
        start = location.find(b"/", location.index(b"://") + 3) + 1  # a host may end in .zip
    for match in _ON_THE_WAY.finditer(location, start):
        path = location[match.end() :]
        is_quoted = location.startswith(b"http")
        yield location[: match.end() - 1], unquote_to_bytes(path) if is_quoted else path


def place_of(archive: bytes) -> int:
    return xxh3_64_intdigest(public_name(archive))


def index_beside(archive: bytes) -> bytes:
    """It is hidden, so that it does not become a sample of the folder that it is in."""
    return parent(archive) + b"." + archive[len(parent(archive)) :] + INDEX_SUFFIX


def index_in(folder: bytes, archive: bytes) -> bytes:
    """The hash tells `train/0.tar` from `val/0.tar`."""
    name = public_name(archive).rpartition(b"/")[2][:200]
    return as_folder(folder) + b"%s.%016x" % (name, place_of(archive)) + INDEX_SUFFIX


def index_candidates(archive: bytes) -> list[bytes]:
    if is_zip_name(archive):
        return []
    chosen = os.environ.get(INDEX_FOLDER_VARIABLE)
    found = [index_in(location_of(chosen), archive)] if chosen else []
    if archive.startswith(b"http") and b"?" in archive:
        return found  # its signature opens no other file
    stem = archive[len(parent(archive)) :].partition(b".")[0]  # as wds2idx cuts it
    beside = (index_beside(archive), parent(archive) + stem + b".idx", archive + b".idx")
    return [*found, *dict.fromkeys(beside)]
