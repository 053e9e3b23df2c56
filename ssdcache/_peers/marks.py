"""Carrying what a job under `run` has written to all its nodes.

Each node's job keeps a Bloom filter of that, and trusts no copy of a file that is in it. So nodes
only tell each other slots to set, and the worst that one can do is to send reads to the source.
"""

import contextlib
import mmap
import os
import threading
import time

import numpy as np
from numpy.typing import NDArray

from ssdcache import _native
from ssdcache._base import marks
from ssdcache._base.marks import GENERATION_AT, OFFERED, OFFERS_AT, SLOTS, TOLD
from ssdcache._peers.calls import LONGEST_CALL, MARK, CallError
from ssdcache._peers.clients import Send
from ssdcache._peers.members import Membership
from ssdcache._peers.peer import Peer
from ssdcache._transfer.wire import Answer, Answers, Offer, Outcome

Slots = NDArray[np.uint32]

_SLOTS_IN_A_CALL = LONGEST_CALL // 8
# All in seconds.
_LONGEST_CALL = 5.0  # for which a writer waits for a peer that is there
_FOLDER_KNOWN_WITHIN, _LOOK_EVERY = 2.0, 0.02


class _JobMarks:
    """The filter of this node's job."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        with open(f"{folder}/{marks.MARKS}", "r+b") as file:
            self._bytes = np.frombuffer(mmap.mmap(file.fileno(), marks.SIZE_WITH_OFFERS), np.uint8)
        self.offers = self._bytes[OFFERS_AT:][: SLOTS + 1]

    def set(self, slots: Slots) -> None:
        """Return when each mapping of a file that is to be rewritten is back on the source."""
        self._bytes[slots] = 1
        if _native.IS_USED and len(slots):
            path = f"{self._folder}/{marks.WATCHERS}"  # which is made before any mapping moves
            with contextlib.suppress(OSError), open(path, "r+b") as locks:
                generation = self._bytes[GENERATION_AT:OFFERS_AT].data
                _native.loops.hook_recall_mappings(generation, locks.fileno())


class Marks:
    """Any thread may call it."""

    def __init__(self, members: Membership) -> None:
        self._members, self._changed = members, threading.Condition()
        self._jobs: dict[str, _JobMarks] = {}  # by folder
        self._known, self._has_any = np.zeros(SLOTS + 1, bool), False  # from here or elsewhere
        #: What each peer is still to be told. One that is new, or was down, is told all we know.
        self._untold: dict[Peer, list[Slots]] = {}

    def tell(self, offer: Offer, reply: Send) -> None:
        try:
            if job := self._job(offer.folder):
                offered = _slots_of(job.offers == OFFERED)
                self._add(offered, is_ours=True)
                while not self._members.has_met:
                    time.sleep(_LOOK_EVERY)
                with self._changed:
                    self.review()
                    if len(offered):
                        self._changed.wait_for(self._are_all_told, _LONGEST_CALL)
                job.offers[offered] = TOLD
        finally:
            outcome = Outcome.FOUND if self._members.up() else Outcome.LACKING
            reply(Answers([offer.number], [Answer(outcome)]))

    def hear(self, call: bytes) -> bool:
        slots = np.frombuffer(call, "<u4")
        self._add(slots := slots[slots <= SLOTS], is_ours=False)
        with self._changed:
            self._changed.wait_for(lambda: self._jobs, _FOLDER_KNOWN_WITHIN)
            jobs = list(self._jobs.values())
        for job in jobs:
            job.set(slots)
        return True

    def review(self) -> None:
        """Notice the peers that have come up or gone down."""
        with self._changed:
            up = self._members.up()
            for peer in self._untold.keys() - up:
                del self._untold[peer]
                self._changed.notify_all()
            for peer in up:
                if peer not in self._untold:
                    self._untold[peer] = []
                    if self._has_any:
                        self._send(peer, _slots_of(self._known))

    def _job(self, folder: str) -> _JobMarks | None:
        if folder not in self._jobs:
            try:
                job = _JobMarks(folder)
            except (OSError, ValueError):  # it has ended
                return None
            with self._changed:
                self._jobs = {one: it for one, it in self._jobs.items() if os.path.isdir(one)}
                self._jobs[folder], heard = job, _slots_of(self._known)
                self._changed.notify_all()
            job.set(heard)
            self._add(_slots_of(job.offers == TOLD), is_ours=True)  # by a server before this one
        return self._jobs.get(folder)

    def _add(self, slots: Slots, is_ours: bool) -> None:
        if len(slots):
            with self._changed:
                self._known[slots] = self._has_any = True
                for peer in self._untold if is_ours else ():
                    self._send(peer, slots)

    def _are_all_told(self) -> bool:
        return not any(self._untold.values())

    def _send(self, peer: Peer, slots: Slots) -> None:
        (untold := self._untold[peer]).append(slots)
        if len(untold) == 1:
            threading.Thread(target=self._call, args=[peer, untold], daemon=True).start()

    def _call(self, peer: Peer, untold: list[Slots]) -> None:
        """One thread at a time has a peer's list, for as long as that is not empty."""
        while True:
            with self._changed:
                count, slots = len(untold), np.concatenate(untold)
            try:
                for at in range(0, len(slots), _SLOTS_IN_A_CALL):
                    peer.call(MARK, slots[at : at + _SLOTS_IN_A_CALL].tobytes(), _LONGEST_CALL)
            except CallError:
                count = 0
            with self._changed:
                del untold[:count]
                self._changed.notify_all()
                if not count and self._untold.get(peer) is untold:
                    del self._untold[peer]
                if not (count and untold):
                    return


def _slots_of(are_set: NDArray[np.bool_]) -> Slots:
    return np.flatnonzero(are_set).astype("<u4")
