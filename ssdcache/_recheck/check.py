"""One check: of every mounted folder, every large file and archive, and a sample of the rest.

It leaves the rule of freshness as it is. A copy that is outdated loses its row, and a change that
casts doubt on all the others moves the run's `since`, so that each is checked at its next use.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ssdcache._base.cluster import sharing_cluster
from ssdcache._base.launcher import job_name, ranks_or_alone
from ssdcache._base.location import as_folder, is_url, parent
from ssdcache._base.notices import Warn
from ssdcache._base.processes import is_alive
from ssdcache._fetch.fetcher import FetchContext
from ssdcache._fetch.request import Kind
from ssdcache._read.reader import Reader
from ssdcache._recheck import history
from ssdcache._recheck.history import History
from ssdcache._recheck.questions import UnsureError, answers, prompt_answers
from ssdcache._recheck.watched import Numbers, Sort, Trust, Watched
from ssdcache._run.counters import REPLACED
from ssdcache._source.base import Listing, ctime_in
from ssdcache._store.entry import NOTHING, Entry
from ssdcache._store.index import Index

SAMPLE = 2000  #: small files, half of them the last to have changed and half a random draw
_SUSPECTS_SHARE = 10  # if changed folders hold more of the files, all are checked at their next use
_SHORT_FOLDER = 1000  # files, which an object store lists in one reply
_LONG_LISTING = 1 << 20  # bytes, which are not worth decoding to count them
_SECOND, _CLOCK_SKEW, _CTIME_STEP = 10**9, 10**8, 300_000  # ns
_GATHER_FROM, _GATHER_FOR = 200, 0.1  # with this many copies, seconds to wait for the other ranks


def _draw_key() -> bytes:
    return xxh3_128_digest(b"DRAW" + os.fsencode(job_name()))


def latest_draw(index: Index) -> int:
    """Return when a rank last drew a check's sample. It asked about those files only after that."""
    return index.get(_draw_key()).checked


