"""Learning which files a sample opens, by running `dataset[index]` in a sandbox.

A few samples run whole, which shows how many files there are. The others are stopped as they open
their last. Their earlier files are replaced by the cheapest stand-ins that led to the same names.
"""

import contextlib
import enum
import functools
import inspect
import io
import os
import pickle
import struct
import sys
import time
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ssdcache import _native
from ssdcache._base import libc
from ssdcache._predict.interception import Interceptor
from ssdcache._read.files import ALWAYS_WHOLE
from ssdcache._store.entry import LARGEST_PACKED

_TRIALS = 3  # samples that run whole
_MOST_EMPTY_TRIALS = 16
_SHARE_OF_CPU = 0.05
_ALWAYS_AFFORDABLE = 0.001  # seconds of CPU for a sample: less than one round trip to the source
_MOST_TIMINGS, _MOST_NOISE = 8, 4  # a cost within this factor of the budget is timed again
_SKIMMED_BELOW = 1 / 4  # of a file. Fetching such a one ahead would be mostly waste
_MOST_SWALLOWED = 100
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")

Supply = Callable[[int, str], str]  # from a file's place in its sample and its path, what to read


class Message(enum.Enum):
    """What a dry run tells the trainer. Each comes with a value."""

    FETCH = enum.auto()  #: paths to prefetch
    FETCH_IF_ROOM = enum.auto()  #: paths of which the samples read only a little
    LEND = enum.auto()  #: a path, whose local name must last until the next is lent
    KEEP = enum.auto()  #: a path, whose local name must last for good
    PARTLY = enum.auto()  #: why only some of each sample's files can be foreseen
    HOPELESS = enum.auto()  #: why none can
    DONE = enum.auto()  #: it is ready for more indices


class _Stop(BaseException):
    """Ends a sample. `except Exception` does not catch it."""


class _Trace(NamedTuple):
    paths: list[str]
    seconds: list[float]  #: the CPU time until each was opened
    total: float
    error: Exception | None
    read: int  #: the bytes that it read of files that were not replaced


class _Redirection:
    """Gives the file to read for a path. How it does so changes with each sample."""

    choose: Callable[[str], str] | None = None

    def __call__(self, path: str) -> str:
        return self.choose(path) if self.choose else path

    def for_a_library(self, path: str) -> str:
        try:
            return self(path)
        except _Stop:
            _stop_the_caller()
            raise


def serve(datasets: list[Any], interceptor: Interceptor, connection: Connection) -> None:
    redirection = _Redirection()
    interceptor.begin_dry_run(redirection, redirection.for_a_library)
    learners = [_Learner(dataset, interceptor, redirection, connection) for dataset in datasets]
    request = connection.recv_bytes()  # first, since files are lent only while one is open
    learners[0].run(interceptor.become_a_worker)
    while True:
        number, indices = pickle.loads(request)
        learners[number].announce(indices)
        connection.send((Message.DONE, None))
        request = connection.recv_bytes()


