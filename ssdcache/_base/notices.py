"""The kinds of warning that are logged once in a run, whichever process meets them."""

from collections.abc import Callable
from enum import IntEnum


class Notice(IntEnum):
    DAMAGE = 0
    UNWRITABLE = 1
    FULL = 2
    UNREACHABLE = 3
    SHARED_MEMORY = 4
    HELPER = 5
    PEERS = 6


Warn = Callable[[Notice, str], None]
