"""An object store's keys with `//` or `/./` give the dataset that a download of them gives."""

import os
import random

import pytest

from ssdcache import Cache, Dataset, WebDataset
from ssdcache._source import base, generic, remote
from ssdcache._source import s3 as s3_backend
from ssdcache.torch import ImageFolder
from tests.support import servers
from tests.support.archives import tar_bytes
from tests.support.files import write
from tests.support.servers import s3_server


@pytest.fixture
def s3():
    with s3_server() as server:
        server.cache = lambda **more: Cache(storage_options=server.options, **more)
        yield server


def put(s3, names, top="set/"):
    for name in names:
        s3.put(top + name, name.encode() * (name[-1] != "/"))


def texts(data):
    return [bytes(x).decode() for x, _ in data]


@pytest.mark.parametrize(
    ("seed", "top", "backend"), [(0, "set/", "S3"), (1, "", "S3"), (2, "set/", "Generic")]
)
def test_a_listing_gives_what_a_download_gives(s3, root, monkeypatch, seed, top, backend):
    def step():
        return "".join(rng.choices(["/", "./"], [3, 1], k=rng.choice([0, 0, 1, 1, 2])))

    if backend == "Generic":  # as for GCS
        monkeypatch.setattr(remote, "S3", lambda url, options, _: remote.Generic(url, options))
    rng, names = random.Random(seed), []
    for number in range(25):
        folders = rng.choices(["cat", "dog", "cat-2", ".git"], k=rng.choice([0, 1, 1, 1, 2]))
        parts = [*folders, rng.choice(["", "", "", "."]) + f"{number}.jpg"]
        names.append("/".join(step() + part for part in parts))
    put(s3, ["cat//", "cat/./", "dog/", *names], top)
    write(root, {os.path.normpath(f"./{name}"): name.encode() for name in names})
    data, downloaded = Dataset(f"{s3.root}/{top}", cache=s3.cache()), Dataset(root)
    assert [(bytes(x), y) for x, y in data] == [(bytes(x), y) for x, y in downloaded]
    assert data.classes == downloaded.classes and len(data) > 10
    assert list(map(data.name, range(len(data)))) == texts(data)
    again = Dataset(data.root, files=texts(data), cache=data.cache)
    assert texts(again) == texts(data)


def test_a_list_means_a_key_if_there_is_one(s3, root):
    def read(*names, top=f"{s3.root}/set"):
        return texts(Dataset(top, files=names, cache=s3.cache()))

    put(s3, ["a//1", "a/1", "/b/2", "c/3"])
    assert read("a//1", "./a//1", "a/1", f"{s3.root}/set//b/2") == ["a//1", "a//1", "a/1", "/b/2"]
    assert read("c//3", "./c/3", f"{s3.root}/set//c/3") == ["c/3"] * 3
    write(root, {"c/3": b"local"})
    assert read(f"{root}/c/3") == read(f"{root}//c/3", top=root) == ["local"]


def test_a_list_is_tidied_where_the_source_has_real_folders(root):
    write(root, {"c/3": b"3"})
    cache = Cache(storage_options={"path": str(root)})
    data = Dataset("dir://c", files=["./3", ".//3", "3"], cache=cache)
    assert list(map(data.name, range(3))) == texts(data) == ["3"] * 3


@pytest.mark.parametrize("is_valid_file", [None, lambda path: path.endswith(".jpg")])
def test_an_image_folder_has_the_paths_of_such_keys(s3, is_valid_file):
    put(s3, names := ["/cat/1.jpg", "./cat/2.jpg", "dog//3.jpg"])
    folder = ImageFolder(top := f"{s3.root}/set", is_valid_file=is_valid_file, cache=s3.cache())
    assert sorted(folder.samples) == sorted(zip([f"{top}/{name}" for name in names], [0, 0, 1]))


@pytest.mark.parametrize("pattern", ["", "/?.tar"])
def test_shards_are_found_among_such_keys(s3, pattern):
    for number, name in enumerate(["0.tar", "/1.tar", "./2.tar", "/.3.tar"]):
        s3.put(f"set/{name}", tar_bytes({f"{number}.txt": b""}))
    data = WebDataset(f"{s3.root}/set{pattern}", cache=s3.cache())
    assert [sample["__key__"] for sample in data] == ["0", "1", "2"]


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_saved_listing_without_such_keys_is_made_again_once(s3, monkeypatch, is_reachable):
    def read():
        with s3.cache(immutable=True) as cache:
            return texts(Dataset(f"{s3.root}/set", cache=cache))

    put(s3, names := ["cat/1", "cat//2", "dog//3"])
    with monkeypatch.context() as older:
        older.setattr(s3_backend, "listing_of", lambda *given: generic.listing_of(*given[:2]))
        older.setattr(base, "_WITH_ALL_KEYS", b"")
        assert read() == names[:1]
    if not is_reachable:
        monkeypatch.setattr(servers, "SLOW_DOWN", b"<Error><Code>AccessDenied</Code></Error>")
        s3.before = lambda *_: "403 Forbidden"
        assert read() == read() == names[:1]
        s3.before = lambda *_: None
    assert read() == names
    s3.requests.clear()
    assert read() == names and not s3.requests