class _Learner:
    def __init__(
        self,
        dataset: Any,
        interceptor: Interceptor,
        redirection: _Redirection,
        connection: Connection,
    ) -> None:
        self._interceptor, self._redirection = interceptor, redirection
        self._dataset, self._connection = dataset, connection
        self._trials: list[tuple[Any, _Trace]] = []
        self._empty_trials = 0
        self._has_run = False
        self._kept: dict[str, str] = {}
        self._tiny: dict[str, str] = {}
        self._supply: Supply | None = None
        self._places: list[int] = []  # of the files whose names can be foreseen
        self._fetch = Message.FETCH

    def run(self, start: Callable[[], None]) -> None:
        """Run code that is no sample. If it fails, the samples will show whether that matters."""
        self._redirection.choose = functools.partial(self._keep, 0)
        with contextlib.suppress(Exception):
            start()

    def announce(self, indices: list[Any]) -> None:
        untried = list(indices)
        while untried and not self._supply and self._empty_trials < _MOST_EMPTY_TRIALS:
            self._try_whole(untried.pop(0))
        if not self._places:
            return
        # With real files, those in each place are fetched together before the next is sought.
        for last in self._places if self._supply == self._real else self._places[-1:]:
            found = []
            for index in untried:
                paths = self._trace(index, self._supply, last).paths
                found += [paths[place] for place in self._places if place < len(paths)]
            self._connection.send((self._fetch, found))

    def _try_whole(self, index: Any) -> None:
        trace = self._trace(index, self._measured, None)
        had_run, self._has_run = self._has_run, True
        if trace.paths and not had_run:  # it may have opened files that the others share
            return
        if trace.paths:
            self._trials.append((index, trace))
            if len(self._trials) == _TRIALS:
                self._choose()
            return
        self._empty_trials += 1
        if self._empty_trials == min(_MOST_EMPTY_TRIALS, len(self._dataset)) and not self._trials:
            reason = "they open no file of their own under a root"
            if error := trace.error:
                reason = f"a forked copy of the dataset, which may not write, raised {error!r}"
            self._connection.send((Message.HOPELESS, reason))
        elif self._empty_trials == _MOST_EMPTY_TRIALS:
            self._choose()

    def _choose(self) -> None:
        self._choose_stand_ins()
        skimmed = {place: size for place in self._places if (size := self._skimmed(place))}
        largest = self._interceptor.largest_copy
        self._places = [place for place in self._places if skimmed.get(place, 0) <= largest]
        if any(place in skimmed for place in self._places):
            self._fetch = Message.FETCH_IF_ROOM
        elif skimmed and not self._places:
            reason = "each reads only a little of a large file, which is cached as it is used"
            self._connection.send((Message.HOPELESS, reason))

    def _skimmed(self, place: int) -> int:
        """Return the size of the files in a place, if the samples read only a little of them."""
        sizes = []
        for trace in (trace for _, trace in self._trials if place < len(trace.paths)):
            sizes.append(size := self._size(trace.paths[place]))
            is_measured = size > (ALWAYS_WHOLE if _native.IS_USED else LARGEST_PACKED)
            if not is_measured or trace.read >= _SKIMMED_BELOW * size:
                return 0
        return min(sizes)

    def _size(self, path: str) -> int:
        with contextlib.suppress(OSError):
            return os.path.getsize(self._keep(0, path))
        return 0

    def _choose_stand_ins(self) -> None:
        """Pick those that foresee the most files within the budget."""
        count = max(len(trace.paths) for _, trace in self._trials)
        whole = min(trace.total for _, trace in self._trials)
        budget = max(_SHARE_OF_CPU * whole, _ALWAYS_AFFORDABLE)
        self._supply, was_costly = self._shrunk, False
        for supply, tried_with in (
            *((self._shrunk, self._shrunk), (self._first_samples, self._first_samples)),
            (self._real, self._keep),
        ):
            pairs: list[tuple[_Trace, _Trace]] = []
            for _ in range(_MOST_TIMINGS):  # a new fork is slow at first, and a busy node at times
                pairs += [(real, self._trace(i, tried_with, count - 1)) for i, real in self._trials]
                if not budget < _cost(pairs, count - 1) < _MOST_NOISE * budget:
                    break
            right = [place for place in range(count) if _agree(pairs, place)]
            places = [place for place in right if not place or _cost(pairs, place) <= budget]
            was_costly |= places != right
            if len(places) > len(self._places):
                self._supply, self._places = supply, places
            if len(places) == count:
                return
        cause = "cost too much to work out" if was_costly else "differ from one call to the next"
        reason = f"the names of {count - len(self._places)} of a sample's {count} files {cause}"
        self._connection.send((Message.PARTLY if self._places else Message.HOPELESS, reason))

    def _trace(self, index: Any, supply: Supply | None, last: int | None) -> _Trace:
        """Run a sample until it opens the file in place `last`."""
        paths: list[str] = []
        seconds: list[float] = []
        read_so_far = self._interceptor.bytes_read if last is None else int
        stops, error, read, began = 0, None, read_so_far(), time.thread_time()

        def choose(path: str) -> str:
            nonlocal stops
            if not stops and path not in paths:
                paths.append(path)
                seconds.append(time.thread_time() - began)
            if stops or len(paths) - 1 == last or not supply:
                stops += 1
                if stops > _MOST_SWALLOWED:  # a bare `except:` that tries again for ever
                    os._exit(1)
                raise _Stop
            return supply(paths.index(path), path)

        self._redirection.choose = choose
        try:
            if several := getattr(self._dataset, "__getitems__", None):  # as torch prefers
                several([index])
            else:
                self._dataset[index]
        except _Stop:
            pass
        except Exception as raised:
            error = None if stops else raised
        finally:
            sys.settrace(None)
        return _Trace(paths, seconds, time.thread_time() - began, error, read_so_far() - read)

    def _real(self, place: int, path: str) -> str:
        self._connection.send((Message.LEND, path))
        return str(self._connection.recv())

    def _keep(self, place: int, path: str) -> str:
        if path not in self._kept:
            self._connection.send((Message.KEEP, path))
            self._kept[path] = self._connection.recv()
        return self._kept[path]

    def _measured(self, place: int, path: str) -> str:
        """The hook counts what is read of a file that is opened by its own name."""
        return path if _native.IS_USED and self._size(path) > ALWAYS_WHOLE else self._keep(0, path)

    def _first_samples(self, place: int, path: str) -> str:
        paths = max((trace.paths for _, trace in self._trials), key=len)
        return self._kept[paths[min(place, len(paths) - 1)]]

    def _shrunk(self, place: int, path: str) -> str:
        model = self._first_samples(place, path)
        if model not in self._tiny:
            self._tiny[model] = model
            with self._interceptor.unpatched():
                if data := _tiny_like(model):
                    os.write(number := libc.anonymous_file("ssdcache-stand-in"), data)
                    self._tiny[model] = f"/proc/self/fd/{number}"
        return self._tiny[model]