class Check:
    def __init__(
        self,
        watched: Watched,
        reader: Reader,
        context: FetchContext,
        warn: Warn,
        began: int,
    ) -> None:
        self._watched, self._reader, self._context, self._warn = watched, reader, context, warn
        _, _, self._state, self._counters = context
        self._index = context.store.index
        self._began = began  # only what the source says after this counts
        self._folder_times: dict[bytes, int] = {}  # the ctimes of those whose entries have changed
        self._asked: set[bytes] = set()  # the keys of our questions
        self._listings: dict[bytes, dict[bytes, int] | None] = {}

    def run(self) -> None:
        watched, state = self._watched, self._state
        since = state.since
        watched.update()
        try:
            is_all_in_doubt = self._compare() or watched.has_lost_names
        except UnsureError:  # the readers will wait for it, or give its error
            is_all_in_doubt = True
        watched.checked, histories = self._began, history.load(self._index, watched.folders)
        if is_all_in_doubt or any(since < one.rewritten <= time.time_ns() for one in histories):
            state.since = time.time_ns()

    def _compare(self) -> bool:
        """Drop the copies that are outdated. Tell whether all the others are in doubt."""
        copies, is_trusted = self._watched.copies, self._watched.trusted()
        is_link = is_trusted & (copies["sort"] == Sort.LINKED_FOLDER)
        is_file = is_trusted & ~is_link
        if not (count := int(is_file.sum())):
            return False
        if count >= _GATHER_FROM and (ranks_or_alone().local_size > 1 or sharing_cluster()):
            time.sleep(_GATHER_FOR)
        if self._has_a_link_moved(np.flatnonzero(is_link)):
            return True
        steady_since = self._steady_since(np.unique(copies["folder"][is_file]).tolist())
        is_suspect = is_file & (copies["as_of"] < steady_since[copies["folder"]])
        if is_suspect.any():
            self._state.changed = self._began
        if is_suspect.sum() > max(SAMPLE, count // _SUSPECTS_SHARE):
            return True
        is_small = is_file & (copies["sort"] == Sort.FILE) & ~copies["is_large"]
        is_chosen = is_suspect | (is_file & ~is_small)
        is_chosen[self._sample(np.flatnonzero(is_small))] = True
        if self._compare_files(np.flatnonzero(is_chosen), is_suspect):
            return True
        news_from = max(self._state.since + _CLOCK_SKEW, self._watched.checked)
        return bool(steady_since.max() > news_from) and self._may_have_missed(steady_since)

    def _may_have_missed(self, steady_since: NDArray[np.int64]) -> bool:
        """Tell whether a folder that has changed may have an old copy that no pack has named.

        That is one in another run's overflow pack, one that is still on its way from the source,
        or one that has come meanwhile. The first two take a scan of the index.
        """
        watched, since = self._watched, self._state.since
        if watched.has_lost_names:
            return True
        overflow = watched.overflow_packs()
        passing = dict(self._index.claimed_or_in(overflow))
        watched.update()  # after the scan, so that it has whatever was stored before that
        copies = watched.copies[watched.trusted() & (watched.copies["sort"] != Sort.LINKED_FOLDER)]
        times = np.zeros(len(watched.folders), np.int64)
        times[: len(steady_since)] = np.minimum(steady_since, self._began)
        if (copies["as_of"] < times[copies["folder"]]).any():
            return True
        named = watched.keys_ahead()
        for key, entry in passing.items():
            if entry.pack in overflow and key not in named and entry.checked < self._began:
                return True
            is_ours = key in self._asked  # the other ranks ask the same
            is_earlier = entry.claimant and entry.claimed * _SECOND <= self._began and not is_ours
            # A claimant in another container cannot be seen to be alive.
            if is_earlier and (entry.claimed >= since // _SECOND or is_alive(entry.claimant)):
                return True
        return False

    def _answers(self, kind: Kind, locations: Iterable[bytes]) -> dict[bytes, Entry | None]:
        requests = [self._reader.about(kind, location) for location in dict.fromkeys(locations)]
        for request in requests:
            request.since = self._began
            self._asked.add(request.key)
        return answers(self._context, self._warn, requests) if requests else {}

    def _has_a_link_moved(self, numbers: Numbers) -> bool:
        """Resolve one folder again for each link, such as `current`, that the run has followed."""
        copies, by_link = self._watched.copies, {}
        for number, folder in self._watched.locations(numbers):
            checksum = int(copies["version"][number])
            if checksum == xxh3_64_intdigest(folder.rstrip(b"/") or b"/"):
                copies["trust"][number] = Trust.NEVER_AGAIN  # there is no link on the way to it
                continue
            real = self._reader.store.packs.read(self._index.get(copies["key"][number].tobytes()))
            ways = folder[::-1], as_folder(b"" if real is None else real.tobytes())[::-1]
            shared = len(os.path.commonprefix(ways))  # noqa: RUF071
            by_link[ways[0][shared:], ways[1][shared:]] = folder, checksum
        found = self._answers(Kind.FOLDER, (folder for folder, _ in by_link.values()))
        moved = [
            folder
            for folder, checksum in by_link.values()
            if folder in found and (found[folder] or NOTHING).checksum != checksum
        ]
        self._note_rewritten(moved)
        return bool(moved)

    def _steady_since(self, numbers: list[int]) -> NDArray[np.int64]:
        """Return, for each folder, a time after which its entries have not changed."""
        names = list(self._watched.folders)
        folders = [names[number] for number in numbers if not is_url(names[number])]
        histories = dict(zip(folders, history.load(self._index, folders)))
        times, news = np.zeros(len(names), np.int64), {}
        for folder, now in self._answers(Kind.VERSION, folders).items():
            if now and not now.length:  # its file system may not keep its times
                continue
            version, checked = (now.version, now.checked) if now else (0, self._began)
            steady_since = self._dated(folder, version, checked, histories[folder])
            news[folder] = History(version, checked, steady_since)
            times[self._watched.folders[folder]] = steady_since
            self._folder_times[folder] = _settled_at(version, checked) if version else checked
        history.save(self._index, news)
        return times

    def _dated(self, folder: bytes, version: int, checked: int, before: History) -> int:
        """Return since when a folder has had its version. The server's clock is the last resort."""
        if version and version == before.version:
            return before.steady_since
        about, get = self._reader.about, self._index.get
        seen: list[History | Entry] = [before]
        seen += [get(about(kind, folder).key) for kind in (Kind.LISTING, Kind.FOLDER)]
        since = self._state.since
        if not version or any(one.checked >= since and 0 < one.version != version for one in seen):
            return checked
        return min(_settled_at(version, checked), checked)

    def _sample(self, numbers: Numbers) -> Numbers:
        seed = self._seed()
        if len(numbers) <= SAMPLE:
            return numbers
        copies, half = self._watched.copies, SAMPLE // 2
        keys = np.ascontiguousarray(copies["key"][numbers]).view(np.uint64)[::2]
        is_mounted = np.array([not is_url(folder) for folder in self._watched.folders])
        ctimes = ctime_in(copies["version"][numbers].view(np.int64), self._began)
        ctimes *= is_mounted[copies["folder"][numbers]]
        # The ranks agree on both halves, ties included, so that they share the answers.
        ctimes += (keys >> np.uint64(48)).astype(np.int64) * (ctimes > 0)
        lots = keys * np.uint64(seed | 1)
        recent = np.argpartition(ctimes, -half)[-half:]
        lots[recent[ctimes[recent] > 0]] = 0
        return numbers[np.argpartition(lots, SAMPLE)[:SAMPLE]]

    def _seed(self) -> int:
        """Return a random number, the same for the ranks that are checking now."""
        key = _draw_key()
        with self._index.writing():
            entry, slot = self._index.reserve(key)
            if not self._began <= entry.checked <= time.time_ns():
                self._index.put(key, entry := Entry(checked=time.time_ns()), slot)
        return xxh3_64_intdigest(b"%d" % entry.checked)

    def _compare_files(self, numbers: Numbers, is_suspect: NDArray[np.bool_]) -> bool:
        copies, outdated, rewritten = self._watched.copies, {}, set()
        chosen = list(self._watched.locations(numbers))
        listed = self._relisted([location for _, location in chosen])
        found: dict[bytes, Entry | None] = {  # a listing only vouches; a file's own stat condemns
            location: listed[location]
            for number, location in chosen
            if location in listed and listed[location].version == int(copies["version"][number])
        }
        found |= prompt_answers(self._context, [one for _, one in chosen if not is_url(one)])
        found |= self._answers(Kind.VERSION, (one for _, one in chosen if one not in found))
        versions, times = copies["version"], copies["as_of"]
        for number, location in chosen:
            if location not in found:
                continue
            now = found[location]
            old, new = versions.item(number), now.version if now else 0
            versions[number], times[number] = new, now.checked if now else self._began
            if now and (old == new or self._is_upgrade(now, copies["key"][number].tobytes(), old)):
                continue
            if (copy := copies[number])["sort"] == Sort.ARCHIVE:
                rewritten.add(parent(location))  # readers hold its version, and must let go of it
                continue
            is_known = copy["trust"] == Trust.LISTED and self._is_listed_otherwise(location, old)
            outdated[number] = new
            if now and not is_known:
                folder_time = self._folder_times.get(parent(location), 0) * is_suspect[number]
                if ctime_in(new, now.checked) > folder_time:  # so no rename explains it
                    rewritten.add(parent(location))
        self._note_rewritten(rewritten)  # first, for a rank that comes too late to see the rows
        self._drop(outdated)
        return bool(rewritten)

    def _relisted(self, locations: list[bytes]) -> dict[bytes, Entry]:
        """Answer for the URLs in short folders by listing those, which takes fewer requests."""
        counts = Counter(map(parent, filter(is_url, locations)))
        folders = [
            folder
            for folder, count in counts.items()
            if count > 1
            and self._index.get(self._reader.about(Kind.LISTING, folder).key).length < _LONG_LISTING
            and 0 < len(self._runs_listing(folder) or ()) <= _SHORT_FOLDER
        ]
        found: dict[bytes, Entry] = {}
        for folder, entry in self._answers(Kind.LISTING, folders).items():
            if entry and (versions := self._versions_in(entry)):
                listed = ((folder + name, version) for name, version in versions.items() if version)
                found |= {one: Entry(version=now, checked=entry.checked) for one, now in listed}
        return found

    def _is_upgrade(self, now: Entry, key: bytes, version: int) -> bool:
        """A site's prolog may be of a release whose versions lack the ctime."""
        was_checked_at = self._index.get(key).checked
        return 0 < version == now.checksum and ctime_in(now.version, now.checked) < was_checked_at

    def _is_listed_otherwise(self, location: bytes, version: int) -> bool:
        """Tell whether the run's listing already shows that a copy is outdated."""
        versions = self._runs_listing(folder := parent(location))
        return versions is not None and versions.get(location[len(folder) :]) != version

    def _runs_listing(self, folder: bytes) -> dict[bytes, int] | None:
        """Return the versions by name that a folder's listing had before this check."""
        if folder not in self._listings:
            entry = self._index.get(self._reader.about(Kind.LISTING, folder).key)
            self._listings[folder] = self._versions_in(entry)
        return self._listings[folder]

    def _versions_in(self, listing: Entry) -> dict[bytes, int] | None:
        data = self._reader.store.packs.read(listing) if listing.is_stored else None
        return None if data is None else dict(zip(*Listing.decode(data.tobytes())[:2]))

    def _note_rewritten(self, folders: Iterable[bytes]) -> None:
        if news := dict.fromkeys(folders, History(checked=self._began, rewritten=self._began)):
            history.save(self._index, news)

    def _drop(self, outdated: dict[int, int]) -> None:
        """Empty some copies' rows, unless a reader has already put the source's version there."""
        if not outdated:
            return
        copies, self._state.changed = self._watched.copies, self._began
        with self._index.writing():
            for number, version in outdated.items():
                entry, slot = self._index.reserve(key := copies["key"][number].tobytes())
                if entry.is_stored and not 0 < version == entry.version:
                    self._counters.row[REPLACED] += entry.is_kept
                    entry = NOTHING.claimed_by(entry.claimant, entry.claimed)
                    self._index.put(key, entry, slot)
                if entry.pack != copies["pack"][number]:
                    copies["trust"][number] = Trust.NOT_YET  # a late reply may bring it back


def _settled_at(version: int, now: int) -> int:
    """Return the latest time on this node's clock that a folder's ctime can stand for."""
    ctime = ctime_in(version, now)
    is_in_whole_seconds = -ctime % _SECOND < _CTIME_STEP
    return ctime + _CLOCK_SKEW + _SECOND * is_in_whole_seconds
