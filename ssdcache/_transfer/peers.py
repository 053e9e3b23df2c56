"""One channel's way to the other nodes. What they do not give is left for the source."""

import time
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue

from xxhash import xxh3_64_intdigest

from ssdcache._base.cluster import Cluster
from ssdcache._base.notices import Warn
from ssdcache._base.settings import Settings
from ssdcache._run.counters import Counters
from ssdcache._run.state import RunState
from ssdcache._source.archives.paths import index_candidates
from ssdcache._source.source import Backends
from ssdcache._transfer.asks import (
    NO_BYTES,
    Ask,
    FileAsk,
    MemberAsk,
    Purpose,
    RangeAsk,
    Reply,
    TableAsk,
)
from ssdcache._transfer.choice import PeerChoice, read_clocks
from ssdcache._transfer.node import NodeClient
from ssdcache._transfer.wire import Answer, Answers, Outcome, Terms, Want

_ANY_SIZE = 1 << 62


def is_sound(want: Want, answer: Answer) -> bool:
    """Tell whether an answer is all that was wanted, in the right version, and undamaged."""
    expected = want.member.size if want.member else want.length or want.size or answer.size
    if answer.outcome is not Outcome.FOUND or answer.size != expected:
        return False
    if not answer.version or want.version not in (0, answer.version):
        return False
    if (data := answer.data) is None:
        return not want.length and answer.size > want.largest
    return len(data) == answer.size and xxh3_64_intdigest(data) == answer.checksum


class Peers:
    """What one process's channels share."""

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        state: RunState,
        backends: Backends,
        counters: Counters,
        warn: Warn,
    ) -> None:
        self.client = NodeClient(cluster, settings, state, backends, warn)
        self.state, self.choice = state, PeerChoice(lambda: read_clocks(counters))

    def line(self, is_ahead: bool, wake: Callable[[], None]) -> "PeerLine":
        return PeerLine(self, is_ahead, wake)

    def announce_a_pass(self) -> None:
        """From now on, what any rank of this node gets from a peer must be fresh enough for it."""
        self.client.send([], [], self.terms(), 0, lambda _: None)

    def terms(self) -> Terms:
        state = self.state
        return Terms(state.since and max(state.since, state.started), state.pass_began)


class PeerLine:
    def __init__(self, peers: Peers, is_ahead: bool, wake: Callable[[], None]) -> None:
        self._peers, self._is_ahead, self._wake = peers, is_ahead, wake
        self._answers: SimpleQueue[Answers] = SimpleQueue()
        #: By ticket: the want, when it was sent, and the earliest check that it accepts.
        self.open: dict[int, tuple[Want, float, int]] = {}
        self._sent_at: dict[int, float] = {}  # of the asks that are at the source instead

    def send(self, asks: Sequence[tuple[int, Ask]], size: int) -> list[tuple[int, Ask]]:
        """Pass on those that another node could answer, by their tickets. Return the others."""
        peers, now = self._peers, time.monotonic()
        wants, tickets, others = [], [], []
        is_worth_it, is_own = peers.choice.prefers_peers(now), peers.state.reads_by_home()
        for ticket, ask in asks:
            if is_worth_it and (want := self._want(ask, is_own)):
                wants.append(want)
                tickets.append(ticket)
            else:
                others.append((ticket, ask))
                self._sent_at[ticket] = now
        if wants:
            terms = peers.terms()
            self.open.update((one, (want, now, terms.since)) for one, want in zip(tickets, wants))
            peers.client.send(wants, tickets, terms, size, self._deliver)
        return others

    def take(self, asks: Mapping[int, Ask]) -> tuple[list[Reply], list[tuple[int, Ask]]]:
        """Return the replies that have come, and the open asks that no node has answered."""
        replies, left, now = [], [], time.monotonic()
        while not self._answers.empty():
            batch, sound = self._answers.get(), 0
            for ticket, answer in zip(batch.numbers, batch.answers):
                want, sent_at, since = self.open.pop(ticket)
                if ticket not in asks:
                    continue
                if is_sound(want, answer):
                    # The peer has vouched for `since`, though the call's time blurs the age.
                    asked = max(batch.sent - answer.age, since, 1)
                    origin = batch.is_from_peer, _is_borrowed(asks[ticket], want, batch)
                    replies.append(_reply(ticket, answer, asked, now - sent_at, *origin))
                    sound += 1
                else:
                    left.append((ticket, asks[ticket]))
                    self._sent_at[ticket] = now
            if batch.is_from_peer:
                self._peers.choice.learn_from_peers([batch.transit] * sound)
        if not asks:  # any that remain were cancelled
            self._sent_at.clear()
        return replies, left

    def review(self) -> float:
        """Look after the node server, and return the seconds since the oldest ask was sent."""
        if not self.open:
            return 0
        self._peers.client.review()
        _, sent_at, _ = next(iter(self.open.values()))
        return time.monotonic() - sent_at

    def note_source(self, replies: Sequence[Reply]) -> None:
        """Learn how long the source takes to send bytes, with the wait for a thread."""
        now, sent = time.monotonic(), [self._sent_at.pop(one.ticket, 0) for one in replies]
        taken = [now - at for at, one in zip(sent, replies) if at and one.data is not None]
        self._peers.choice.learn_from_source(taken)

    def _want(self, ask: Ask, is_own: bool) -> Want | None:
        if type(ask) is FileAsk and not ask.copy and ask.largest != NO_BYTES:
            return Want(ask.location, ask.largest, is_own=is_own)
        if type(ask) is MemberAsk and not ask.copy:
            (size, version), member = ask.archive, ask.member
            return Want(ask.location, ask.largest, version, size, 0, 0, ask.path, member, is_own)
        if type(ask) is RangeAsk and len(ask.spans) == 1 and ask.file.version:
            # What is read on demand may well be a checkpoint, which every node reads.
            is_own &= self._is_ahead or ask.purpose is Purpose.MEMBER
            size, version = ask.file
            return Want(ask.location, 0, version, size, *ask.spans[0], is_own=is_own)
        if type(ask) is TableAsk and not (ask.copy or ask.listed or ask.indexes.is_required):
            archive = ask.location[:-1]  # without an index, a scan may read all of it
            if list(ask.indexes.candidates) == list(index_candidates(archive)):
                return Want(archive, _ANY_SIZE, is_table=True)
        return None

    def _deliver(self, answers: Answers) -> None:
        self._answers.put(answers)
        self._wake()


def _is_borrowed(ask: Ask, want: Want, batch: Answers) -> bool:
    """This node's server keeps a range of a member too, under the key of its archive."""
    is_of_member = type(ask) is RangeAsk and ask.purpose is Purpose.MEMBER
    return not (want.is_own or want.is_table) and (batch.is_from_peer or is_of_member)


def _reply(ticket: int, answer: Answer, asked: int, seconds: float, *origin: bool) -> Reply:
    found = answer.size, answer.version, answer.checksum, answer.data
    return tuple.__new__(Reply, (ticket, None, asked, seconds, *found, False, *origin))