def _stop_the_caller() -> None:
    """Have _Stop raised in the code that has called a C library, which loses the one it is given.

    That makes a failed open of it, and the dataset would then retry, or drop the sample. From
    Python 3.12, tracing has all code on the stack prepared anew, so Python's own opens go without.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("ssdcache."):
        if frame.f_code is _Learner._trace.__code__:  # noqa: SLF001
            return
        frame = frame.f_back
    if frame:
        frame.f_trace, frame.f_trace_opcodes = _stop_unless_stopping, True
        sys.settrace(lambda *_: None)


def _stop_unless_stopping(frame: FrameType, event: str, details: Any) -> None:
    sys.settrace(None)
    frame.f_trace, frame.f_trace_opcodes = None, False
    if event != "exception" or details[0] is not _Stop:
        raise _Stop


def _agree(pairs: list[tuple[_Trace, _Trace]], place: int) -> bool:
    """A sample that opens nothing the second time was kept in memory. Its first file is trusted."""
    return all(
        a.paths[place : place + 1] == b.paths[place : place + 1] or not (place or b.paths)
        for a, b in pairs
    )


def _cost(pairs: list[tuple[_Trace, _Trace]], place: int) -> float:
    return min((t.seconds[place] for _, t in pairs if place < len(t.seconds)), default=0)


def _tiny_like(model: str) -> bytes | None:
    """Return a file that a reader of `model` would take and be done with at once, if we can."""
    suffix = os.path.splitext(model)[1].lower()
    if suffix in _IMAGES:  # decoders go by the contents
        header, rows = struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0), zlib.compress(bytes(8 * 25))
        chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            for chunk in chunks
        )
    if suffix == ".npy":
        try:
            array = np.load(model, mmap_mode="r")
        except (OSError, ValueError):
            return None
        np.save(buffer := io.BytesIO(), array[(slice(4),) * array.ndim])
        return buffer.getvalue()
    return None
