"""The helper's process: it fetches ahead for one run, so that its threads never slow the trainer's.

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

from ssdcache._base.processes import exit_with
from ssdcache._prefetch.client import Message, peer
from ssdcache._prefetch.helper import Helper
from ssdcache._run.memory import RunMemory
from ssdcache._runtime import Runtime

Deliver = Callable[[Message | None], None]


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
    runtime = Runtime(run._replace(settings=settings), RunMemory(int(sys.argv[2])))
    helper = Helper(runtime.context, runtime.reader, runtime.resolver, lane, lanes, nodes)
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
