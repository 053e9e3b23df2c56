"""For `ssdcache doctor`: whether a job's nodes reach each other, and how fast.

The doctors meet as node servers do, under the same TLS, but apart from any that are running.
"""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xxhash import xxh3_64_intdigest

from ssdcache._base.cluster import Cluster, node_name
from ssdcache._peers import calls
from ssdcache._peers.address import own_address
from ssdcache._peers.calls import CallError, Rpc
from ssdcache._peers.clients import in_thread
from ssdcache._peers.keys import Key
from ssdcache._peers.members import Membership
from ssdcache._peers.origins import Origins, machine
from ssdcache._peers.peer import Peer
from ssdcache._peers.roster import PROTOCOL, Card, Roster
from ssdcache._source.source import Backends

# All in seconds.
_MEET_WITHIN, _TIMED_FOR, _LONGEST_CALL, _LINGER, _POLL = 15.0, 1.0, 10.0, 45.0, 0.1
_MOST_TIMED, _CALLS_AT_ONCE, _PINGS, _BLOCK = 4, 4, 5, 4 << 20

_SEND_A_BLOCK: Rpc[bool, bytes] = Rpc("SendABlock", bool, bytes)
_Source = tuple[bytes, tuple[int, int], str]
_HAS_SOURCE: Rpc[_Source, bool] = Rpc("HasSource", _Source, bool)


class NodeCheck:
    """Once it is made, the other nodes' doctors can find it."""

    def __init__(self, cluster: Cluster, directory: str, backends: Backends) -> None:
        key, block, self._origins = Key.new(), os.urandom(_BLOCK), Origins(backends)
        self._members = Membership(
            Roster(f"{cluster.job} doctor"), key, cluster.nodes, lambda: None
        )
        self._nodes, self._began, self._is_busy = cluster.nodes, time.monotonic(), True
        self._card: Card | None = None
        handlers: dict[Rpc[Any, Any], Callable[[Any], Any]] = {
            calls.IS_BUSY: lambda _: self._is_busy,
            calls.DIGEST: lambda _: b"",
            _SEND_A_BLOCK: lambda _: block,
            _HAS_SOURCE: lambda source: self._origins.is_same(*source),
        }
        try:
            host = own_address(cluster.first_node)
            self._server, address = calls.listen(host, key, self._members.certificates, handlers)
        except (OSError, ValueError) as error:
            self._members.give_up(str(error))
            return
        seed = xxh3_64_intdigest(os.fsencode(f"{node_name()}\0{directory}"))
        name = ascii(node_name())[1:-1]
        self._card = Card(PROTOCOL, key.name, name, seed, address, key.certificate)
        self._members.join(self._card)

    def facts(self, root: bytes) -> dict[str, Any]:
        members = self._members
        while self._card and not members.is_complete():
            if time.monotonic() > self._began + _MEET_WITHIN:
                break
            time.sleep(_POLL)
        # Each node times those that follow it, so that each is timed by as many.
        peers = sorted(members.up(), key=lambda one: (one.card.node <= node_name(), one.card.node))
        notes = [members.why_incomplete()]
        source = root, self._origins.of(root), machine()
        with ThreadPoolExecutor(_MOST_TIMED * _CALLS_AT_ONCE) as threads:
            found = list(threads.map(lambda peer: _greet(peer, source), peers))
            began, timed = time.monotonic(), peers[:_MOST_TIMED] * _CALLS_AT_ONCE
            received = sum(threads.map(lambda peer: _receive(peer, began + _TIMED_FOR), timed))
            speed = round(received / (time.monotonic() - began))
        reached = [one for one in found if one]
        if silent := [peer.card for peer, one in zip(peers, found) if not one]:
            notes.append(f"{silent[0].node} stopped answering at {silent[0].address}.")
        elif peers and not received:
            notes.append("Small messages arrive, but large ones do not. Check the network's MTU.")
        if apart := [one["node"] for one in reached if not one["has_the_source"]]:
            notes.append(
                f"The source is another file system on {apart[0]}, so its files are not shared. "
                "Mount the same one at the same path on every node."
            )
        return {
            **{"node": node_name(), "address": self._card and self._card.address},
            **{"others": self._nodes - 1, "reached": reached, "bytes_per_s": speed},
            "notes": list(filter(None, notes)),
        }

    def close(self) -> None:
        """Leave once the others have measured this node too."""
        self._is_busy, until = False, time.monotonic() + _LINGER
        while time.monotonic() < until and any(peer.is_busy() for peer in self._members.up()):
            time.sleep(_POLL)
        if self._card:
            in_thread(self._members.leave).join(_LONGEST_CALL)  # its folder may hang
            self._server.stop(None)


def _greet(peer: Peer, source: _Source) -> dict[str, Any] | None:
    def round_trips() -> Iterator[float]:
        for _ in range(_PINGS):
            began = time.monotonic()
            peer.call(calls.IS_BUSY, True, _LONGEST_CALL)
            yield time.monotonic() - began

    with contextlib.suppress(CallError):
        return {
            **{"node": peer.card.node, "address": peer.card.address},
            "latency_ms": round(1000 * statistics.median(round_trips()), 3),
            "has_the_source": peer.call(_HAS_SOURCE, source, _LONGEST_CALL),
        }
    return None


def _receive(peer: Peer, until: float) -> int:
    size = 0
    with contextlib.suppress(CallError):
        while not size or time.monotonic() < until:
            size += len(peer.call(_SEND_A_BLOCK, True, _LONGEST_CALL))
    return size
