"""`ssdcache doctor`."""

import contextlib
import dataclasses
import itertools
import os
import random
import resource
import shlex
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ssdcache import _native
from ssdcache._base import cluster, units
from ssdcache._base.launcher import ranks
from ssdcache._base.location import as_folder, location_of, show
from ssdcache._base.mounts import file_system
from ssdcache._base.settings import resolve_settings
from ssdcache._cli import limits, output
from ssdcache._fetch.ref import Ref
from ssdcache._runtime import Handle, Runtime
from ssdcache._samples.lister import Recipe
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules
from ssdcache._samples.walk import refuse_cache_inside
from ssdcache._source.base import Stat
from ssdcache._source.source import Backends, retrying
from ssdcache._store.entry import LARGEST_PACKED, PART_SIZE
from ssdcache._store.space import Use
from ssdcache._store.store import Store

_LOOPS = {
    "c": "the C extension",
    "python, by choice": f"Python, because {_native.SWITCH} is off",
    "python": f"Python, which takes more CPU. The C extension is missing: {_native.WHY_MISSING}",
}
_LEVELS = (1, 4, 16, 64, 128)
_SECONDS_A_LEVEL, _SECONDS_LISTING, _SECONDS_SILENT = 1.0, 3.0, 8.0


def run(source: str, file_list: str | None, cache_dir: str | None, as_json: bool) -> None:
    root, list_file = location_of(source), location_of(file_list) if file_list else None
    settings = resolve_settings(cache_dir, immutable=False)
    if not list_file:
        refuse_cache_inside(as_folder(root), settings.directory)
    settings = dataclasses.replace(settings, stall_timeout=_SECONDS_SILENT)
    job, sharing = cluster.cluster(), cluster.sharing_cluster()
    os.environ[cluster.SWITCH] = "0"  # it is the source that is to be timed
    with contextlib.ExitStack() as stack:
        runtime, check = (
            stack.enter_context(contextlib.closing(Handle.begin(settings))).runtime,
            None,
        )
        if sharing and ranks().local_rank == 0:
            from ssdcache._peers.doctor import NodeCheck

            stack.callback(
                (check := NodeCheck(sharing, settings.directory, runtime.backends)).close
            )
        recipe = Recipe(root, Rules(), list_file, Format(ignore_labels=True))
        facts: dict[str, Any] = {"source": _source(runtime, recipe), "ssd": _ssd(runtime.store)}
        facts["nodes"] = check and check.facts(as_folder(root))
    facts["sharing_is_off"] = bool(job and job.nodes > 1 and not sharing)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    facts["limits"] = {"shm_free_bytes": shutil.disk_usage("/dev/shm").free}
    facts["limits"] |= {"descriptors": soft, "descriptors_hard": hard}
    facts["ranks"] = ranks()._asdict()
    python = "python" if _native.WHY_MISSING else "python, by choice"
    facts["read_loop"] = "c" if _native.IS_USED else python
    facts |= _advice(facts)
    output.emit(as_json, facts, _lines(facts))


def _source(runtime: Runtime, recipe: Recipe) -> dict[str, Any]:
    files: list[Ref] = []
    stop, complete = time.monotonic() + _SECONDS_LISTING, True
    for refs in runtime.lister(recipe).find((0, 1)):
        files += refs
        if time.monotonic() > stop:
            complete = False
            break
    # Each level gets other files while they last, since a second read may come from memory.
    supply = itertools.cycle(random.Random().sample(files, min(len(files), 50_000)))
    levels = [_measure(runtime.backends, supply, threads) for threads in _LEVELS]
    sizes = [read.file_size for level in levels for read in level.reads]
    rates = [
        {
            "in_flight": threads,
            "files_per_s": round(len(reads) / seconds, 1),
            "bytes_per_s": round(sum(read.bytes_read for read in reads) / seconds),
            "cpu_share": round(busy / seconds, 2),
        }
        for threads, (reads, seconds, busy) in zip(_LEVELS, levels)
    ]
    latency = statistics.median(read.seconds for read in levels[0].reads)
    client = limits.of_client(next(supply).location)
    bound, verdict = limits.bound(rates, client.limits)
    return {
        "root": show(recipe.root),
        "files": len(files),
        "listing_complete": complete,
        "mean_file_bytes": round(statistics.mean(sizes)),
        "file_latency_ms": round(1000 * latency, 3),
        "rates": rates,
        "file_system": client.file_system,
        "client_limits": [limit._asdict() for limit in client.limits],
        "bound": bound,
        "notes": [verdict, *client.notes],
    }


class _TimedRead(NamedTuple):
    seconds: float
    file_size: int
    bytes_read: int


class _Level(NamedTuple):
    """The reads at one number of requests in flight."""

    reads: list[_TimedRead]
    seconds: float
    cpu_seconds: float


