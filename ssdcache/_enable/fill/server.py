"""The filler's threads: one hears the notes, and the others do what the schedule gives them."""

import contextlib
import socket
import struct
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ssdcache._enable import notes
from ssdcache._enable.board import LENT, PEERS, Board
from ssdcache._enable.budget import GuessBudget
from ssdcache._enable.fill.file import OpenFile
from ssdcache._enable.fill.keeper import Keeper, NoRoom
from ssdcache._enable.fill.schedule import Task, TaskKind, TaskQueue
from ssdcache._enable.job import Job
from ssdcache._enable.notes import Note, What
from ssdcache._enable.summary import Unserved

if TYPE_CHECKING:
    from ssdcache._enable.fill.link import NodeLink
    from ssdcache._enable.fill.waits import Waits

_THREADS = 16  # most of them wait for the source's word that a small file is unchanged
_MOST_FILES, _MOST_OPEN = 1 << 16, 512
_CLOSE_AFTER = 3.0  # seconds without a read, since NFS cannot delete a file that is open
_SETTLE_BYTES = 256 << 20  # the end of a process waits for no more than this
_PATIENCE = 1.0  # seconds, for a note that is being sent, or a read that is being made
_ALWAYS_NAMED = 64


class Server:
    def __init__(
        self, job: Job, keeper: Keeper, board: Board, connect: Callable[[], "NodeLink"]
    ) -> None:
        """It calls `connect` once the job turns out to have other nodes."""
        self._connect, self._connecting = connect, threading.Lock()
        self._sharing: tuple[NodeLink, Waits] | None = None
        self._job, self._keeper, self._words = job, keeper, board.words()
        self._schedule = TaskQueue(self._words, GuessBudget(board))
        self._files: OrderedDict[bytes, OpenFile] = OrderedDict()  # by path, the latest last
        self._open: OrderedDict[OpenFile, None] = OrderedDict()  # those that may have a descriptor
        self._mutex = threading.Lock()
        self._statuses: deque[Note] = deque(maxlen=_MOST_FILES)
        self._named: list[int] = []  # the sizes of files that had no room
        self._parts_under_way: dict[tuple[OpenFile, int], threading.Event] = {}

    def start(self, listener: socket.socket) -> None:
        self.tick()
        threading.Thread(target=self._listen, args=[listener], daemon=True).start()
        for _ in range(_THREADS):
            threading.Thread(target=self._work, daemon=True).start()

    def stop(self) -> None:
        self._schedule.stop(_PATIENCE)

    def tick(self) -> None:
        if self._words[PEERS]:
            self._share()
        self._schedule.look_again()
        self._keeper.keep_statuses([self._statuses.popleft() for _ in range(len(self._statuses))])
        with self._mutex:
            unused = [one for one in self._open if one.used_at < time.monotonic() - _CLOSE_AFTER]
        for file in unused:
            self._close(file)

    def _share(self) -> "tuple[NodeLink, Waits]":
        with self._connecting:
            if not self._sharing:
                from ssdcache._enable.fill.waits import Waits

                self._keeper.link = link = self._connect()
                parts = self._keeper, self._schedule, self._keep_now, self._words
                self._sharing = link, Waits(link, *parts)
            return self._sharing

    def _listen(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError, struct.error), listener.accept()[0] as line:
                line.settimeout(_PATIENCE)
                data, lent, _, _ = socket.recv_fds(line, notes.LONGEST, 1)
                self._words[LENT] -= len(lent)
                if (note := Note.decode(data)).what == What.SETTLE:
                    threading.Thread(target=self._settle, args=[line.dup()], daemon=True).start()
                elif note.what == What.RELEASE:
                    self._release(note.path, is_for_good=bool(note.part))
                elif note.what == What.STATUS:
                    self._statuses.append(note)
                elif note.what == What.TELL:
                    self._share()[0].tell(line.dup() if note.part else None)
                elif note.what in (What.BRING, What.RELAY, What.MAPPED):
                    serve, asked = self._share()[1].serve, [line.dup(), self._file(note), note]
                    threading.Thread(target=serve, args=asked, daemon=True).start()
                else:
                    self._hear(note, lent)

    def _hear(self, note: Note, lent: list[int]) -> None:
        file, what, schedule = self._file(note), note.what, self._schedule
        for descriptor in lent:
            file.borrow(descriptor)
            self._note_open(file)
        if what & What.USED:
            self._keeper.pin(file)
        if what & What.NEEDS_A_FILE and not file.needs_a_file:
            file.needs_a_file = True
            file.taken[:] = bytes(len(file.taken))
        if what & What.UNCHECKED:
            if is_damaged := what & What.MISSED:
                file.sound.discard(0 if file.belongs_in_a_pack else note.part)
            schedule.check(
                Task(TaskKind.REPAIR, file, note.part) if is_damaged else Task(TaskKind.CHECK, file)
            )
        elif what & (What.MISSED | What.OWED):
            schedule.miss(file)
        if what & What.OWED or what == What.NEEDS_A_FILE:
            schedule.owe(file, max(0, note.part))

    def _file(self, note: Note) -> OpenFile:
        file = self._files.get(note.path)
        if not file or file.version != note.version:
            file = self._files[note.path] = OpenFile(note)
        file.opened_at = max(file.opened_at, note.opened_at)
        self._files.move_to_end(note.path)
        if len(self._files) > _MOST_FILES:
            self._files.popitem(last=False)
        return file

    def _release(self, path: bytes, is_for_good: bool) -> None:
        with self._mutex:
            files = [file for file in self._open if file.path == path]
        for file in (*files, *filter(None, [self._files.get(path)])):
            file.is_dropped |= is_for_good
            self._close(file, _PATIENCE)

    def _settle(self, line: socket.socket) -> None:
        schedule, deadline = self._schedule, time.monotonic() + notes.SETTLE_SECONDS
        enough = schedule.paid + _SETTLE_BYTES
        with line:
            while (
                not schedule.is_settled and schedule.paid < enough and time.monotonic() < deadline
            ):
                time.sleep(0.002)
            self._keeper.vouch_for_written()

    def _note_open(self, file: OpenFile) -> None:
        with self._mutex:
            self._open[file] = None
            oldest = next(iter(self._open)) if len(self._open) > _MOST_OPEN else None
        if oldest:
            self._close(oldest)

    def _close(self, file: OpenFile, patience: float = 0) -> None:
        with self._mutex:
            self._open.pop(file, None)
        if not file.close(patience):
            with self._mutex:
                self._open[file] = None

    def _work(self) -> None:
        while True:
            task = self._schedule.take()
            self._schedule.finish(task, self._attempt(task) or 0)

    def _keep_now(self, task: Task) -> bool:
        return self._attempt(task) is not None

    def _attempt(self, task: Task) -> int | None:
        """Return the bytes that were fetched for a task, or None if it failed."""
        try:
            return None if task.file.is_dropped else self._do(task)
        except NoRoom:
            self._name(task.file)
            task.file.fitting = min(task.file.fitting, task.number)
        except OSError:
            task.file.is_dropped = True
        return None

    def _do(self, task: Task) -> int:
        kind, file, number = task
        if kind is TaskKind.CHECK:
            self._keeper.check(file)
        elif kind is TaskKind.REPAIR:
            self._keeper.repair(file, number)
            file.taken[0 if file.belongs_in_a_pack else number] = False
        else:
            return self._keep(task)
        return 0

    def _keep(self, task: Task) -> int:
        (_, file, number), ours = task, threading.Event()
        if (first := self._parts_under_way.setdefault((file, number), ours)) is not ours:
            first.wait()
            return self._keep(task)
        try:
            return self._keeper.keep(task)
        finally:
            del self._parts_under_way[file, number]
            ours.set()
            if len(file.taken) == 1 or file.belongs_in_a_pack:
                self._close(file)
            else:
                self._note_open(file)

    def _name(self, file: OpenFile) -> None:
        is_new = file.fitting == len(file.taken)
        if is_new and (len(self._named) < _ALWAYS_NAMED or file.size > max(self._named)):
            self._named.append(file.size)
            with contextlib.suppress(OSError), open(f"{self._job.folder}/unserved", "ab") as names:
                names.write(Unserved.NO_ROOM.record(file.path, file.size))
