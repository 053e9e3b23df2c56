"""Saving the `stat` of what is fetched ahead, once a run's samples are seen to ask for it."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from ssdcache import _native
from ssdcache._store import facts
from ssdcache._store.store import Store

_MOST_WAITING, _AT_ONCE, _IN_A_ROUND = 1 << 16, 32, 512


class Statuses:
    """The kernel has a file's attributes just after reading it, so as a rule this is no request."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[tuple[bytes, int]] = deque(maxlen=_MOST_WAITING)
        self._looks: deque[tuple[bytes, int, Any]] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._looks)

    def add(self, files: Iterable[tuple[bytes, int]]) -> None:
        """Any thread may give it paths, each with the version that is cached."""
        self._waiting.extend(files)

    def advance(self, mounts: int) -> None:
        """Save those that have come, and start on more. See `facts.status` for `mounts`."""
        loops, store, found = _native.loops, self._store, []
        width = min(_AT_ONCE, store.settings.max_in_flight)
        for _ in range(_IN_A_ROUND):
            if self._looks and loops.look_is_done(self._looks[0][2]):
                path, version, look = self._looks.popleft()
                if (outcome := loops.look_outcome(look)) and outcome[0] == version:
                    found.append(facts.status(path, version, mounts, outcome[1]))
            elif self._waiting and len(self._looks) < width:
                path, version = self._waiting.popleft()
                if not facts.is_saved(store, facts.status(path, version, mounts)):
                    self._looks.append((path, version, loops.look_start(path, 0)))
            else:
                break
        facts.save(store, found)
