"""The node server's loop: this node's processes on one side, and the other nodes on the other."""

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from xxhash import xxh3_64_intdigest

from ssdcache._base.cluster import Cluster, node_name
from ssdcache._base.location import is_url
from ssdcache._base.notices import Warn
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._peers import calls
from ssdcache._peers.address import own_address
from ssdcache._peers.clients import TICK, Clients, Send, in_thread
from ssdcache._peers.digest import OwnDigest
from ssdcache._peers.keys import Key
from ssdcache._peers.marks import Marks
from ssdcache._peers.members import Membership
from ssdcache._peers.origins import Origins
from ssdcache._peers.readable import Readable
from ssdcache._peers.roster import PROTOCOL, Card, Roster
from ssdcache._peers.router import GATHER_FOR, Router
from ssdcache._peers.serving import Serving
from ssdcache._read.reader import Reader
from ssdcache._source.source import Backends
from ssdcache._transfer.node import options_hash
from ssdcache._transfer.wire import Greeting, Offer, ToServer, Wants

# All in seconds.
LINGER = 30.0  #: at most, for which a node that has finished serves those that have not
_TIME_TO_LEAVE = 2.0


class NodeServer:
    def __init__(
        self,
        listener: socket.socket,
        cluster: Cluster,
        context: FetchContext,
        reader: Reader,
        backends: Backends,
        check_a_pass: Callable[[int], int],
        warn: Warn,
    ) -> None:
        store, origins, self._key = context.store, Origins(backends), Key.new()
        self._cluster, self._store, self._backends = cluster, store, backends
        self._readable = Readable(store.runs)
        self._seed = xxh3_64_intdigest(os.fsencode(f"{node_name()}\0{store.settings.directory}"))
        self._url_options = options_hash(store.settings)
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._clients = Clients(listener, self._hear)
        wake = functools.partial(self._tasks.put, lambda: None)
        self._members = Membership(Roster(cluster.job), self._key, cluster.nodes, wake)
        self._marks = Marks(self._members)
        self._serving = Serving(
            context, reader, backends, origins, check_a_pass, self._readable.includes, warn
        )
        self._router = Router(
            self._seed, self._members, origins, self._serving, backends, self._tasks.put
        )

    def serve(self, is_hurried: bool) -> None:
        """Return when this node's processes have ended, and the other nodes' or the time is up.

        If it `is_hurried`, the job has already waited for its nodes, and does not do so again.
        """
        finished, members = threading.Event(), self._members
        self._clients.open()
        in_thread(self._open_port)  # looking up the first node's name may take long
        in_thread(self._await_the_end, finished)
        is_gathering = False
        while not finished.is_set():
            with contextlib.suppress(Empty):
                self._tasks.get(timeout=GATHER_FOR if is_gathering else TICK)()
                for _ in range(self._tasks.qsize()):
                    self._tasks.get()()
            if (reason := members.review(is_hurried)) is not None:
                self._clients.explain(reason)
            self._marks.review()
            is_gathering = self._router.advance()
        self._clients.close()
        in_thread(members.leave).join(_TIME_TO_LEAVE)

    def _open_port(self) -> None:
        key = self._key
        handlers: dict[calls.Rpc[Any, Any], Callable[[Any], Any]] = {
            calls.IS_BUSY: lambda _: bool(self._clients),
            calls.DIGEST: OwnDigest(self._store.index).unless,
            calls.FETCH: self._serving.respond,
            calls.MARK: self._marks.hear,
        }
        try:
            host = own_address(self._cluster.first_node)
            self._grpc, address = calls.listen(host, key, self._members.certificates, handlers)
        except (OSError, ValueError) as error:
            return self._members.give_up(str(error))
        name = ascii(node_name())[1:-1]
        self._members.join(Card(PROTOCOL, key.name, name, self._seed, address, key.certificate))

    def _hear(self, message: ToServer, send: Send) -> None:
        if isinstance(message, Greeting):
            self._readable.widen(message.roots)
        elif isinstance(message, Offer):
            in_thread(self._marks.tell, message, send)
        else:
            self._tasks.put(functools.partial(self._take, message, send))

    def _take(self, batch: Wants, send: Send) -> None:
        def may_share(location: bytes) -> bool:
            if is_url(location):  # it must lead to the same server for us as for the process
                endpoint = self._backends.backend(location).endpoint
                if batch.url_options != self._url_options or endpoint not in batch.endpoints:
                    return False
            return self._readable.includes(location)

        self._router.add(batch, send, may_share)

    def _await_the_end(self, finished: threading.Event) -> None:
        busy_at = time.monotonic()
        while True:
            time.sleep(TICK)
            self._clients.drop_the_dead()
            if self._clients:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + LINGER or not (self._is_needed() or self._clients):
                break
        finished.set()
        self._tasks.put(lambda: None)

    def _is_needed(self) -> bool:
        members = self._members
        return not members.has_met or any(peer.is_busy() for peer in members.up())
