"""Fetching ahead of need: nothing is loaded, nobody is awaited, and errors are left to readers."""

from ssdcache._fetch.fetcher import Fetcher
from ssdcache._fetch.request import Request
from ssdcache._store.entry import NOTHING, Entry


class AheadFetcher(Fetcher):
    def _load(self, request: Request, entry: Entry, slot: int) -> bool:
        return self._store.packs.exists(entry, request.name)

    def _is_needed(self, request: Request, entry: Entry) -> bool:
        was_read = not entry.is_stored and entry.checked > request.wanted_at
        if was_read:  # straight from the source, by a reader who could not wait
            self._finish(request, NOTHING)
        return not was_read

    def _on_claimed(self, request: Request) -> None:
        self._finish(request, NOTHING)

    def _on_asking(self, request: Request, is_claimed: bool) -> bool:
        if not is_claimed:  # nobody could find what it brought
            self._finish(request, NOTHING)
        return is_claimed
