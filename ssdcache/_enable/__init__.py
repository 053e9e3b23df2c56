"""The cache for a script that does not know of it: `ssdcache.enable` and `ssdcache run`.

Every Python of a command imports this at its start, so it imports little, and no library that the
script has not imported.
"""

import atexit
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from ssdcache import _native
from ssdcache._base.cluster import PLAN_VARIABLE
from ssdcache._enable import dali, files, grain, loaders, patches, state
from ssdcache._enable.board import Place
from ssdcache._enable.job import Job, JobPlan

if TYPE_CHECKING:
    from ssdcache._base.location import AnyPath
    from ssdcache._cache import Cache


def enable(
    *roots: "AnyPath", cache: "Cache | None" = None, placement: str | None = None
) -> "Enabled":
    """Read the files under `roots` through the cache, here and in processes started from here.

    Loaders fetch ahead and DALI's readers become the drop-ins, with the same batches as before.
    `placement="nearby"` gives up that order, so that samples return to the node that has them.
    It lasts until the process ends or, in a `with` statement, until the block does.
    """
    import multiprocessing

    plan, process = JobPlan.new(roots, placement), multiprocessing.current_process()
    if getattr(process, "_inheriting", False) and state.current:
        cache = None  # a spawned worker is repeating its parent's call, and shares its cache
    if cache:
        plan = plan._replace(place=list(Place.of(cache.__ssdcache__.run.settings)))
    enabled = Enabled(plan, cache)
    assert state.current
    enabled.export(os.environ, state.current.plan.environment())
    # A fork server may be older than those variables, but this is pickled into each new process.
    enabled.export(vars(process)["_config"], {PLAN_VARIABLE: _Inherited(state.current.plan)})
    return enabled


def start_from_environment() -> None:
    is_ours = any(word.startswith("ssdcache._") for word in sys.orig_argv[1:3])  # the helper
    if (text := os.environ.get(PLAN_VARIABLE)) and not is_ours:
        _start(text)


def _start(text: str) -> None:
    plan = JobPlan.parse(text)
    if not (state.current and state.current.plan == plan):
        state.current = None
        Enabled(plan, None)
        assert state.current
        os.environ[PLAN_VARIABLE] = state.current.plan.text()


class _Inherited:
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._plan.text(),)


def _inherit(text: str) -> _Inherited:
    _start(text)
    return _Inherited(JobPlan.parse(text))


class Enabled:
    """What `enable` returns. Leaving it puts back what was there before."""

    def __init__(self, plan: JobPlan, cache: "Cache | None") -> None:
        self._outer = outer = state.current
        self._replaced: list[tuple[Any, str, Any]] = []
        if outer:
            plan, job = outer.plan.widened(plan), outer.job
        else:
            job = Job(plan)
            plan = job.enter()
        self._state = state.current = state.State(plan, job, cache, outer)
        state.outside.clear()
        self._state.activate()
        if not patches.are_installed():
            opens = importlib.import_module(f"{__name__}.{'hook' if _native.IS_USED else 'nohook'}")
            for part in (files, opens, loaders, grain, dali):
                part.install()
        atexit.register(self._finish)

    def export(self, mapping: Any, values: dict[str, Any]) -> None:
        self._replaced += [(mapping, name, mapping.get(name)) for name in values]
        mapping.update(values)

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *error: object) -> None:
        atexit.unregister(self._finish)
        self._state.finish()
        state.current = self._outer
        state.outside.clear()
        if self._outer:
            self._outer.activate()
        else:
            self._state.hook.stop()
            patches.remove()
        while self._replaced:
            mapping, name, value = self._replaced.pop()
            mapping.pop(name, None)
            if value is not None:
                mapping[name] = value
        self._leave()

    def _finish(self) -> None:
        self._state.finish()
        self._leave()

    def _leave(self) -> None:
        if not self._outer:
            self._state.job.leave(os.getpid())
