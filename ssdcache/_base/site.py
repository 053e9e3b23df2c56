"""How a job finds the folder that the admins' prolog made for its user.

The prolog points a link at the site's folder. That holds a private folder for each user, named by
uid, and a file with the site's cap. Only root can write to /run, so the link can be trusted, and
mounting that one path brings all of it into a container.
"""

import contextlib
import os
from pathlib import Path

from ssdcache._base import parse
from ssdcache._base.container import host_uid

LINK = Path("/run/ssdcache")
CAP_FILE = "max-size"


def user_folder() -> str | None:
    """Return the real path of this user's folder, if the site has made one that we can use."""
    path = os.path.realpath(LINK / str(host_uid()))
    with contextlib.suppress(OSError):
        if os.stat(path).st_uid == os.geteuid() and os.access(path, os.W_OK | os.X_OK):
            return path
    return None


def cap_of(directory: str) -> int | float | None:
    """Return the site's cap, if it has one and the cache directory is the site's."""
    if directory == user_folder():
        with contextlib.suppress(OSError, ValueError):
            return parse.size_or_share((LINK / CAP_FILE).read_text(), CAP_FILE)
    return None
