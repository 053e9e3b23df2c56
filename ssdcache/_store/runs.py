"""The jobs that use the cache, and the packs that they need kept."""

import contextlib
import json
import os
from array import array
from typing import Any

from ssdcache._store import layout
from ssdcache._store.folder import CacheFolder
from ssdcache._store.locks import Locks

_ENDED_RUNS_KEPT = 8


class Runs:
    """A run is live while its trainer holds its byte in the lock file."""

    def __init__(self, folder: CacheFolder, locks: Locks, run: int) -> None:
        self._folder, self._locks, self._run = folder, locks, run
        self._pinned: set[int] | None = None

    def pin(self, pack: int) -> None:
        """Keep a pack while this run lives, and note its use for the order of eviction."""
        if not (self._run and pack):
            return
        if self._pinned is None:
            self._pinned = self.pins(self._run)
        if pack not in self._pinned:
            self._pinned.add(pack)
            self._append(layout.PINS, array("Q", [pack]).tobytes())
            with contextlib.suppress(OSError):
                os.utime(self._folder.at(layout.names(pack)))

    def protect(self, root: bytes) -> None:
        """Keep every pack with a file under `root` while this run lives, used yet or not."""
        if root not in self.roots(self._run):
            self._append(layout.ROOTS, root + b"\0")

    def live(self) -> list[int]:
        return sorted(run for run in self._known() if self._locks.is_held(run))

    def needed(self) -> tuple[set[int], set[bytes]]:
        """Return the packs and the roots of all live runs."""
        live = self.live()
        return set().union(*map(self.pins, live)), set().union(*map(self.roots, live))

    def save(self, record: dict[str, Any]) -> None:
        draft = self._folder.at(layout.run_draft(self._run))
        with contextlib.suppress(OSError):
            with open(draft, "w") as file:
                json.dump(record, file, separators=(",", ":"))
            os.rename(draft, self._path(self._run, layout.RECORD))

    def records(self) -> list[dict[str, Any]]:
        """Return what live and recent runs last saved, oldest first."""
        found = []
        for run in self._known():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                record = json.loads(self._read(run, layout.RECORD))
                found.append((record["started"], run, record))
        return [
            {**record, "run": f"{run:016x}", "live": self._locks.is_held(run)}
            for _, run, record in sorted(found)
        ]

    def sweep(self) -> None:
        """Delete what ended runs left, apart from the records of the latest few."""
        records = []
        for name in self._folder.names(layout.RUNS):
            if layout.id_of(name) and not self._locks.is_held(layout.id_of(name)):
                with contextlib.suppress(OSError):
                    path = self._folder.at(name)
                    if name == layout.run_file(layout.id_of(name), layout.RECORD):
                        records.append((os.stat(path).st_mtime, name))
                    else:
                        os.unlink(path)
        for _, name in sorted(records)[:-_ENDED_RUNS_KEPT]:
            self._folder.remove(name)

    def _known(self) -> set[int]:
        return {layout.id_of(name) for name in self._folder.names(layout.RUNS)} - {0}

    def pins(self, run: int) -> set[int]:
        data = self._read(run, layout.PINS)
        return set(array("Q", data[: len(data) // 8 * 8]))

    def roots(self, run: int) -> set[bytes]:
        return set(self._read(run, layout.ROOTS).split(b"\0")[:-1])

    def _path(self, run: int, ending: str) -> str:
        return self._folder.at(layout.run_file(run, ending))

    def _read(self, run: int, ending: str) -> bytes:
        with contextlib.suppress(OSError), open(self._path(run, ending), "rb") as file:
            return file.read()
        return b""

    def _append(self, ending: str, data: bytes) -> None:
        with contextlib.suppress(OSError), open(self._path(self._run, ending), "ab") as file:
            file.write(data)
