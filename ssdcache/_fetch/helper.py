"""The process that fetches ahead for one run, so that its threads never slow the trainer's."""

import contextlib
import dataclasses
import gc
import os
import pickle
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from ssdcache._fetch.item import Kind
from ssdcache._fetch.link import peer
from ssdcache._fetch.pump import Pump
from ssdcache._fetch.samples import Plan
from ssdcache._fetch.session import Run, Session
from ssdcache._fetch.stream import Stream
from ssdcache._fetch.window import Requests, Window
from ssdcache._processes import exit_with
from ssdcache._store.entry import ALONE
from ssdcache._watch.board import CLOSED, Board

_MEMORY = 40 << 20
_IDLE_FEEDS_KEPT = 8

# A pickled Samples or Plan, or b"" for paths; then the indices, the position or the paths.
Message = tuple[bytes, Any]


class Helper:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._stream = Stream(session)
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
                        self._session.store.runs.pin(item.entry.pack)
                        pump.todo.extend(item.parts(tag=item.tag))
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
            self._feeds[subject] = (
                Window(self._session, about)
                if isinstance(about, Plan)
                else Requests(self._session, about)
            )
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
                self._pump.todo.extend(items)
        for subject in idle[_IDLE_FEEDS_KEPT:]:
            del self._feeds[subject]


def _listen(listener: socket.socket, inbox: "SimpleQueue[Message | None]") -> None:
    def relay(client: socket.socket) -> None:
        with contextlib.suppress(EOFError, OSError), client:
            peer(client)
            client.setblocking(True)
            with Connection(client.detach()) as connection:
                while True:
                    inbox.put(connection.recv())
        inbox.put(None)  # the trainer connects and hangs up to say that the run has ended

    listener.setblocking(True)
    while True:
        try:
            threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            time.sleep(0.1)


def main() -> None:
    try:
        run: Run = pickle.load(sys.stdin.buffer)
    except EOFError:  # the process that started us was killed in the act
        return
    exit_with(run.trainer)
    board = Board(int(sys.argv[2]))
    settings = dataclasses.replace(run.settings, mmap=False, stall_warning=0, stall_timeout=15)
    helper = Helper(Session(run._replace(settings=settings), board))
    listener = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_listen, args=(listener, helper.inbox), daemon=True).start()
    gc.freeze()
    gc.set_threshold(50_000)  # it makes many short-lived objects, and hardly a cycle
    helper.serve()
    os._exit(0)  # without waiting for requests that may hang


if __name__ == "__main__":
    main()
