"""Taking each want of this node's processes to a node that has it, then its owner, then back.

A want that comes back unanswered is the asker's to fetch from the source. One thread drives this;
the calls wait in others.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from ssdcache._peers import digest
from ssdcache._peers.calls import FETCH, MOST_WANTS, CallError, Fetch, Wanted
from ssdcache._peers.members import Membership
from ssdcache._peers.origins import UNSHARED, Origins, SourceId, machine
from ssdcache._peers.peer import Peer
from ssdcache._peers.serving import LACKING, LONGEST_RANGE, Serving
from ssdcache._source.source import Backends
from ssdcache._transfer.wire import Answer, Answers, Outcome, Terms, Want, Wants

_MOST_CALLS, _BYTES_IN_A_CALL = 4, 4 << 20  # on one way at once; more wants wait, and go together
#: A call costs as much as a dozen wants. So beside an open one, a short queue waits some seconds.
_WORTH_A_CALL, GATHER_FOR = 32, 0.01
_MOST_THREADS = 512
_MOST_HOLDERS_TRIED, _MOST_CALLS_FOR_A_WANT = 2, 8
#: Seconds, after which a peer that is there has had its chance with a call. The asker then goes to
#: the source for those wants alone.
_LONGEST_CALL, _LONGEST_CALL_FOR_TABLES = 20.0, 100.0
_MOST_MISMATCHES = 3  # of versions, in one file system, before a peer is taken to have another
_DIGEST_AGE, _DIGEST_AGE_FOR_A_NODE = 0.5, 0.1  # seconds

Reply = Callable[[Answers], None]
#: A peer, and whether it is asked as the owner. An owner may wait for a claim, whose holder waits
#: for a node that seems to have the file. In one call or queue, two such could await each other.
Way = tuple[Peer, bool]


@dataclass(slots=True, eq=False)
class Errand:
    """One want on its way."""

    want: Want
    number: int
    batch: Wants
    reply: Reply
    origin: SourceId
    is_with_owner: bool = False
    calls: int = 0
    tried: list[Peer] = field(default_factory=list)  #: those that seemed to have it


class Router:
    def __init__(
        self,
        seed: int,
        members: Membership,
        origins: Origins,
        serving: Serving,
        backends: Backends,
        later: Callable[[Callable[[], None]], None],
    ) -> None:
        """`later` has the driving thread make a call."""
        self._seed, self._members, self._origins = seed, members, origins
        self._serving, self._backends, self._later = serving, backends, later
        self._unrouted: list[Errand] = []
        self._queues: defaultdict[Way, deque[Errand]] = defaultdict(deque)
        self._calls: Counter[Way] = Counter()
        self._called_at: dict[Way, float] = {}
        self._mismatches: dict[tuple[Peer, SourceId], int] = {}  # 0 once a version has matched
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._has_had_gaps = False

    def add(self, batch: Wants, reply: Reply, may_share: Callable[[bytes], bool]) -> None:
        if (began := batch.terms.pass_began) > self._serving.pass_began:
            self._serving.pass_began = began
            self._threads.submit(self._serving.check_with_the_ranks, began)
        errands = [
            Errand(want, number, batch, reply, self._origins.of(want.location))
            for number, want in enumerate(batch.wants, batch.first)
        ]
        refused: list[Errand] = []
        for errand in errands:
            is_shared = errand.origin is not UNSHARED and may_share(errand.want.location)
            is_shared &= errand.want.length <= LONGEST_RANGE
            (self._unrouted if is_shared else refused).append(errand)
        _give_back(refused)

    def advance(self) -> bool:
        """Send off what can go. Tell whether more is being gathered, to go in a moment."""
        if not self._members.has_met:
            return False
        self._has_had_gaps |= not self._members.is_complete()
        for way in [(peer, as_owner) for peer, as_owner in self._queues if not peer.is_up]:
            self._unrouted += self._queues.pop(way)
        if errands := self._unrouted:
            self._unrouted = []
            self._route(errands)
        is_gathering, now = False, time.monotonic()
        for way, queue in self._queues.items():
            while queue and self._calls[way] < _MOST_CALLS:
                is_early = self._calls[way] and now < self._called_at[way] + GATHER_FOR
                if is_early and len(queue) < _WORTH_A_CALL and not queue[0].want.length:
                    is_gathering = True
                    break
                self._calls[way] += 1
                self._called_at[way] = now
                self._threads.submit(self._call, way, _next_call(queue))
        return is_gathering

    def _route(self, errands: list[Errand]) -> None:
        peers = self._members.up()
        # While every file goes to its owner, a new digest would tell nothing new. But a filler may
        # have had a part from the source.
        if self._has_had_gaps or any(one.want.is_own or one.want.length for one in errands):
            for peer in peers:
                peer.refresh_digest(max(_DIGEST_AGE, _DIGEST_AGE_FOR_A_NODE * len(peers)))
        keys, hashes = digest.keys_of([errand.want for errand in errands], self._backends)
        ranks = digest.ranks(hashes, [*(peer.card.seed for peer in peers), self._seed])
        has = np.zeros(ranks.shape, bool)
        origins = {errand.origin for errand in errands}
        for column, peer in enumerate(peers):
            has[:, column] = digest.holds(peer.digest, keys)
            if foreign := {one for one in origins if self._is_foreign(peer, one)}:
                ranks[[errand.origin in foreign for errand in errands], column] = 0
        for row, errand in enumerate(errands):
            if errand.tried:
                is_spent = len(errand.tried) >= _MOST_HOLDERS_TRIED
                has[row, :-1] &= [not (is_spent or peer in errand.tried) for peer in peers]
        offers, own = ranks * has, []
        owners, holders, are_held = ranks.argmax(1), offers.argmax(1), offers.max(1) > 0
        choices = zip(owners.tolist(), holders.tolist(), are_held.tolist())
        for errand, (owner, holder, is_held) in zip(errands, choices):
            chosen = holder if is_held else owner
            errand.is_with_owner = chosen == owner and not errand.want.is_own
            if chosen < len(peers) and (is_held or errand.is_with_owner):
                self._queues[peers[chosen], errand.is_with_owner].append(errand)
            else:
                own.append(errand)
        self._keep_here(own)

    def _keep_here(self, errands: list[Errand]) -> None:
        """The asker fetches these under a claim, which serving a peer would honour.

        But a range may be claimed under the key of a standalone file's part, or not at all. Nor
        does a filler, which alone knows a whole file's size, make a claim.
        """
        left = []
        for errand in errands:
            want = errand.want
            is_ours = errand.is_with_owner and want.size and not want.member
            if is_ours and not self._serving.is_claimed_by(errand.batch.pid, want):
                self._threads.submit(self._serve_here, errand)
            else:
                left.append(errand)
        _give_back(left)

    def _serve_here(self, errand: Errand) -> None:
        answers, sent = [LACKING], time.time_ns()
        try:
            batch = errand.batch
            answers = self._serving.answer([errand.want], [True], batch.terms, [], batch.pid)
        finally:
            errand.reply(Answers([errand.number], answers, sent))

    def _call(self, way: Way, errands: list[Errand]) -> None:
        peer, _ = way
        again: list[Errand] = []
        unanswered = errands
        try:
            again, unanswered = self._exchange(peer, errands)
        except CallError as error:
            again, unanswered = (errands, []) if error.is_gone else ([], errands)
        finally:
            for errand in again:
                errand.calls += 1
            _give_back(unanswered + [one for one in again if one.calls >= _MOST_CALLS_FOR_A_WANT])
            again = [one for one in again if one.calls < _MOST_CALLS_FOR_A_WANT]
            self._later(lambda: self._end_call(way, again))

    def _end_call(self, way: Way, again: list[Errand]) -> None:
        self._calls[way] -= 1
        self._unrouted += again

    def _exchange(self, peer: Peer, errands: list[Errand]) -> tuple[list[Errand], list[Errand]]:
        """Pass on what a peer gives. Return what is to be routed again, and what is not."""
        sent = time.time_ns()
        items = [Wanted(one.want, one.origin, one.is_with_owner) for one in errands]
        since = max(one.batch.terms.since for one in errands)
        # What comes is stored for the whole node, so it must do for the rank that is furthest on.
        pass_began = self._serving.pass_began
        ages = Terms(*(at and max(1, sent - at) for at in (since, pass_began)))
        has_tables = any(one.want.is_table for one in errands)
        timeout = _LONGEST_CALL_FOR_TABLES if has_tables else _LONGEST_CALL
        response = peer.call(FETCH, Fetch(machine(), ages, items), timeout)
        given, transit = response.answers, (time.time_ns() - sent) / 1e9 - response.at_source
        if len(given) != len(errands) or not self._agrees(peer, errands, given):
            return [], errands
        found: dict[Reply, Answers] = {}
        again, unanswered = [], []
        for errand, answer in zip(errands, given):
            if answer.outcome is Outcome.FOUND:
                if errand.reply not in found:
                    found[errand.reply] = Answers([], [], sent, transit, True)
                found[errand.reply].numbers.append(errand.number)
                found[errand.reply].answers.append(answer)
            elif answer.outcome is Outcome.AGAIN:
                again.append(errand)
            elif errand.is_with_owner:
                unanswered.append(errand)
            else:
                errand.tried.append(peer)
                again.append(errand)
        for reply, answers in found.items():
            reply(answers)
        return again, unanswered

    def _is_foreign(self, peer: Peer, origin: SourceId) -> bool:
        return self._mismatches.get((peer, origin), 0) >= _MOST_MISMATCHES

    def _agrees(self, peer: Peer, errands: list[Errand], answers: list[Answer]) -> bool:
        """Compare one version of each file system with the source's, until one has matched.

        Two mounts can have one name and yet differ, as those of FUSE often do.
        """
        for errand, answer in zip(errands, answers):
            pair, location = (peer, errand.origin), errand.want.location
            is_unproved = not errand.want.version and self._mismatches.get(pair) != 0
            if is_unproved and answer.outcome is Outcome.FOUND:
                try:
                    stat, _ = self._backends.backend(location).read(location, lambda _: False, True)
                except Exception:  # the asker will meet it too, and word it
                    return False
                if stat.version != answer.version:
                    if self._mismatches.get(pair) != 0:
                        self._mismatches[pair] = self._mismatches.get(pair, 0) + 1
                    return False
                self._mismatches[pair] = 0
        return True


def _next_call(queue: deque[Errand]) -> list[Errand]:
    errands: list[Errand] = []
    size = 0
    while queue and len(errands) < MOST_WANTS and size < _BYTES_IN_A_CALL:
        errands.append(errand := queue.popleft())
        want = errand.want
        size += want.member.size if want.member else want.length or errand.batch.typical_size
    return errands


def _give_back(errands: Sequence[Errand]) -> None:
    numbers: defaultdict[Reply, list[int]] = defaultdict(list)
    for errand in errands:
        numbers[errand.reply].append(errand.number)
    for reply, some in numbers.items():
        reply(Answers(some, [LACKING] * len(some)))
