"""Which packs may hold a copy that a run takes for fresh.

A row is fresh whoever has checked it. So those are the packs that the job has read from, and those
that any run has used meanwhile for files under the same roots or in the same folders.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from ssdcache._base.launcher import job_name, ranks_or_alone
from ssdcache._run.state import RunState
from ssdcache._store import layout
from ssdcache._store.store import Store
from ssdcache._store.writer import padded, read_names

_EVERYWHERE = (b"",)  # as roots
_FILE_CLOCK_LAG = 10**9  # ns by which a file's mtime may be behind the time of its writing
_SECOND_LOOK_AFTER = 0.05  # seconds, since a pack's files are made and removed one by one
_ROUNDING = 0.01  # seconds, of the times in a run's record
_LENGTH = re.compile(rb"\0.{32} ([0-9]{1,15}) ", re.DOTALL)


def name_in(record: bytes) -> bytes:
    return record[record.find(b" ", 33) + 1 :]  # past the key's digits and the length


class Scope:
    def __init__(self, store: Store, state: RunState, run: int) -> None:
        self._store, self._state, self._run = store, state, run
        self.roots: tuple[bytes, ...] = ()
        self.pinned: set[int] = set()  #: by the job
        self.packs: dict[int, str] = {}  #: all that there are, each with the file of its contents
        self.sealed: set[int] = set()  #: those whose names are final
        self.is_for_every_run = False  #: this run gives out whatever any other has checked
        self._shared_from: float | None = None  # when the first of the other jobs began
        self._foreign: dict[int, object] = {}  # by pack: under what terms it was found to be so

    def update(self) -> None:
        runs, self.packs, self.sealed = self._store.runs, {}, set()
        for name in self._store.folder.names(layout.PACKS):
            if name == layout.names(pack := layout.id_of(name)):
                self.sealed.add(pack)
            elif pack and name != layout.open_names(pack):
                self.packs[pack] = name
        self.pinned, self.roots = runs.pins(self._run), tuple(sorted(runs.roots(self._run)))
        has_lost_its_roots = self._state.listed == self._state.since and not self.roots
        if self._run not in self.pinned or has_lost_its_roots:  # the cache was damaged or wiped
            self.pinned, self.roots = set(self.packs), _EVERYWHERE
        if self.is_for_every_run:
            self.pinned, self.roots = self.pinned | runs.needed()[0], _EVERYWHERE
        for rank in self._meet_other_runs():
            self.pinned |= runs.pins(rank)

    def others(self, packs: Iterable[int], folders: Collection[bytes]) -> Iterator[int]:
        """Yield those of some packs that the job may come to read from, given its folders."""
        since, _, prolog = self._state.freshness()
        oldest: float = prolog[0] if prolog else since
        roots = (*self.roots, *prolog[1]) if prolog else self.roots
        if self._state.listed == since:
            oldest = 0
        if self._shared_from is None:
            folders = ()
        else:  # a run marks a pack as used once, and may check its rows at any later time
            oldest = min(oldest, self._shared_from)
        # What a node server fetches or checks for other nodes, in any folder, is trusted here too.
        for_peers = min(since, since if self._shared_from is None else self._shared_from)
        for pack in packs:
            is_recent = self._store.has_peers and self._used_at(pack) + _FILE_CLOCK_LAG >= for_peers
            if is_recent or ((roots or folders) and self._holds_any(pack, roots, folders, oldest)):
                yield pack

    def has_lost_names(self, pack: int) -> bool:
        """Tell whether a pack holds files that its names leave out, and if so try to remove it."""
        if not self._outgrows_its_names(pack):
            return False
        time.sleep(_SECOND_LOOK_AFTER)
        if not self._outgrows_its_names(pack):
            return False
        # A standalone file may be a `local_path` that is in use.
        if self.packs[pack] == layout.pack(pack) and not self._store.locks.is_held(pack):
            self._store.folder.remove(layout.pack(pack))
        return True

    def _outgrows_its_names(self, pack: int) -> bool:
        folder = self._store.folder
        if os.path.exists(folder.at(layout.open_names(pack))):  # its end is unused
            return False
        found = _LENGTH.findall(b"\0" + read_names(folder, pack))
        named = int(padded(np.fromiter(map(int, found), np.int64)).sum())
        with contextlib.suppress(OSError):
            return os.stat(folder.at(self.packs[pack])).st_size > named
        return False

    def _meet_other_runs(self) -> list[int]:
        """Note the other jobs that have run beside this one, and return its live ranks."""
        runs, ranks = self._store.runs, []
        starts = [] if self._shared_from is None else [self._shared_from]
        records = {int(one["run"], 16): one for one in runs.records()}
        for run in {*records, *runs.live()} - {self._run}:
            if (record := records.get(run)) is None:  # it is live, and has had no room to save one
                starts.append(0)
            elif record["live"] and record["job"] == job_name() and ranks_or_alone().local_size > 1:
                ranks.append(run)
            else:
                started, elapsed = record["started"], record["timeline"][-1][0]
                if record["live"] or (started + elapsed + _ROUNDING) * 1e9 >= self._state.since:
                    starts.append(started * 1e9)
        self._shared_from = min(starts, default=None)
        return ranks

    def _used_at(self, pack: int) -> int:
        name = layout.names(pack) if pack in self.sealed else layout.open_names(pack)
        with contextlib.suppress(OSError):  # it has just been sealed
            return os.stat(self._store.folder.at(name)).st_mtime_ns
        return time.time_ns()

    def _holds_any(
        self, pack: int, roots: tuple[bytes, ...], folders: Collection[bytes], oldest: float
    ) -> bool:
        """Tell whether a pack that was used after some time lists a file in one of the places."""
        folder, used = self._store.folder, self._used_at(pack)
        terms = (roots, len(folders), pack in self.sealed or used)
        if used + _FILE_CLOCK_LAG < oldest or self._foreign.get(pack) == terms:
            return False
        if pack in self.sealed or used + _FILE_CLOCK_LAG < time.time_ns():
            self._foreign[pack] = terms
        names = read_names(folder, pack)
        if any(b" " + root in names for root in roots):
            return True
        found = map(name_in, names.split(b"\0") if folders else ())
        return any(name[: name.rfind(b"/") + 1] in folders for name in found if name)
