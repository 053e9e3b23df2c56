"""Fetching ahead for datasets that cannot name their files: the trainer's side.

While a pass needs the source, a sandboxed copy of the process runs `probe.serve`. A thread here
gives it the coming indices, lends it the few real files that it asks for, and prefetches the paths
that it finds.
"""

import contextlib
import functools
import operator
import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker

from ssdcache._cache import handle_of
from ssdcache._enable import copies, probe, state
from ssdcache._prefetch.passes import State, current_span, entered
from ssdcache._prefetch.window import SAMPLES_AHEAD
from ssdcache._run.counters import CHECKS, FETCHES, MISSES, SOURCE_WAIT, Counters
from ssdcache._runtime import Runtime
from ssdcache.torch import _ahead
from ssdcache.torch._indices import pickled
from ssdcache.torch._sandbox import Sandbox

_PATIENCE = 60.0  # seconds for one answer
_AT_ONCE = 256
_QUIET_SAMPLES = 2 * SAMPLES_AHEAD
_WAIT_WORTH_A_FORK = 250_000_000  # nanoseconds
_LOOK_EVERY = 0.002  # seconds between two looks at the counters

#: By id, the datasets in which a probe has found nothing to fetch, so that none is started again.
_hopeless: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
#: For each job, by the types and lengths of a dataset's parts.
_pasts: "weakref.WeakKeyDictionary[state.State, dict[Any, _Past]]" = weakref.WeakKeyDictionary()


class _Past:
    """What the passes over datasets of one type and length have shown."""

    def __init__(self) -> None:
        self.has_fetched_again = False  #: the latest pass was no first one, and yet fetched
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._fetches_before_newest: int | None = None

    def begin(self, parts: list[Any], fetches: int) -> bool:
        """Return whether this is likely to be the first pass over the dataset's files.

        Many scripts make their dataset anew for each pass. So a new object is taken for new files
        only if something was fetched since the last new one came.
        """
        if all(id(part) in self._seen for part in parts):
            return False
        for part in parts:
            with contextlib.suppress(TypeError):  # a list, say, cannot be referred to weakly
                self._seen[id(part)] = part
        before, self._fetches_before_newest = self._fetches_before_newest, fetches
        return fetches != before


class _Need:
    """Whether a pass is worth a fork, which holds on to each page that training rewrites.

    The first pass over a dataset is. It should leave all cached, so a later one waits for a miss,
    unless the one before has shown otherwise. The need ends after a run of quiet samples, which
    doubles each time, so that rare misses cause few forks.
    """

    def __init__(self, counters: Counters, past: _Past, parts: list[Any]) -> None:
        self._counters, self._past = counters, past
        self._quiet_since, self._longest_quiet, self._look_at = 0, _QUIET_SAMPLES, 0.0
        self._fetches, self._checks = counters.total(FETCHES), counters.total(CHECKS)
        self._misses, self._waited = counters.total(MISSES), counters.total(SOURCE_WAIT)
        self._is_first = past.begin(parts, self._fetches)
        self.is_felt, past.has_fetched_again = self._is_first or past.has_fetched_again, False

    def update(self, drawn: int) -> None:
        if (now := time.monotonic()) < self._look_at:
            return
        self._look_at, total = now + _LOOK_EVERY, self._counters.total
        fetches, checks, misses, waited = map(total, (FETCHES, CHECKS, MISSES, SOURCE_WAIT))
        if fetches != self._fetches and not self._is_first:
            self._past.has_fetched_again = True
        if not self.is_felt:  # Checks that hold up no reader are no reason to start.
            self.is_felt = misses != self._misses or waited > self._waited + _WAIT_WORTH_A_FORK
            self._quiet_since = drawn
        elif (fetches, checks) != (self._fetches, self._checks):
            self._quiet_since = drawn
        elif drawn > self._quiet_since + self._longest_quiet:
            self.is_felt, self._misses, self._waited = False, misses, waited
            self._longest_quiet *= 2
        self._fetches, self._checks = fetches, checks


