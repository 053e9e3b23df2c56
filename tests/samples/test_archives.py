"""An archive is a folder: each is compared with the same tree unpacked."""

import gzip
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn

from ssdcache import Cache, Dataset, Schedule
from ssdcache._slurm import comment
from tests.support.archives import link, pack, tar_bytes, wds2idx, zip_bytes
from tests.support.files import contents_of, images, numbered, shared, write
from tests.support.processes import READER, cli, cli_json, result, start, wait_until
from tests.support.servers import SECRET, s3_server, serving_files


def everything(data):
    samples = data.__getitems__(range(len(data)))
    return [(data.name(i), bytes(sample), label) for i, (sample, label) in enumerate(samples)]


def assert_same(data, unpacked):
    assert everything(data) == everything(unpacked)
    assert (data.classes, data.fingerprint) == (unpacked.classes, unpacked.fingerprint)
    ours, theirs = (Schedule(one, 2, seed=3, shard_id=1, num_shards=2) for one in (data, unpacked))
    assert all((ours.batch(1, step) == theirs.batch(1, step)).all() for step in range(len(ours)))


@pytest.fixture
def tree(root):
    numbered(root, 24)
    odd = ["top.txt", "c01/a b#?%20.jpg", "c01/é/猫.jpg", "c02/" + "n" * 150, ".git/x", "c00/.x"]
    write(root, {name: name.encode() * 9 for name in odd} | {"c03/empty": b""})
    (root / "c00x").mkdir()
    os.link(root / "c00/000000.jpg", root / "c03/hard.jpg")
    (root / "c03/soft.jpg").symlink_to("../c00/000001.jpg")
    (root / "linked").symlink_to("c02")
    return root


@pytest.fixture
def web(tmp_path):
    with serving_files(tmp_path) as server:
        yield server


@pytest.mark.parametrize("how", ["x.tar", "x.TAR --format=pax", "x.zip -0", "x.zip -fz"])
def test_a_dataset_equals_the_unpacked_tree(tree, tmp_path, how):
    name, *options = how.split()
    archive, cache = pack(tree, tmp_path / name, *options), Cache()
    for folder in ("", "/", "/c01", "/linked/"):
        assert_same(*(Dataset(f"{top}{folder}", cache=cache) for top in (archive, tree)))
    data, unpacked = (Dataset(top, file_filters="*.JPG", cache=cache) for top in (archive, tree))
    assert_same(pickle.loads(pickle.dumps(data)), unpacked)
    assert data.root == str(archive)
    assert data.shard_sizes(Schedule(data, 4)) == unpacked.shard_sizes(Schedule(unpacked, 4))


def test_real_files(tmp_path):
    shard = shared("shards/webdataset-sample.tar")
    shutil.unpack_archive(shard, tmp_path / "unpacked")
    assert_same(Dataset(shard), Dataset(tmp_path / "unpacked"))
    assert_same(Dataset(pack(shared("flowers"), tmp_path / "x.zip")), Dataset(shared("flowers")))


def test_a_tar_of_tars_is_imagenet(root, tmp_path):
    numbered(root, 40)
    (inner := tmp_path / "inner").mkdir()
    for folder in root.iterdir():
        pack(folder, inner / f"{folder.name}.tar")
    archive = pack(inner, tmp_path / "train.tar")
    assert_same(Dataset(archive), Dataset(root))
    assert_same(Dataset(archive / "c01"), Dataset(root / "c01"))
    assert [name for name, _, _ in everything(Dataset(inner))] == sorted(os.listdir(inner))


def test_a_folder_that_is_named_like_an_archive_is_a_folder(root):
    write(root, {"a.tar/b.zip/1": b"1", "a.tar/c.zip": zip_bytes({"2": b"2"})})
    assert everything(Dataset(root / "a.tar/b.zip")) == [("1", b"1", -1)]
    assert everything(Dataset(root / "a.tar/c.zip")) == [("2", b"2", -1)]
    assert [Cache().read(root / "a.tar" / name) for name in ("b.zip/1", "c.zip/2")] == [b"1", b"2"]


