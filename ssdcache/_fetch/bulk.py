"""Fetching new files from a mount into packs, with no Request and no Python call for each.

This is a short cut through a fetcher's step, and needs the C extension. A file leaves it as soon as
anything is out of the ordinary: it has a row, fails, is large or slow, or finds no room. It then
gets a Request, in the state that it has reached.
"""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

from ssdcache._fetch.downloads import Downloads
from ssdcache._fetch.inbox import NativeInbox, Result
from ssdcache._fetch.ref import Ref
from ssdcache._fetch.request import Goal, Kind, Request
from ssdcache._run.counters import BYTES_FETCHED, FETCHES, REPLACED, Counters
from ssdcache._store.entry import NOTHING, PACKED, Entry
from ssdcache._store.store import Store
from ssdcache._store.writer import File

_SLOW_AFTER = 0.5  # seconds; well before a claim needs renewing
_AHEAD = Goal.AHEAD


@dataclass(slots=True, eq=False)
class Lot:
    """Files that are wanted for the same purpose, in order. Each is known by its number."""

    refs: Sequence[Ref]
    keys: Sequence[bytes]
    goal: Goal = Goal.READ
    taken: int = 0  #: how many a fetcher has begun with

    def request(self, number: int) -> Request:
        return Request(self.refs[number], self.keys[number], Kind.FILE, self.goal)

    def stored(self, size: int) -> None:
        """Hear of a file that is in a pack now, and never gets a Request."""


class Bulk:
    def __init__(
        self,
        store: Store,
        downloads: Downloads,
        counters: Counters,
        inbox: NativeInbox,
        asked: dict[Request, Entry],
    ) -> None:
        """Files that leave after they were asked for are added to `asked`."""
        self._store, self._downloads, self._counters = store, downloads, counters
        self._inbox, self._asked = inbox, asked
        #: By ticket, oldest first: the lot, number, key, path, slot and time of asking.
        self._files: dict[int, tuple[Lot, int, bytes, bytes, int, float]] = {}

    def __len__(self) -> int:
        return len(self._files)

    def start(self, lot: Lot, numbers: range) -> list[int]:
        """Claim and ask for some of a lot's files. Return those that need a Request instead."""
        plain = self._inbox.plain_files(lot.refs, numbers)
        keys, index = [lot.keys[number] for number in plain], self._store.index
        if not keys:
            return list(numbers)
        with index.writing():
            slots = index.claim_new(keys, os.getpid(), int(time.time()))
        paths = [lot.refs[number][0] for number in plain]
        files = zip(repeat(lot), plain, keys, paths, slots, repeat(time.monotonic()))
        are_ours = [slot >= 0 for slot in slots]
        tickets = self._inbox.start_plain(list(compress(paths, are_ours)))
        self._files.update(zip(tickets, compress(files, are_ours)))
        return sorted(set(numbers).difference(compress(plain, are_ours)))

    def commit(self, results: list[Result]) -> list[Result]:
        """Keep our files among some results. Return all the others, which now have Requests."""
        files = self._files
        usual = [one for one in results if one[7] is not None and one[0] in files]
        if usual and not self._inbox.is_in_doubt:
            if len(kept := self._keep(usual)) == len(results):
                return []
            results = [one for one in results if one[0] not in kept]
        self._hand_over([one[0] for one in results if one[0] in files])
        return results

    def hand_over_slow(self) -> None:
        since = time.monotonic() - _SLOW_AFTER
        self._hand_over([ticket for ticket, file in self._files.items() if file[5] < since])

    def hand_over_all(self) -> None:
        self._hand_over(list(self._files))

    def _keep(self, results: list[Result]) -> set[int]:
        """Store what has room, and return the tickets."""
        store, files = self._store, [self._files[one[0]] for one in results]
        appended = [(file[2], file[3], one[7]) for file, one in zip(files, results)]
        addresses: list[Any] = store.kept.append(list(map(tuple.__new__, repeat(File), appended)))
        if None in addresses:
            files, results = list(compress(files, addresses)), list(compress(results, addresses))
        rows: list[Any] = [
            (pack, size, checksum, version, asked, offset, 0, 0, PACKED, 0, file[0].goal is _AHEAD)
            for (_, _, asked, _, size, version, checksum, _), (pack, offset), file in zip(
                results, filter(None, addresses), files
            )
        ]
        # Before the rows, or the count would lag behind a reader, and a kill would lose it.
        self._counters.add_fetches([one[3] for one in results], sum(one[4] for one in results))
        with store.index.writing():
            slots = store.index.put_at([one[2] for one in files], rows, [one[4] for one in files])
            if -1 in slots:  # the table was written anew
                are_set = [
                    slot >= 0 or self._put(file[2], Entry(*row))
                    for file, row, slot in zip(files, rows, slots)
                ]
                refused = [one[4] for one, is_set in zip(results, are_set) if not is_set]
                self._counters.row[FETCHES] -= len(refused)  # their Requests will count them
                self._counters.row[BYTES_FETCHED] -= sum(refused)
                files, results = list(compress(files, are_set)), list(compress(results, are_set))
        store.kept.indexed()
        if results:
            _, _, asked, seconds, sizes, _, _, _ = zip(*results)
            self._downloads.learn_files(asked, seconds, sizes, len(self) + len(self._asked))
        for file, one in zip(files, results):
            del self._files[one[0]]
            file[0].stored(one[4])
        return {one[0] for one in results}

    def _put(self, key: bytes, entry: Entry) -> bool:
        now, slot = self._store.index.reserve(key)
        self._counters.row[REPLACED] += now.is_kept
        return self._store.index.put(key, entry, slot)

    def _hand_over(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            lot, number, _, _, slot, _ = self._files.pop(ticket)
            request = lot.request(number)
            request.slot, self._asked[request] = slot, NOTHING
            self._inbox.adopt(ticket, request)
