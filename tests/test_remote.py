import errno
import itertools
import multiprocessing
import zipfile
from collections import Counter

import pytest
from nvidia.dali import Pipeline
from werkzeug.exceptions import NotFound
from werkzeug.utils import send_file

import ssdcache
from ssdcache import Cache, Dataset
from ssdcache._source.source import Source, is_silence, is_transient, retrying
from tests.support.files import contents_of, write
from tests.support.processes import cli_json, helpers, wait_until
from tests.support.servers import SECRET, s3_server, serving

ODD = ["a b", "a+b", "100%", "%20", "q?x=1", "h#1", "[a]*", "é中", "a::b", "x&y=<z>"]
BIG = contents_of(0, 13 << 20)


@pytest.fixture
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def web(root):
    def application(environ, respond):
        path = root / environ["PATH_INFO"].encode("latin-1").decode().lstrip("/")
        return (send_file(path, environ) if path.is_file() else NotFound())(environ, respond)

    with serving(application) as server:
        yield server


def everything(root, options=None, **arguments):
    with Cache(storage_options=options) as cache:
        data = Dataset(root, cache=cache, **arguments)
        samples = data.__getitems__(range(len(data)))
        return {data.name(i): bytes(sample) for i, (sample, _) in enumerate(samples)}


def on_disk(cache_dir):
    return b"".join(path.read_bytes() for path in cache_dir.rglob("*") if path.is_file())


def test_s3_costs_one_get_an_object_and_then_only_listings(s3):
    objects = {f"many/{i}": b"%d" % i for i in range(1050)} | {f"odd/{n}": n.encode() for n in ODD}
    objects["empty"] = b""
    for key, body in (objects | {"odd/": b""}).items():
        s3.put(key, body)
    s3.requests.clear()
    assert everything(s3.root, s3.options) == objects
    assert Counter(s3.requests) == {"GET": len(objects), "LIST": 4}
    s3.put("many/7", b"8")
    s3.requests.clear()
    assert everything(s3.root, s3.options) == objects | {"many/7": b"8"}
    assert Counter(s3.requests) == {"GET": 1, "LIST": 4}


def test_s3_reads_by_url_are_checked_by_the_next_run(s3):
    for body, expected in ((b"1", ["GET"]), (b"1", ["HEAD"]), (b"2", ["HEAD", "GET"])):
        s3.put("a", body)
        s3.requests.clear()
        assert Cache(storage_options=s3.options).read(f"{s3.root}/a") == body
        assert s3.requests == expected
    with pytest.raises(FileNotFoundError, match=f"{s3.root}/gone"):
        Cache(storage_options=s3.options).read(f"{s3.root}/gone")
    with pytest.raises(FileNotFoundError, match=f"{s3.root}/gone"):
        everything(f"{s3.root}/gone", s3.options)


def test_s3_throttling_is_ridden_out(s3):
    objects, turns = {f"a/{i}": b"%d" % i for i in range(20)}, itertools.count()
    for key, body in objects.items():
        s3.put(key, body)
    s3.before = lambda *_: "503 Slow Down" if next(turns) % 3 == 0 else None
    assert everything(s3.root, s3.options) == objects


@pytest.mark.parametrize("how", ["read", "local_path"])
@pytest.mark.parametrize("new", [BIG[::-1], b"short"], ids=["same size", "shorter"])
def test_an_object_replaced_between_two_ranges_is_read_in_one_version(s3, how, new):
    def replace(method, path, environ):
        if "HTTP_RANGE" in environ and next(ranges) == 1:
            s3.put("big", new)

    ranges, s3.before = itertools.count(), replace
    s3.put("big", BIG)
    found = getattr(Cache(storage_options=s3.options, max_in_flight=1), how)(f"{s3.root}/big")
    assert (found if how == "read" else found.read_bytes()) == new


def test_the_same_key_on_two_endpoints_is_two_files(s3, monkeypatch):
    with s3_server() as other:
        for server, body in ((s3, b"one"), (other, b"two")):
            s3.put("a", body)  # the two servers share their buckets
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            assert Cache(immutable=True).read(f"{s3.root}/a") == body


def test_s3_in_a_forked_child_and_the_helper_without_leaking_the_secret(s3, cache_dir, caplog):
    caplog.set_level("DEBUG", "ssdcache")
    for name in "abc":
        s3.put(name, name.encode())
    data = Dataset(s3.root, cache=Cache(storage_options=s3.options))
    assert bytes(data[0][0]) == b"a"
    context = multiprocessing.get_context("fork")
    found = context.Queue()
    context.Process(target=lambda: found.put(bytes(data[1][0]))).start()
    assert found.get(timeout=60) == b"b"
    data.prefetch([2])
    wait_until(lambda: data.cache.stats()["fetches"] == 3)
    assert SECRET not in f"{helpers()[0].cmdline()} {helpers()[0].environ()} {data.cache!r}"
    data.cache.close()
    assert SECRET.encode() not in on_disk(cache_dir) + caplog.text.encode()


