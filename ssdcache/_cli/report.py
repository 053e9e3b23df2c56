"""`ssdcache report`."""

import html
import io
import socket
import time
from typing import Any

import numpy as np

from ssdcache._base.shares import Shares
from ssdcache._cli import output
from ssdcache._cli.status import describe_serving
from ssdcache._cli.upkeep import open_store
from ssdcache._run.epochs import Epoch, verdict

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>ssdcache report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 1rem }}
svg {{ width: 100%; height: auto }} table {{ border-collapse: collapse }}
td, th {{ padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #ddd }}
td:first-child, th:first-child {{ text-align: left; overflow-wrap: anywhere }}
</style>
<h1>ssdcache report</h1>
<p>{about}</p>
<p><strong>Bottleneck: {verdict}.</strong> {summary}</p>
{plots}
<h2>Latest epochs</h2>{epochs}
<h2>Counters</h2>{counters}
</html>
"""


def run(output_path: str, cache_dir: str | None, as_json: bool) -> None:
    store = open_store(cache_dir)
    every = store.runs.records()
    records = [one for one in every if "for_peers" not in one]
    readers = [one for one in records if one["stats"]["hits"] + one["stats"]["misses"]]
    if not records:
        raise FileNotFoundError(f"No run has used the cache in {store.settings.directory} yet.")
    record = {"host": socket.gethostname(), **(readers or records)[-1]}  # a cache is one node's
    ended = record["started"] + record["timeline"][-1][0]
    for one in every:  # the job's node server, which may have been started by another rank
        if "for_peers" in one and one["job"] == record["job"] and one["started"] <= ended:
            record["for_peers"] = one["for_peers"]
    page = _page(record)
    with open(output_path, "w", encoding="utf-8") as file:
        file.write(page)
    output.emit(as_json, {"path": output_path, **record}, [f"Wrote {output_path}"])


def _text(value: object) -> str:
    return html.escape(output.printable(str(value)))


def _table(heading: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in heading)
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    return f"<table><tr>{head}{body}</table>" if rows else "<p>None has finished.</p>"


def _with_bytes(point: list[Any]) -> list[Any]:
    """Before version 0.2, a timeline counted only samples."""
    _, hits, misses, _, _, *in_bytes = point
    return point if in_bytes else [*point, hits + misses, misses, 0]


def _page(record: dict[str, Any]) -> str:
    stats, seconds = record["stats"], max(record["timeline"][-1][0], 1e-3)
    source, ssd = stats["source_wait_s"] / seconds, stats["ssd_wait_s"] / seconds
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record["started"]))
    timeline = list(map(_with_bytes, record["timeline"]))
    shares, serving = Shares(*timeline[-1][5:]), record.get("for_peers")
    has_peers = bool(serving or shares.from_peers)
    epochs: list[tuple[object, ...]] = [
        (
            *(one.dataset, one.number, f"{one.samples / one.seconds:,.0f}"),
            f"{one.hits / max(one.samples, 1):.0%}",
            *[f"{one.from_peers / max(one.samples, 1):.0%}"] * has_peers,
            f"{min(1, (one.source_wait + one.ssd_wait) / one.seconds):.0%}",
        )
        for one in map(Epoch._make, record["epochs"])
    ]
    return _PAGE.format(
        about=_text(
            f"{', '.join(record['datasets']) or 'Files read by path'}, on rank {record['rank']} "
            f"(process {record['pid']} on {record['host']}), from {began} for {seconds:,.1f} s."
        ),
        verdict=verdict(source, ssd, *shares.fractions()[1:]),
        summary=f"What was read came {shares.describe(has_peers)}. Readers waited on "
        f"{'other nodes or ' * has_peers}the source for {source:.0%} of the run, and on the SSD "
        f"for {ssd:.0%}. {describe_serving(serving) if serving else ''}",
        plots=_plots(np.array(timeline, float), has_peers),
        epochs=_table(
            (
                "dataset",
                "epoch",
                "samples/s",
                "from the SSD",
                *["from other nodes"] * has_peers,
                "waiting",
            ),
            epochs,
        ),
        counters=_table(("counter", "value"), [(k, f"{round(v, 3):,}") for k, v in stats.items()]),
    )


def _plots(timeline: Any, has_peers: bool) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("The report needs matplotlib; install ssdcache[report].") from None
    timeline = timeline[np.diff(timeline[:, 0], append=np.inf) > 0]
    edges = timeline[:, 0]
    seconds, hits, misses, source, ssd, read, missed, from_peers = np.diff(timeline, axis=0).T
    figure = Figure(figsize=(8.5, 6), layout="constrained")
    rate, share, waiting = figure.subplots(3, sharex=True)
    rate.stairs((hits + misses) / seconds, edges, baseline=None, linewidth=2)
    origins = [(read - missed, "from the SSD"), *[(from_peers, "from other nodes")] * has_peers]
    for size, label in origins:
        percent = np.clip(100 * size / np.where(read, read, np.nan), 0, 100)
        share.stairs(percent, edges, baseline=None, linewidth=2, label=label)
    afar = "on other nodes or the source" if has_peers else "on the source"
    for waited, label in ((source, afar), (ssd, "on the SSD")):
        percent = np.minimum(100 * waited / seconds, 100)
        waiting.stairs(percent, edges, baseline=None, linewidth=2, label=label)
    rate.set(ylabel="samples/s", ylim=(0, None))
    share.set(ylabel="bytes, %", ylim=(-3, 103))
    waiting.set(ylabel="waiting, %", ylim=(-3, 103), xlabel="seconds")
    share.legend(frameon=False)
    waiting.legend(frameon=False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
