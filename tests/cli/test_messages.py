"""What the commands say when there is little to say."""

import socket

import pytest

from tests.support.files import numbered
from tests.support.processes import cli, cli_json


@pytest.mark.quick
def test_evict_says_what_was_never_cached(root, tmp_path):
    cli("warm", numbered(root, 4))
    (line,) = cli("evict", tmp_path / "dat")[0].splitlines()
    assert line.startswith(f"Nothing from {tmp_path}/dat is cached")
    assert cli_json("evict", "--older-than=7d", root)["not_cached"] == []
    assert cli("evict", "/nope", root)[0].splitlines()[1].startswith("Evicted 4 files")


@pytest.mark.quick
def test_warm_of_a_missing_source_prints_only_its_error():
    out, errors = cli("warm", "/nope", code=1)
    assert not out and "/nope" in errors and len(errors.splitlines()) == 1
    assert not cli_json("warm", "/nope", code=1)["complete"]


def test_the_report_names_its_host(root, tmp_path):
    cli("warm", numbered(root, 4))
    assert cli_json("report", "-o", tmp_path / "page.html")["host"] == socket.gethostname()
    assert f"on {socket.gethostname()})" in (tmp_path / "page.html").read_text()
