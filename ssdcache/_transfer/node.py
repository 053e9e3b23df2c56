"""A process's connection to its node server, which it starts if there is none.

The *node server* is the one process of a job on a node that talks to the other nodes. It listens on
an abstract Unix socket, and binding that name elects the process that starts it. A server that is
stopped keeps its name, so its successor takes the next.
"""

import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import psutil
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ssdcache._base import threads
from ssdcache._base.cluster import Cluster, node_name, roots_of_the_job
from ssdcache._base.location import is_url
from ssdcache._base.notices import Notice, Warn
from ssdcache._base.processes import JOB_SIGNALS, is_working
from ssdcache._base.settings import Settings
from ssdcache._base.spawn import NODE_SERVER, own_user_at, start_helper, starting
from ssdcache._run.state import RunState
from ssdcache._source.source import Backends
from ssdcache._transfer import wire
from ssdcache._transfer.wire import (
    Alone,
    Answer,
    Answers,
    Greeting,
    Offer,
    Outcome,
    Terms,
    Want,
    Wants,
    Welcome,
)

_MOST_SERVERS = 4  # at once, of which all but one are stopped
_FIRST_PAUSE, _LONGEST_PAUSE, _GOOD_WHILE = 0.05, 60.0, 30.0  # seconds, between starts
_SEND_TIMEOUT = struct.pack("ll", 2, 0)
# Seconds without a welcome, and without any answer. The server's own limits are well below that.
_LONGEST_START, _LONGEST_WAIT = 30.0, 120.0
_NOT_FOUND = Answer(Outcome.LACKING)
_NOT_MET = "This node finished before it had found all the others through SSDCACHE_PEER_DIR."

#: The jobs in which this process has waited in vain for late nodes, or has lost a server.
_hurried: set[Cluster] = set()


class ServerBriefing(NamedTuple):
    cluster: Cluster
    settings: Settings
    since: int
    is_hurried: bool  #: it is not to wait for late nodes


#: It takes some answers, each numbered by its want's tag. It is called on any thread.
Deliver = Callable[[Answers], None]


def options_hash(settings: Settings) -> int:
    return xxh3_64_intdigest(repr(sorted(settings.storage_options.items())).encode())


