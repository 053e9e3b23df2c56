import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.tests.abstract import AbstractFixtures, AbstractGetTests

from ssdcache.fsspec import CacheFileSystem
from tests.support.files import write
from tests.support.processes import run
from tests.support.servers import s3_server

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def new_instances():
    CacheFileSystem.clear_instance_cache()


def test_the_protocol_needs_no_import(root):
    code = "import sys, fsspec; print(fsspec.open('ssdcache::' + sys.argv[1], 'rt').open().read())"
    assert run(code, write(root, {"a": b"42"}) / "a") == 42


def test_pandas_and_pyarrow_read_through_the_cache(root, mount):
    table, source = pd.DataFrame({"x": range(100)}), mount(root)
    table.to_csv(root / "t.csv", index=False)
    table.to_parquet(root / "t.parquet")
    for opens in (2, 0):
        assert pd.read_csv(f"ssdcache::file://{source.path}/t.csv").equals(table)
        assert pd.read_parquet(f"ssdcache::file://{source.path}/t.parquet").equals(table)
        assert source.counters()["opens"] == opens
    fs = fsspec.filesystem("ssdcache")
    assert pq.read_table(f"{source.path}/t.parquet", filesystem=fs).to_pandas().equals(table)
    assert source.counters()["reads"] == 0


def test_s3_with_options_for_each_layer(tmp_path):
    with s3_server() as s3:
        for name in "ab":
            s3.put(f"dir/{name}.txt", name.encode())
        options = {"s3": s3.options, "ssdcache": {"cache_dir": tmp_path / "other"}}
        for gets in (2, 0):
            s3.requests.clear()
            with fsspec.open_files(f"ssdcache::{s3.root}/dir/*.txt", **options) as files:
                assert [file.read() for file in files] == [b"a", b"b"]
            assert s3.requests.count("GET") == gets
        assert list((tmp_path / "other").rglob("*.pack"))


def test_it_is_read_only_and_can_be_refreshed(root):
    fs, path = fsspec.filesystem("ssdcache"), str(write(root, {"a": b"old"}) / "a")
    for change in (lambda p: fs.open(p, "wb"), fs.rm, fs.touch, lambda p: fs.pipe(p, b"x")):
        with pytest.raises(PermissionError, match="read-only"):
            change(path)
    assert fs.cat_file(path, 1, -1) == b"l"
    write(root, {"a": b"newer"})
    fs.invalidate_cache()
    assert (fs.cat(path), fs.size(path)) == (b"newer", 5)


class TestGet(AbstractGetTests, AbstractFixtures):
    """fsspec's own tests. They set up their files through `fs`, so writes go to the source."""

    @pytest.fixture
    def fs(self, new_instances):
        fs, local = CacheFileSystem(), LocalFileSystem(auto_mkdir=True)
        fs.mkdir, fs.touch, fs.rm, fs.pipe = local.mkdir, local.touch, local.rm, local.pipe
        fs.makedirs = local.makedirs
        return fs

    @pytest.fixture
    def fs_path(self, root):
        return str(root)

    @pytest.fixture
    def local_path(self, tmp_path):
        return str(tmp_path / "local")
