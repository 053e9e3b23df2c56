"""`ssdcache report`."""

import html
import io
import socket
import time
from typing import Any

import numpy as np

from ssdcache._cli import output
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
    records = store.runs.records()
    readers = [one for one in records if one["stats"]["hits"] + one["stats"]["misses"]]
    if not records:
        raise FileNotFoundError(f"No run has used the cache in {store.settings.directory} yet.")
    record = {"host": socket.gethostname(), **(readers or records)[-1]}  # a cache is one node's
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


def _page(record: dict[str, Any]) -> str:
    stats, seconds = record["stats"], max(record["timeline"][-1][0], 1e-3)
    source, ssd = stats["source_wait_s"] / seconds, stats["ssd_wait_s"] / seconds
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record["started"]))
    epochs: list[tuple[object, ...]] = [
        (
            *(one.dataset, one.number, f"{one.samples / one.seconds:,.0f}"),
            f"{one.hits / max(one.samples, 1):.0%}",
            f"{min(1, (one.source_wait + one.ssd_wait) / one.seconds):.0%}",
        )
        for one in map(Epoch._make, record["epochs"])
    ]
    return _PAGE.format(
        about=_text(
            f"{', '.join(record['datasets']) or 'Files read by path'}, on rank {record['rank']} "
            f"(process {record['pid']} on {record['host']}), from {began} for {seconds:,.1f} s."
        ),
        verdict=verdict(source, ssd),
        summary=f"{stats['hit_rate']:.0%} of the samples came from the SSD. Readers waited on the "
        f"source for {source:.0%} of the run, and on the SSD for {ssd:.0%}.",
        plots=_plots(np.array(record["timeline"], float)),
        epochs=_table(("dataset", "epoch", "samples/s", "from the SSD", "waiting"), epochs),
        counters=_table(("counter", "value"), [(k, f"{round(v, 3):,}") for k, v in stats.items()]),
    )


def _plots(timeline: Any) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("The report needs matplotlib; install ssdcache[report].") from None
    timeline = timeline[np.diff(timeline[:, 0], append=np.inf) > 0]
    edges = timeline[:, 0]
    seconds, hits, misses, source, ssd = np.diff(timeline, axis=0).T
    figure = Figure(figsize=(8.5, 6), layout="constrained")
    rate, share, waiting = figure.subplots(3, sharex=True)
    rate.stairs((hits + misses) / seconds, edges, baseline=None, linewidth=2)
    from_ssd = 100 * hits / np.where(hits + misses, hits + misses, np.nan)
    share.stairs(from_ssd, edges, baseline=None, linewidth=2)
    for waited, label in ((source, "on the source"), (ssd, "on the SSD")):
        percent = np.minimum(100 * waited / seconds, 100)
        waiting.stairs(percent, edges, baseline=None, linewidth=2, label=label)
    rate.set(ylabel="samples/s", ylim=(0, None))
    share.set(ylabel="from the SSD, %", ylim=(-3, 103))
    waiting.set(ylabel="waiting, %", ylim=(-3, 103), xlabel="seconds")
    waiting.legend(frameon=False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
