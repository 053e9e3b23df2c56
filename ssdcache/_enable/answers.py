"""An immutable source's listings and `stat`, saved for later jobs.

Each is saved under the number of its *edition*. A job that changes anything under a root shows that
the source is not immutable after all, and ends that edition.
"""

import os
import time

from ssdcache._store import facts
from ssdcache._store.facts import Fact
from ssdcache._store.store import Store

LISTING, STATUS, LINK_STATUS = b"ENTRIES", b"FOLLOWED", b"UNFOLLOWED"
_EDITION = Fact(b"EDITION", b"/", 1)
_FIRST_EDITION = bytes(8)


class SavedAnswers:
    def __init__(self, store: Store, mounts: int) -> None:
        self.store = store
        store.refresh()
        edition = facts.load(store, _EDITION, 1) or _FIRST_EDITION
        self._version = int.from_bytes(edition, "little") ^ mounts

    def load(self, title: bytes, path: bytes, saved_before: int) -> bytes | None:
        self.store.refresh()
        return facts.load(self.store, Fact(title, path, self._version), saved_before)

    def save(self, title: bytes, path: bytes, data: bytes) -> None:
        facts.save(self.store, [Fact(title, path, self._version, data)], time.time_ns())


def end_the_edition(store: Store) -> None:
    facts.save(store, [_EDITION._replace(data=os.urandom(8))])
