"""The epochs of an unchanged script, which has no numbers for them."""

import functools
from collections.abc import Callable
from typing import Any


class Epochs:
    """Many scripts make their dataset anew for each epoch, so it is known by its class and size."""

    def __init__(self, on_later_epoch: Callable[[], None]) -> None:
        self._on_later_epoch = on_later_epoch
        self._latest: dict[object, tuple[int, Callable[[], None]]] = {}

    def begin(self, dataset: Any) -> Callable[[], None]:
        """Return what ends the epoch. A script that breaks off ends it by beginning the next."""
        from ssdcache.torch._epoch_log import EpochLog

        kind = type(dataset), _length(dataset)
        number, end = self._latest.get(kind, (-1, None))
        if end:
            end()
            self._on_later_epoch()
        self._latest[kind] = number + 1, (end := functools.partial(EpochLog().finish, number + 1))
        return end

    def finish(self) -> None:
        for _, end in self._latest.values():
            end()


def _length(dataset: Any) -> int | None:
    try:
        return None if hasattr(dataset, "__iter__") else len(dataset)
    except Exception:  # the script never asked for this call
        return None
