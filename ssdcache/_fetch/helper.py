"""The process that fetches ahead for one run, so that its threads never slow the trainer's.

One process manages some 5,000 files a second. Where cores are to spare it forks into lanes, each of
which hears every message and fetches an equal part of what is asked for.
"""

import contextlib
import dataclasses
import gc
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from queue import Empty, SimpleQueue
from typing import Any

from ssdcache._base.processes import exit_with
from ssdcache._fetch.item import Kind
from ssdcache._fetch.link import peer
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.samples import Plan, Samples
from ssdcache._fetch.session import Session
from ssdcache._fetch.stream import Stream
from ssdcache._fetch.window import Requests, Window
from ssdcache._store.entry import ALONE
from ssdcache._watch.board import CLOSED, Board

_MEMORY = 40 << 20
_IDLE_FEEDS_KEPT = 8

# A pickled Samples or Plan, or b"" for paths; then the indices, the position or the paths.
Message = tuple[bytes, Any]
Deliver = Callable[[Message | None], None]


class Helper:
    def __init__(self, session: Session, lane: int, lanes: int, nodes: int) -> None:
        self._session, self._own, self._nodes = session, slice(lane, None, lanes), nodes
        self._stream = Stream(session, lanes)
        self._pump = Pump(session, memory=_MEMORY, overflow=self._stream.append)
        self._feeds: dict[bytes, Requests | Window] = {}
        self.inbox: SimpleQueue[Message | None] = SimpleQueue()

    def serve(self) -> None:
        pump = self._pump
        while not self._session.board.header[CLOSED]:
            self._refill()
            room = self._stream.room() - len(pump.asked)
            if pump.asked or (pump.todo and room > 0):
                self._receive(0)
                for item in pump.step(most=room):
                    if item.kind is Kind.FILE and item.entry.kind == ALONE:
                        pump.todo.extend(self._session.parts(item, tag=item.tag))
            else:
                self._session.pool.tend(settle=True)
                self._session.store.tend()
                self._receive(0.002 if pump.todo else 0.25)
        pump.close()
        self._stream.close()
        self._session.store.close()

    def _receive(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            while message := self.inbox.get(bool(timeout), timeout):
                timeout = 0
                subject, detail = message
                with contextlib.suppress(OSError):  # its manifest has gone, with its dataset
                    self._feed(subject).add(detail)

    def _feed(self, subject: bytes) -> Requests | Window:
        if subject not in self._feeds:
            about = pickle.loads(subject) if subject else None
            samples: Samples | None
            if isinstance(about, Plan):
                samples = about.samples
                self._feeds[subject] = Window(self._session, about)
            else:
                samples = about
                self._feeds[subject] = Requests(self._session, samples)
            if samples is not None:
                self._session.store.index.expect(len(samples.manifest) // self._nodes)
        return self._feeds[subject]

    def _refill(self) -> None:
        """Take from the feeds in turn, so that a long request does not hold up the others."""
        idle: list[bytes] = []
        while len(self._pump.todo) < 256 and len(idle) < len(self._feeds):
            subject = next(iter(self._feeds))
            feed = self._feeds[subject] = self._feeds.pop(subject)
            try:
                items = feed.take()
            except Exception:  # The reader will meet the same trouble, and can report it.
                items = None
            if items is None:
                idle.append(subject)
            else:
                idle.clear()
                self._pump.todo.extend(items[self._own])
        for subject in idle[_IDLE_FEEDS_KEPT:]:
            del self._feeds[subject]


def _relay(connection: Connection, deliver: Deliver) -> None:
    with contextlib.suppress(EOFError, OSError), connection:
        while True:
            deliver(connection.recv())
    deliver(None)  # the trainer connects and hangs up to say that the run has ended


def _listen(listener: socket.socket, deliver: Deliver) -> None:
    listener.setblocking(True)
    while True:
        try:
            with listener.accept()[0] as client:
                peer(client)
                client.setblocking(True)
                _in_thread(_relay, Connection(client.detach()), deliver)
        except (OSError, RuntimeError):  # a stranger, or out of descriptors or threads for now
            time.sleep(0.1)


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _fork_lanes(lanes: int, listener: socket.socket) -> tuple[int, list[Connection]]:
    """Return this process's lane, with its pipes to the other lanes or from the first."""
    pipes, first = [], os.getpid()
    for lane in range(1, lanes):
        receiving, sending = Pipe(duplex=False)
        if not os.fork():
            listener.close()
            exit_with(first)
            return lane, [receiving]
        receiving.close()
        pipes.append(sending)
    return 0, pipes


def main() -> None:
    try:
        run, lanes, nodes = pickle.load(sys.stdin.buffer)
    except EOFError:  # the process that started us was killed in the act
        return
    listener = socket.socket(fileno=int(sys.argv[1]))
    gc.freeze()
    gc.set_threshold(50_000)  # it makes many short-lived objects, and hardly a cycle
    lane, pipes = _fork_lanes(lanes, listener)
    exit_with(run.trainer)
    settings = dataclasses.replace(run.settings, mmap=False, stall_warning=0, stall_timeout=0)
    session = Session(run._replace(settings=settings), Board(int(sys.argv[2])))
    helper = Helper(session, lane, lanes, nodes)
    sending = threading.Lock()

    def to_every_lane(message: Message | None) -> None:
        helper.inbox.put(message)
        try:
            with sending:
                for pipe in pipes:
                    pipe.send(message)
        except OSError:
            if message:  # A lane has died. The next message starts a whole new helper.
                os._exit(1)

    if lane:
        _in_thread(_relay, pipes[0], helper.inbox.put)
    else:
        _in_thread(_listen, listener, to_every_lane)
    helper.serve()
    for _ in () if lane else pipes:
        os.wait()
    os._exit(0)  # without waiting for requests that may hang


if __name__ == "__main__":
    main()
