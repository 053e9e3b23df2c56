"""Another node, as this one sees it.

Slow is not down. A call may be late because the peer waits for the source, so a peer that keeps us
waiting is asked whether it is there. It is down only while it answers neither that nor any call.
"""

import threading
import time
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from ssdcache._peers.calls import DIGEST, IS_BUSY, Call, CallError, Connection, Response, Rpc
from ssdcache._peers.keys import Key
from ssdcache._peers.roster import Card

# All in seconds.
_DOUBT_AFTER, _SILENCE = 0.75, 2.0  # a reader waits for the sum of these, if the peer is stopped
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # between tries to reach one that is down
_TIME_FOR_A_DIGEST = 30.0


class Peer:
    """A thread of its own watches it, and calls `on_change` when it comes up or goes down."""

    def __init__(self, card: Card, key: Key, on_change: Callable[[], None]) -> None:
        self.card, self._key, self._on_change = card, key, on_change
        self.is_up = self.has_left = False
        self.digest = b""
        self._connection = Connection(card, key)
        self._changed = threading.Condition()
        self._open_calls, self._heard_at = 0, 0.0
        self._digest_at, self._wants_digest = 0.0, False
        threading.Thread(target=self._watch, daemon=True).start()

    def call(self, rpc: Rpc[Call, Response], call: Call, timeout: float) -> Response:
        """Raise CallError if it is late or fails, or the peer is down."""
        with self._changed:
            if not self._open_calls:
                self._heard_at = time.monotonic()
                self._changed.notify()
            self._open_calls += 1
            connection = self._connection
        try:
            response = connection.call(rpc, call, timeout)
            self._heard_at = time.monotonic()
            return response
        except CallError as error:
            if error.is_gone:
                self._go_down(connection)
            raise
        finally:
            with self._changed:
                self._open_calls -= 1

    def is_busy(self) -> bool:
        """Tell whether its part of the job still reads."""
        try:
            return self.is_up and self.call(IS_BUSY, True, _DOUBT_AFTER + _SILENCE)
        except CallError:
            return False

    def refresh_digest(self, older_than: float) -> None:
        """Have a new digest fetched in the background, if ours is some seconds old."""
        is_old = time.monotonic() > self._digest_at + older_than
        if self.is_up and is_old and not self._wants_digest:
            self._wants_digest = True
            threading.Thread(target=self._fetch_digest, daemon=True).start()

    def forget(self) -> None:
        self.has_left, self.digest = True, b""
        self._go_down(self._connection)

    def _fetch_digest(self) -> bool:
        try:
            had = xxh3_64_intdigest(self.digest)
            self.digest = self.call(DIGEST, had, _TIME_FOR_A_DIGEST) or self.digest
        except CallError:
            return False
        finally:
            self._digest_at, self._wants_digest = time.monotonic(), False
        return True

    def _go_down(self, connection: Connection) -> None:
        with self._changed:
            if connection is not self._connection:
                return
            was_up, self.is_up = self.is_up, False
            if not self.has_left:
                self._connection = Connection(self.card, self._key)
            self._changed.notify()
        connection.close()
        if was_up:
            self._on_change()

    def _answers(self) -> bool:
        connection, asked_at = self._connection, time.monotonic()
        try:
            connection.call(IS_BUSY, True, _SILENCE)
            self._heard_at = time.monotonic()
        except CallError as error:
            if self._heard_at < asked_at or error.is_gone or not self._open_calls:
                if self.is_up or error.is_gone:  # else let a slow handshake go on
                    self._go_down(connection)
                return False
        return True

    def _watch(self) -> None:
        pause = _FIRST_PAUSE
        while not self.has_left:
            if self.is_up:
                pause = _FIRST_PAUSE
                if self._is_in_doubt():
                    self._answers()
            elif self._answers() and self._fetch_digest():
                self.is_up = not self.has_left
                self._on_change()
            else:
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _is_in_doubt(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._open_calls or not self.is_up)
        time.sleep(max(0, self._heard_at + _DOUBT_AFTER - time.monotonic()))
        is_quiet = time.monotonic() >= self._heard_at + _DOUBT_AFTER
        return self.is_up and is_quiet and bool(self._open_calls)
