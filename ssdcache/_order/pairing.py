"""Keeping the shuffles of one process in step, as those of images and of their masks must be.

DALI's and torch's orders never depend on names, and people pair lists by that. Ours depend on
homes, so schedules that differ in nothing else all take the homes of the first.
"""

import gc
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from ssdcache._order.homes import Homes, are_alike


@dataclass(frozen=True, eq=False)
class Pairing:
    """The homes that some schedules share. It lasts while one of them holds it."""

    homes: Homes | None


_live: "weakref.WeakValueDictionary[Hashable, Pairing]" = weakref.WeakValueDictionary()


def pairing_for(arguments: Hashable, homes: Homes | None) -> Pairing:
    """Return the live pairing of schedules with these arguments, or begin one with these homes."""
    if not are_alike(_live.setdefault(arguments, Pairing(homes)).homes, homes):
        # The others may have been dropped. Every rank must reach the same answer, so it cannot
        # depend on when the collector last ran.
        gc.collect()
    return _live.setdefault(arguments, Pairing(homes))
