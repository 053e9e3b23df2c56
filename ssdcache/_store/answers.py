"""An immutable source's listings and `stat`, saved for later jobs.

Each is saved under the number of its *edition*. That ends with any sign that the source may have
changed: a run that checks it, or a job that writes under a root.
"""

import time

from ssdcache._store import facts
from ssdcache._store.entry import NOTHING
from ssdcache._store.facts import Fact
from ssdcache._store.store import Store

LISTING, STATUS, LINK_STATUS = b"ENTRIES", b"FOLLOWED", b"UNFOLLOWED"
_EDITION = Fact(b"EDITION", b"/", 1)


class SavedAnswers:
    def __init__(self, store: Store, mounts: int, new_edition: int) -> None:
        """`new_edition` is used if there is none. No earlier job must have had it."""
        self.store = store
        store.refresh()
        if not (edition := facts.load(store, _EDITION, 1)):
            edition = new_edition.to_bytes(8, "little")
            facts.save(store, [_EDITION._replace(data=edition)])
        self._version = int.from_bytes(edition, "little") ^ mounts

    def load(self, title: bytes, path: bytes, saved_before: int) -> bytes | None:
        self.store.refresh()
        return facts.load(self.store, Fact(title, path, self._version), saved_before)

    def save(self, title: bytes, path: bytes, data: bytes) -> None:
        facts.save(self.store, [Fact(title, path, self._version, data)], time.time_ns())


def end_the_edition(store: Store) -> None:
    if store.index.get(_EDITION.key).is_stored:
        with store.index.writing():
            store.index.put(_EDITION.key, NOTHING)