class Scout(_ahead.Audience):
    def __init__(self, dataset: Any, current: state.State) -> None:
        super().__init__(dataset)
        self._state, self._parts = current, _ahead.parts(dataset)
        self._has_own_prefetch = any(map(_ahead.can_prefetch, self._parts))
        self._need: _Need | None = None
        self._work: queue.SimpleQueue[Any] | None = None
        self._end_work: Callable[[], object] = lambda: None
        self._can_fork = True

    def is_listening(self) -> bool:
        return bool(self._state.cache) and any(id(part) not in _hopeless for part in self._parts)

    def is_resting(self, drawn: int) -> bool:
        if self._need is None:
            kind = tuple((type(part), operator.length_hint(part)) for part in self._parts)
            past = _pasts.setdefault(self._state, {}).setdefault(kind, _Past())
            self._need = _Need(_runtime_of(self._state).counters, past, self._parts)
        self._need.update(drawn)
        if not self._need.is_felt:
            self.pause()
        return not (self._has_own_prefetch or self._may_probe)

    def announce(self, indices: list[Any]) -> None:
        try:
            for part, own in _ahead.split(self.dataset, indices):
                if _ahead.can_prefetch(part):
                    part.prefetch(own)
                elif self._may_probe and id(part) not in _hopeless:
                    self._probe(part, own)
        except Exception as error:  # the script never asked for this call
            self.give_up(f"{type(error).__name__}: {error}")

    def pause(self) -> None:
        """Let the probe end when it has done what it was given."""
        if self._work:
            self._work = None
            self._end_work()

    def give_up(self, reason: str) -> None:
        _explain(self._state, self._parts[0], f"were not fetched ahead: {reason}")

    @property
    def _may_probe(self) -> bool:
        return self._can_fork and bool(self._need and self._need.is_felt)

    def _probe(self, part: Any, indices: list[Any]) -> None:
        work = self._work or self._start_probe()
        number, span = list(map(id, self._parts)).index(id(part)), current_span.get()
        for start in range(0, len(indices), _AT_ONCE):
            steps = span and span.cut(start, start + _AT_ONCE, len(indices))
            work.put((number, indices[start : start + _AT_ONCE], steps))

    def _start_probe(self) -> "queue.SimpleQueue[Any]":
        set_up = functools.partial(_start_as_a_worker, state.this_thread.drawing)
        try:
            sandbox = Sandbox(functools.partial(probe.serve, self._parts, set_up))
        except OSError:
            self._can_fork = False
            raise
        work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        courier = _Courier(sandbox, self._parts, self._state)
        threading.Thread(
            target=courier.run, args=[work], name="ssdcache-scout", daemon=True
        ).start()
        self._work, self._end_work = work, weakref.finalize(self, work.put, None)
        return work


def _runtime_of(current: state.State) -> Runtime:
    """It may be closed, as it is while Python exits. Only the script's reads may reopen it."""
    assert current.cache
    return handle_of(current.cache).latest


def _start_as_a_worker(iterator: Any) -> None:
    """Many datasets work only after the loader's `worker_init_fn`, or ask which worker they are."""
    if count := getattr(iterator, "_num_workers", 0):
        seed, dataset = iterator._base_seed, iterator._dataset
        worker._worker_info = worker.WorkerInfo(id=0, num_workers=count, seed=seed, dataset=dataset)
        if iterator._worker_init_fn:
            iterator._worker_init_fn(0)


def _explain(current: state.State, part: Any, what: str) -> None:
    current.explain(f"Samples of {type(part).__name__} {what}.")


class _Ended(Exception):
    """The script has finished with the cache, and the probe is behind it."""


class _Courier:
    def __init__(self, sandbox: Sandbox, parts: list[Any], current: state.State) -> None:
        self._sandbox, self._parts, self._state = sandbox, parts, current
        self._kept = contextlib.ExitStack()  # files that the probe uses as stand-ins

    def run(self, work: "queue.SimpleQueue[Any]") -> None:
        with self._kept:
            try:
                for number, indices, span in iter(work.get, None):
                    if not span or span.owner.progress.state is not State.ABANDONED:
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
        connection, cache = self._sandbox.connection, self._state.cache
        assert cache
        connection.send_bytes(pickled((number, indices)))
        with contextlib.ExitStack() as lent:
            while True:
                if not connection.poll(_PATIENCE):
                    raise TimeoutError
                kind, value = connection.recv()
                self._stop_if_ended()
                if kind in (probe.FETCH, probe.FETCH_IF_ROOM):
                    kept = _runtime_of(self._state).store.kept
                    if kind == probe.FETCH or kept.has_room_for(copies.SMALL):
                        cache.prefetch(self._state.wanted(value))
                elif kind in (probe.LEND, probe.KEEP):
                    lent.close()
                    connection.send(self._lend(value, self._kept if kind == probe.KEEP else lent))
                elif kind == probe.PARTLY:
                    _explain(
                        self._state, self._parts[number], f"were partly fetched ahead: {value}"
                    )
                elif kind == probe.HOPELESS:
                    self._fail(number, value)
                else:
                    return

    def _lend(self, path: str, until: contextlib.ExitStack) -> str:
        local = until.enter_context(copies.local_name(self._state, path))
        self._stop_if_ended()  # which may be why there is no local copy
        return local

    def _stop_if_ended(self) -> None:
        if self._state.is_finished or _runtime_of(self._state).state.closed:
            raise _Ended

    def _fail(self, number: int, reason: str) -> None:
        _explain(self._state, self._parts[number], f"were not fetched ahead: {reason}")
        with contextlib.suppress(TypeError):  # a list, say, cannot be referred to weakly
            _hopeless[id(self._parts[number])] = self._parts[number]
