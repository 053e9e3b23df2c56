"""The epochs of an unchanged script, which has no numbers for them."""

from collections.abc import Callable
from typing import Any


class OpenEpoch:
    def __init__(self, number: int, batch_size: int, length: int | None) -> None:
        from ssdcache.torch._epoch_log import EpochLog

        self.number, self.batches = number, 0
        self._batch_size, self._length, self._log = batch_size, length, EpochLog()

    def end(self) -> None:
        samples = self.batches * self._batch_size
        self._log.finish(self.number, min(samples, self._length or samples))


class Epochs:
    """Many scripts make their dataset anew for each epoch, so it is known by its class and size."""

    def __init__(self, on_later_epoch: Callable[[], None]) -> None:
        self._on_later_epoch = on_later_epoch
        self._latest: dict[object, OpenEpoch] = {}

    def begin(self, loader: Any) -> OpenEpoch:
        """A script that breaks off an epoch ends it by beginning the next."""
        kind = type(loader.dataset), (length := _length(loader.dataset))
        if before := self._latest.get(kind):
            before.end()
            self._on_later_epoch()
        size = getattr(loader.batch_sampler, "batch_size", None)
        number, size = before.number + 1 if before else 0, size if type(size) is int else 1
        self._latest[kind] = epoch = OpenEpoch(number, size, length)
        return epoch

    def finish(self) -> None:
        for epoch in self._latest.values():
            epoch.end()


def _length(dataset: Any) -> int | None:
    try:
        return None if hasattr(dataset, "__iter__") else len(dataset)
    except Exception:  # the script never asked for this call
        return None
