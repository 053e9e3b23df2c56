"""What bounds the rate at which this node can read a source."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ssdcache._base.location import is_url
from ssdcache._base.mounts import Mount, mount_of

_STILL_RISING = 1.3  # times the rate of the level before, which had half as many in flight
_BUSY_CORE = 0.7  # Python's threads share one


class ClientLimit(NamedTuple):
    name: str  #: of the setting
    requests: int  #: that the client lets be in flight
    what: str

    def __str__(self) -> str:
        return f"{self.requests:,} {self.what} ({self.name})"


class ClientFacts(NamedTuple):
    file_system: str
    limits: list[ClientLimit]
    notes: list[str]


def of_client(location: bytes) -> ClientFacts:
    if is_url(location):
        return ClientFacts("", [], [])
    return of_mount(mount_of(os.stat(location)), Path("/sys"))


def of_mount(mount: Mount, sysfs: Path) -> ClientFacts:
    limits, notes, version = [], [], mount.options.get("vers", "")

    def add(pattern: str, what: str) -> None:
        values = []
        for path in sysfs.glob(pattern):
            with contextlib.suppress(OSError, ValueError):
                values.append(int(path.read_text()))
        if values:
            limits.append(ClientLimit(pattern.rpartition("/")[2], min(values), what))

    if mount.kind == "lustre":
        name = mount.device.partition(":/")[2].partition("/")[0]
        metadata, storage = f"fs/lustre/mdc/{name}-MDT*", f"fs/lustre/osc/{name}-OST*"
        add(f"{metadata}/max_mod_rpcs_in_flight", "opens and closes for each metadata target")
        add(f"{metadata}/max_rpcs_in_flight", "requests for each metadata target")
        add(f"{storage}/max_rpcs_in_flight", "reads for each storage target")
    elif mount.is_nfs and version == "4.0":
        limits.append(ClientLimit("vers=4.0", 1, "open at a time for each user"))
    elif mount.kind == "nfs4":
        add("module/nfs/parameters/max_session_slots", "requests at once")
    elif mount.is_nfs:
        add("module/sunrpc/parameters/tcp_max_slot_table_entries", "requests for each connection")
    if mount.is_nfs and not mount.lists_attributes:
        notes.append(
            "This mount's listings bring no attributes (nordirplus, noac, lookupcache=none or a "
            "short actimeo), so each run asks the server about each file."
        )
    return ClientFacts(mount.kind, limits, notes)


def bound(rates: Sequence[Mapping[str, float]], limits: Sequence[ClientLimit]) -> tuple[str, str]:
    """Return what bounds the rate, in a word and in a sentence, from rising concurrency."""
    *lower, top = rates
    if top["files_per_s"] >= _STILL_RISING * max(rate["files_per_s"] for rate in lower):
        return "latency", "Latency is the bound: the rate still rises with more requests in flight."
    best = max(rate["files_per_s"] for rate in rates)
    enough = next(rate for rate in rates if _STILL_RISING * rate["files_per_s"] >= best)
    flat = f"the rate stops rising at {enough['in_flight']} in flight"
    if max(rate["cpu_share"] for rate in rates) >= _BUSY_CORE:
        return "cpu", f"This process's CPU is the bound, not the source: {flat}."
    if reached := [limit for limit in limits if limit.requests <= enough["in_flight"]]:
        named = min(reached, key=lambda limit: limit.requests)
        return "client", f"The client's limit of {named} may be the bound: {flat}."
    return "server", (
        f"The server or the link to it is the bound, not latency: {flat}. More requests would "
        "only queue there, so warm the cache before the job."
    )
