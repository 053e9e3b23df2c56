"""The first epoch over latencies and file sizes."""

import statistics

from benchmarks import loaders
from benchmarks.harness import names_in, spread, table
from tests.support.slowfs import slow_mount

SIZES = (("4 kB", 4000, 12_000, 200), ("110 kB", 110_000, 8000, 200), ("3 MB", 3_000_000, 320, 8))


def _row(bench, local, root, count, batch):
    names, small = names_in(local), max(batch // 25, 2)

    def native(_):
        pipe = loaders.pipeline(loaders.native(root, dont_use_mmap=True), batch=small)
        loaders.rate(pipe, 5 * small)
        return loaders.rate(pipe, 10 * small)

    contenders = (
        lambda _: loaders.cold(loaders.ours(root), count, batch=batch),
        native,
        lambda scratch: loaders.cold(
            loaders.write_through(root, names, scratch), count // 8, batch=8, py_num_workers=8
        ),
        lambda scratch: loaders.bare_loop(root, names, scratch),
    )
    rounds = [list(map(bench.once, contenders)) for _ in range(bench.options.runs)]
    ratios = (spread([one[0] / one[peer] for one in rounds]) for peer in (1, 2, 3))
    return [f"{statistics.median(one[0] for one in rounds):,.0f}", *ratios]


def sweep(bench):
    rows = []
    for label, size, count, batch in SIZES:
        local = bench.files(count, size)
        for latency in (0.2, 2, 10):
            with slow_mount(local, latency) as mount:
                rows.append(
                    [f"{label}, {latency} ms", *_row(bench, local, mount.path, count, batch)]
                )
    peers = ("fn.readers.file", "8 write-through workers", "the bare loop")
    table(["Epoch 1", "ssdcache files/s", *(f"over {peer}" for peer in peers)], rows)


TABLES = [sweep]
