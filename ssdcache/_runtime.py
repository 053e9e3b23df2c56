"""Wiring one process together, and following its run across forks, pickles and its end."""

import atexit
import dataclasses
import os
import threading
import time
import weakref
from typing import TYPE_CHECKING

from ssdcache._base import scratch, threads
from ssdcache._base.cluster import sharing_cluster
from ssdcache._base.prolog import prolog_check
from ssdcache._base.settings import Settings
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.staged import Staged
from ssdcache._prefetch.client import HelperClient
from ssdcache._read.local import LocalFiles
from ssdcache._read.reader import Reader
from ssdcache._recheck.passes import Passes
from ssdcache._run.counters import REPLACED, Counters
from ssdcache._run.epochs import OpenEpochs
from ssdcache._run.memory import RunMemory
from ssdcache._run.monitor import Monitor
from ssdcache._run.notices import Notices
from ssdcache._run.state import Run, RunState
from ssdcache._samples.lister import Lister, Recipe
from ssdcache._samples.resolver import Resolver
from ssdcache._source.source import Backends
from ssdcache._store import layout
from ssdcache._store.answers import end_the_edition
from ssdcache._store.space import Use
from ssdcache._store.store import Store
from ssdcache._transfer.archives import SourceArchives
from ssdcache._transfer.health import SourceHealth
from ssdcache._transfer.pool import Pool
from ssdcache._transfer.source import SourceAsker
from ssdcache._transfer.throttle import Throttle
from ssdcache._transfer.transfers import Transfers

if TYPE_CHECKING:
    from ssdcache._transfer.peers import Peers


class Runtime:
    """One process's components in one run. None survives a fork, and none is given the runtime."""

    def __init__(self, run: Run, memory: RunMemory, is_trainer: bool = False) -> None:
        settings = run.settings
        self.run, self.memory, self.pid = run, memory, os.getpid()
        self.state = RunState(memory, prolog_check(settings.directory))
        self.counters = Counters(memory)
        self.notices, self.epochs = Notices(memory, is_trainer), OpenEpochs(memory)
        self.store = Store(settings, self.notices.warn, run.id)
        self.backends = Backends(settings.storage_options, settings.max_in_flight)
        health, staged = SourceHealth(self.backends), Staged(self.store, self.backends)
        self.archives = SourceArchives(self.backends, staged)
        source = SourceAsker(self.backends, health, self.counters, self.archives)
        self.peers = self._peers()
        self.store.has_peers = self.peers is not None
        pool = Pool(Throttle(self.store))
        transfers = Transfers(source, pool, self.backends.posix, health, self.peers)
        self.context = FetchContext(self.store, transfers, self.state, self.counters)
        self.reader = Reader(self.context, self.backends, staged, self.notices)
        self.local_files = LocalFiles(self.reader, self.store, self.state, self.counters)
        self.resolver = Resolver(self.reader, self.store, self.state, self.backends)
        self.helper = HelperClient(run, self.state, memory.descriptor, self.notices.warn)
        self.passes = Passes(
            run.id, memory, self.context, self.reader, self.backends.posix, self.notices
        )
        self.monitor: Monitor | None = None  #: only the trainer has one

    def _peers(self) -> "Peers | None":
        if not (cluster := sharing_cluster()):
            return None
        from ssdcache._transfer.peers import Peers

        if self.run.settings.storage_options:  # a server that another has started would lack them
            cluster = cluster._replace(job=f"{cluster.job} with storage options")
        parts = self.state, self.backends, self.counters, self.notices.warn
        return Peers(cluster, self.run.settings, *parts)

    @classmethod
    def begin(cls, settings: Settings, since: int, is_node_server: bool = False) -> "Runtime":
        """Start a run, with this process as its trainer."""
        if settings.chosen and not os.path.isdir(settings.directory):  # a pickle from another node
            settings = dataclasses.replace(settings, directory=scratch.default_directory())
        scratch.announce(settings.directory)
        memory = RunMemory.create(number := layout.new_id())
        runtime = cls(Run(number, os.getpid(), memory.descriptor, settings), memory, True)
        store, state = runtime.store, runtime.state
        state.started, state.since = time.time_ns(), since
        store.locks.hold(number)
        store.runs.pin(number)  # by which a pass's check tells that no pins have been lost
        store.reclaimer.sweep()
        if since and not is_node_server:
            end_the_edition(store)
        if settings.max_size is not None and store.space.is_over_cap():
            store.reclaimer.make_room(0, Use.SPARE)
        watched = (runtime.counters, runtime.notices, runtime.epochs)
        runtime.monitor = Monitor(store, *watched, state.started, is_node_server)
        if state.freshness().prolog:  # whose checks are older than the run
            runtime.begin_pass()
        if runtime.peers:  # other nodes may need this one, whether or not it ever needs them
            runtime.peers.client.connect()
        return runtime

    def lister(self, recipe: Recipe) -> Lister:
        on_listed = self.monitor.add_dataset if self.monitor else lambda _: None
        parts = (self.reader, self.resolver, self.store, self.backends)
        return Lister(recipe, *parts, on_listed, self.passes.check)

    def begin_pass(self, reader: int = 0, epoch: int = 0, is_restart: bool = False) -> None:
        """Check the source again before an epoch. A DALI `reader` names its epoch at each step."""
        if reader:
            self.passes.check_once(reader, epoch, is_restart)
        else:
            self.passes.check()

    def stats(self) -> dict[str, float]:
        self.notices.show()
        return self.counters.stats()

    def close(self) -> None:
        """Leave the run. In the trainer, end it and clear up after it."""
        if self.pid != os.getpid():
            return
        if self.monitor:
            self.state.closed = True
        self.helper.close()
        if self.peers:
            self.peers.client.close()
        self.store.close()
        self.backends.close_archives()
        if self.monitor:
            self.monitor.close()
            self.store.locks.release(self.run.id)
            self.store.reclaimer.sweep()
            if self.counters.total(REPLACED):
                self.store.reclaimer.compact()
                self.store.close()


