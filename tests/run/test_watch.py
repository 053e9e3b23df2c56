import os
import re
import shutil
import subprocess
import time

import pytest
from nvidia.dali import Pipeline
from nvidia.dali.plugin.pytorch import DALIClassificationIterator
from prometheus_client.parser import text_string_to_metric_families

import ssdcache
from ssdcache import Cache, Dataset
from ssdcache._base.settings import resolve_settings
from ssdcache._run import epochs
from tests.support.files import numbered
from tests.support.processes import cli, cli_json, finish, start, wait_until

MARKUP = '<img src=x onerror="document.title=1">\\ & {}\n# TYPE $x$'


def dali_epochs(folder, cache):
    with (pipe := Pipeline(20, 1, None, py_num_workers=2)):
        pipe.set_outputs(*ssdcache.dali.readers.file(file_root=folder, cache=cache, name="Reader"))
    return DALIClassificationIterator(pipe, reader_name="Reader", auto_reset=True)


def torch_epochs(folder, cache):
    return ssdcache.torch.DataLoader(
        Dataset(folder, cache=cache), 20, num_workers=2, collate_fn=len
    )


@pytest.mark.quick
def test_counters_agree_with_the_mount(root, mount):
    source = mount(numbered(root, 200), 2)
    with Cache() as cache:
        loader = torch_epochs(source.path, cache)
        assert sum(loader) + sum(loader) == 400
    stats, counts = cache.stats(), source.counters()
    assert (stats["fetches"], stats["bytes_fetched"]) == (counts["opens"], counts["bytes"])
    assert (stats["misses"], stats["hits"], stats["bytes_read"]) == (200, 200, 400_000)
    assert 4 <= stats["source_latency_p50_ms"] <= stats["source_latency_p99_ms"]
    assert all(type(value) in (int, float) for value in stats.values())


@pytest.mark.quick
def test_a_sample_fetched_ahead_is_a_miss_once_and_a_hit_in_a_later_run(root):
    for expected in ((10, 10), (0, 30)):
        with Cache() as cache:
            data = Dataset(numbered(root, 20) if expected[0] else root, cache=cache)
            data.prefetch(range(20))
            wait_until(lambda: cache.stats()["fetches"] + cache.stats()["checks"] == 20)
            data.__getitems__(range(10))
            data.__getitems__(range(10 if expected[0] else 20))
        assert (cache.stats()["misses"], cache.stats()["hits"]) == expected


@pytest.mark.parametrize("loader", [dali_epochs, torch_epochs])
@pytest.mark.parametrize(
    ("latency_ms", "step", "verdict"), [(10, 0, "source"), (0, 0.1, "neither")]
)
def test_each_epoch_gets_one_line_with_the_verdict(
    root, mount, caplog, loader, latency_ms, step, verdict
):
    caplog.set_level("INFO")
    batches = loader(mount(numbered(root, 400), latency_ms).path, Cache(max_in_flight=8))
    for pause in (step, 0):
        for _ in batches:
            time.sleep(pause)
    first, second = [message for message in caplog.messages if message.startswith("epoch")]
    assert re.match(rf"epoch 0 .* samples/s, 0% from the SSD, .* bottleneck: {verdict}", first)
    assert ("SSDCACHE_MAX_IN_FLIGHT=16" in first) == (verdict == "source")
    assert re.match(r"epoch 1 .* 100% from the SSD", second)


def test_a_slow_ssd_is_named():
    line = epochs.describe([epochs.Epoch("data", 3, 1000, 1000, 10, 0.1, 6)], resolve_settings())
    assert "100 samples/s" in line and "61% of the time waiting; bottleneck: SSD" in line


def test_a_node_logs_one_line_for_all_its_ranks(root):
    code = """
        import logging, sys, types, ssdcache
        logging.basicConfig(level="INFO")
        data = ssdcache.Dataset(sys.argv[1])
        source = ssdcache.dali.Source(data, ssdcache.Schedule(data, 10))
        source(types.SimpleNamespace(epoch_idx=0, iteration=0))
    """
    data = Dataset(numbered(root, 20))
    data.__getitems__(ssdcache.Schedule(data, 10, shard_id=1, num_shards=2).batch(0, 0))
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "1"}
    logs = [finish(start(code, root, env=place | {"RANK": r, "LOCAL_RANK": r}))[1] for r in "10"]
    assert [log.count("epoch 0") for log in logs] == [0, 1]
    assert "50% from the SSD" in logs[1]


