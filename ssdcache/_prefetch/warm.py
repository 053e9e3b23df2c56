"""Filling the cache with whole datasets, while they are still being listed."""

import mmap
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ssdcache._base.processes import exit_with
from ssdcache._fetch.ref import Ref
from ssdcache._prefetch.warmer import REPORT_EVERY, Warmer, WarmProgress
from ssdcache._store.entry import Entry

_TIME_TO_STOP = 0.8  # seconds for the processes to put away what they have
_LISTER_ENDED = "the lister has ended"  # this may arrive after the last word of every process

Found = Iterator[list[Ref]]  #: lists one source as it is read


def _fill(new_warmer: Callable[[], Warmer], work: Any, news: Any, stop: Any, parent: int) -> None:
    if os.getpid() != parent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        exit_with(parent)
    try:
        new_warmer().run(work, news.put, stop)
    except OSError as error:
        news.put(WarmProgress(errors=[str(error)]))
        stop[0] = 1
    finally:
        news.put(None)


def _list(sources: Iterable[Found], put: Callable[[list[Ref]], None], news: Any) -> None:
    for found in sources:
        try:
            for refs in found:
                news.put(WarmProgress(Counter(files=len(refs))))
                put(refs)
        except (OSError, ValueError, ImportError) as error:
            news.put(WarmProgress(errors=[str(error)], invalid=not isinstance(error, OSError)))
    news.put(WarmProgress(listed=True))


def warm(
    sources: Iterable[Found],
    new_warmer: Callable[[], Warmer],
    *,
    processes: int,
    only_look_up: Callable[[Ref], Entry] | None,
    carry_on: Callable[[WarmProgress], bool],
) -> WarmProgress:
    """Fetch until all is done or `carry_on`, which is called ten times a second, says to stop.

    `new_warmer` is called in each process. With `only_look_up`, nothing is fetched.
    """
    context: Any = multiprocessing.get_context("fork")
    new_queue, new_worker = context.Queue, context.Process
    if processes == 1:
        new_queue, new_worker = queue.Queue, threading.Thread
    work, news, stop = new_queue(), new_queue(), mmap.mmap(-1, 1)
    arguments = (new_warmer, work, news, stop, os.getpid())
    workers = [new_worker(target=_fill, args=arguments, daemon=True) for _ in range(processes)]
    for worker in workers:
        worker.start()

    def put(refs: list[Ref]) -> None:
        if only_look_up is None:
            return work.put(list(map(tuple, refs)))  # type: ignore[no-any-return]
        sizes = [entry.length for entry in map(only_look_up, refs) if entry.is_stored]
        news.put(WarmProgress(Counter(cached=len(sizes), bytes=sum(sizes))))

    def list_all() -> None:
        try:
            _list(sources, put, news)
        finally:
            news.put(_LISTER_ENDED)
            for _ in workers:
                work.put(None)

    threading.Thread(target=list_all, daemon=True).start()
    total, running, is_listing, give_up = WarmProgress(), len(workers), True, float("inf")
    while (running or (is_listing and not stop[0])) and time.monotonic() < give_up:
        try:
            some = news.get(timeout=REPORT_EVERY)
        except queue.Empty:
            some = WarmProgress()
        running -= some is None
        is_listing &= some != _LISTER_ENDED
        if isinstance(some, WarmProgress):
            total.add(some)
        if any(getattr(worker, "exitcode", None) for worker in workers) and not stop[0]:
            total.errors.append("A fetching process was killed.")
            stop[0] = 1
        if not carry_on(total) or stop[0]:
            stop[0], give_up = 1, min(give_up, time.monotonic() + _TIME_TO_STOP)
    if processes > 1:
        for shared in (work, news):
            shared.cancel_join_thread()
        for worker in workers:
            worker.kill()
    return total
