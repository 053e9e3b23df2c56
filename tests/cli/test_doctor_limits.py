import re

import pytest

from ssdcache._base.mounts import Mount
from ssdcache._cli import limits
from tests.support.files import numbered, write
from tests.support.processes import cli


def test_doctor_says_when_the_server_is_the_bound(root, mount):
    (source := mount(numbered(root, 2000), 2)).set(requests_per_s=300)
    out = cli("doctor", source.path)[0]
    assert "The server or the link to it is the bound, not latency" in out
    assert re.search(r"\d open file descriptors \(ulimit -n\)", out)


def test_lustres_limits_are_those_of_the_sources_own_file_system(tmp_path):
    settings = {
        "mdc/data-MDT0000-mdc-ffff1/max_mod_rpcs_in_flight": b"7\n",
        "mdc/data-MDT0000-mdc-ffff1/max_rpcs_in_flight": b"8\n",
        "mdc/home-MDT0000-mdc-ffff2/max_mod_rpcs_in_flight": b"1\n",
        "osc/data-OST0003-osc-ffff1/max_rpcs_in_flight": b"32\n",
    }
    write(tmp_path / "fs/lustre", settings)
    client = limits.of_mount(Mount("lustre", "10.0.0.1@tcp:10.0.0.2@tcp:/data/sub", {}), tmp_path)
    assert [limit.requests for limit in client.limits] == [7, 8, 32]
    assert "max_mod_rpcs_in_flight" in str(client.limits[0])


@pytest.mark.parametrize(
    ("speeds", "cpu_share", "slots", "expected"),
    [
        ((10, 40, 160, 640, 1200), 0.2, 1000, "latency"),
        ((10, 40, 160, 640, 650), 0.2, 64, "client"),
        ((10, 40, 160, 170, 165), 0.2, 64, "server"),
        ((9000, 8000, 7000, 7000, 6000), 1.0, 64, "cpu"),
    ],
)
def test_the_bound_follows_from_where_the_rate_stops_rising(speeds, cpu_share, slots, expected):
    rates = [
        {"in_flight": threads, "files_per_s": speed, "cpu_share": cpu_share}
        for threads, speed in zip((1, 4, 16, 64, 128), speeds)
    ]
    assert limits.bound(rates, [limits.ClientLimit("slots", slots, "requests")])[0] == expected
