import errno
import io
import itertools
import multiprocessing
import tarfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import fsspec
import pytest
from nvidia.dali import Pipeline

import ssdcache
from ssdcache import Cache, Dataset
from ssdcache._base.location import location_of
from ssdcache._source.source import Backends, is_silence, is_transient, retrying
from tests.support.files import contents_of, write
from tests.support.processes import cli_json, helpers, wait_until
from tests.support.servers import SECRET, hub_server, s3_server, serving, serving_files

ODD = ["a b", "a+b", "100%", "%20", "q?x=1", "h#1", "[a]*", "é中", "a::b", "x&y=<z>"]
BIG = contents_of(0, 13 << 20)


@pytest.fixture
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_hold_offs(monkeypatch):
    """A later test's server may get the port of one that asked for a long pause."""
    monkeypatch.setattr("ssdcache._source.replies._hold_offs", {})


@pytest.fixture
def hub(monkeypatch):
    with hub_server(monkeypatch) as server:
        yield server


@pytest.fixture
def web(root):
    with serving_files(root) as server:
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
    source, location = Backends(options or {}, 4), str(url).encode()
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


def archived(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, body in members.items():
                archive.writestr(name, body)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, body in members.items():
                (info := tarfile.TarInfo(name)).size = len(body)
                archive.addfile(info, io.BytesIO(body))
    return f"{'zip' if path.suffix == '.zip' else 'tar'}://::{path}"


def test_an_fsspec_zip_in_dali_workers(root):
    members = {f"c{i // 2000}/{i:05}.jpg": b"%05d" % i for i in range(6000)}
    url = archived(root / "all.zip", members)
    with (pipe := Pipeline(100, 1, None, py_num_workers=2)):
        pipe.set_outputs(*ssdcache.dali.readers.file(file_root=url))
    found = b"".join(pipe.run()[0].as_array().tobytes() for _ in range(4))
    assert found == b"".join(list(members.values())[:400])


@pytest.mark.parametrize("name", ["all.zip", "all.tar", "all.tar.gz"])
def test_many_threads_read_an_fsspec_archive_that_was_not_listed(root, name):
    members = {f"{i}": b"%05d" % i * (3000 if i < 100 else 1) for i in range(3000)}
    url, names = archived(root / name, members), [f"{i}" for i in (*range(2990, 3000), *range(100))]
    assert everything(url, files=names) == {name: members[name] for name in names}


def test_a_client_that_is_not_thread_safe_serves_one_thread_at_a_time():
    class Conversation(fsspec.AbstractFileSystem):
        protocol = "conversation"

        def info(self, path):
            return {"name": path, "size": len(path), "type": "file"}

        def cat_file(self, path, start, end):
            self.asked = path
            clients.add(id(self))
            time.sleep(0.002)
            return self.asked.encode()

    clients, names = set(), [f"{i:03}" for i in range(100)]
    fsspec.register_implementation("conversation", Conversation, clobber=True)
    found = everything("conversation://host", files=names)
    assert found == {name: f"host/{name}".encode() for name in names}
    assert 1 < len(clients) <= 8


def fetch(source, url, again=lambda *_: True):
    location = location_of(url)
    return retrying(location, lambda: source.backend(location).read(location, bool, False), again)[
        1
    ]


@pytest.mark.parametrize(
    ("kind", "form"), [("web", "seconds"), ("web", "date"), ("s3", "seconds"), ("hub", "seconds")]
)
def test_every_request_to_a_server_waits_out_its_retry_after(request, root, kind, form):
    def before(*_):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            date = formatdate(time.time() + 4, usegmt=True)
            server.error_headers["Retry-After"] = date if form == "date" else "2"
            return "503 Slow Down" if kind == "s3" else "429 Too Many Requests"

    def again(attempt, error):
        assert not is_silence(error)
        others.append(pool.submit(fetch, other, url))
        return True

    server, arrivals, others = request.getfixturevalue(kind), [], []
    write(root, {"a": b"1"})
    if kind != "web":
        server.put("a", b"1") if kind == "s3" else server.commit({"a": b"1"})
    url, options = f"{getattr(server, 'root', server.url)}/a", getattr(server, "options", {})
    source, other = Backends(options, 4), Backends(options, 4)
    assert fetch(source, url) == fetch(other, url) == b"1"
    server.before = before
    with ThreadPoolExecutor() as pool:
        assert fetch(source, url, again) == b"1"
    assert {one.result() for one in others} == {b"1"}
    assert arrivals[1] - arrivals[0] >= 2


def test_a_retry_after_past_the_limit_is_an_error_at_once(root, web):
    write(root, {"a": b"1"})
    web.before, web.error_headers = lambda *_: "429 Too Many Requests", {"Retry-After": "86400"}
    for _ in range(2):
        with pytest.raises(OSError, match=f"limit of 300 s.*{web.url}/a") as caught:
            fetch(Backends({}, 4), f"{web.url}/a")
        assert not is_silence(caught.value)
    assert web.requests == ["GET"]
    with serving(lambda _, respond: respond("200 OK", []) and [b"2"]) as other:
        assert fetch(Backends({}, 4), f"{other.url}/a") == b"2"


@pytest.mark.parametrize("text", ["0", "-5", "nan", "soon", "", "Thu, 01 Jan 1970 00:00:00 GMT"])
def test_a_retry_after_that_asks_for_no_pause_is_an_ordinary_failure(root, web, text):
    write(root, {"a": b"1"})
    web.before = lambda *_: "503 Busy" if len(web.requests) == 1 else None
    web.error_headers = {"Retry-After": text}
    assert fetch(Backends({}, 4), f"{web.url}/a") == b"1"


def test_hub_files_are_fetched_once_and_again_when_a_commit_changes_them(hub):
    def log(method, path, environ):
        if "/resolve/" in path:
            asked.append((method, path.rpartition("/")[2]))

    files = {"cat/1.txt": b"one", "cat/empty": b"", "dog/2 b.bin": b"two", "dog/big.bin": BIG}
    asked, hub.before = [], log
    hub.commit(files)
    assert everything(hub.root, hub.options) == files
    asked.clear()
    hub.commit(changed := {"dog/2 b.bin": b"owt"})
    assert everything(hub.root, hub.options) == files | changed
    assert asked == [("GET", "2 b.bin")]
    asked.clear()
    cache = Cache(storage_options=hub.options)
    assert cache.read(f"{hub.root}/cat/1.txt") == b"one"
    assert asked == [("HEAD", "1.txt")]
    hub.commit({"cat/1.txt": b"eno", "cat/new": b"new"})
    cache.refresh()
    assert cache.read(f"{hub.root}/cat/1.txt") == b"eno"
    assert len(Dataset(f"{hub.root}/cat", cache=cache)) == 3
    with pytest.raises(FileNotFoundError, match="pets/gone"):
        cache.read(f"{hub.root}/gone")


def test_a_new_run_opens_an_fsspec_archive_again(root):
    source = Backends({}, 4)
    for since, body in enumerate((b"old", b"newer")):
        archived(root / "next.zip", {"a": body})
        (root / "next.zip").rename(root / "all.zip")
        source.begin_run(since)
        assert fetch(source, f"zip://a::{root}/all.zip") == body


def test_small_reads_from_a_server_without_ranges_are_made_in_parts(root, web):
    write(root, {"big": (big := contents_of(0, 9 << 20))})
    asked = []
    web.before = lambda method, path, environ: asked.append(environ.pop("HTTP_RANGE", None))
    with Cache().open(f"{web.url}/big") as file:
        for at in range(0, len(big), 300_000):
            assert file.seek(at) == at and file.read(10) == big[at : at + 10]
    assert len(list(filter(None, asked))) <= 4
