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

import msgspec
from xxhash import xxh3_64_intdigest

from ssdcache._base.cluster import Cluster, node_name
from ssdcache._base.location import is_url
from ssdcache._base.notices import Warn
from ssdcache._base.processes import is_alive
from ssdcache._base.spawn import own_user_at
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._peers import calls
from ssdcache._peers.address import own_address
from ssdcache._peers.digest import OwnDigest
from ssdcache._peers.keys import Key
from ssdcache._peers.members import Members
from ssdcache._peers.origins import Origins
from ssdcache._peers.readable import Readable
from ssdcache._peers.roster import PROTOCOL, Card, Roster
from ssdcache._peers.router import Router
from ssdcache._peers.serving import Serving
from ssdcache._read.reader import Reader
from ssdcache._source.source import Backends
from ssdcache._transfer import wire
from ssdcache._transfer.node import options_hash
from ssdcache._transfer.wire import Alone, Greeting, Wants, Welcome

# All in seconds.
LINGER = 30.0  #: at most, for which a node that has finished serves those that have not
_TICK, _TIME_TO_LEAVE = 0.2, 2.0


class _Client:
    """A process of this node. One that is stopped holds up only its own thread."""

    def __init__(self, line: socket.socket) -> None:
        self.line, self.pid = line, own_user_at(line)
        self._outbox: SimpleQueue[wire.ToProcess | None] = SimpleQueue()
        self.send = self._outbox.put
        _in_thread(self._write)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._outbox.get():
                wire.send(self.line, message)


class NodeServer:
    def __init__(
        self,
        cluster: Cluster,
        context: FetchContext,
        reader: Reader,
        backends: Backends,
        check_a_pass: Callable[[], None],
        warn: Warn,
    ) -> None:
        store, origins, self._key = context.store, Origins(backends), Key.new()
        self._cluster, self._store = cluster, store
        self._readable = Readable(store.runs)
        self._seed = xxh3_64_intdigest(os.fsencode(f"{node_name()}\0{store.settings.directory}"))
        self._url_options = options_hash(store.settings)
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._clients: set[_Client] = set()
        self._reason: str | None = None  # why some nodes are missing, once that is known
        wake = functools.partial(self._tasks.put, lambda: None)
        self._members = Members(Roster(cluster.job), self._key, cluster.nodes, wake)
        self._serving = Serving(
            context, reader, origins, check_a_pass, self._readable.includes, warn
        )
        self._router = Router(
            self._seed, self._members, origins, self._serving, backends, self._tasks.put
        )

    def serve(self, listener: socket.socket) -> None:
        """Return when this node's processes have ended, and the other nodes' or the time is up."""
        listener.setblocking(True)
        listener.listen(1024)  # again, so that a process that connects learns our pid
        _in_thread(self._accept, listener)
        card = self._open_port()
        finished, most_up = threading.Event(), -1
        _in_thread(self._await_the_end, finished)
        while not finished.is_set():
            with contextlib.suppress(Empty):
                self._tasks.get(timeout=_TICK)()
                for _ in range(self._tasks.qsize()):
                    self._tasks.get()()
            reason = self._members.review()
            if card and self._members.has_met and (up := len(self._members.up())) > most_up:
                most_up = up  # and not when some leave, as they do when they finish
                self._explain(reason or self._members.why_incomplete())
            self._router.advance()
        listener.shutdown(socket.SHUT_RDWR)
        if card:
            _in_thread(self._members.leave, card).join(_TIME_TO_LEAVE)

    def _open_port(self) -> Card | None:
        key = self._key
        handlers: dict[calls.Rpc[Any, Any], Callable[[Any], Any]] = {
            calls.IS_BUSY: lambda _: bool(self._clients),
            calls.DIGEST: OwnDigest(self._store.index).unless,
            calls.FETCH: self._serving.respond,
        }
        try:
            host = own_address(self._cluster.first_node)
            self._grpc, address = calls.listen(host, key, self._members.certificates, handlers)
        except (OSError, ValueError) as error:
            self._members.has_met = True
            self._explain(f"This node shares its cache with no other: {error}.")
            return None
        name = ascii(node_name())[1:-1]
        card = Card(PROTOCOL, key.name, name, self._seed, address, key.certificate)
        self._members.join(card)
        return card

    def _explain(self, reason: str) -> None:
        self._reason = reason
        for client in list(self._clients):
            client.send(Alone(reason))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                client = _Client(listener.accept()[0])
            except (OSError, RuntimeError):  # a stranger, or out of descriptors or threads for now
                time.sleep(_TICK)
                continue
            self._clients.add(client)
            if self._reason is not None:
                client.send(Alone(self._reason))
            _in_thread(self._hear, client)

    def _hear(self, client: _Client) -> None:
        decode = msgspec.msgpack.Decoder(wire.ToServer).decode
        with contextlib.suppress(OSError, msgspec.DecodeError):
            while True:
                if isinstance(message := decode(wire.receive(client.line)), Greeting):
                    self._readable.widen(message.roots)
                    client.send(Welcome(os.getpid()))
                else:
                    self._tasks.put(functools.partial(self._take, client, message))
        self._clients.discard(client)
        client.send(None)

    def _take(self, client: _Client, batch: Wants) -> None:
        def may_share(location: bytes) -> bool:
            is_ours = batch.url_options == self._url_options or not is_url(location)
            return is_ours and self._readable.includes(location)

        self._router.add(batch, client.send, may_share)

    def _await_the_end(self, finished: threading.Event) -> None:
        busy_at = time.monotonic()
        while True:
            time.sleep(_TICK)
            for client in list(self._clients):  # whose forked children may hold its line open
                if not is_alive(client.pid):
                    client.line.shutdown(socket.SHUT_RDWR)
            if self._clients:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + LINGER or not (self._is_needed() or self._clients):
                break
        finished.set()
        self._tasks.put(lambda: None)

    def _is_needed(self) -> bool:
        members = self._members
        return not members.has_met or any(peer.is_busy() for peer in members.up())


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