@pytest.mark.parametrize(
    ("call", "awaited"),
    [
        ("cache.read(path + '/c00/000000.jpg')", "the source to send the file {}/c00/000000.jpg"),
        ("ssdcache.Dataset(path, cache=cache)", "the source to send the listing of {}/"),
    ],
)
def test_a_hang_is_named_on_stderr_and_can_become_an_error(root, mount, call, awaited):
    source = mount(numbered(root, 4))
    code = f"""
        import sys, ssdcache
        cache, path = ssdcache.Cache(), sys.argv[1]
        resolver = cache.__ssdcache__.runtime.resolver
        resolver.resolve([f"{{path}}/c00/".encode(), f"{{path}}/".encode()])
        print(flush=True)
        sys.stdin.readline()
        {call}
    """
    env = {"SSDCACHE_STALL_WARNING": "0.5", "SSDCACHE_STALL_TIMEOUT": "0.9"}
    process = start(code, source.path, env=env | {"RANK": "5", "WORLD_SIZE": "8"})
    process.stdout.readline()
    source.set(latency_us=2_000_000)
    _, errors = finish(process, 1)
    first, *_, last = errors.splitlines()
    expected = re.escape(awaited.format(source.path))
    assert re.fullmatch(rf"ssdcache stall: rank 5 has waited 0\.[5-8] s for {expected}\.", first)
    assert re.match(rf"TimeoutError: .*{expected}", last)


def test_a_wait_for_a_lock_is_named(root, monkeypatch, warned):
    code = """
        import time, ssdcache
        store = (cache := ssdcache.Cache()).__ssdcache__.runtime.store
        with store.locks.exclusive("manifest", store.settings):
            print(flush=True)
            time.sleep(1.5)
    """
    (holder := start(code)).stdout.readline()
    monkeypatch.setenv("SSDCACHE_STALL_WARNING", "0.3")
    Dataset(numbered(root, 4))
    assert f"manifest lock, held by process {holder.pid}" in warned()[0]


def test_waits_are_marked_for_nsight(root, monkeypatch):
    import nvtx

    marked, annotate = [], nvtx.annotate
    monkeypatch.setattr(
        nvtx, "annotate", lambda name, **k: marked.append(name) or annotate(name, **k)
    )
    data = Dataset(numbered(root, 4))
    data[0], data[0]
    assert marked == ["wait for the source"]


def test_markup_in_a_name_stays_text_in_the_metrics(root):
    data = Dataset(numbered(root / MARKUP, 8))
    data[0]

    def metrics():
        families = text_string_to_metric_families(cli("status", "--prometheus")[0])
        found = {sample.name: sample for family in families for sample in family.samples}
        return found["ssdcache_misses_total"].value == 1 and found

    ratio = wait_until(metrics)["ssdcache_dataset_cached_ratio"]
    assert (ratio.labels["root"], ratio.value) == (str(root / MARKUP), 1 / 8)


def test_the_report_in_a_real_browser(root, tmp_path):
    cli("report", code=1)
    with Cache() as cache:
        loader = torch_epochs(numbered(root / MARKUP, 40), cache)
        assert sum(loader) + sum(loader) == 80
    cli("report", "-o", page := tmp_path / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [shutil.which("chromium"), *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path}/browser", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "<title>ssdcache report</title>" in dom and "<img" not in dom
    assert dom.count("&lt;img src=x") == 3 and dom.count('id="axes_') == 3
    assert not re.search(r'(src|href)="(?!#)', dom)


def test_the_report_stays_small_however_long_the_run(root, tmp_path, monkeypatch):
    with Cache() as cache:
        data, began = Dataset(numbered(root, 4), cache=cache), time.time()
        with monkeypatch.context() as patch:
            for hour in range(2000):
                data[0]
                patch.setattr(time, "time", lambda: began + 3600 * hour)  # noqa: B023
                cache.__ssdcache__.runtime.monitor.tick()
            found = cli_json("report", "-o", tmp_path / "report.html")
    assert 80 <= len(found["timeline"]) <= 162 and found["timeline"][-2][0] > 1900 * 3600
    assert (tmp_path / "report.html").stat().st_size < 200_000