def test_lists_name_members(tree, tmp_path):
    archive, other = pack(tree, tmp_path / "x.zip"), pack(tree, tmp_path / "x.tar")
    names = ["c03/soft.jpg", "./c01/a b#?%20.jpg", "c00/000002.jpg", "c03/soft.jpg"]
    (listing := tmp_path / "list.txt").write_text("".join(f"{name} 7\n" for name in names))
    assert_same(Dataset(archive, file_list=listing), Dataset(tree, file_list=listing))
    mixed = [f"{top}/{name}" for top in ("x.zip", "data", other) for name in names]
    expected = [(tree / name).read_bytes() for name in names] * 3
    for data in (Dataset(tmp_path, files=mixed), Dataset(files=[tmp_path / n for n in mixed])):
        assert [sample for _, sample, _ in everything(data)] == expected
    write(tmp_path, {"in.zip": zip_bytes({"d/list.txt": b"a/1 3\n", "d/a/1": b"1"})})
    assert everything(Dataset(file_list=tmp_path / "in.zip/d/list.txt")) == [("a/1", b"1", 3)]
    data = Dataset(archive, files=["top.txt", "lost.jpg"])
    assert bytes(data[0][0]) == b"top.txt" * 9
    with pytest.raises(FileNotFoundError, match=r"x\.zip/lost\.jpg"):
        data[1]


@pytest.mark.parametrize("make", [tar_bytes, zip_bytes])
def test_the_cache_reads_members(root, mount, make):
    files = {"a/1.jpg": contents_of(1, 900), "2.npy": contents_of(2, 900)}
    files |= {"big.h5": contents_of(3, 9 << 20), "../../out.txt": b"out"}
    name = "x.tar" if make is tar_bytes else "x.zip"
    source = mount(write(root, {name: make(files)}))
    archive, cache = source.path / name, Cache()
    assert (
        cache.read(archive / "a/1.jpg") == cache.read(f"{archive}/a//./1.jpg") == files["a/1.jpg"]
    )
    with cache.open(archive / "big.h5") as file:
        file.seek(5 << 20)
        assert file.read(10) == files["big.h5"][5 << 20 :][:10]
    for member in ("a/1.jpg", "big.h5"):
        local = cache.local_path(archive / member)
        assert local.read_bytes() == cache.read(archive / member) == files[member]
        assert local.suffix == os.path.splitext(member)[1]
    assert cache.local_path(archive / "out.txt").is_relative_to(os.environ["SSDCACHE_DIR"])
    fetches = cache.stats()["fetches"]
    cache.prefetch([archive / "lost", archive / "2.npy"])
    wait_until(lambda: cache.stats()["fetches"] > fetches)
    source.counters()
    assert cache.read(archive / "2.npy") == files["2.npy"] and not source.counters()["reads"]
    with pytest.raises(FileNotFoundError, match="lost"):
        cache.read(archive / "lost")
    with pytest.raises(IsADirectoryError):
        cache.read(pack(write(root / "unpacked", {"a/1": b""}), root / f"2{name}") / "a")


def test_errors_name_the_archive_and_the_remedy(root, tmp_path):
    plain = tar_bytes({"a": bytes(5000), "gone": link("nowhere")})
    write(root, {"x.tar.gz": gzip.compress(plain), "cut.tar": plain[:3000], "x.tar": plain})
    pack(root, tmp_path / "secret.zip", "-P", "word")
    remedies = {"x.tar.gz": "Decompress", "cut.tar": "cut off", "../secret.zip": "password"}
    for name, remedy in remedies.items():
        for use in (Dataset, lambda archive: Cache().read(archive / "x.tar")):
            with pytest.raises(ValueError, match=f"{remedy}.*{os.path.basename(name)}"):
                use(root / name)
    assert "Decompress" in cli("warm", f"{root}/x.tar.gz/", code=1)[1]
    with pytest.raises(FileNotFoundError, match=r"x\.tar/gone"):
        Dataset(root / "x.tar")[1]
    for missing in ("x.tar/folder", "none.tar"):
        with pytest.raises(FileNotFoundError, match=missing):
            Dataset(root / missing)


def test_image_folder_and_the_dali_readers(root, tmp_path):
    import torchvision

    import ssdcache.torch

    images(root, 12)
    for number in range(6):
        np.save(root / f"{number}.npy", np.arange(number + 1))
    archive = pack(root, tmp_path / "x.zip")
    ours = ssdcache.torch.ImageFolder(archive, np.array)
    theirs = torchvision.datasets.ImageFolder(root, np.array)
    assert (ours.classes, ours.targets) == (theirs.classes, theirs.targets)
    assert all((ours[i][0] == theirs[i][0]).all() for i in range(12))
    loaded = ssdcache.torch.ImageFolder(archive, loader=theirs.loader)
    assert (np.array(loaded[5][0]) == theirs[5][0]).all()

    def outputs(reader, top):
        with Pipeline(6, 1, None) as pipe:
            found = reader(file_root=str(top))
            pipe.set_outputs(*(found if isinstance(found, list | tuple) else [found]))
        return [[np.array(x).tolist() for x in batch] for _ in range(2) for batch in pipe.run()]

    for name in ("file", "numpy"):
        native = outputs(getattr(fn.readers, name), root)
        assert outputs(getattr(ssdcache.dali.readers, name), archive) == native


