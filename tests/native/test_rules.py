"""Each rule that both C and Python have gives the same answer in both."""

import ctypes
import itertools
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from ssdcache._base import marks
from ssdcache._enable import board
from ssdcache._enable.notes import Trait, Verdict, What
from ssdcache._enable.summary import Unserved
from ssdcache._read.files import ALWAYS_WHOLE
from ssdcache._run import misses, state
from ssdcache._run.memory import offset_of
from ssdcache._source.base import ctime_in, mounted_version, version_of, version_of_status
from ssdcache._source.source import mounted_key
from ssdcache._store import entry, slices
from tests.support.files import REPOSITORY

WORDS = (
    *("READ_BYTES", "SOURCE_BYTES", "WAITED", "BUSY_AT", "FILLED", "WRITING_UNTIL", "IS_OWED"),
    *("ALL_READ", "LENT", "FETCHED", "CHARGED", "ALL_MISSED", "LATER_EPOCHS"),
    *("STARTED_AT", "PEERS", "FILLER", "CLUSTER", "HAS_OFFERS", "FROM_PEERS", "CHARGED_TO_PEERS"),
    *("PEER_BYTES", "MAPPED_READ", "NO_PEERS", "MEETING", "MET", "ALONE", "STARTING", "YOUNG_FOR"),
)
KINDS = "ABSENT", "PACKED", "OVERFLOWED", "STANDALONE", "PART"
#: Expressions in C, and Python's value for each.
CONSTANTS = {
    **{name: getattr(board, name) for name in (*WORDS, "CLOCK_TICK")},
    **{name: getattr(entry, name) for name in (*KINDS, "PART_SIZE", "LARGEST_PACKED")},
    **{what.name: what.value for what in What if what is not What.SETTLE},
    **{one.name: one.value for one in (*Trait, *Verdict)},
    **{name: getattr(marks, name) for name in ("GENERATION_AT", "OFFERS_AT", "OFFERED", "TOLD")},
    "MARKS_SIZE": marks.SIZE_WITH_OFFERS,
    **{reason.name: at for at, reason in enumerate(Unserved) if reason is not Unserved.NO_ROOM},
    **{
        f"offsetof(Row, {name})": entry.FOUND.fields[name][1]
        for name in set(entry.FOUND.names) - {"slot"}
    },
    "offsetof(Item, slot)": entry.FOUND.fields["slot"][1],
    "offsetof(Row, used)": entry.USED_AT,
    "offsetof(Row, crc)": entry.CHECKED_SIZE,
    "sizeof(Row)": entry.ROW_SIZE,
    "sizeof(Item)": entry.FOUND.itemsize,
    "8 * (TALLIES_AT + TALLIES)": board._SIZE,
    "ALWAYS_WHOLE": ALWAYS_WHOLE,
    "CLOCK_SLACK": state._CLOCK_SLACK,
    "SLICE": slices._SLICE,
    "MISSES_AT": offset_of("misses") - offset_of("state"),
    "MISS_SLOTS": misses.SLOTS,
    "sizeof(Miss)": misses.SLOT.size,
    "RUN_WANTS_STATUSES": vars(state.RunState)["wants_statuses"]._number,
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    (folder / "constants.c").write_text(
        f'#include "{Path(__file__).with_name("rules.c")}"\n'
        f"const int64_t constants[] = {{{', '.join(CONSTANTS)}}};\n"
    )
    sources = folder / "constants.c", REPOSITORY / "ssdcache/_native/hash.c"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", *sources, "-o", folder / "so"], check=True)
    return ctypes.CDLL(folder / "so")


@pytest.fixture
def c(library):
    def call(name, *arguments):
        (function := library[name]).restype = ctypes.c_uint64
        return function(*(ctypes.c_int64(x) if type(x) is int else x for x in arguments))

    return call


def test_the_constants_and_the_rows_layout_agree(library):
    values = (ctypes.c_int64 * len(CONSTANTS)).in_dll(library, "constants")
    assert dict(zip(CONSTANTS, values)) == CONSTANTS


def test_keys_agree(c):
    generator, key = random.Random(0), ctypes.create_string_buffer(16)
    for length in range(300):
        path = b"/" + bytes(generator.choices(range(1, 256), k=length))
        c("key", path, key)
        assert key.raw == mounted_key(path)


def test_versions_agree(c, tmp_path):
    generator = random.Random(0)
    times = [0, 1, -1, 10**9, *(generator.randrange(-(1 << 62), 1 << 62) for _ in range(20))]
    for size, mtime, ctime in itertools.product((0, 1, 1 << 40), times, times):
        assert c("version", size, mtime, ctime) == mounted_version(size, mtime, ctime)
        assert c("old_version", size, mtime) == version_of(size, mtime)
    (path := tmp_path / "file").write_bytes(b"abc")
    for mtime in times:
        os.utime(path, ns=(0, mtime))
        assert c("version_at", bytes(path)) == version_of_status(path.stat())


def test_a_file_has_changed_when_its_version_has(c):
    stamps = list(itertools.product((1, 2), (10**9, 10**9 + 1), (10**9, 2 * 10**9)))
    for pair in itertools.product(stamps, stamps):
        is_same = c("is_same", *((ctypes.c_int64 * 3)(*stamp) for stamp in pair))
        assert is_same == (mounted_version(*pair[0]) == mounted_version(*pair[1]))


@pytest.mark.parametrize("seconds", [0.001, 1, 86_400, 10**7])
def test_a_version_tells_alike_whether_it_is_newer_than_a_moment(c, seconds):
    now = time.time_ns()
    for sign in (-1, 1):
        version = mounted_version(1, 1, now + sign * int(seconds * 1e9))
        assert c("changed_since", version, now) == (ctime_in(version, now) >= now) == (sign > 0)


def test_freshness_agrees(c):
    for checked, since, until in itertools.product((0, 1, 2, 1 << 62), repeat=3):
        row = entry.Entry(version=7, checked=checked, kind=entry.PACKED)
        expected = state.Freshness(since, until).holds(row)
        assert c("holds", entry.encode(bytes(16), row), since, until) == expected
