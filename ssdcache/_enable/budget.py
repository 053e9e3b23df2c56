"""The one budget for a job's guesses on a node, which its filler and its helpers share."""

import contextlib
import fcntl
from collections.abc import Iterator
from typing import Any

from ssdcache._enable.board import (
    ALL_MISSED,
    ALL_READ,
    GUESSED,
    GUESSED_IN_EPOCH,
    LATER_EPOCHS,
    UNSAVED,
    Board,
)

#: Unread bytes may be this many, and eight times those read. A byte that is read from the source's
#: own descriptor may bring three more with it, as the rest of an owed part.
GUESS_BUDGET, _GUESSED_FOR_A_BYTE, _OWED_FOR_A_BYTE = 96 << 20, 8, 3
_LATER_EPOCHS_COST = 1.1  # times what they read: the most that they make the source send


class GuessBudget:
    """One thread at a time may use it. Once the job has ended, it has no room."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._words: memoryview[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GuessBudget, (self._board,)

    def take(self, most: int, least: int) -> int:
        """Return the bytes that may now be guessed: up to `most`, or 0 if that is under `least`."""
        with contextlib.suppress(OSError), self._locked() as words:
            if (size := min(most, _limit(words) - words[GUESSED])) >= least:
                words[GUESSED] += size
                return size
        return 0

    def charge(self, size: int) -> None:
        """Count bytes that are fetched whatever the budget, or give back some that were not."""
        if size:
            with contextlib.suppress(OSError), self._locked() as words:
                words[GUESSED] += size

    @contextlib.contextmanager
    def _locked(self) -> "Iterator[memoryview[int]]":
        """A holder that is stopped is not waited for. The budget may then be off by a batch."""
        self._words = self._words or self._board.words()
        with open(self._board.path, "rb", 0) as file:
            for _ in range(1000):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            yield self._words


def _limit(words: "memoryview[int]") -> int:
    """Return how far GUESSED may go."""
    limit = GUESS_BUDGET + _GUESSED_FOR_A_BYTE * words[ALL_READ]
    limit -= _OWED_FOR_A_BYTE * words[ALL_MISSED]
    saved = int(_LATER_EPOCHS_COST * words[ALL_READ]) - words[ALL_MISSED]
    if words[GUESSED_IN_EPOCH] != words[LATER_EPOCHS]:
        words[GUESSED_IN_EPOCH], words[UNSAVED] = words[LATER_EPOCHS], words[GUESSED] - saved
    return min(limit, words[UNSAVED] + saved) if words[LATER_EPOCHS] else limit
