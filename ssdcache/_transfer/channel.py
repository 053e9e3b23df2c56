"""How one fetcher's asks reach the threads that answer them, and its replies come back."""

import contextlib
import functools
import time
from collections.abc import Collection, Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from ssdcache._transfer.archives import neighbours
from ssdcache._transfer.asks import Ask, Attempt, RangeAsk, Reply
from ssdcache._transfer.crew import CrewLine
from ssdcache._transfer.transfers import Transfers

if TYPE_CHECKING:
    from ssdcache._transfer.peers import PeerLine

_MOST_STRAGGLERS = 16  # if more are late, the source is slow, and repeating them would not help
_AT_PEERS = 512  # open asks, enough for the threads of the owners
_FEWEST_THREADS = 4  # what to queue for, before the throttle has granted any
# Dealing with a batch of replies costs as much as several more of them, so with many asks open
# they are let pile up. Some rounds are queued for each thread, so that it stays busy meanwhile.
_GATHER_FROM, _GATHER_FOR, _GATHER_FOR_IN_C = 32, 0.003, 0.02
_ROUNDS, _ROUNDS_IN_C = 2, 4
_POLL, _POLL_IF_STARVED = 0.02, 0.002  # the second, while we wait for other processes or threads


class Channel:
    """Driven by one thread. Each ask gets a ticket, and one reply unless it is cancelled."""

    def __init__(self, transfers: Transfers, is_ahead: bool) -> None:
        self._transfers, self._pool, self._source = transfers, transfers.pool, transfers.source
        crew = self._pool.crew
        self._crew = CrewLine(crew, transfers.posix) if crew else None
        wake = functools.partial(self._deliver, [])
        self._peers = transfers.peers.line(is_ahead, wake) if transfers.peers else None
        self.has_peers = self._peers is not None
        self._open: dict[int, Ask] = {}
        self._attempts: dict[int, Attempt] = {}  # of an ask in C, only once a review has seen it
        self._riders: set[int] = set()  # open asks that come with another's read
        self._replies: SimpleQueue[list[Reply]] = SimpleQueue()
        self.sent = 0  #: how many asks, in all

    def capacity(self) -> int:
        """Return how many open asks keep the threads busy."""
        rounds = _ROUNDS_IN_C if self._is_mostly_in_c() else _ROUNDS
        reads = rounds * max(self._pool.width, _FEWEST_THREADS)
        return reads + len(self._riders) + _AT_PEERS * self.has_peers

    def send(self, asks: Sequence[Ask], private: Collection[int] = ()) -> range:
        """Start on some asks, and return their tickets. Call it often, if only with none.

        Those at the `private` places are for the source alone.
        """
        tickets = range(self.sent, self.sent + len(asks))
        if asks:
            self.sent, numbered = tickets.stop, list(zip(tickets, asks))
            self._open.update(numbered)
            if self._peers:
                shared = [one for at, one in enumerate(numbered) if at not in private]
                left = self._peers.send(shared, self._transfers.typical_size)
                numbered = left + [numbered[at] for at in private]
            self._send_to_source(numbered)
        self._pool.adjust()
        return tickets

    def take(self, wait: bool, elsewhere: int = 0) -> list[Reply]:
        """Return the replies that have come, or `wait` a moment for some.

        The caller may also be waiting for a number of things to arrive `elsewhere`.
        """
        crew, count = self._crew, len(self._open)
        if wait and count + elsewhere >= _GATHER_FROM:
            if crew:
                longest = _GATHER_FOR_IN_C if self._is_mostly_in_c() else _GATHER_FOR
                crew.gather((count - len(self._riders) + elsewhere) // _ROUNDS_IN_C, longest)
            else:
                time.sleep(_GATHER_FOR)
        at_source = count - (len(self._peers.open) if self._peers else 0)
        timeout = wait * (_POLL_IF_STARVED if elsewhere or at_source > self._pool.width else _POLL)
        replies = self._take_from_c(crew, timeout) if crew else []
        timeout *= not crew
        with contextlib.suppress(Empty):
            replies += self._replies.get(bool(timeout), timeout)
            while True:
                replies += self._replies.get_nowait()
        replies = self._close_asks(replies, count) if replies else replies
        return self._with_those_of_peers(self._peers, replies) if self._peers else replies

    def review(self, slow_after: float) -> list[int]:
        """Repeat what seems to hang. Call it a few times a second.

        If the link has held up an ask for some seconds, return the tickets of all that are slow
        but not hung: those that it holds up, and those that are queued behind them.
        """
        for ticket, began, size in self._crew.running() if self._crew else ():
            if ticket in self._open and not (attempt := self._attempt(ticket)).is_repeated:
                attempt.began, attempt.size = began, size
        now, crowd, held_up, is_slow = time.monotonic(), len(self._open), [], False
        if self._peers:  # The node server has its own limits, after which the source is asked.
            is_slow = self._peers.review() > slow_after
        for ticket, attempt in self._attempts.items():
            attempt.crowd, ask = max(attempt.crowd, crowd), self._open[ticket]
            taken = now - attempt.began if attempt.began else 0
            if 0 < taken < self._transfers.link.transfer_time(attempt):
                held_up.append(ticket)
                is_slow |= taken > slow_after
            elif crowd <= _MOST_STRAGGLERS and not attempt.is_repeated:
                attempt.is_repeated = taken > self._transfers.patience(type(ask))
                if attempt.is_repeated:
                    self._submit(ask, attempt)
        queued = (ticket for ticket in self._open if not self.began(ticket))
        return [*held_up, *queued] if is_slow else []

    def outdated(self) -> list[int]:
        """Return the tickets of the open asks whose copies the source is known to have replaced."""
        return [ticket for ticket, attempt in self._attempts.items() if attempt.is_outdated]

    def began(self, ticket: int) -> float:
        """Return when an ask left the queue, or 0 if it had not by the last review."""
        return attempt.began if (attempt := self._attempts.get(ticket)) else 0

    def cancel(self, ticket: int) -> None:
        del self._open[ticket]
        self._riders.discard(ticket)
        if attempt := self._attempts.pop(ticket, None):
            attempt.is_over = True
        if self._crew:
            self._crew.cancel(ticket)

    def close(self) -> None:
        """Cancel all that is open."""
        for attempt in self._attempts.values():
            attempt.is_over = True
        self._open.clear()
        self._riders.clear()
        self._attempts.clear()
        if self._crew:
            self._crew.close()
        self._transfers.rest()

    def _is_mostly_in_c(self) -> bool:
        elsewhere = len(self._attempts) + (len(self._peers.open) if self._peers else 0)
        return len(self._open) > 2 * elsewhere and self._crew is not None

    def _with_those_of_peers(self, peers: "PeerLine", from_source: list[Reply]) -> list[Reply]:
        peers.note_source(from_source)
        replies, left = peers.take(self._open)
        if left:
            self._send_to_source(left)
        asks = [self._open.pop(reply.ticket) for reply in replies]
        sizes = [
            0 if reply.data is None else reply.size
            for ask, reply in zip(asks, replies)
            if type(ask) is not RangeAsk
        ]
        self._transfers.learn_sizes(sizes)
        return from_source + replies

    def _attempt(self, ticket: int) -> Attempt:
        return self._attempts.get(ticket) or self._attempts.setdefault(ticket, Attempt(ticket))

    def _send_to_source(self, asks: list[tuple[int, Ask]]) -> None:
        left = self._crew.send(asks) if self._crew else asks
        groups, others = neighbours(left)
        for ticket, ask in others:
            self._submit(ask, self._attempt(ticket))
        for group in groups:
            self._riders.update(list(group.asks)[1:])
            if self._crew and (archive := self._source.archives.for_direct_reads(group.first)):
                self._crew.send_together(group, archive)
            else:
                attempts = list(map(self._attempt, group.asks))
                self._pool.submit(self._source.answer_together, (group, attempts), self._deliver)

    def _submit(self, ask: Ask, attempt: Attempt, failure: OSError | None = None) -> None:
        self._pool.submit(self._source.answer, (ask, attempt, failure), self._deliver)

    def _deliver(self, replies: list[Reply]) -> None:
        self._replies.put(replies)
        if self._crew:
            self._crew.wake()

    def _take_from_c(self, crew: CrewLine, timeout: float) -> list[Reply]:
        replies, unfinished = crew.take(timeout if self._replies.empty() else 0, self._open)
        for ticket, failure, is_outdated in unfinished:
            (attempt := self._attempt(ticket)).is_outdated |= is_outdated
            self._submit(self._open[ticket], attempt, failure)
        if (health := self._transfers.health).is_in_doubt:
            for reply in replies:
                health.answered(self._open[reply.ticket].location)
        return replies

    def _close_asks(self, replies: list[Reply], crowd: int) -> list[Reply]:
        """Return the replies that count: not the slower of two, nor one that was cancelled."""
        counted, asks, crowds, attempts = [], [], [], self._attempts
        for reply in replies:
            if ask := self._open.pop(ticket := reply.ticket, None):
                counted.append(reply)
                asks.append(ask)
                crowds.append(crowd)
                if attempts and (attempt := attempts.pop(ticket, None)):
                    attempt.is_over, crowds[-1] = True, max(crowd, attempt.crowd)
                    if attempt.is_repeated and self._crew:
                        self._crew.cancel(ticket)
        if self._riders:
            self._riders.difference_update([reply.ticket for reply in counted])
        self._transfers.learn(asks, counted, crowds)
        return counted
