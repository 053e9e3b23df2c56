"""The filler's connection to its node server, which keeps that running for as long as the job."""

import contextlib
import json
import socket
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ssdcache._base.cluster import Cluster
from ssdcache._base.settings import Settings
from ssdcache._enable.board import ALONE, CLUSTER, HAS_OFFERS, MET, PEERS
from ssdcache._enable.fill.file import OpenFile
from ssdcache._enable.job import Job
from ssdcache._run.memory import RunMemory
from ssdcache._run.state import RunState
from ssdcache._source.source import Backends
from ssdcache._transfer.node import Deliver, NodeClient
from ssdcache._transfer.peers import is_sound
from ssdcache._transfer.wire import Answers, Outcome, Terms, Want

# All in seconds.
_REVIEW_EVERY, _TELL_EVERY = 0.2, 1.0
_REST = 0.05  # after telling, unless a writer waits, so that many new files are told together


class Received(NamedTuple):
    data: memoryview
    is_from_peer: bool  #: else this node is its owner, and has fetched it for all


class NodeLink:
    """Any thread may call it."""

    def __init__(self, job: Job, settings: Settings, since: int, words: "memoryview[int]") -> None:
        self._job, self._settings, self._words = job, settings, words
        self._state = RunState(RunMemory.create(0))
        self._state.since = since
        self._mutex, self._cluster = threading.Lock(), 0
        self._client: NodeClient | None = None
        self._writers: deque[socket.socket] = deque()
        self._has_offers, self._is_awaited = threading.Event(), threading.Event()
        self._why_alone: str | None = None
        threading.Thread(target=self._keep_telling, daemon=True).start()

    def fetch(self, file: OpenFile, span: range | None, from_a_holder: bool) -> Received | None:
        """Get a range within a part, or all of a small file, unless no node gives it.

        Unless it must come `from_a_holder`, its owner fetches it if need be.
        """
        if self._words[PEERS] == ALONE:
            return None
        start, length, largest = (span.start, len(span), 0) if span else (0, 0, file.size)
        want = Want(
            file.path, largest, file.version, file.size, start, length, is_own=from_a_holder
        )
        batch = self._ask(lambda to, then: to.send([want], [0], Terms(), length or largest, then))
        if is_sound(want, answer := batch.answers[0]) and answer.data is not None:
            return Received(answer.data, batch.is_from_peer)
        return None

    def tell(self, writer: socket.socket | None) -> None:
        """Have the marks that are on offer sent, and then hang up on a writer who waits."""
        if writer:
            self._writers.append(writer)
            self._is_awaited.set()
        self._has_offers.set()

    def _keep_telling(self) -> None:
        """Each round also shows whether there are peers, and replaces a server that is lost."""
        while True:
            self._has_offers.clear()
            self._is_awaited.clear()
            writers = [self._writers.popleft() for _ in range(len(self._writers))]
            self._words[HAS_OFFERS] = False
            (answer,) = self._ask(lambda to, then: to.tell(self._job.folder, then)).answers
            self._words[PEERS] = MET if answer.outcome is Outcome.FOUND else ALONE
            for writer in writers:
                writer.close()
            self._is_awaited.wait(_REST)
            self._has_offers.wait(_TELL_EVERY)

    def _ask(self, send: Callable[[NodeClient, Deliver], None]) -> Answers:
        answers: SimpleQueue[Answers] = SimpleQueue()
        send(client := self._latest_client(), answers.put)
        while True:
            self._note_why_alone(client.why_alone)
            with contextlib.suppress(Empty):
                found = answers.get(timeout=_REVIEW_EVERY)
                self._note_why_alone(client.why_alone)
                return found
            client.review()

    def _note_why_alone(self, reason: str) -> None:
        with self._mutex:
            if reason != self._why_alone:
                self._why_alone = reason
                self._job.put("peers-filler", json.dumps(reason).encode())

    def _latest_client(self) -> NodeClient:
        """A launcher that restarts its ranks may make them another cluster."""
        with self._mutex:
            if not self._client or self._cluster != self._words[CLUSTER]:
                if self._client:
                    self._client.close()
                self._cluster, settings = self._words[CLUSTER], self._settings
                cluster = Cluster(*json.loads(self._job.get("cluster") or b""))
                backends = Backends(settings.storage_options, settings.max_in_flight)
                self._client = NodeClient(cluster, settings, self._state, backends, _ignore)
            return self._client


def _ignore(*warning: object) -> None:
    """The job's last line says why a node is alone."""
