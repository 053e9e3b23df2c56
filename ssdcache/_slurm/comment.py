"""The sources that a job names in a comment such as `proj42 ssdcache:/images ssdcache:/masks`."""

import os
import re

from ssdcache._source.archives.paths import splits

_MARK = re.compile(r"(?<![\w/.-])ssdcache:")
_GAP = re.compile(r"[\s,;]+")


def request(comment: str) -> str | None:
    """Return what follows the first `ssdcache:`, or None if the job does not opt in."""
    mark = _MARK.search(comment)
    return comment[mark.end() :] if mark else None


def sources(request: str) -> list[str]:
    """Return the paths in a request. This looks at the files, so it is for the user to call.

    A path may hold spaces, and other words may follow it: the longest reading that exists wins.
    """
    pieces = _MARK.split(request)
    if len(pieces) > 1 and not _is_missing(request):
        return [request]
    return [_longest_path(piece.lstrip()) for piece in pieces]


def _longest_path(text: str) -> str:
    readings = [text, *reversed([text[: gap.start()] for gap in _GAP.finditer(text)])]
    if len(readings) == 1:
        return text
    # No folder inside an archive can be looked up here, so such a path ends at its first gap.
    inside = [one for one in reversed(readings) if one.startswith("/") and _enters_archive(one)]
    existing = (one for one in readings if not _is_missing(one))
    return inside[0] if inside else next(existing, text.rstrip(" ,;"))


def _enters_archive(path: str) -> bool:
    return any(os.path.isfile(archive) for archive, _ in splits(os.fsencode(path)))


def _is_missing(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False
