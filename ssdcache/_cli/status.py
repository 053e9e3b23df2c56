"""`ssdcache status`. It never touches a source."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from ssdcache._base import units
from ssdcache._base.container import host_uid
from ssdcache._base.location import show_folder
from ssdcache._base.site import LINK
from ssdcache._cli import output
from ssdcache._cli.upkeep import open_store
from ssdcache._run.counters import COUNTERS
from ssdcache._samples import manifest
from ssdcache._samples.samples import Samples
from ssdcache._source.source import file_key
from ssdcache._store import catalog
from ssdcache._store.blocks import Blocks
from ssdcache._store.entry import PART_SIZE, SPARSE, STANDALONE
from ssdcache._store.store import Store

_COUNTED_EXACTLY = 100_000  # of a larger dataset, about this many files are looked up


def run(watch: bool, prometheus: bool, cache_dir: str | None, as_json: bool) -> None:
    if prometheus and (watch or as_json):
        raise ValueError("--prometheus goes with neither --watch nor --json.")
    store = open_store(cache_dir)
    store.reclaimer.sweep()
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                facts = _totals(store)
                if not as_json:
                    click.clear()
                output.emit(as_json, facts, _lines(facts))
                time.sleep(1)
                store.refresh()
        return
    facts = {**_totals(store), "datasets": list(_datasets(store))}
    if prometheus:
        click.echo("\n".join(_metrics(facts)))
    else:
        output.emit(as_json, facts, _lines(facts))


def _totals(store: Store) -> dict[str, Any]:
    jobs, servers = [], []
    for record in store.runs.records():
        if record["live"] and "for_peers" in record:
            servers.append({name: record[name] for name in ("run", "pid")} | record["for_peers"])
        elif record["live"]:
            latest = record["timeline"][-5:]
            (since, *then), (_, *now) = latest[0][:5], latest[-1][:5]
            seconds = max(time.time() - record["started"] - since, 1e-3)
            hits, misses, source, ssd = (b - a for a, b in zip(then, now))
            job = {name: record[name] for name in ("run", "pid", "rank", "started", "datasets")}
            recent = {
                "rate": (hits + misses) / seconds,
                "waiting": min(1, (source + ssd) / seconds),
            }
            jobs.append(job | recent | {"stats": record["stats"]})
    sizes = {"bytes": store.space.recount(), "max_size": store.space.cap()}
    return {"cache_dir": store.settings.directory, **sizes, "jobs": jobs, "node_servers": servers}


def _datasets(store: Store) -> Iterator[dict[str, Any]]:
    packs = {pack.id for pack in store.reclaimer.inventory(idle=False)}
    seen = set()
    for record in catalog.datasets(store):
        found, root = manifest.load(store, record["manifest"]), os.fsencode(record["root"])
        if found is None or (root, found.fingerprint) in seen:
            continue
        seen.add((root, found.fingerprint))
        chosen = found.by_home[:: -(-len(found) // _COUNTED_EXACTLY)].astype(np.int64)
        samples, endpoint = Samples(root, found, 0), record["endpoint"].encode()
        refs = samples.stored_refs(chosen)
        keys = ((ref.key_within(file_key(endpoint, ref.location)), ref.name) for ref in refs)
        # The size of each sample, which counts as cached when all its members are.
        lengths = (_cached_size(store, key, name, packs) for key, name in keys)
        groups = ([next(lengths) for _ in range(n)] for n in found.member_counts(chosen).tolist())
        sizes = [sum(group) for group in groups if min(group, default=0) >= 0]
        scale = len(found) / len(chosen)
        yield {
            "root": show_folder(root),
            "fingerprint": found.fingerprint,
            "files": len(found),
            "cached_files": round(len(sizes) * scale),
            "bytes": round(sum(sizes) * scale),
            "share_cached": len(sizes) / len(chosen),
            "estimated": scale > 1,
        }


def _cached_size(store: Store, key: bytes, name: bytes, packs: set[int]) -> int:
    """Return -1 unless all of a file is cached."""
    entry = store.index.get(key)
    parts = range(entry.part_count if entry.kind in (STANDALONE, SPARSE) else 0)
    key_at = Blocks(key, name, entry).key_at
    is_whole = all(store.index.get(key_at(n * PART_SIZE, PART_SIZE)).is_stored for n in parts)
    return entry.length if (entry.is_kept or parts) and entry.pack in packs and is_whole else -1


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"{facts['cache_dir']}: {units.size(facts['bytes'])} of {units.size(facts['max_size'])}"
    if datasets := facts.get("datasets"):
        rows = [
            (
                one["root"],
                f"{one['files']:,}",
                units.size(one["bytes"]),
                f"{one['share_cached']:.1%}",
            )
            for one in datasets
        ]
        yield from ("", *output.table([("dataset", "files", "bytes", "cached"), *rows]))
    has_peers = bool(facts["node_servers"])
    jobs = [
        (
            *(", ".join(job["datasets"]) or "-", job["pid"], job["rank"], f"{job['rate']:,.0f}"),
            *(f"{job['stats']['hit_rate']:.0%}", f"{job['waiting']:.0%}"),
            units.size(job["stats"]["bytes_fetched"]),
            *[units.size(job["stats"].get("bytes_from_peers", 0))] * has_peers,
        )
        for job in facts["jobs"]
    ]
    heading = (
        "live job",
        "pid",
        "rank",
        "samples/s",
        "hits",
        "waiting",
        "fetched",
        *["from other nodes"] * has_peers,
    )
    yield from ("", *(output.table([heading, *jobs]) if jobs else ["No live jobs."]))
    yield from map(describe_serving, facts["node_servers"])
    if os.geteuid() == host_uid() == 0 and LINK.exists():
        yield "This is root's own cache. `ssdcache site status` shows every user's."


def describe_serving(server: dict[str, int]) -> str:
    sent, fetched = units.size(server["bytes_sent"]), units.size(server["bytes_fetched"])
    return (
        f"This node has sent {sent} to other nodes, and fetched {fetched} from the source for them."
    )


def _metrics(facts: dict[str, Any]) -> Iterator[str]:
    def family(name: str, about: str, samples: list[tuple[dict[str, Any], float]]) -> Iterator[str]:
        yield f"# HELP ssdcache_{name} {about}"
        yield f"# TYPE ssdcache_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        for labels, value in samples:
            pairs = {"cache_dir": facts["cache_dir"], "uid": os.geteuid(), **labels}.items()
            yield f"ssdcache_{name}{{{','.join(f'{k}={_quoted(v)}' for k, v in pairs)}}} {value}"

    yield from family("size_bytes", "Disk space in use.", [({}, facts["bytes"])])
    yield from family("max_size_bytes", "The cap.", [({}, facts["max_size"])])
    yield from family("live_jobs", "Runs that use the cache now.", [({}, len(facts["jobs"]))])
    datasets = [({k: one[k] for k in ("root", "fingerprint")}, one) for one in facts["datasets"]]
    for name, fact in (("files", "files"), ("bytes", "bytes"), ("cached_ratio", "share_cached")):
        samples = [(labels, one[fact]) for labels, one in datasets]
        yield from family(f"dataset_{name}", f"A dataset's {name.replace('_', ' ')}.", samples)
    jobs = [({k: job[k] for k in ("run", "pid", "rank")}, job["stats"]) for job in facts["jobs"]]
    for counter in COUNTERS:
        fact, name = (f"{counter}_s", f"{counter}_seconds") if "wait" in counter else [counter] * 2
        samples = [(labels, stats.get(fact, 0)) for labels, stats in jobs]
        yield from family(f"{name}_total", f"A live run's {name.replace('_', ' ')}.", samples)
    servers = [({k: one[k] for k in ("run", "pid")}, one) for one in facts["node_servers"]]
    for fact, name in (("bytes_sent", "sent_to"), ("bytes_fetched", "fetched_for")):
        samples = [(labels, one[fact]) for labels, one in servers]
        about = f"Bytes {name.replace('_', ' ')} a live job's other nodes."
        yield from family(f"bytes_{name}_peers_total", about, samples)


def _quoted(value: object) -> str:
    text = str(value).encode(errors="backslashreplace").decode()
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
