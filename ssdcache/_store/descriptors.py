"""Two ways to keep a file open that others may replace while threads are using it."""

import os
from collections.abc import Callable


class Held:
    """A descriptor that closes with its last user. A new file gets a new object."""

    descriptor = -1

    def __init__(self, descriptor: int = -1) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class Fixed(Held):
    """A descriptor whose number stays while its file changes. It starts as /dev/null."""

    def __init__(self) -> None:
        super().__init__(os.open(os.devnull, os.O_RDONLY))

    def take(self, descriptor: int) -> None:
        """Stand for another descriptor's file, and close that descriptor."""
        os.dup2(descriptor, self.descriptor, inheritable=False)
        os.close(descriptor)