def test_s3_and_http(tree, tmp_path, web, cache_dir):
    with s3_server() as s3:
        for name in ("x.tar", "x.zip"):
            s3.put(name, pack(tree, tmp_path / name).read_bytes())
            for server, top, options in ((s3, s3.root, s3.options), (web, web.url, {})):
                for _ in range(2):
                    server.requests.clear()
                    with Cache(storage_options=options) as cache:
                        assert_same(Dataset(f"{top}/{name}", cache=cache), Dataset(tree))
                        assert cache.read(f"{top}/{name}/top.txt") == b"top.txt" * 9
                assert server.requests == ["HEAD"]
        for name in ("folder.tar/1", "both.tgz", "both.tgz/1"):
            s3.put(name, b"1")
        for name in ("folder.tar", "both.tgz"):
            assert len(Dataset(f"{s3.root}/{name}", cache=Cache(storage_options=s3.options))) == 1
            assert Cache(storage_options=s3.options).read(f"{s3.root}/{name}/1") == b"1"
    assert_same(Dataset(f"{web.url}/x.tar?signature={SECRET}"), Dataset(tree))
    assert not any(SECRET.encode() in p.read_bytes() for p in cache_dir.rglob("*") if p.is_file())


def test_one_open_one_scan_and_one_check_for_each_archive(root, tmp_path, mount):
    (folder := tmp_path / "packed").mkdir()
    size = pack(numbered(root, 300, 50_000), folder / "x.tar").stat().st_size
    source = mount(folder, 1)
    for rank in [start(READER, source.path / "x.tar", seed, 1) for seed in (1, 1, 1)]:
        result(rank)
    counts = source.counters()
    assert counts["opens"] < 20 and counts["reads"] < 2.3 * 300 and counts["bytes"] < 1.2 * size
    assert result(start(READER, source.path / "x.tar", 2, 1))["hit_rate"] == 1
    counts = source.counters()
    assert (counts["opens"], counts["reads"]) == (1, 0)
    assert len(everything(Dataset(source.path / "x.tar", cache=Cache(immutable=True)))) == 300
    assert not any(source.counters().values())


@pytest.mark.parametrize("make", [tar_bytes, zip_bytes])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_archive_never_gives_a_mixture(root, mount, make, in_place):
    old, new = (make({str(i): letter * 900 for i in range(9)}) for letter in (b"o", b"n"))
    name = "x.tar" if make is tar_bytes else "x.zip"
    archive = mount(write(root, {name: old})).path / name
    data = Dataset(archive)
    assert bytes(data[0][0]) == b"o" * 900
    write(root, {name if in_place else "new": new})
    if not in_place:
        os.rename(root / "new", root / name)
    for index in range(9):
        try:
            assert bytes(data[index][0]) == data.cache.read(archive / str(index)) == b"o" * 900
        except OSError as error:
            assert "Make the dataset again" in str(error) and name in str(error)
    wait_until(lambda: archive.stat().st_mtime_ns == (root / name).stat().st_mtime_ns)
    assert {sample for _, sample, _ in everything(Dataset(archive))} == {b"n" * 900}
    assert bytes(data[0][0]) == b"o" * 900
    data.cache.refresh()
    assert data.cache.read(archive / "0") == b"n" * 900
    with pytest.raises(OSError, match="Make the dataset again"):
        data[0]


def test_warm_status_and_evict(root, tmp_path, mount):
    (folder := tmp_path / "packed").mkdir()
    pack(numbered(root, 200, 5000), folder / "x.zip")
    archive = (source := mount(folder)).path / "x.zip"
    assert cli_json("warm", f"{archive}/", "--dry-run")["remaining"] == 200
    half = cli_json("warm", f"{archive}/", "--shard", "1/2")["fetched"]
    assert (
        half == cli_json("warm", root, "--shard=1/2", "--cache-dir", tmp_path / "other")["fetched"]
    )
    (status,) = cli_json("status")["datasets"]
    assert (status["root"], status["cached_files"]) == (str(archive), half)
    found = cli_json("warm", f"{archive}/", "--processes=2")
    assert (found["cached"], found["bytes"]) == (half, 200 * 5000)
    source.counters()
    with Cache() as cache:
        assert len(everything(Dataset(archive, cache=cache))) == 200
    assert not source.counters()["reads"]
    assert not cli_json("verify")["damaged"]
    assert 5000 <= cli_json("doctor", archive)["source"]["mean_file_bytes"] < 6000
    assert cli_json("evict", archive / "c00")["files"] == 50
    assert cli_json("evict", archive)["files"] == 150 and not cli_json("status")["datasets"]


