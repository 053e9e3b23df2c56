import os
import shutil
from pathlib import Path

import pytest

from ssdcache import Cache, Dataset, Schedule
from tests.support.files import numbered, write
from tests.support.processes import result, start


def listed(data):
    return [(data.name(i), data[i][1]) for i in range(len(data))]


def test_order_and_labels(root):
    names = ["top", "a/2", "a/z", "a/deep/1", "a-b/1", "c/1", ".hidden/1", "a/.dot", "a/.git/x"]
    write(root, dict.fromkeys(names, b"x"))
    (root / "b").mkdir()
    data = Dataset(root)
    assert listed(data) == list(zip(names, [-1, 0, 0, 0, 1, 3]))
    assert data.classes == ["a", "a-b", "b", "c"]
    assert data.name(-1) == "c/1"
    with pytest.raises(IndexError):
        data[6]
    with pytest.raises(IndexError):
        data.prefetch([0, 6])


def test_filters_ignore_case(root):
    write(root, dict.fromkeys(["a/1.JPG", "a/2.png", "a/3.txt"], b"x"))
    assert len(Dataset(root, file_filters="*.jpg")) == 1
    assert len(Dataset(root, file_filters=["*.jpg", "*.png"])) == 2


def test_listing_stats_no_file(root, mount):
    source = mount(numbered(root, 400))
    assert len(Dataset(source.path)) == 400
    counts = source.counters()
    assert counts["lookups"] < 20 and counts["opens"] == 0


def test_ranks_of_one_run_list_once_and_share_a_manifest(root, mount, cache_dir):
    source = mount(numbered(root, 40), 20)
    code = """
        import pathlib, sys, time, ssdcache
        cache = ssdcache.Cache()
        pathlib.Path(sys.argv[2], sys.argv[3]).touch()
        while len(list(pathlib.Path(sys.argv[2]).glob("rank*"))) < 3:
            time.sleep(0.01)
        print(len(ssdcache.Dataset(sys.argv[1], cache=cache)))
    """
    ranks = [start(code, source.path, cache_dir.parent, f"rank{i}") for i in range(3)]
    assert list(map(result, ranks)) == [40] * 3
    assert source.counters()["listings"] == 5
    assert len(list(cache_dir.rglob("*.manifest"))) == 1


def test_files_and_labels(root):
    write(root, {"a": b"1", "b": b"2"})
    assert listed(Dataset(root, files=["b", Path("a"), "b"], labels=[7, -1, 7])) == [
        *(("b", 7), ("a", -1), ("b", 7))
    ]
    texts = Dataset(root, files=["a", root / "b"], labels=["dog", "cat"])
    assert (listed(texts), texts.classes) == ([("a", 1), ("b", 0)], ["cat", "dog"])


def test_the_fingerprint_follows_names_and_labels_but_not_the_root(root, tmp_path):
    first = Dataset(numbered(root, 8)).fingerprint
    assert Dataset(shutil.copytree(root, tmp_path / "copy")).fingerprint == first
    assert Dataset(write(root, {"c00/new": b""})).fingerprint != first
    assert len({Dataset(root, files=["a"], labels=[n]).fingerprint for n in (0, 1)}) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": ["a"], "labels": [1, 2]}, "1 files but 2 labels"),
        ({"files": ["a"], "file_list": "b"}, "not both"),
        ({"labels": [1]}, "goes with files"),
        ({"files": ["a", "b"], "labels": [1, "x"]}, "all be whole numbers"),
        ({"files": ["a"], "labels": [2**32]}, "32 bits"),
        ({"files": ["a\0b"]}, "NUL"),
        ({"files": range(10**9)}, "at most"),
        ({"file_filters": []}, "empty"),
        ({"files": []}, "No files"),
    ],
)
def test_bad_arguments(root, arguments, message):
    with pytest.raises(ValueError, match=message):
        Dataset(root, **arguments)


def test_errors_name_the_path(root):
    with pytest.raises(FileNotFoundError, match=f"{root}/nowhere"):
        Dataset(root / "nowhere")
    with pytest.raises(FileNotFoundError, match=rf"No files found in {root} that match \*.png"):
        Dataset(numbered(root, 4), file_filters="*.png")
    data = Dataset(root)
    with pytest.raises(ValueError, match=rf"more shards \(5\) than samples \(4\) in {root}"):
        Schedule(data, 1, shard_id=0, num_shards=5)
    (root / data.name(2)).unlink()
    with pytest.raises(FileNotFoundError, match=data.name(2)):
        data[2]


def test_a_cache_inside_the_source_is_refused_before_it_is_made(root, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(numbered(root, 4))
    monkeypatch.setenv("SSDCACHE_DIR", str(root / "cache"))
    for name in (root, tmp_path / "link"):
        with pytest.raises(ValueError, match="inside the source"):
            Dataset(name, cache=None if name == root else Cache())
        assert name != root or not (root / "cache").exists()


def test_loops_empty_files_and_odd_names(root):
    odd = os.fsdecode(b"a/caf\xe9 \n*.jpg")
    write(root, {"a/empty": b"", odd: b"odd"})
    (root / "a/up").symlink_to(root)
    (root / "a/far-up").symlink_to(root.parent)
    (root / "a/self").symlink_to("self")
    (root / "b").symlink_to("a")
    for _ in range(2):
        data = Dataset(root)
        assert [data.name(i) for i in range(len(data))] == [
            odd,
            "a/empty",
            f"b{odd[1:]}",
            "b/empty",
        ]
        assert [bytes(sample) for sample, _ in data] == [b"odd", b""] * 2


def test_a_dangling_link_is_an_error_and_not_a_shorter_dataset(root):
    (write(root, {"a/1": b"x"}) / "a/2").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="a/2"):
        list(Dataset(root))


def test_a_list_sorted_by_size_is_dealt_evenly_and_the_report_shows_it(root):
    data = Dataset(write(root, {f"{i:03}": bytes(i + 1) for i in range(100)}))
    data[99]
    dealt, blocks = (
        data.shard_sizes(Schedule(data, 8, shuffle=False, shard_id=0, num_shards=2, placement=p))
        for p in ("nearby", "fixed")
    )
    assert [tuple(shard.values()) for shard in dealt] == [(0, 50, 2500, 99), (1, 50, 2550, 100)]
    assert [tuple(shard.values()) for shard in blocks] == [(0, 50, 1275, 50), (1, 50, 3775, 100)]
    assert data.cache.stats()["fetches"] == 1
