"""What a dry run needs from the code that intercepts a script's files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ssdcache._cache import Cache


class Interceptor(Protocol):
    @property
    def scope(self) -> object:
        """What is learnt of datasets is kept for as long as this object lives."""

    @property
    def cache(self) -> Cache | None: ...

    @property
    def is_finished(self) -> bool: ...

    @property
    def largest_copy(self) -> int:
        """The size up to which a sample gets a copy of a file, however little of it it reads."""

    def wanted(self, paths: list[str]) -> list[str]:
        """Return those that the cache may serve."""

    def local_name(self, path: str) -> AbstractContextManager[str]:
        """Give a name by which the dry run can read a file, from the cache if possible."""

    def explain(self, reason: str) -> None:
        """Say why a pass's files are left to guesses, in a sentence for the job's summary."""

    # The rest is called in the sandbox.

    def begin_dry_run(self, redirect: Callable[[str], str], in_c: Callable[[str], str]) -> None:
        """From now on, open `redirect(path)` in place of each path under a root.

        A library's opens ask `in_c`, and fail if that raises.
        """

    def become_a_worker(self) -> None:
        """Do what a worker of the loader that is drawing indices does before its first sample."""

    def bytes_read(self) -> int:
        """Return how much this process has read of files that were not redirected."""

    def unpatched(self) -> AbstractContextManager[None]:
        """Let this thread's opens through."""


_find: Callable[[], Interceptor | None] | None = None


def provide(find: Callable[[], Interceptor | None]) -> None:
    global _find
    _find = find


def current() -> Interceptor | None:
    return _find() if _find else None
