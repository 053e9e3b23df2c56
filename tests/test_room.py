"""A cache with too little room costs no more than having none. Bytes are counted at the source."""

import os

from ssdcache import Cache
from tests.support.files import numbered


def test_evicting_local_files_does_not_look_at_them_all_for_each_new_one(tmp_path, monkeypatch):
    old, new = (
        sorted(numbered(tmp_path / name, count, 100).rglob("*.jpg"))
        for name, count in (("old", 1500), ("new", 200))
    )
    with Cache(max_size="12M") as cache:
        assert cache.local_paths(old)[-1] == old[-1]  # the cache is full
    calls, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda *a, **k: calls.append(1) or lstat(*a, **k))
    with Cache(max_size="12M") as cache:
        assert not set(map(cache.local_path, new)) & set(new)
    assert len(calls) < 300 * len(new)
