"""How a job's nodes find and trust each other: each leaves a card in a folder that all can see.

Only the job's user can write to that folder, so a certificate that lies there is the job's.
"""

import contextlib
import os
import stat
import time

import msgspec
from xxhash import xxh3_64_hexdigest

from ssdcache._base.cluster import peer_folder

PROTOCOL = 1  #: of all that nodes say to each other. Nodes that differ in it do not share

_LONGEST_CARD = 16 << 10
_TOUCH_EVERY, _ABANDONED_AFTER = 600, 6 * 3600  # seconds


class Card(msgspec.Struct, frozen=True):
    protocol: int
    name: str  #: of its file, and in its certificate
    node: str  #: the name that people know
    seed: int  #: from that and its cache folder, for picking owners
    address: str  #: with the port
    certificate: bytes


class Roster:
    """Its methods raise OSError, and wait as long as the folder's file system does."""

    def __init__(self, job: str) -> None:
        self.home = peer_folder()
        self._folder = os.path.join(self.home, f"job-{xxh3_64_hexdigest(os.fsencode(job))}")
        self._cards: dict[str, Card] = {}
        self._touched = 0.0

    def cards(self, own: Card) -> list[Card]:
        """Make sure that our card is there, and return all the others."""
        try:
            return self._list(own)
        except FileNotFoundError:  # an earlier job's last node has just removed the folder
            return self._list(own)

    def _list(self, own: Card) -> list[Card]:
        if not os.path.isabs(self.home):
            raise OSError("this user has no home folder")
        os.makedirs(self.home, 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not _is_private(os.fstat(folder)):
                raise PermissionError(f"others have access to {self._folder}")
            names = os.listdir(folder)  # NFS would remember that a name was not there
            if own.name not in names or time.monotonic() > self._touched + _TOUCH_EVERY:
                self._publish(folder, own)
            known = (self._cards.get(name) or _read(folder, name) for name in names)
            self._cards = {card.name: card for card in known if card and card.name != own.name}
        finally:
            os.close(folder)
        return list(self._cards.values())

    def leave(self, names: list[str]) -> None:
        """Remove some cards, and the folder with the last."""
        _remove(self._folder, names)

    def sweep(self) -> None:
        """Remove what jobs that were killed have left."""
        for entry in os.scandir(self.home):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                is_old = status.st_mtime < time.time() - _ABANDONED_AFTER
                is_a_jobs = entry.name.startswith("job-") and stat.S_ISDIR(status.st_mode)
                if is_a_jobs and is_old and _is_private(status):
                    _remove(entry.path, os.listdir(entry.path))

    def _publish(self, folder: int, own: Card) -> None:
        flags, draft = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, f"{own.name}.new"
        with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
            file.write(msgspec.json.encode(own))
        os.rename(draft, own.name, src_dir_fd=folder, dst_dir_fd=folder)
        self._touched = time.monotonic()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _read(folder: int, name: str) -> Card | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
            card = msgspec.json.decode(file.read(_LONGEST_CARD), type=Card)
        return card if card.name == name else None
    return None


def _remove(folder: str, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))
    with contextlib.suppress(OSError):
        os.rmdir(folder)
