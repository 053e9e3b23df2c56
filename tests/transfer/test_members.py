"""Members that share a read, as in the threads in C, which the helper uses."""

import os
import random
import time

import pytest

from ssdcache import Cache, WebDataset, _native
from ssdcache._cache import runtime_of
from ssdcache._transfer.crew import CrewLine
from tests.support.archives import tar_bytes, zip_bytes
from tests.support.files import write
from tests.support.servers import serving_files

COUNT = 60


def members(seed):
    pick = random.Random(seed)
    return {f"{n:02}.{x}": pick.randbytes(50 * n + 1) for n in range(COUNT) for x in ("cls", "jpg")}


def read(data, indices):
    samples = data.__getitems__(indices)
    return {f"{one['__key__']}.{x}": one[x] for one in samples for x in ("cls", "jpg")}


@pytest.fixture(params=["tar", "zip"])
def shard(request, root, mount, monkeypatch):
    """Yield the mount, the dataset, and a way to rewrite its shard in place."""

    def pack(seed):
        path = root / f"0.{request.param}"
        with open(path if path.exists() else write(root, {path.name: b""}) / path.name, "r+b") as f:
            f.write({"tar": tar_bytes, "zip": zip_bytes}[request.param](members(seed)))
        os.utime(path, (seed, seed))

    sent, send = [], CrewLine.send_together
    monkeypatch.setattr(CrewLine, "send_together", lambda *x: sent.append(send(*x)))
    pack(1)
    source = mount(root)
    with Cache() as cache:
        runtime_of(cache).context.transfers.promise_not_to_fork()
        yield source, WebDataset(source.path / f"0.{request.param}", cache=cache), pack
    assert bool(sent) == _native.IS_USED


@pytest.mark.quick
def test_a_sample_takes_one_read(shard):
    source, data, _ = shard
    source.counters()
    assert read(data, range(0, COUNT, 3)).items() <= members(1).items()
    assert source.counters()["reads"] <= COUNT // 3
    assert read(data, range(COUNT)) == members(1)


def test_a_rewritten_archive_gives_none_of_its_new_bytes(shard):
    _, data, pack = shard
    pack(2)
    with pytest.raises(OSError, match=r"has changed|fails its CRC"):
        read(data, [7, 30])


def test_failed_reads_are_retried(shard):
    source, data, _ = shard
    source.set(fail_every=4, fail_errno=5)
    for start in range(3):
        assert read(data, range(start, COUNT, 3)).items() <= members(1).items()


def test_every_member_of_a_hung_read_is_asked_for_again(shard):
    source, data, _ = shard
    read(data, [59])
    source.set(stall_every=4, stall_us=100_000_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ssdcache._transfer.patience._USUAL", 0.3)
        found = read(data, [5, 20, 35, 50])
    assert len(found) == 8 and found.items() <= members(1).items()
    source.server.kill()


@pytest.mark.parametrize("each", [1, 2, 5])
def test_samples_of_many_members_are_fetched_as_widely_as_files(root, each):
    """The members of a sample share a request, so they must count as one towards the limit."""
    files = {f"{n:03}.{x}": b"%d" % n for n in range(240) for x in "abcde"[:each]}
    write(root, {"0.tar": tar_bytes(files)})
    wanted, waiting, crowds = range(0, 240, 4), [], []

    def delay(*_):
        waiting.append(None)
        crowds.append(len(waiting))
        time.sleep(0.08)
        waiting.pop()

    with serving_files(root) as web:
        data = WebDataset(f"{web.url}/0.tar")
        web.before = delay
        assert [one["a"] for one in data.__getitems__(wanted)] == [b"%d" % n for n in wanted]
    assert len(crowds) == len(wanted)
    assert max(crowds) > 12