class Handle:
    """A way into a run. After a fork it joins the run, and after the run's end it begins one."""

    run: Run  #: what forked and pickled copies start from
    latest: Runtime  #: it may be closed, or another process's

    def __init__(self, runtime: Runtime) -> None:
        self._adopt(runtime)

    @classmethod
    def begin(cls, settings: Settings) -> "Handle":
        return cls(Runtime.begin(settings, 0 if settings.immutable else time.time_ns()))

    @classmethod
    def restore(cls, run: Run, since: int) -> "Handle":
        # One for each run in a process, because opening its memory twice would drop its locks.
        if (handle := _by_run.get(run.id)) is None:
            handle = cls(_enter(run, since, RunMemory.find(run.id, run.trainer, run.memory)))
        return handle

    @property
    def runtime(self) -> Runtime:
        runtime = self.latest
        if runtime.pid != os.getpid() or runtime.state.closed or not self._finalizer.alive:
            with _entering:
                if runtime is self.latest:
                    self.close()
                    runtime.store.packs.close()
                    self._adopt(_enter(self.run, runtime.state.since, runtime.memory.inherited()))
        return self.latest

    @property
    def is_trainer(self) -> bool:
        """This process began the run, and it has not ended."""
        return (
            bool(self.latest.monitor) and self._finalizer.alive and self.latest.pid == os.getpid()
        )

    def stop_mapping(self) -> None:
        """Have hits copied, here and in every copy that is made from now on."""
        self.runtime.store.packs.stop_mapping()
        self.run = self.run._replace(settings=dataclasses.replace(self.run.settings, mmap=False))

    def close(self) -> None:
        if self._finalizer.detach():
            self.latest.close()

    def _adopt(self, runtime: Runtime) -> None:
        # In a thread of its own, since a collection can interrupt code that holds our locks.
        self._finalizer = weakref.finalize(self, threads.start, runtime.close, to_its_end=True)
        self._finalizer.atexit = False
        self.run, self.latest = runtime.run, runtime
        _by_run[runtime.run.id] = self


def _enter(run: Run, since: int, memory: RunMemory | None) -> Runtime:
    if memory and not RunState(memory).closed:
        return Runtime(run, memory)
    # That run has ended, and what it checked may have changed since.
    return Runtime.begin(run.settings, since if run.settings.immutable else time.time_ns())


def trainers() -> list[Runtime]:
    """Return the open runs that this process began."""
    return [handle.latest for handle in set(_by_run.values()) if handle.is_trainer]


def open_runs() -> list[Runtime]:
    """Return the runs that this process can read through, whoever began them."""
    return [one.runtime for one in set(_by_run.values()) if not one.latest.state.closed]


_by_run: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()
_entering = threading.RLock()


def _after_fork() -> None:
    global _entering
    _entering = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def close_all() -> None:
    for handle in list(_by_run.values()):
        handle.close()
