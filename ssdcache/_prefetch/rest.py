"""After a whole epoch that needed neither the source nor the disk, looking ahead only takes CPU."""

from ssdcache._run.counters import CHECKS, FETCHES, Counters


class Rest:
    """It begins after some quiet steps in a row, and ends with the first that is not."""

    def __init__(self, after: int) -> None:
        self._after, self._quiet_steps, self._requests = after, 0, (0, 0)

    def add_step(self, counters: Counters, read_the_disk: bool) -> None:
        requests = (counters.total(FETCHES), counters.total(CHECKS))
        is_quiet = requests == self._requests and not read_the_disk
        self._requests, self._quiet_steps = requests, (self._quiet_steps + 1) * is_quiet

    @property
    def has_begun(self) -> bool:
        return self._quiet_steps > self._after
