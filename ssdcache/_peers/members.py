"""Keeping up with which nodes are in the job, and saying why some are not."""

import contextlib
import threading
import time
from collections.abc import Callable

from ssdcache._peers.keys import Key
from ssdcache._peers.peer import Peer
from ssdcache._peers.roster import PROTOCOL, Card, Roster

# All in seconds. Until the nodes have met, each would take itself for the owner of everything.
_LATE_AFTER, _LONGEST_JOINING = 4.0, 30.0  # since the last sign of a new node; since our start
_HURRIED_JOINING = 0.5  # enough to greet the nodes that are there already
_LIST_EVERY, _LIST_EVERY_AT_MOST = 0.1, 10.0


class Membership:
    def __init__(self, roster: Roster, key: Key, nodes: int, on_change: Callable[[], None]) -> None:
        self._roster, self._key, self._nodes, self._on_change = roster, key, nodes, on_change
        self._peers: dict[str, Peer] = {}
        self._cards: list[Card] = []
        self._began, self._news_at = time.monotonic(), float("inf")  # none is late before we join
        self._seen: set[str] = set()  # the cards that have come up
        self._look_now, self._listing = threading.Event(), threading.Lock()
        self._own: Card | None = None
        self._trouble, self._has_left = "", False
        self._has_listed, self._most_up = False, -1
        self.has_met = False  #: all the nodes are up, or the rest are late

    def join(self, own: Card) -> None:
        self._own, self._news_at = own, time.monotonic()
        threading.Thread(target=self._keep_listing, args=[own], daemon=True).start()

    def give_up(self, cause: str) -> None:
        self._trouble = cause
        self._on_change()

    def up(self) -> list[Peer]:
        return [peer for peer in list(self._peers.values()) if peer.is_up]

    def certificates(self) -> list[bytes]:
        """Return those that may call us. A caller that we do not know of will try again."""
        self._look_now.set()
        return [card.certificate for card in self._cards]

    def is_complete(self) -> bool:
        return len({peer.card.seed for peer in self.up()}) + 1 >= self._nodes

    def review(self, is_hurried: bool = False) -> str | None:
        """Notice that the nodes have met. When more are up than ever, return why not all are."""
        now = time.monotonic()
        is_late = now > min(self._news_at + _LATE_AFTER, self._began + _LONGEST_JOINING)
        is_settled = self.is_complete() or is_late or bool(self._trouble)
        self.has_met |= is_settled or (is_hurried and now > self._began + _HURRIED_JOINING)
        if (is_settled or self._most_up >= 0) and (up := len(self.up())) > self._most_up:
            self._most_up = up  # and not when some leave, as they do when they finish
            return self.why_incomplete()
        return None

    def why_incomplete(self) -> str:
        if self.is_complete():
            return ""
        up = {peer.card.seed for peer in self.up()}
        down = [card for card in self._cards if card.seed not in up]
        cause = self._trouble or (
            f"no other has appeared in {self._roster.home}. If they run ssdcache too, set "
            "SSDCACHE_PEER_DIR to a folder that all of them see"
        )
        if self._own and not (self._has_listed or self._trouble):
            cause = f"it cannot use SSDCACHE_PEER_DIR ({self._roster.home} does not answer)"
        elif others := [card for card in down if card.protocol != PROTOCOL]:
            cause = f"{others[0].node} has another version of ssdcache"
        elif down and not self._trouble:
            cause = (
                f"{down[0].node} does not answer at {down[0].address}. If a firewall is in the "
                "way, set SSDCACHE_PEER_ADDRESS to an open network"
            )
        count = f"only {len(up)}" if up else "none"
        return f"This node shares its cache with {count} of {self._nodes - 1} others: {cause}."

    def leave(self) -> None:
        """Remove our card, and with the last node those of nodes that were killed."""
        with self._listing:
            self._has_left = True
            dead = [] if self.up() else [card.name for card in self._cards]
            if self._own:
                self._roster.leave([self._own.name, *dead])

    def _keep_listing(self, own: Card) -> None:
        pause, has_swept = _LIST_EVERY, False
        while True:
            self._look_now.clear()
            with self._listing:
                if self._has_left:
                    return
                self._list(own)
            if self.has_met and not has_swept:
                has_swept = True
                with contextlib.suppress(OSError):
                    self._roster.sweep()
            time.sleep(_LIST_EVERY)
            pause = min(1.2 * pause, _LIST_EVERY_AT_MOST) if self.has_met else _LIST_EVERY
            self._look_now.wait(pause - _LIST_EVERY)

    def _list(self, own: Card) -> None:
        try:
            cards = [card for card in self._roster.cards(own) if card.seed != own.seed]
        except OSError as error:
            return self.give_up(f"it cannot use SSDCACHE_PEER_DIR ({error})")
        self._cards, self._trouble, self._has_listed = cards, "", True
        for card in cards:
            if card.name not in self._peers and card.protocol == PROTOCOL:
                self._peers[card.name] = Peer(card, self._key, self._note_change)
                self._news_at = time.monotonic()
        for name in self._peers.keys() - {card.name for card in cards}:
            if not self._peers[name].is_up:
                self._peers.pop(name).forget()

    def _note_change(self) -> None:
        if new := {peer.card.name for peer in self.up()} - self._seen:
            self._seen, self._news_at = self._seen | new, time.monotonic()
        self._look_now.set()
        self._on_change()
