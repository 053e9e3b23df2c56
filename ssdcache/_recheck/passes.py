"""When a process checks: for each pass, and once for all the workers of a DALI reader."""

import os
import threading
import time

from ssdcache._base.processes import is_working
from ssdcache._base.stall import profiled
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._read.reader import Reader
from ssdcache._recheck.check import Check, latest_draw
from ssdcache._recheck.watched import Watched
from ssdcache._run.counters import Tally
from ssdcache._run.memory import RunMemory
from ssdcache._run.notices import Notices
from ssdcache._source.posix import Posix

_READER, _EPOCH, _CHECKER, _WORDS = 0, 1, 2, 4  # of a slot. The checker is a pid, until it is done
_POLL = 0.005  # seconds


class Passes:
    def __init__(
        self,
        run: int,
        memory: RunMemory,
        context: FetchContext,
        reader: Reader,
        posix: Posix,
        notices: Notices,
    ) -> None:
        self._store, self._transfers, self._state, _ = context
        self._memory, self._reader, self._posix = memory, reader, posix
        self._watched = Watched(reader, self._store, self._state, run)
        self._context, self._warn = context, notices.warn
        self._slots = memory.regions["passes"].cast("q")  # the first word counts those taken
        self._epochs: dict[int, int] = {}  # by reader: the last that is known to be checked
        self._mutex = threading.Lock()

    def watch_every_run(self) -> None:
        """For a process that gives out whatever any run on this node has checked."""
        self._watched.scope.is_for_every_run = True

    def check(self) -> None:
        """Return when what has changed by now will be read anew, as far as a check can tell."""
        if self._store.settings.immutable:
            return
        self._state.pass_began = time.time_ns()
        if peers := self._transfers.peers:
            peers.announce_a_pass()
        with self._mutex, profiled("wait for the source"), self._reader.timed(Tally()):
            self._check(time.time_ns())

    def check_for_a_peer(self, pass_began: int) -> int:
        """Check for a pass on another node, and return the time since which that counts.

        If a rank of this node has begun a check since, its answers spare the source our questions.
        """
        with self._mutex:
            now, drawn = time.time_ns(), latest_draw(self._store.index)
            self._check(began := drawn if pass_began <= drawn <= now else now)
        return began

    def _check(self, began: int) -> None:
        self._posix.begin_check()
        Check(self._watched, self._reader, self._context, self._warn, began).run()

    def check_once(self, reader: int, epoch: int, is_restart: bool = False) -> None:
        """Check for an epoch of a reader, unless another process has, or is about to finish."""
        if self._epochs.get(reader, -1) >= epoch and not is_restart:
            return
        slots, pid = self._slots, os.getpid()
        while True:
            with self._memory.locked():
                slot = self._slot_of(reader)
                checker, is_new = slots[slot + _CHECKER], slots[slot + _EPOCH] < epoch
                if checker in (0, pid) or not is_working(checker):
                    if is_ours := bool(checker or is_new or is_restart):
                        slots[slot + _CHECKER] = pid
                    break
            time.sleep(_POLL)
        if is_ours:
            try:
                self.check()
                slots[slot + _EPOCH] = epoch
            finally:
                slots[slot + _CHECKER] = 0
        self._epochs[reader] = epoch

    def _slot_of(self, reader: int) -> int:
        """Return where a reader's slot starts. A new reader takes the oldest."""
        slots = self._slots
        readers = slots[_WORDS + _READER :: _WORDS].tolist()
        if reader in readers:
            return _WORDS * (1 + readers.index(reader))
        slot = _WORDS * (1 + slots[0] % len(readers))
        slots[0] += 1
        slots[slot + _READER], slots[slot + _EPOCH], slots[slot + _CHECKER] = reader, -1, 0
        return slot
