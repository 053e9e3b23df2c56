"""Fetching ahead for datasets that cannot name their files: the trainer's side.

For each pass, a sandboxed copy of the process runs `probe.serve`. A thread here gives it the coming
indices, lends it the few real files that it asks for, and prefetches the paths that it finds.
"""

import contextlib
import functools
import os
import pickle
import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils import worker

from ssdcache._cache import handle_of
from ssdcache._enable import copies, probe, state
from ssdcache._prefetch.passes import current_span, entered
from ssdcache._prefetch.window import SAMPLES_AHEAD
from ssdcache._run.counters import CHECKS, FETCHES
from ssdcache._runtime import Runtime
from ssdcache.torch import _ahead
from ssdcache.torch._indices import pickled
from ssdcache.torch._sandbox import Sandbox

_PATIENCE = 60.0  # seconds for one answer
_AT_ONCE = 256
_QUIET_SAMPLES = 2 * SAMPLES_AHEAD
_RESTING_POLL = 0.05  # seconds

#: By id, the datasets in which a probe has found nothing to fetch, so that none is started again.
_hopeless: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Scout(_ahead.Audience):
    def __init__(self, dataset: Any, current: state.State) -> None:
        super().__init__(dataset)
        self._state, self._parts = current, _ahead.parts(dataset)
        self._work: queue.SimpleQueue[Any] | None = None

    def is_listening(self) -> bool:
        return bool(self._state.cache) and any(id(part) not in _hopeless for part in self._parts)

    def announce(self, indices: list[Any]) -> None:
        try:
            for part, own in _ahead.split(self.dataset, indices):
                if _ahead.can_prefetch(part):
                    part.prefetch(own)
                elif id(part) not in _hopeless:
                    self._probe(part, own)
        except Exception as error:  # the script never asked for this call
            self.give_up(f"{type(error).__name__}: {error}")

    def give_up(self, reason: str) -> None:
        _explain(self._state, self._parts[0], f"were not fetched ahead: {reason}")

    def _probe(self, part: Any, indices: list[Any]) -> None:
        if self._work is None:
            self._work = queue.SimpleQueue()
            weakref.finalize(self, self._work.put, None)
            set_up = functools.partial(_start_as_a_worker, state.this_thread.drawing)
            sandbox = Sandbox(functools.partial(probe.serve, self._parts, set_up))
            courier = _Courier(sandbox, self._parts, self._state)
            options: dict[str, Any] = {"name": "ssdcache-scout", "daemon": True}
            threading.Thread(target=courier.run, args=[self._work], **options).start()
        number, span = list(map(id, self._parts)).index(id(part)), current_span.get()
        for start in range(0, len(indices), _AT_ONCE):
            steps = span and span.cut(start, start + _AT_ONCE, len(indices))
            self._work.put((number, indices[start : start + _AT_ONCE], steps))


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
                for number, indices, span in self._worthwhile(work):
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

    def _worthwhile(self, work: "queue.SimpleQueue[Any]") -> Iterator[Any]:
        """Yield the pieces of work, but rest while nobody needs the source.

        Probing a cached dataset only takes CPU from the loader. The latest pieces are held, so
        that the first request to the source brings the whole look-ahead back.
        """
        held: deque[Any] = deque()
        requests = quiet = samples_held = 0
        while True:
            with contextlib.suppress(queue.Empty):
                if (piece := work.get(timeout=_RESTING_POLL if held else None)) is None:
                    return
                held.append(piece)
                samples_held += len(piece[1])
                quiet += len(piece[1])
            if requests != (requests := self._requests()):
                quiet = 0
            while held and (quiet <= _QUIET_SAMPLES or samples_held > _QUIET_SAMPLES):
                samples_held -= len((piece := held.popleft())[1])
                if quiet <= _QUIET_SAMPLES:
                    yield piece

    @property
    def _runtime(self) -> Runtime:
        """It may be closed, as it is while Python exits. Only the script's reads may reopen it."""
        assert self._state.cache
        return handle_of(self._state.cache).latest

    def _requests(self) -> int:
        counters = self._runtime.counters
        return counters.total(FETCHES) + counters.total(CHECKS)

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
                if kind == probe.FETCH:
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
        local = until.enter_context(copies.local_name(path, is_sample=True))
        self._state.lent += bool(local)
        self._stop_if_ended()  # which may be why there is no local copy
        return local or os.fspath(path)

    def _stop_if_ended(self) -> None:
        if self._state.is_finished or self._runtime.state.closed:
            raise _Ended

    def _fail(self, number: int, reason: str) -> None:
        _explain(self._state, self._parts[number], f"were not fetched ahead: {reason}")
        with contextlib.suppress(TypeError):  # a list, say, cannot be referred to weakly
            _hopeless[id(self._parts[number])] = self._parts[number]
