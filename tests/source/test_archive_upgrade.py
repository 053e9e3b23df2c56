"""Tables of revision 0 open, but do not give the wrong samples that their scan let through.

tests/stored/tables-v1.tar.xz has small archives, each with the table that such a scan made of it.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

from ssdcache import Cache, Dataset
from ssdcache._samples.archives import Archive
from ssdcache._source.archives import indexes
from ssdcache._source.archives.extract import StaleIndexError
from ssdcache._source.archives.members import REVISION, Members
from ssdcache._source.archives.paths import index_beside
from ssdcache._transfer.archives import SourceArchives
from tests.support.archives import Ranges
from tests.support.files import REPOSITORY
from tests.support.servers import serving_files

SAMPLES = [(f"c{n // 10}/{n:02}.jpg", bytes([n + 1]) * 3000, n // 10) for n in range(20)]
SOUND = ["sound.tar", "sound.zip", "sound-nested.tar"]
DAMAGED = {
    "hole.tar": "zeros in place of a header",
    "hole-nested.tar": r"'b\.tar' is a tar that is compressed, damaged",
    "short.zip": "should have 20",
    "misnamed.zip": r"which names 'c0/05\.jpg'",
}


def everything(archive, **options):
    with Cache(**options) as cache:
        data = Dataset(archive, cache=cache)
        return [(data.name(i), bytes(sample), label) for i, (sample, label) in enumerate(data)]


@pytest.fixture(autouse=True)
def stored(root):
    with tarfile.open(REPOSITORY / "tests/stored/tables-v1.tar.xz") as archive:
        archive.extractall(root)


def table_of(root, name):
    return Members.decode((root / f"{name}.table").read_bytes())


@pytest.fixture
def cached(root):
    """Fill the cache with an archive's old table, and all the members that it lists."""

    def fill(name, top=root):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SourceArchives, "members", lambda *_: table_of(root, name))
            patch.setattr(Archive, "is_outdated", False)
            assert everything(f"{top}/{name}")
        return f"{top}/{name}"

    return fill


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_archive_is_checked_once_and_keeps_its_members(root, cached, name):
    def note(method, path, environ):
        first, _, last = environ.get("HTTP_RANGE", "bytes=0--1")[6:].partition("-")
        sent.append(int(last) + 1 - int(first))

    with serving_files(root) as web:
        archive, sent = cached(name, web.url), []
        web.before = note
        assert everything(archive) == SAMPLES
        assert 0 < sum(sent) < (root / name).stat().st_size / 2
        web.requests.clear()
        assert everything(archive) == SAMPLES and web.requests == ["HEAD"]


@pytest.mark.parametrize("immutable", [False, True])
@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_archive_is_refused_though_it_is_cached(cached, name, immutable):
    archive = cached(name)
    for _ in range(2):
        with pytest.raises(OSError, match=DAMAGED[name]):
            everything(archive, immutable=immutable)


@pytest.mark.parametrize("immutable", [False, True])
def test_garbled_names_are_put_right(cached, immutable):
    expected = [("表情/1.jpg", b"1", 0), ("表札/2.jpg", b"2", 1)]
    assert everything(cached("windows.zip"), immutable=immutable) == expected


def test_without_the_source_a_table_opens_unless_it_shows_signs_of_damage(root, cached):
    suspects = ["hole.tar", "hole-nested.tar", "short.zip", "windows.zip"]
    for name in SOUND + suspects:
        cached(name)
    shutil.rmtree(root)
    for name in SOUND * 2:
        assert everything(root / name, immutable=True) == SAMPLES
    for name in suspects:
        with pytest.raises(OSError, match="seems to lack or misname some"):
            everything(root / name, immutable=True)


@pytest.mark.parametrize("name", ["sound.tar", "sound-nested.tar", "hole.tar", "hole-nested.tar"])
def test_an_old_index_is_used_unless_it_hides_a_hole(root, name, warned):
    ranges, old = Ranges((root / name).read_bytes()), table_of(root, name)
    saved = indexes.encode(old, origin := indexes.Origin(len(ranges.data), 7, 1))
    Path(index_beside(bytes(root / name)).decode()).write_bytes(saved)
    if name in SOUND:
        new = indexes.load(saved, ranges.file, origin)
        assert (new.joined, new.revision) == (old.joined, REVISION) and len(ranges.requests) < 8
        assert everything(root / name) == SAMPLES and not warned()
    else:
        with pytest.raises(StaleIndexError, match="damaged"):
            indexes.load(saved, ranges.file, origin)
        with pytest.raises(OSError, match=DAMAGED[name]):
            everything(root / name)
