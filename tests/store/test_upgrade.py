"""Caches from before versions held the ctime: files are kept, and spoiled ranges fetched again.

A stored specimen cannot show this, since a new source has a new ctime. So the cache is filled by a
process that makes the old versions and keys, and whose direct reads all come back as zeros.
"""

import pytest

from ssdcache import Cache, Dataset
from ssdcache._base.prolog import leave_note
from tests.support.archives import tar_bytes, zip_bytes
from tests.support.files import LARGE, contents_of, rewrite_keeping_times, write
from tests.support.processes import finish, start

AS_BEFORE = """
    import sys, ssdcache
    from ssdcache._fetch import ref
    from ssdcache._source import base, kept, statx
    from ssdcache._store import blocks
    base.mounted_version = statx.mounted_version = lambda *three: base.version_of(*three[:2])
    blocks.ranges_key = ref.ranges_key = lambda key, _: key
    root, real_read = sys.argv[1], kept.OpenArchive.read
    with ssdcache.Cache() as cache:
        ssdcache.Dataset(root + "/x.zip", cache=cache)[0]
        cache.local_path(root + "/staged.tar")
        ssdcache.Dataset(root + "/staged.tar", cache=cache)
        tar = ssdcache.Dataset(root + "/x.tar", cache=cache)
        kept.OpenArchive.read = lambda self, start, length: (
            real_read(self, start, length)[:512].ljust(length, b"\\0")
        )
        assert not tar[0][0].any()
        for name in ("opened", "completed"):
            with cache.open(f"{root}/{name}") as file:
                file.seek((5 << 20) + 1024)
                assert not any(file.read(100))
        cache.local_paths([f"{root}/{name}" for name in ("completed", "large", "local")])
        cache.read(root + "/small"), cache.read(root + "/rewritten")
"""
FILES = dict.fromkeys(("opened", "completed", "large"), contents_of(0, LARGE))
FILES |= dict.fromkeys(("small", "local", "rewritten"), b"old")
MEMBER = contents_of(1, 5000)


@pytest.fixture
def source(root, mount):
    archives = dict.fromkeys(("x.tar", "staged.tar"), tar_bytes({"a": MEMBER}))
    source = mount(write(root, {**FILES, **archives, "x.zip": zip_bytes({"a": MEMBER})}), 0)
    finish(start(AS_BEFORE, source.path, env={"SSDCACHE_NATIVE": "0"}))
    source.counters()
    return source


def test_files_are_kept_and_their_ctime_counts_from_then_on(root, source):
    rewrite_keeping_times(root / "rewritten", b"new")
    for _ in range(2):
        with Cache() as cache:
            for name in ("small", "local", "large"):
                assert cache.read(source.path / name) == FILES[name]
            for name in ("x.zip", "staged.tar"):
                assert bytes(Dataset(source.path / name, cache=cache)[0][0]) == MEMBER
                cache.local_path(source.path / "staged.tar")
    assert source.counters()["reads"] == 0
    rewrite_keeping_times(root / "small", b"new")
    source.forget_attributes()
    assert [Cache().read(source.path / name) for name in ("small", "rewritten")] == [b"new"] * 2


def test_the_checks_of_a_prolog_from_before_still_count(source, cache_dir, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    leave_note(str(cache_dir), 1, [bytes(source.path) + b"/"])
    with Cache() as cache:
        assert [cache.read(source.path / name) for name in ("small", "rewritten")] == [b"old"] * 2
    assert source.counters()["opens"] == 0


@pytest.mark.parametrize("immutable", [False, True])
def test_what_a_fork_may_have_spoiled_is_fetched_again(source, immutable):
    with Cache(immutable=immutable) as cache:
        assert bytes(Dataset(source.path / "x.tar", cache=cache)[0][0]) == MEMBER
        for name in ("opened", "completed"):
            with cache.open(source.path / name) as file:
                assert file.read() == FILES[name]
    assert source.counters()["bytes"] < LARGE + (5 << 20)  # of the second, only one part