def test_an_index_spares_every_node_the_scan(root, tmp_path, mount, monkeypatch, warned):
    def scan_reads(node):
        source.counters()
        data = Dataset(source.path / "x.tar", cache=Cache(tmp_path / node))
        reads = source.counters()["reads"]
        assert_same(data, Dataset(root))
        return reads

    (folder := tmp_path / "packed").mkdir()
    numbered(root, 120, 30_000)
    (root / "c00/link.jpg").symlink_to("000001.jpg")
    archive, source = pack(root, folder / "x.tar"), mount(folder)
    assert scan_reads("none") >= 120
    index = wds2idx(archive)
    assert scan_reads("wds2idx") < 20
    index.unlink()
    assert "--output" in cli("index", source.path / "x.tar", code=1)[1]  # it is read-only
    cli("index", source.path / "x.tar", "--output", tmp_path / "indexes")
    monkeypatch.setenv("SSDCACHE_INDEX_DIR", str(tmp_path / "indexes"))
    assert scan_reads("chosen") == 0
    monkeypatch.delenv("SSDCACHE_INDEX_DIR")
    assert cli_json("index", folder)["members"] == 121 and len(Dataset(folder)) == 1
    assert scan_reads("beside") < 6 and not warned()
    os.rename(root / "c01", root / "c09")
    pack(root, archive, "--sort=name", "--format=pax")
    source = mount(folder)
    assert scan_reads("stale") >= 120 and "ssdcache index" in warned()[0]


def test_a_large_deflated_member(root):
    big = contents_of(1, 1 << 20) * 20
    write(root, {"x.zip": zip_bytes({"big.npy": big}, zipfile.ZIP_DEFLATED)})
    write(root, {"x.tar": tar_bytes({"big.npy": big}, tarfile.PAX_FORMAT)})
    for name in ("x.zip", "x.tar"):
        for hit_rate in (0, 1):
            with Cache() as cache:
                assert bytes(Dataset(root / name, cache=cache)[0][0]) == big
                assert cache.stats()["hit_rate"] == hit_rate


def test_a_web_server_without_ranges_is_refused_until_the_archive_is_staged(tree, tmp_path, web):
    pack(tree, tmp_path / "x.tar")
    web.before = lambda method, path, environ: environ.pop("HTTP_RANGE", None) and None
    with pytest.raises(OSError, match=r"ranges.*ssdcache warm"):
        Dataset(f"{web.url}/x.tar")
    cli("warm", f"{web.url}/x.tar")
    assert_same(Dataset(f"{web.url}/x.tar"), Dataset(tree))


@pytest.mark.parametrize("count", [20, 400])
def test_members_are_served_from_a_staged_archive(root, tmp_path, mount, count, cache_dir):
    (folder := tmp_path / "packed").mkdir()
    size = pack(numbered(root, count, 50_000), folder / "x.tar").stat().st_size
    archive = (source := mount(folder)).path / "x.tar"
    assert cli_json("warm", archive)["files"] == 1
    source.counters()
    assert result(start(READER, archive, 1, 2))["hit_rate"] == 1
    assert not source.counters()["reads"]
    assert cli_json("status")["bytes"] < 1.1 * size + (2 << 20)
    staged = max(cache_dir.rglob("packs/*"), key=lambda path: path.stat().st_size)
    with open(staged, "r+b") as file:
        file.seek(500_000)
        file.write(bytes(100))
    assert_same(Dataset(archive), Dataset(root))
    assert 0 < source.counters()["reads"] < 5


def test_a_large_member_is_served_from_a_staged_archive(root, mount):
    big = contents_of(1, 9 << 20)
    source = mount(write(root, {"x.zip": zip_bytes({"a": b"1", "big.h5": big})}))
    cli("warm", source.path / "x.zip")
    source.counters()
    with Cache().open(source.path / "x.zip/big.h5") as file:
        assert file.read() == big == bytes(Dataset(source.path / "x.zip")[1][0])
    assert not source.counters()["reads"]


def test_a_replaced_archive_gives_up_the_room_of_its_old_members(root):
    def epoch():
        with Cache(max_size="30M") as cache:
            assert len(everything(Dataset(root / "x.tar", cache=cache))) == 200
            return cache.stats()["hit_rate"]

    for version in range(2):
        write(
            root, {"x.tar": tar_bytes({str(n): contents_of(version, 90_000) for n in range(200)})}
        )
        assert (epoch(), epoch()) == (0, 1)


def test_a_job_comment_may_name_a_folder_in_an_archive(root):
    write(root, {"a b.zip": b""})
    for path in (f"{root}/a b.zip/", f"{root}/a b.zip/train"):
        assert comment.sources(f"{path} proj42 ssdcache:{root}") == [path, str(root)]