class NodeClient:
    """Any thread may call it. Each want gets one answer, if only that it is lacking."""

    def __init__(
        self, cluster: Cluster, settings: Settings, state: RunState, backends: Backends, warn: Warn
    ) -> None:
        self._cluster, self._settings, self._state, self._warn = cluster, settings, state, warn
        self._url_options, self._backends = options_hash(settings), backends
        self._mutex = threading.RLock()
        self._line: socket.socket | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._open: dict[int, tuple[int, Deliver]] = {}  # by number: the tag, and who wants it
        self._numbers = self._server = 0  # the second is a pid, once we know it
        self._pause = self._retry_at = self._connected_at = self._heard_at = 0.0
        self.why_alone = _NOT_MET  #: empty once this node has shared with all the others

    def connect(self) -> bool:
        """Tell whether there is a server to ask. It lasts while anyone is connected."""
        with self._mutex:
            if not self._line and (now := time.monotonic()) >= self._retry_at:
                had_worked = self._connected_at and now - self._connected_at > _GOOD_WHILE
                self._pause = _FIRST_PAUSE if had_worked else 2 * self._pause + _FIRST_PAUSE
                self._retry_at, self._connected_at = now + min(self._pause, _LONGEST_PAUSE), now
                with contextlib.suppress(OSError, RuntimeError, TypeError, pickle.PicklingError):
                    wire.send(line := self._reach_a_server(), Greeting(roots_of_the_job()))
                    threads.start(self._listen, line)
                    self._line = line
            return self._line is not None

    def send(
        self, wants: list[Want], tags: Sequence[int], terms: Terms, size: int, deliver: Deliver
    ) -> None:
        """Ask for some wants, each of which is expected to bring about `size` bytes."""
        urls = [want.location for want in wants if is_url(want.location)]
        route = self._url_options, {self._backends.backend(url).endpoint for url in urls}
        self._ask(
            lambda first: Wants(os.getpid(), first, wants, terms, size, *route), tags, deliver
        )

    def tell(self, job_folder: str, deliver: Deliver) -> None:
        """Have the other nodes told what a job under `run` has written."""
        self._ask(lambda number: Offer(number, job_folder), [0], deliver)

    def _ask(
        self, message: Callable[[int], wire.ToServer], tags: Sequence[int], deliver: Deliver
    ) -> None:
        with self._mutex:
            self._heard_at = self._heard_at if self._open else time.monotonic()
            first, self._numbers = self._numbers, self._numbers + len(tags)
            self._open.update((first + at, (tag, deliver)) for at, tag in enumerate(tags))
            try:
                if not (self.connect() and self._line):
                    raise ConnectionRefusedError
                wire.send(self._line, message(first))
            except BaseException as error:  # an interrupt, too, may have left half a message
                self._hang_up(self._line)
                if not isinstance(error, OSError):
                    raise

    def review(self) -> None:
        """Give up on a server that is stopped. Call it a few times a second while waiting."""
        with self._mutex:
            quiet = time.monotonic() - self._heard_at
            is_lost = not is_working(self._server) if self._server else quiet > _LONGEST_START
            if self._open and (is_lost or quiet > _LONGEST_WAIT):
                self._hang_up(self._line)

    def close(self) -> None:
        with self._mutex:
            self._retry_at = float("inf")
            self._hang_up(self._line)

    def _hang_up(self, line: socket.socket | None) -> None:
        with self._mutex:
            if line is not self._line:
                return
            self._line, self._server = None, 0
            if line and self._retry_at < float("inf"):
                _hurried.add(self._cluster)
            if line:  # forked children hold it open, so closing would not do
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
            numbers = list(self._open)
            self._pass_on(Answers(numbers, [_NOT_FOUND] * len(numbers)))

    def _listen(self, line: socket.socket) -> None:
        decode = msgspec.msgpack.Decoder(wire.ToProcess).decode
        with line:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                while True:
                    if isinstance(message := decode(wire.receive(line)), Welcome):
                        with self._mutex:  # by which `connect` has set the line
                            self._server = message.pid if line is self._line else self._server
                    elif isinstance(message, Alone):
                        self._note(message.reason)
                    else:
                        self._heard_at = time.monotonic()
                        self._pass_on(message)
            self._hang_up(line)

    def _note(self, reason: str) -> None:
        """A server that starts again after the others have finished must not say that none came."""
        if reason:
            _hurried.add(self._cluster)
        self.why_alone = self.why_alone and reason
        if self.why_alone and not roots_of_the_job():  # else the job's last line says it
            self._warn(Notice.PEERS, reason)

    def _pass_on(self, message: Answers) -> None:
        by_asker: dict[Deliver, Answers] = {}
        for number, answer in zip(message.numbers, message.answers):
            if found := self._open.pop(number, None):
                tag, deliver = found
                if deliver not in by_asker:
                    by_asker[deliver] = msgspec.structs.replace(message, numbers=[], answers=[])
                by_asker[deliver].numbers.append(tag)
                by_asker[deliver].answers.append(answer)
        for deliver, answers in by_asker.items():
            deliver(answers)

    def _reach_a_server(self) -> socket.socket:
        # Processes with other mounts or another cache would not mean the same by a path.
        mounts = os.readlink("/proc/self/ns/mnt")
        ours = (self._cluster.job, node_name(), self._settings.directory, mounts)
        name = f"\0ssdcache-node-{os.geteuid()}-{xxh3_64_hexdigest(ascii(ours).encode())}"
        for address in (f"{name}-{number}" for number in range(_MOST_SERVERS)):
            # Another user may hold the name, and a stopped server's backlog fills up in time.
            taken = contextlib.suppress(PermissionError, BlockingIOError)
            with taken, socket.socket(socket.AF_UNIX) as line:
                line.setblocking(False)
                try:
                    line.connect(address)
                except ConnectionRefusedError:
                    self._start_server(address)
                    line.connect(address)
                listening = own_user_at(line)
                if is_working((server := _server_behind(listening, address)) or listening):
                    self._server, kept = server, line.dup()
                    kept.setblocking(True)  # whatever default timeout the script has set
                    kept.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
                    return kept
        raise ConnectionRefusedError

    def _start_server(self, address: str) -> None:
        facts = self._cluster, self._settings, self._state.since, self._cluster in _hurried
        briefing = pickle.dumps(ServerBriefing(*facts))
        with starting, socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address)
            except OSError:  # another process is starting it
                return time.sleep(_FIRST_PAUSE)
            listener.listen(1024)
            if self._child:
                self._child.poll()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
            try:  # It outlasts us, so it must hold none of the job's pipes.
                self._child = start_helper(
                    [NODE_SERVER, listener.fileno(), address[1:]],
                    listener.fileno(),
                    stdin=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            assert self._child.stdin
            with self._child.stdin as pipe:  # it may hold credentials
                pipe.write(briefing)


def _server_behind(pid: int, address: str) -> int:
    """Return the server's pid, or 0. Until it has started up, the socket gives its starter's."""
    with contextlib.suppress(psutil.Error):
        if address[1:] in (process := psutil.Process(pid)).cmdline():
            return pid
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                if address[1:] in child.cmdline():
                    return child.pid
    return 0
