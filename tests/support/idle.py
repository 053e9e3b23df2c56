"""Waiting until a background process has done all that it is going to do.

A source that is quiet for a while shows nothing of that, since the process may just lack a core.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from ssdcache._cache import runtime_of
from ssdcache._enable.fill.schedule import _BUSY_FOR
from ssdcache._prefetch.helper import Helper
from tests.support.processes import fillers, wait_until


def wait_for_the_helper(cache):
    """Return once it has heard all that this process has sent, and can do no more about it."""
    with tempfile.TemporaryDirectory() as folder:
        runtime_of(cache).helper.send((b"", _Marker(folder)))
        wait_until(lambda: _is_signed_by_every_lane(folder), 120)


def _is_signed_by_every_lane(folder):
    names = os.listdir(folder)
    return names and all(name.endswith(f" of {len(names)}") for name in names)


class _Marker:
    """A message that each lane signs when it next has nothing to do."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        Helper._hear, Helper._receive = _hear, _receive  # this is the helper's process


_really_hear, _really_receive = Helper._hear, Helper._receive


def _hear(helper, subject, news):
    if isinstance(news, _Marker):
        vars(helper).setdefault("markers", []).append(news)
    else:
        _really_hear(helper, subject, news)


def _receive(helper, timeout):
    """The helper waits for a message only if it has nothing to ask for, and nothing under way."""
    for marker in vars(helper).pop("markers", []) if timeout else ():
        Path(marker.folder, f"{helper._lane.lane} of {helper._lane.lanes}").touch()
    _really_receive(helper, timeout)


def wait_for_the_filler(source):
    """Return once it has had the time to begin guessing, and all its threads are asleep."""

    def is_at_rest():
        sent = source.peek("bytes")
        time.sleep(_BUSY_FOR / 1e9 + 0.5)  # it holds guesses back for so long after a miss
        pids = [source.server.pid, *(filler.pid for filler in fillers())]
        return all(map(_is_asleep, pids * 3)) and source.peek("bytes") == sent

    wait_until(is_at_rest, 120)


def _is_asleep(pid):
    """Tell whether no thread of a process waits for a core or a disk."""
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):
            if any(f"\nState:\t{state}" in status.read_text() for state in "RD"):
                return False
    return True
