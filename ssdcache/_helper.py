"""The helper's process: it fetches ahead, so that its threads never slow the trainer's.

It serves each run that it is handed in a thread, and exits when the last has ended. Where cores are
to spare it forks into lanes, each of which hears every message and fetches an equal part of what is
asked for.

In a job of several nodes, one more process of this program on each node is its node server.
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
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from ssdcache._base import cluster
from ssdcache._base.processes import exit_with
from ssdcache._base.spawn import NODE_SERVER, own_user_at
from ssdcache._base.tuning import tune_for_fetching
from ssdcache._prefetch.client import Message
from ssdcache._prefetch.helper import Helper
from ssdcache._prefetch.process import Briefing, control_pair
from ssdcache._run.memory import RunMemory
from ssdcache._run.state import RunState
from ssdcache._runtime import Runtime

Deliver = Callable[[Message | None], None]


def _relay(connection: Connection, deliver: Deliver) -> None:
    with contextlib.suppress(EOFError, OSError), connection:
        while True:
            deliver(connection.recv())
    deliver(None)  # the trainer connects and hangs up to say that the run has ended


def _listen(listener: socket.socket, deliver: Deliver) -> None:
    with contextlib.suppress(OSError):  # a short run has ended, and closed it
        listener.setblocking(True)
    while listener.fileno() >= 0:
        try:
            with listener.accept()[0] as client:
                own_user_at(client)
                client.setblocking(True)
                _in_thread(_relay, Connection(client.detach()), deliver)
        except (OSError, RuntimeError):  # a stranger, or out of descriptors or threads for now
            time.sleep(0.1)


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _helper_for(briefing: Briefing, memory: RunMemory, lane: int, lanes: int) -> Helper:
    run, nodes = briefing
    settings = dataclasses.replace(run.settings, mmap=False, stall_warning=0, stall_timeout=0)
    runtime = Runtime(run._replace(settings=settings), memory)
    return Helper(runtime.context, runtime.reader, runtime.resolver, lane, lanes, nodes)


class _FirstLane:
    """It takes runs from the trainer, listens for their messages, and passes both on."""

    def __init__(self, control: socket.socket, others: list[socket.socket]) -> None:
        self._control, self._others = control, others
        self._mutex = threading.Condition()
        self._runs = 0

    def serve(self) -> NoReturn:
        while True:
            wait([self._control])
            with self._mutex:  # so a run is always either counted, or waiting on the socket
                if not (handed := Briefing.receive(self._control)):
                    self._mutex.wait_for(lambda: not self._runs)
                    self._exit()
                self._runs += 1
            _in_thread(self._serve_run, *handed)

    def _serve_run(self, briefing: Briefing, channel: int, descriptor: int) -> None:
        listener, memory = socket.socket(fileno=channel), RunMemory(descriptor)
        pipes = [self._pipe_to(lane, briefing, descriptor) for lane in self._others]
        helper, sending = _helper_for(briefing, memory, 0, 1 + len(pipes)), threading.Lock()
        inbox = helper.inbox

        def to_every_lane(message: Message | None) -> None:
            inbox.put(message)
            try:
                with sending:
                    for pipe in pipes:
                        pipe.send(message)
            except OSError:
                if message:  # A lane has died. The next message starts a whole new helper.
                    os._exit(1)

        _in_thread(_listen, listener, to_every_lane)
        helper.serve()
        while pipes:
            with sending, pipes.pop() as pipe, contextlib.suppress(EOFError, OSError):
                pipe.send(None)
                pipe.recv()
        self._leave()
        RunState(memory).helper = 0
        with listener:
            listener.shutdown(socket.SHUT_RDWR)
        del helper
        gc.collect()

    def _pipe_to(self, lane: socket.socket, briefing: Briefing, memory: int) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            briefing.send(lane, theirs.fileno(), memory)
        return ours

    def _leave(self) -> None:
        """Exit, unless there are other runs."""
        with self._mutex:
            self._runs -= 1
            self._mutex.notify()
            if not self._runs and not self._is_run_waiting():
                self._control.shutdown(socket.SHUT_RD)  # the next run starts a new helper
                if not self._is_run_waiting():
                    self._exit()

    def _is_run_waiting(self) -> bool:
        try:
            return bool(self._control.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def _exit(self) -> NoReturn:
        for lane in self._others:
            lane.shutdown(socket.SHUT_WR)
        for _ in self._others:
            os.wait()
        os._exit(0)  # without waiting for requests that may hang


def _other_lane(control: socket.socket, lane: int, lanes: int) -> NoReturn:
    def serve_run(briefing: Briefing, channel: int, memory: int) -> None:
        helper, pipe = _helper_for(briefing, RunMemory(memory), lane, lanes), Connection(channel)
        _in_thread(_relay, pipe, helper.inbox.put)
        helper.serve()
        with contextlib.suppress(OSError):
            pipe.send(None)  # this lane has left the run
        del helper
        gc.collect()

    while handed := Briefing.receive(control):
        _in_thread(serve_run, *handed)
    os._exit(0)


def _fail(error: BaseException | None) -> NoReturn:
    """A run whose thread has failed must not seem served. Its next message starts a new helper."""
    traceback.print_exception(error)
    os._exit(1)


def _serve_the_node(descriptor: int) -> NoReturn:
    from ssdcache._peers.clients import decline

    job, settings, since, is_hurried = pickle.load(sys.stdin.buffer)
    listener = socket.socket(fileno=descriptor)
    os.environ[cluster.SWITCH] = "0"  # what it fetches comes from the source
    threading.excepthook = lambda failure: _fail(failure.exc_value)
    tune_for_fetching()
    changes = {"mmap": False, "immutable": False, "stall_warning": 0, "stall_timeout": 0}
    try:
        from ssdcache._peers.server import NodeServer

        runtime = Runtime.begin(
            dataclasses.replace(settings, **changes), since, is_node_server=True
        )
    except Exception as error:  # a broken library's import may raise anything
        decline(listener, f"its node server cannot start ({type(error).__name__}: {error})")
        os._exit(1)
    runtime.context.transfers.promise_not_to_fork()
    runtime.passes.watch_every_run()
    runtime.store.has_peers = True
    parts = runtime.context, runtime.reader, runtime.backends
    sys.excepthook = lambda _, error, __: _fail(error)
    server = NodeServer(
        listener, job, *parts, runtime.passes.check_for_a_peer, runtime.notices.warn
    )
    server.serve(is_hurried)
    runtime.close()
    os._exit(0)  # without waiting for calls that may hang


def main() -> None:
    if sys.argv[1] == NODE_SERVER:
        _serve_the_node(int(sys.argv[2]))
    descriptor, trainer, lanes = map(int, sys.argv[1:])
    control, others, first = socket.socket(fileno=descriptor), [], os.getpid()
    control.setblocking(True)
    threading.excepthook = lambda failure: _fail(failure.exc_value)
    tune_for_fetching()
    for lane in range(1, lanes):
        ours, theirs = control_pair()
        if not os.fork():
            control.close()
            exit_with(first)
            _other_lane(theirs, lane, lanes)
        theirs.close()
        others.append(ours)
    exit_with(trainer)
    _FirstLane(control, others).serve()


if __name__ == "__main__":
    main()
