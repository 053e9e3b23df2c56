"""The filler's process. It lasts as long as its job does on this node."""

import dataclasses
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

from ssdcache._base.notices import Notice
from ssdcache._base.settings import resolve_settings
from ssdcache._enable.board import FILLER, IS_OWED, LISTENER, PEERS, Board, Place
from ssdcache._enable.job import Job, JobPlan

if TYPE_CHECKING:
    from ssdcache._enable.fill.link import NodeLink

_TICK = 0.05  # seconds
_HEAD_START = 0.6  # seconds for the job's first reads, before our imports take a core from them


def main() -> None:
    os.closerange(LISTENER + 1, os.sysconf("SC_OPEN_MAX"))  # the script's
    plan, place = JobPlan.parse(sys.argv[1]), Place(*json.loads(sys.argv[2]))
    job = Job(plan)
    board = Board(job.folder, place)
    words, deadline = board.words(), time.monotonic() + _HEAD_START
    words[FILLER] = os.getpid()
    while not (words[IS_OWED] or words[PEERS]) and time.monotonic() < deadline:
        time.sleep(_TICK / 10)
    if os.path.exists(board.path):
        _serve(plan, place, job, board, words)


def _serve(plan: JobPlan, place: Place, job: Job, board: Board, words: "memoryview[int]") -> None:
    from ssdcache._base.processes import JOB_SIGNALS
    from ssdcache._enable.fill.keeper import Keeper
    from ssdcache._enable.fill.record import Record
    from ssdcache._enable.fill.server import Server
    from ssdcache._store import layout
    from ssdcache._store.store import Store

    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    job.check_folder()

    def warn(kind: Notice, text: str) -> None:
        if kind is not Notice.FULL:  # the files that have no room are named instead
            job.explain(text, topic=kind.name)

    def give_up(error: BaseException | None) -> None:
        job.explain(f"The process that caches open files failed: {error!r}.", topic="filler")
        os._exit(1)  # the next note starts another

    threading.excepthook = lambda failure: give_up(failure.exc_value)
    sys.excepthook = lambda _, error, __: give_up(error)
    settings = dataclasses.replace(resolve_settings(place.directory), max_size=place.max_size)
    store = Store(dataclasses.replace(settings, mmap=False), warn, run := layout.new_id())
    store.locks.hold(run)
    keeper, record = Keeper(store, words), Record(job, plan, store, words)

    def connect() -> "NodeLink":
        from ssdcache._enable.fill.link import NodeLink

        store.has_peers = True
        return NodeLink(job, settings, 0 if place.immutable else plan.began, words)

    server = Server(job, keeper, board, connect)
    server.start(socket.socket(fileno=LISTENER))
    while os.path.exists(board.path) and not job.remove_if_dead():
        time.sleep(_TICK)
        store.refresh()
        server.tick()
        record.update()
    server.stop()
    record.close()
    keeper.vouch_for_written()
    store.close()
    store.locks.release(run)
    if keeper.has_replaced:
        store.reclaimer.compact()
    os._exit(0)  # without waiting for reads that may hang


if __name__ == "__main__":
    main()
