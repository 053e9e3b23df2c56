"""Beginning, joining and ending a run."""

import dataclasses
import os

from ssdcache._base import scratch
from ssdcache._base.settings import Settings
from ssdcache._fetch.session import Run, Session
from ssdcache._store import reclaim
from ssdcache._store.folder import new_id
from ssdcache._store.space import Use
from ssdcache._watch.board import CLOSED, REPLACED, Board
from ssdcache._watch.monitor import Monitor


def begin(settings: Settings, since: int) -> tuple[Session, Monitor]:
    if settings.chosen and not os.path.isdir(settings.directory):  # a pickle from another node
        settings = dataclasses.replace(settings, directory=scratch.default_directory())
    scratch.announce(settings.directory)
    number = new_id()
    board = Board.create(number, since)
    session = Session(Run(number, os.getpid(), board.descriptor, settings), board)
    store = session.store
    store.locks.hold(number)
    reclaim.sweep(store)
    if settings.max_size is not None and store.space.is_over_cap():
        reclaim.make_room(store, 0, Use.SPARE)
    return session, Monitor(board, store)


def join(run: Run, inherited: Session | None) -> Session | None:
    """Take part in another process's run, if that is still going."""
    if inherited:
        board: Board | None = inherited.board
        inherited.board.join()
        inherited.store.packs.close()
    else:
        board = Board.find(run.id, run.trainer, run.board)
    return Session(run, board) if board and not board.header[CLOSED] else None


def end(session: Session, monitor: Monitor | None) -> None:
    """Leave a run. In the trainer, which has the monitor, end it and clear up after it."""
    if session.pid != os.getpid():
        return
    if monitor:
        session.board.header[CLOSED] = 1
    session.close()
    if monitor:
        monitor.close()
        session.store.locks.release(session.run.id)
        reclaim.sweep(session.store)
        if session.board.total(REPLACED):
            reclaim.compact(session.store)
            session.store.close()