def test_s3_through_warm_and_then_dali(s3, monkeypatch):
    for number in range(6):
        s3.put(f"train/c{number % 2}/{number}.jpg", b"%d" % number)
    assert cli_json("warm", s3.root, env=s3.env)["fetched"] == 6
    assert cli_json("status")["datasets"][0]["share_cached"] == 1
    s3.requests.clear()
    cache = Cache(storage_options=s3.options)
    with (pipe := Pipeline(6, 1, None)):
        pipe.set_outputs(*ssdcache.dali.readers.file(file_root=f"{s3.root}/train", cache=cache))
    data, labels = (output.as_array() for output in pipe.run())
    assert (data.tobytes(), labels.ravel().tolist()) == (b"024135", [0, 0, 0, 1, 1, 1])
    assert set(s3.requests) == {"LIST"}


def test_http_with_a_list_file(root, web):
    files = {f"{name}.bin": name.encode() for name in ODD} | {"big.bin": BIG}
    write(root, files | {"list.txt": "\n".join(files).encode()})
    assert everything(None, file_list=f"{web.url}/list.txt") == files
    assert "HEAD" not in web.requests
    write(root, changed := {"a b.bin": b"changed"})
    web.requests.clear()
    assert everything(web.url, file_list=root / "list.txt") == files | changed
    assert web.requests.count("GET") == 1
    with pytest.raises(OSError, match="give a file list"):
        Dataset(web.url)


def test_a_web_server_without_ranges_or_versions(root):
    def application(environ, respond):
        respond("200 OK", [])
        return iter([body])

    with serving(application) as server:
        for body in (BIG, BIG[::-1]):
            assert Cache().read(f"{server.url}/big") == body


def test_credentials_in_urls_reach_neither_the_disk_nor_an_error(root, web, cache_dir):
    write(root, {"a": b"1"})
    base = web.url.replace("//", f"//user:{SECRET}@")
    signed = write(root, {"list": f"{web.url}/a?signature={SECRET} 0\n".encode()}) / "list"
    assert list(everything(None, file_list=signed).values()) == [b"1"]
    assert everything(base, files=["a"]) == {"a": b"1"}
    with pytest.raises(FileNotFoundError, match="404") as error:
        Cache().read(f"{base}/gone?signature={SECRET}")
    assert SECRET not in str(error.getrepr(style="native")).partition("FileNotFoundError:")[2]
    assert SECRET.encode() not in on_disk(cache_dir)


def test_any_other_fsspec_url(root):
    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        archive.writestr("train/cat/1.jpg", b"one")
        archive.writestr("train/dog/2.jpg", b"two")
    expected = {"cat/1.jpg": b"one", "dog/2.jpg": b"two"}
    assert everything(f"zip://train::{root}/all.zip") == expected
    assert Cache().read(f"zip://train/dog/2.jpg::file://{root}/all.zip") == b"two"


def failure(url, options=None):
    """Return the error of a single request."""
    source, location = Source(options or {}, 4), str(url).encode()
    with pytest.raises(OSError) as caught:
        retrying(
            location, lambda: source.backend(location).read(location, bool, False), lambda *_: False
        )
    return caught.value


def test_an_error_says_whether_anything_answered(root, web, s3, mount, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    options = s3.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    for status in ("429 Too Many Requests", "500 Oops", "503 Slow Down", "504 Gateway Timeout"):
        web.before = s3.before = lambda *_, status=status: status
        for error in (failure(f"{web.url}/a"), failure(f"{s3.root}/a", options)):
            assert is_transient(error) and not is_silence(error), error
    with serving(None) as gone:
        pass
    for error in (
        failure(f"{gone.url}/a"),
        failure(f"{s3.root}/a", options | {"endpoint_url": gone.url}),
    ):
        assert is_silence(error), error
    slow = mount(write(root, {"a": b"1"}))
    assert not is_silence(failure(slow.path / "gone"))
    for code, silent in ((errno.EIO, True), (errno.ENOTCONN, True), (errno.EREMOTEIO, False)):
        slow.set(fail_every=1, fail_errno=code)
        assert is_silence(failure(slow.path / "a")) == silent
