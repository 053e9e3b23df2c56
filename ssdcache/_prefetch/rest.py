"""While readers need neither the source nor the disk, looking ahead only takes CPU from them."""

from ssdcache._run.counters import CHECKS, FETCHES, Counters


class Rest:
    """It begins after some quiet steps in a row, and ends with the first that is not.

    That step has had to wait, so the next rest takes twice as many, up to `longest`.
    """

    def __init__(self, after: int, longest: int) -> None:
        self._after, self._longest = after, max(after, longest)
        self._quiet_steps, self._requests = 0, (0, 0)

    def add_step(self, counters: Counters, read_the_disk: bool) -> None:
        requests = (counters.total(FETCHES), counters.total(CHECKS))
        is_quiet = requests == self._requests and not read_the_disk
        if self.has_begun and not is_quiet:
            self._after = min(2 * self._after, self._longest)
        self._requests, self._quiet_steps = requests, (self._quiet_steps + 1) * is_quiet

    @property
    def has_begun(self) -> bool:
        return self._quiet_steps > self._after
