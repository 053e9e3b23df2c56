"""What the filler does next: what is owed, then checks, and guesses as far as the budget goes.

A part is *owed* once the job has read a quarter of it from the source. Any other part of a file
that it has missed is a *guess*.
"""

import enum
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from ssdcache._enable.board import ALL_READ, BUSY_AT, PEERS
from ssdcache._enable.budget import GuessBudget
from ssdcache._enable.fill.file import OpenFile
from ssdcache._store.entry import PART_SIZE

_GUESSES_AT_ONCE, _GUESSES_WHILE_BUSY = 4, 2
_BUSY_FOR = 250_000_000  # ns after a reader has waited for the source
# A job that is young and has read little may be only a short look, which guesses would slow down.
_SHORT_LOOK_SECONDS, _SHORT_LOOK_SHARE = 5.0, 16
# In a job of several nodes, an owner would fetch them for every node that has looked at a header.
_READ_BEFORE_SHARED_GUESSES = 1 << 20
_MOST_GUESSED_FILES = 1 << 16


class TaskKind(enum.Enum):
    OWED, GUESS, CHECK, REPAIR = range(4)
    AWAITED = 4  #: a reader waits for it to come from another node


class Task(NamedTuple):
    kind: TaskKind
    file: OpenFile
    number: int = 0

    @property
    def size(self) -> int:
        return self.file.size if self.file.belongs_in_a_pack else PART_SIZE

    @property
    def is_for_its_owner(self) -> bool:
        """Else the source is sending it to this node anyway, and must not send it to another."""
        if self.kind is TaskKind.OWED:
            return self.number in self.file.with_owners
        return self.kind is TaskKind.AWAITED or not self.file.is_immovable


class TaskQueue:
    def __init__(self, words: "memoryview[int]", budget: GuessBudget) -> None:
        self._words, self._budget, self._changed = words, budget, threading.Condition()
        self._owed: deque[Task] = deque()
        self._hurried: deque[Task] = deque()
        self._checks: deque[Task] = deque()
        self._missed: OrderedDict[OpenFile, None] = OrderedDict()  # the latest last
        self._missed_size = 0
        self._running = dict.fromkeys(TaskKind, 0)
        self._began, self._is_stopped = time.monotonic(), False
        self.paid = 0  #: the bytes that were read for what was owed

    @property
    def is_settled(self) -> bool:
        with self._changed:
            return not (self._owed or self._running[TaskKind.OWED])

    def stop(self, patience: float) -> None:
        """Give out no more tasks, and wait some seconds for those that are running."""
        self._is_stopped, deadline = True, time.monotonic() + patience
        while any(self._running.values()) and time.monotonic() < deadline:
            time.sleep(0.005)

    def miss(self, file: OpenFile) -> None:
        with self._changed:
            if self._words[PEERS] and not self._missed_size:  # the filler is as old as the job
                self._began = time.monotonic()
            if file not in self._missed:
                self._missed_size += file.size
            self._missed[file] = None
            self._missed.move_to_end(file)
            if len(self._missed) > _MOST_GUESSED_FILES:
                self._missed.popitem(last=False)

    def owe(self, file: OpenFile, number: int) -> None:
        """A guess that is under way is waited for too, by a second task that will find it done."""
        with self._changed:
            if not (number and file.belongs_in_a_pack):  # its tail alone is no reason to fetch it
                file.cursor = number + 1
                self._owed.append(task := Task(TaskKind.OWED, file, number))
                self._budget.charge(max(0, task.size - PART_SIZE))
                self._changed.notify()

    def hurry(self, file: OpenFile, awaited: Iterable[int], ahead: Iterable[int]) -> None:
        """Put first the rest of a read that is waiting, and the guesses that it is heading for."""
        with self._changed:
            for kind, numbers in ((TaskKind.AWAITED, awaited), (TaskKind.GUESS, ahead)):
                for number in () if file.belongs_in_a_pack else numbers:
                    if number >= file.fitting or file.taken[number]:
                        continue
                    if kind is TaskKind.GUESS and not self._budget.take(PART_SIZE, PART_SIZE):
                        break
                    file.taken[number], file.cursor = True, number + 1
                    self._hurried.append(Task(kind, file, number))
                    self._changed.notify()

    def check(self, task: Task) -> None:
        with self._changed:
            if task not in self._checks:
                self._checks.append(task)
                self._changed.notify()

    def look_again(self) -> None:
        """The budget grows, and the source falls idle, without a note."""
        with self._changed:
            if self._missed:
                self._changed.notify(_GUESSES_AT_ONCE)

    def take(self) -> Task:
        with self._changed:
            while self._is_stopped or not (task := self._next()):
                self._changed.wait()
            self._running[task.kind] += 1
            return task

    def finish(self, task: Task, fetched: int) -> None:
        with self._changed:
            self._running[task.kind] -= 1
            if task.kind is TaskKind.GUESS:
                self._budget.charge(fetched - task.size)
            elif task.kind is TaskKind.OWED:
                self.paid += fetched

    def _next(self) -> Task | None:
        if self._hurried:
            return self._hurried.popleft()
        if self._owed:
            task = self._owed.popleft()
            task.file.taken[task.number] = True
            return task
        if self._checks and not self._running[TaskKind.CHECK]:
            return self._checks.popleft()
        return self._guess() if self._may_guess() else None

    def _may_guess(self) -> bool:
        if self._words[PEERS] and self._words[ALL_READ] < _READ_BEFORE_SHARED_GUESSES:
            return False
        if time.time_ns() - self._words[BUSY_AT] > _BUSY_FOR:
            return self._running[TaskKind.GUESS] < _GUESSES_AT_ONCE
        is_young = time.monotonic() < self._began + _SHORT_LOOK_SECONDS
        is_short_look = is_young and self._words[ALL_READ] * _SHORT_LOOK_SHARE < self._missed_size
        return not is_short_look and self._running[TaskKind.GUESS] < _GUESSES_WHILE_BUSY

    def _guess(self) -> Task | None:
        """Go on from where the job last read, in the file that it last missed."""
        while self._missed:
            file = next(reversed(self._missed))
            stop = min(file.fitting, 1) if file.belongs_in_a_pack else file.fitting
            if (number := file.taken.find(0, file.cursor, stop)) < 0:
                number = file.taken.find(0, 0, stop)
            if number < 0 or file.is_dropped:
                self._missed.popitem()
                continue
            task = Task(TaskKind.GUESS, file, number)
            if not self._budget.take(task.size, task.size):
                return None
            file.taken[number], file.cursor = True, number + 1
            return task
        return None
