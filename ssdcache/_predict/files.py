"""Fetching ahead for datasets that cannot name their files: the trainer's side.

While a pass needs the source, a sandboxed copy of the process runs `dry_run.serve`. A thread here
gives it the coming indices, lends it the few real files that it asks for, and prefetches the paths
that it finds.
"""

import contextlib
import functools
import pickle
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ssdcache._cache import handle_of
from ssdcache._predict import dry_run
from ssdcache._predict.announcer import Announcer, can_prefetch, parts, split
from ssdcache._predict.dry_run import Message
from ssdcache._predict.indices import pickled
from ssdcache._predict.interception import Interceptor
from ssdcache._predict.need import Need
from ssdcache._predict.sandbox import Sandbox
from ssdcache._prefetch.passes import PassState, current_span, entered
from ssdcache._runtime import Runtime

_PATIENCE = 60.0  # seconds for one answer
_AT_ONCE = 256

#: By id, the datasets in which a dry run has found nothing to fetch, so that none is started again.
_hopeless: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class FileAnnouncer(Announcer):
    """Also prefetches the files that a dry run of the samples opens."""

    def __init__(self, dataset: Any, interceptor: Interceptor) -> None:
        super().__init__(dataset)
        self._interceptor, self._parts = interceptor, parts(dataset)
        self._has_own_prefetch = any(map(can_prefetch, self._parts))
        self._need: Need | None = None
        self._work: queue.SimpleQueue[Any] | None = None
        self._end_work: Callable[[], object] = lambda: None
        self._can_fork = True

    def can_announce(self) -> bool:
        return bool(self._interceptor.cache) and any(
            id(part) not in _hopeless for part in self._parts
        )

    def is_resting(self, drawn: int) -> bool:
        if self._need is None:
            counters = _runtime_of(self._interceptor).counters
            self._need = Need(counters, self._interceptor.scope, self._parts)
        self._need.update(drawn)
        if not self._need.is_felt:
            self.pause()
        return not (self._has_own_prefetch or self._may_dry_run)

    def announce(self, indices: list[Any]) -> None:
        try:
            for part, own in split(self.dataset, indices):
                if can_prefetch(part):
                    part.prefetch(own)
                elif self._may_dry_run and id(part) not in _hopeless:
                    self._find_files(part, own)
        except Exception as error:  # the script never asked for this call
            self.give_up(f"{type(error).__name__}: {error}")

    def pause(self) -> None:
        """Let the dry run end when it has done what it was given."""
        if self._work:
            self._work = None
            self._end_work()

    def give_up(self, reason: str) -> None:
        _explain(self._interceptor, self._parts[0], f"could not be foreseen: {reason}")

    @property
    def _may_dry_run(self) -> bool:
        return self._can_fork and bool(self._need and self._need.is_felt)

    def _find_files(self, part: Any, indices: list[Any]) -> None:
        work = self._work or self._start_dry_run()
        number, span = list(map(id, self._parts)).index(id(part)), current_span.get()
        for start in range(0, len(indices), _AT_ONCE):
            steps = span and span.cut(start, start + _AT_ONCE, len(indices))
            work.put((number, indices[start : start + _AT_ONCE], steps))

    def _start_dry_run(self) -> "queue.SimpleQueue[Any]":
        try:
            sandbox = Sandbox(functools.partial(dry_run.serve, self._parts, self._interceptor))
        except OSError:
            self._can_fork = False
            raise
        work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        client = _DryRunClient(sandbox, self._parts, self._interceptor)
        threading.Thread(
            target=client.run, args=[work], name="ssdcache-dry-run", daemon=True
        ).start()
        self._work, self._end_work = work, weakref.finalize(self, work.put, None)
        return work


def _runtime_of(interceptor: Interceptor) -> Runtime:
    """It may be closed, as it is while Python exits. Only the script's reads may reopen it."""
    assert interceptor.cache
    return handle_of(interceptor.cache).latest


def _explain(interceptor: Interceptor, part: Any, what: str) -> None:
    interceptor.explain(f"Samples of {type(part).__name__} {what}.")


class _Ended(Exception):
    """The script has finished with the cache, and the dry run is behind it."""


class _DryRunClient:
    """The thread that talks to one dry run."""

    def __init__(self, sandbox: Sandbox, parts: list[Any], interceptor: Interceptor) -> None:
        self._sandbox, self._parts, self._interceptor = sandbox, parts, interceptor
        self._kept = contextlib.ExitStack()  # files that the dry run uses as stand-ins

    def run(self, work: "queue.SimpleQueue[Any]") -> None:
        with self._kept:
            try:
                for number, indices, span in iter(work.get, None):
                    if not span or span.owner.progress.state is not PassState.ABANDONED:
                        with entered(span):
                            self._ask(number, indices)
                return
            except _Ended:
                pass
            except (OSError, EOFError, pickle.PickleError, AttributeError):
                if self._sandbox.close.alive:  # else Python is exiting, and has ended it
                    self._fail(number, "the dataset does not run in a forked copy of the process")
            finally:
                self._sandbox.close()
        for _ in iter(work.get, None):
            pass

    def _ask(self, number: int, indices: list[Any]) -> None:
        connection, cache = self._sandbox.connection, self._interceptor.cache
        assert cache
        connection.send_bytes(pickled((number, indices)))
        with contextlib.ExitStack() as lent:
            while True:
                if not connection.poll(_PATIENCE):
                    raise TimeoutError
                kind, value = connection.recv()
                self._stop_if_ended()
                if kind in (Message.FETCH, Message.FETCH_IF_ROOM):
                    kept = _runtime_of(self._interceptor).store.kept
                    if kind == Message.FETCH or kept.has_room_for(self._interceptor.largest_copy):
                        cache.prefetch(self._interceptor.wanted(value))
                elif kind in (Message.LEND, Message.KEEP):
                    lent.close()
                    connection.send(self._lend(value, self._kept if kind == Message.KEEP else lent))
                elif kind == Message.PARTLY:
                    _explain(
                        self._interceptor,
                        self._parts[number],
                        f"could only partly be foreseen: {value}",
                    )
                elif kind == Message.HOPELESS:
                    self._fail(number, value)
                else:
                    return

    def _lend(self, path: str, until: contextlib.ExitStack) -> str:
        local = until.enter_context(self._interceptor.local_name(path))
        self._stop_if_ended()  # which may be why there is no local copy
        return local

    def _stop_if_ended(self) -> None:
        if self._interceptor.is_finished or _runtime_of(self._interceptor).state.closed:
            raise _Ended

    def _fail(self, number: int, reason: str) -> None:
        _explain(self._interceptor, self._parts[number], f"could not be foreseen: {reason}")
        with contextlib.suppress(TypeError):  # a list, say, cannot be referred to weakly
            _hopeless[id(self._parts[number])] = self._parts[number]
