"""python -m benchmarks.chart: draw the README's chart from the table in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

docs = Path(__file__).parents[1] / "docs"
table = (docs / "benchmarks.md").read_text().partition("| No model |")[2].partition("\n\n")[0]
rows = re.findall(r"^\| ([^|]+) \| ([\d,]+)", table, re.MULTILINE)
rows = [(name, rate) for name, rate in rows if "parallel=" not in name]
names, rates = zip(*reversed(rows))

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ssdcache"})
figure = Figure(figsize=(7.5, 1.9), layout="constrained")
axes = figure.subplots()
colours = ["#2a7ab9" if name == "ssdcache" else "#aaaaaa" for name in names]
bars = axes.barh(names, [int(rate.replace(",", "")) for rate in rates], color=colours)
axes.bar_label(bars, rates, padding=3)
axes.set_title("First epoch, images/s (H100, simulated 2 ms network)", loc="left", fontsize=11)
axes.set(xticks=[], xmargin=0.12)
axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(docs / "first-epoch.svg", metadata={"Date": None, "Creator": None})
