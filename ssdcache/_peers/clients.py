"""The node server's side of its connections to this node's processes. It needs no gRPC."""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import msgspec

from ssdcache._base.processes import is_alive
from ssdcache._base.spawn import own_user_at
from ssdcache._transfer import wire
from ssdcache._transfer.wire import (
    Alone,
    Answer,
    Answers,
    Greeting,
    Outcome,
    ToProcess,
    ToServer,
    Wants,
    Welcome,
)

TICK = 0.2  #: seconds

Send = Callable[[ToProcess], None]


class Clients:
    """Each has two threads, so one that is stopped holds up no other. True while there are any."""

    def __init__(self, listener: socket.socket, take: Callable[[ToServer, Send], None]) -> None:
        """`take` gets each message, on its sender's thread, with the way to answer."""
        self._listener, self._take = listener, take
        self._lines: dict[socket.socket, tuple[int, Send]] = {}  # with the pid at the other end
        self._reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self._lines)

    def open(self) -> None:
        self._listener.setblocking(True)
        self._listener.listen(1024)  # again, so that a process that connects learns our pid
        in_thread(self._accept)

    def close(self) -> None:
        """Give up the socket's name, so that a process that comes now starts another server."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def explain(self, reason: str) -> None:
        """Tell them all, and those that come later, why nodes are missing. "" means none is."""
        self._reason = reason
        for _, send in list(self._lines.values()):
            send(Alone(reason))

    def drop_the_dead(self) -> None:
        """Their forked children may hold their lines open."""
        for line, (pid, _) in list(self._lines.items()):
            if not is_alive(pid):
                _shut(line)

    def _accept(self) -> None:
        while True:
            try:
                line, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(TICK)  # out of descriptors for now
                continue
            try:
                outbox: SimpleQueue[ToProcess | None] = SimpleQueue()
                self._lines[line] = own_user_at(line), outbox.put
                in_thread(self._write, line, outbox)
            except (OSError, RuntimeError):  # a stranger, or out of threads
                self._lines.pop(line, None)
                line.close()

    def _write(self, line: socket.socket, outbox: "SimpleQueue[ToProcess | None]") -> None:
        with line, contextlib.suppress(OSError, RuntimeError):
            hearing = None
            try:
                hearing = in_thread(self._hear, line, outbox.put)
                while message := outbox.get():
                    wire.send(line, message)
            finally:
                del self._lines[line]
                _shut(line)
                if hearing:
                    hearing.join()

    def _hear(self, line: socket.socket, send: Callable[[ToProcess | None], None]) -> None:
        decode = msgspec.msgpack.Decoder(ToServer).decode
        with contextlib.suppress(OSError, msgspec.DecodeError):
            while True:
                self._take(message := decode(wire.receive(line)), send)
                if isinstance(message, Greeting):
                    send(Welcome(os.getpid()))
                    if (reason := self._reason) is not None:
                        send(Alone(reason))
        _shut(line)
        send(None)


def decline(listener: socket.socket, cause: object) -> None:
    """Stand in for a server that cannot run, so that no process starts one again and again."""

    def take(message: ToServer, send: Send) -> None:
        if isinstance(message, Wants):
            numbers = list(range(message.first, message.first + len(message.wants)))
            send(Answers(numbers, [Answer(Outcome.LACKING)] * len(numbers)))
        elif isinstance(message, wire.Offer):
            send(Answers([message.number], [Answer(Outcome.LACKING)]))

    clients = Clients(listener, take)
    clients.explain(f"This node shares its cache with no other: {cause}.")
    clients.open()
    time.sleep(TICK)
    while clients:
        time.sleep(TICK)
        clients.drop_the_dead()


def in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def _shut(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