def _measure(backends: Backends, files: Iterator[Ref], threads: int) -> _Level:
    reads: list[_TimedRead] = []
    errors: list[OSError] = []

    def read(ref: Ref) -> tuple[int, int]:
        backend = backends.backend(location := ref.location)
        if ref.member:
            member, stat = ref.listed, Stat(ref.size, ref.version)
            length = min(member.length or 1, PART_SIZE)
            backend.read_in_archive(location, stat, member.offset, length)
            backends.confirm(location, stat)
            return ref.length, length
        stat, data = backend.read(location, lambda stat: stat.size <= LARGEST_PACKED, False)
        data = backend.read_range(location, stat, 0, PART_SIZE) if data is None else data
        return stat.size, len(data)

    def work() -> None:
        while (start := time.monotonic()) < began + _SECONDS_A_LEVEL and not errors:
            ref = next(files)
            try:
                sizes = retrying(ref.path, lambda: read(ref), lambda *_: False)  # noqa: B023
                reads.append(_TimedRead(time.monotonic() - start, *sizes))
            except OSError as error:
                errors.append(error)

    began, busy = time.monotonic(), time.process_time()
    workers = [threading.Thread(target=work, daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        patience = 1.5 * _SECONDS_A_LEVEL if reads else _SECONDS_SILENT
        worker.join(max(0, began + patience - time.monotonic()))
    if errors or not reads:
        raise errors[0] if errors else TimeoutError("The source lists its files, but sends none.")
    return _Level(list(reads), time.monotonic() - began, time.process_time() - busy)


def _ssd(store: Store) -> dict[str, Any]:
    directory, room = store.settings.directory, max(0, store.space.room(Use.KEEP))
    facts = {"directory": directory, "file_system": file_system(directory)}
    speeds: dict[str, Any] = {"write_bytes_per_s": None, "read_bytes_per_s": None}
    block, blocks = os.urandom(1 << 20), min(128, room >> 20)
    with store.draft(blocks << 20) as path:
        if blocks and path:
            speeds = {
                name: round((blocks << 20) / seconds)
                for name, seconds in zip(speeds, _write_and_read(path, block, blocks))
            }
    return {**facts, "room_bytes": room, **speeds}


def _write_and_read(path: str, block: bytes, count: int) -> tuple[float, float]:
    """Return the seconds that each took."""
    with open(path, "r+b", buffering=0) as file:
        began = time.monotonic()
        for _ in range(count):
            file.write(block)
        os.fsync(file.fileno())
        written = time.monotonic()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for number in range(count):
            os.pread(file.fileno(), len(block), number * len(block))
        return written - began, time.monotonic() - written


def _advice(facts: dict[str, Any]) -> dict[str, Any]:
    source, ssd, node = facts["source"], facts["ssd"], facts["limits"]
    total, rates = source["files"] * source["mean_file_bytes"], source["rates"]
    best = max(rate["files_per_s"] for rate in rates)
    enough = next(rate for rate in rates if rate["files_per_s"] >= 0.9 * best)
    speed = min(max(rate["bytes_per_s"] for rate in rates), ssd["write_bytes_per_s"] or 1e18)
    notes = []
    if total > ssd["room_bytes"]:
        notes.append("The data is larger than the cache's room. Each node needs only its share.")
    if node["shm_free_bytes"] < 12 * 256 * source["mean_file_bytes"]:
        notes.append("/dev/shm is small for batches of 256: enlarge it, or pass parallel=False.")
    if node["descriptors"] < 1024:
        notes.append("Raise the limit on open files: ulimit -n 4096.")
    return {
        "expected_warm_seconds": round(max(source["files"] / best, total / max(speed, 1)), 1),
        "settings": {
            "SSDCACHE_DIR": ssd["directory"],
            "SSDCACHE_MAX_IN_FLIGHT": max(16, 2 * enough["in_flight"]),
        },
        "notes": notes,
    }


def _node_lines(nodes: dict[str, Any]) -> Iterator[str]:
    reached, at = nodes["reached"], f", at {nodes['address']}," if nodes["address"] else ""
    yield f"Nodes: {nodes['node']}{at} reaches {len(reached)} of {nodes['others']} others"
    if reached:
        slowest = max(reached, key=lambda one: one["latency_ms"])
        yield f"  receives {units.size(nodes['bytes_per_s'])}/s from them"
        yield "  {latency_ms:.2f} ms for a call to the slowest, {node}".format(**slowest)
    yield from (f"  {note}" for note in nodes["notes"])


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    source, ssd, node, place = (facts[name] for name in ("source", "ssd", "limits", "ranks"))
    size, least = units.size, "" if source["listing_complete"] else "at least "
    yield f"Source: {source['root']}"
    yield f"  {least}{source['files']:,} files of about {size(source['mean_file_bytes'])}"
    yield f"  {source['file_latency_ms']:.2f} ms to open and read one"
    for rate in source["rates"]:
        speed = f"{rate['files_per_s']:>9,.0f} files/s {size(rate['bytes_per_s']):>9}/s"
        yield f"  {rate['in_flight']:>3} in flight: {speed}"
    for limit in source["client_limits"]:
        yield f"  The {source['file_system']} client allows {limits.ClientLimit(**limit)}."
    yield from (f"  {note}" for note in source["notes"])
    yield f"SSD: {ssd['directory']} ({ssd['file_system']}), room for {size(ssd['room_bytes'])}"
    if ssd["write_bytes_per_s"]:
        writes, reads = size(ssd["write_bytes_per_s"]), size(ssd["read_bytes_per_s"])
        yield f"  writes {writes}/s, reads {reads}/s"
    descriptors = f"{node['descriptors']:,} open file descriptors (ulimit -n)"
    yield f"Limits: {size(node['shm_free_bytes'])} of /dev/shm, {descriptors}"
    yield "Ranks: {rank} of {world_size}, local {local_rank} (launcher: {launcher})".format(**place)
    if facts["sharing_is_off"]:
        yield f"Nodes: each keeps its cache to itself, because {cluster.SWITCH} is off"
    elif facts["nodes"]:
        yield from _node_lines(facts["nodes"])
    yield f"Read loop: {_LOOPS[facts['read_loop']]}"
    yield from facts["notes"]
    yield f"Expected time to warm: {least}{facts['expected_warm_seconds']:,.0f} s"
    yield "Use: " + " ".join(f"{k}={shlex.quote(str(v))}" for k, v in facts["settings"].items())
