"""Starting a job's filler. In a job of several nodes that is done at once, and it serves them."""

import contextlib
import json
import os
import sys
import time

from ssdcache._base.cluster import FOLDER_VARIABLE, peer_folder, sharing_cluster
from ssdcache._enable.board import (
    CLUSTER,
    FILLER,
    LISTENER,
    MEETING,
    PEERS,
    STARTED_AT,
    STARTING,
    Board,
    Place,
)
from ssdcache._enable.job import Job, JobPlan
from ssdcache._enable.roots import Roots, Written
from ssdcache._enable.shared import digest

_STARTS_WITHIN = 10 * 10**9  # ns


def spawn(plan: JobPlan, place: Place, listener: int) -> None:
    """Start it through a shell, so that the script has no new child. This closes `listener`."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command = sys.executable, "-m", "ssdcache._enable.fill", plan.text(), json.dumps(place)
    nothing = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    folder = {FOLDER_VARIABLE: peer_folder()} if os.environ.get(FOLDER_VARIABLE) else {}
    with contextlib.suppress(OSError):
        shell = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", 'cd /; "$@" &', "sh", *command],
            {**os.environ, **folder, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            file_actions=[(os.POSIX_SPAWN_DUP2, listener, LISTENER), *nothing],
            setpgroup=0,  # out of reach of the terminal's signals
            setsigmask=(),
        )
        os.waitpid(shell, 0)
    os.close(listener)


def name_the_cluster(job: Job, board: Board, roots: Roots) -> bool:
    """If this process is in a job of several nodes, say so to the whole node, and return True.

    The filler cannot tell by its own environment, since a launcher may have started it.
    """
    if not (cluster := sharing_cluster()):
        return False
    board.create()
    text, words = json.dumps(cluster), board.words()
    if words[CLUSTER] != (number := int(digest(text), 16) >> 1 | 1):
        marks = Written(job.folder, with_offers=True)
        for root in roots.real_names:
            with contextlib.suppress(OSError):
                marks.add_device(os.stat(root).st_dev)
        job.put("cluster", text.encode())
        words[PEERS], words[CLUSTER] = MEETING, number
    return True


def is_working(words: "memoryview[int]") -> bool:
    """As `is_filler_working` in _native/hook/peers.c."""
    from ssdcache._base import processes

    if words[FILLER] == STARTING:
        return time.time_ns() < words[STARTED_AT] + _STARTS_WITHIN
    return words[FILLER] > 0 and processes.is_working(words[FILLER])
