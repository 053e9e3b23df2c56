"""Starting a helper, and handing it runs. All the runs of one process share one helper.

A run is handed over on a socket pair, as a pickle with two descriptors. The pickle may hold
credentials, so it never goes on a command line.
"""

import contextlib
import os
import pickle
import socket
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ssdcache._base.processes import is_working
from ssdcache._base.spawn import helper_environment, start_helper
from ssdcache._run.state import Run

_LONGEST_BRIEFING = 1 << 20


class Briefing(NamedTuple):
    """What a helper is told of a run."""

    run: Run
    nodes: int

    def send(self, control: socket.socket, channel: int, memory: int) -> None:
        """`channel` is the descriptor on which the run's messages will come."""
        socket.send_fds(control, [pickle.dumps(self)], [channel, memory])

    @staticmethod
    def receive(control: socket.socket) -> "tuple[Briefing, int, int] | None":
        """Return the arguments of the next `send`, or None if there will be no more."""
        data, descriptors, _, _ = socket.recv_fds(control, _LONGEST_BRIEFING, 2)
        return (pickle.loads(data), descriptors[0], descriptors[1]) if data else None


def control_pair() -> Sequence[socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class _Start(NamedTuple):
    """All that a helper takes from its start. Runs share one only while this stays the same."""

    parent: int
    trainer: int
    lanes: int
    environment: dict[str, str]


class _Child(NamedTuple):
    start: _Start
    process: "subprocess.Popen[bytes]"
    control: socket.socket


_child: _Child | None = None


def hand_over(
    briefing: Briefing, listener: socket.socket, memory: int, lanes: int
) -> "subprocess.Popen[bytes]":
    """Give a run to this process's helper, or to a new one if that cannot take it.

    Hold `spawn.starting` meanwhile.
    """
    global _child
    start = _Start(os.getpid(), briefing.run.trainer, lanes, helper_environment())
    if _child and _child.start == start and is_working(_child.process.pid):
        with contextlib.suppress(OSError):  # its last run has just ended
            briefing.send(_child.control, listener.fileno(), memory)
            return _child.process
    if _child:
        _child.control.close()
    _child = _started(start)
    briefing.send(_child.control, listener.fileno(), memory)
    return _child.process


def _started(start: _Start) -> _Child:
    ours, theirs = control_pair()
    ours.setblocking(False)
    with theirs:
        process = start_helper((theirs.fileno(), start.trainer, start.lanes), theirs.fileno())
    return _Child(start, process, ours)
