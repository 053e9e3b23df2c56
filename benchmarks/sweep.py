"""The first epoch over latencies, file sizes and the limits that servers set."""

import statistics

from benchmarks import loaders
from benchmarks.ceiling import c_loop
from benchmarks.harness import names_in, spread, table
from tests.support.slowfs import slow_mount

SIZES = (("4 kB", 4000, 12_000, 200), ("110 kB", 110_000, 8000, 200), ("3 MB", 3_000_000, 320, 8))


PEERS = ("fn.readers.file", "8 write-through workers", "the C loop")
COLUMNS = ("ssdcache files/s", *(f"over {peer}" for peer in PEERS))


def _row(bench, local, root, count, batch, share=8):
    names, small = names_in(local), max(batch // 25, 2)

    def native(_):
        pipe = loaders.pipeline(loaders.native(root, dont_use_mmap=True), batch=small)
        loaders.rate(pipe, 5 * small)
        return loaders.rate(pipe, 10 * small)

    contenders = (
        lambda _: loaders.cold(loaders.ours(root), count, batch=batch),
        native,
        lambda scratch: loaders.cold(
            loaders.write_through(root, names, scratch), count // share, batch=8, py_num_workers=8
        ),
        lambda scratch: c_loop(bench, root, names)(scratch)["files/s"],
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
    table(["Epoch 1", *COLUMNS], rows)


SERVERS = {  # how many files to read, the requests that it serves at once, and its other limits
    "7 requests in flight": (4000, 7, {}),
    "64 requests in flight": (8000, 64, {}),
    "1,000 requests/s": (1600, 1024, {"requests_per_s": 1000}),
    "50 MB/s": (2400, 1024, {"bytes_per_s": 50_000_000}),
}


def servers(bench):
    rows = []
    for label, (count, in_flight, knobs) in SERVERS.items():
        local = bench.files(count, 110_000)
        with slow_mount(local, 2, in_flight) as mount:
            mount.set(**knobs)
            rows.append([label, *_row(bench, local, mount.path, count, 200, share=4)])
    table(["Epoch 1, 110 kB, 2 ms", *COLUMNS], rows)


TABLES = [sweep, servers]
