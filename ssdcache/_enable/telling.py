"""Telling the job's other nodes of its changes without the hook, as _native/hook/telling.c does."""

import contextlib
import fcntl
import os
import socket
import stat
import time

from ssdcache._base import mounts
from ssdcache._enable import filler, notes
from ssdcache._enable.board import FILLER, STARTED_AT, STARTING, Board, Place
from ssdcache._enable.job import Job, JobPlan
from ssdcache._enable.roots import Written
from ssdcache._source.base import version_of_status

_TOLD_WITHIN, _LOOK_AT_THE_FILLER_EVERY = 10.0, 0.1  # seconds
_BACKLOG = 4096


class Teller:
    def __init__(self, plan: JobPlan, job: Job, place: Place) -> None:
        self._plan, self._place, self._board = plan, place, Board(job.folder, place)
        self._board.create()
        self._words, self._marks = self._board.words(), Written(job.folder, with_offers=True)

    def keep_the_filler(self) -> None:
        if not filler.is_working(self._words):
            self._tell(waits=False)

    def will_change(self, names: list[str], status: os.stat_result | None) -> None:
        """`names` are the file's under a root. A file that is not there yet needs no wait."""
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        if names or (status and is_file and self._may_be_linked(status)):
            # Once any path is marked, no node trusts a copy of a version from the job's time.
            is_old = status and is_file and status.st_ctime_ns < self._plan.began
            if not self._marks.offer(names, version_of_status(status) if status and is_old else 0):
                self._tell(waits=status is not None)

    def _may_be_linked(self, status: os.stat_result) -> bool:
        points = mounts.table().points.values()
        is_shared = any(one.device == status.st_dev and not one.is_local for one in points)
        return is_shared or self._marks.has_device(status.st_dev)

    def _tell(self, waits: bool) -> None:
        deadline = time.monotonic() + _TOLD_WITHIN
        with contextlib.suppress(OSError), _new_socket() as line:
            line.settimeout(_LOOK_AT_THE_FILLER_EVERY)
            self._connect(line)
            line.send(notes.bare(notes.What.TELL, waits), socket.MSG_NOSIGNAL)
            while waits and time.monotonic() < deadline and filler.is_working(self._words):
                with contextlib.suppress(TimeoutError):
                    line.recv(1)
                    return

    def _connect(self, line: socket.socket) -> None:
        address = self._board.socket
        if not line.connect_ex(address):
            return
        with open(self._board.path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return line.connect(address)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            with _new_socket() as listener:
                listener.setblocking(True)
                listener.bind(address)
                listener.listen(_BACKLOG)
                self._words[STARTED_AT], self._words[FILLER] = time.time_ns(), STARTING
                filler.spawn(self._plan, self._place, listener.detach())
        line.connect(address)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
