"""The Hugging Face Hub's quota, against a server that plays the Hub or a mirror of it."""

import itertools
import math
import threading
import time

import pytest

from ssdcache import Cache, Dataset
from ssdcache._source.replies import HeldOffError, HoldOff, HttpReply
from ssdcache._source.source import retrying
from tests.support.archives import zip_bytes
from tests.support.files import contents_of
from tests.support.servers import hub_server

BIG = contents_of(0, 13 << 20)
FILES = {f"c{n % 2}/{n} é.{('bin', 'txt')[n % 3 > 0]}": contents_of(n, 900) for n in range(12)}


@pytest.fixture(params=["hub", "mirror"])
def hub(request, monkeypatch):
    def log(method, path, environ):
        server.resolved += [path] * ("/resolve/" in path)

    monkeypatch.setattr("ssdcache._transfer.patience._USUAL", 600)  # no request is made twice
    with hub_server(monkeypatch, request.param == "hub") as server:
        server.resolved, server.before = [], log
        yield server


only_the_hub = pytest.mark.parametrize("hub", ["hub"], indirect=True)


def everything(hub, root=""):
    with Cache(storage_options=hub.options) as cache:
        data = Dataset(hub.root + root, cache=cache)
        return {
            data.name(i): bytes(x) for i, (x, _) in enumerate(data.__getitems__(range(len(data))))
        }


def test_a_file_costs_one_request_of_the_quota_and_none_once_cached(hub):
    hub.commit(files := FILES | {"empty": b""})
    assert everything(hub) == files and len(hub.resolved) == len(files)
    assert everything(hub) == files and len(hub.resolved) == len(files)


@only_the_hub
def test_parts_and_members_cost_no_more_of_it_and_the_token_stays_on_the_hub(hub):
    hub.options["token"] = "hf_for_the_mock"
    hub.commit({"big.bin": BIG, "x.zip": zip_bytes(FILES)})
    assert Cache(storage_options=hub.options).read(f"{hub.root}/big.bin") == BIG
    assert len(hub.resolved) == 1
    assert everything(hub, "/x.zip") == FILES and len(hub.resolved) == 2


@only_the_hub
def test_an_address_that_has_expired_is_resolved_again(hub):
    hub.commit({"big.bin": BIG})
    with Cache(storage_options=hub.options).open(f"{hub.root}/big.bin") as file:
        assert file.read(10) == BIG[:10]
        hub.repository.signature = "second"
        file.seek(9 << 20)
        assert file.read(10) == BIG[9 << 20 :][:10] and len(hub.resolved) == 2


def test_a_file_replaced_between_two_ranges_is_read_in_one_version(hub):
    def replace(method, path, environ):
        if "HTTP_RANGE" in environ and next(ranges) == 0:
            hub.commit({"big.bin": BIG[::-1]})

    ranges, (hub.repository.store or hub).before = itertools.count(), replace
    hub.commit({"big.bin": BIG})
    found = Cache(storage_options=hub.options, max_in_flight=1).read(f"{hub.root}/big.bin")
    assert found in (BIG, BIG[::-1]) and next(ranges) > 1


@only_the_hub
def test_a_spent_quota_is_waited_for(hub, monkeypatch):
    def ration(method, path, environ):
        nonlocal left, refill
        if "/resolve/" not in path:
            return None
        with lock:
            if (now := time.monotonic()) >= refill:
                left, refill = 5, now + 2
            if (left := left - 1) < 0:
                hub.error_headers = {"RateLimit": f'"resolvers";r=0;t={math.ceil(refill - now)}'}
                return "429 Too Many Requests"

    monkeypatch.setattr("ssdcache._source.source.ATTEMPTS", 1)  # so that only waiting helps
    left, refill, lock, hub.before = 0, 0, threading.Lock(), ration
    hub.commit(FILES)
    assert everything(hub) == FILES


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"ratelimit": '"api";r=0;t=55'}, 55),
        (429, {"ratelimit": '"api"; t=0; r=0'}, 1),
        (429, {"ratelimit": '"day";r=9;t=8000, "minute";r=0;t=20, "second";r=0;t=1'}, 20),
        (429, {"ratelimit": '"api";r=0;t=55', "retry-after": "7"}, 7),
        (429, {"ratelimit": "soon"}, 0),
        (503, {"ratelimit": '"api";r=499;t=55'}, 0),
    ],
)
def test_the_pause_that_a_reply_asks_for(status, headers, seconds):
    try:
        HoldOff().note(HttpReply(status, headers))
    except HeldOffError as error:
        assert 0 < seconds == math.ceil(error.seconds)
    else:
        assert not seconds


@pytest.mark.parametrize("windows", [3, 7])
def test_a_request_outlasts_several_whole_windows_but_not_any_number(monkeypatch, windows):
    def request():
        if now[0] < 300 * windows:
            raise HeldOffError(300 - now[0] % 300)
        return "done"

    class Clock:
        monotonic, sleep = lambda: now[0], lambda seconds: now.append(now.pop() + seconds)

    now = [0]
    monkeypatch.setattr("ssdcache._source.source.time", Clock)
    if windows == 3:
        assert retrying(b"hf://x", request, lambda *_: True) == "done"
    else:
        with pytest.raises(OSError, match="1800 s in all"):
            retrying(b"hf://x", request, lambda *_: True)


@pytest.mark.parametrize("hub", ["mirror"], indirect=True)
def test_a_download_that_does_not_state_its_length(hub, monkeypatch):
    def in_chunks(request, *where):
        reply = whole(request, *where)
        if request.method == "GET":
            reply.response = iter([reply.get_data()])
            del reply.headers["Content-Length"]
        return reply

    whole = hub.repository._file
    monkeypatch.setattr(hub.repository, "_file", in_chunks)
    hub.commit(FILES)
    assert everything(hub) == FILES
