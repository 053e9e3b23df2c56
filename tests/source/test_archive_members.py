"""Finding and reading members, with tar, zip, tarfile, zipfile and webdataset as the oracles."""

import bz2
import errno
import gzip
import io
import lzma
import os
import random
import struct
import subprocess
import tarfile
import threading
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdcache._samples.archive_tree import MISSING, Tree
from ssdcache._samples.trees import Rules
from ssdcache._source.archives import indexes, members, shards, tar
from ssdcache._source.archives.extract import StaleIndexError
from ssdcache._source.archives.members import ArchiveError, MemberKind
from ssdcache._source.archives.scan import scan
from tests.support.archives import (
    Ranges,
    contents,
    hard_link,
    link,
    pack,
    shard_members,
    tar_bytes,
    unpacked,
    wds2idx,
    zip_bytes,
)
from tests.support.files import contents_of, shared, write

LONG = "deep/" + "d" * 90 + "/" + "n" * 120 + ".jpg"
FILES = {
    "a/1.jpg": contents_of(1, 700),
    "a/b/2 two.jpg": contents_of(2, 512),
    "a/empty.jpg": b"",
    "é/猫.jpg": contents_of(3, 20_000),
    "top.txt": b"text " * 400,
    LONG: contents_of(4, 100),
}
ORIGIN = indexes.Origin


@pytest.mark.parametrize(
    "how",
    [
        *("x.tar --format=gnu", "x.tar --format=pax", "x.tar --format=oldgnu -b 1"),
        *("x.zip -0", "x.zip -9", "x.zip -fz", "x.zip -X"),
    ],
)
def test_what_tar_and_zip_pack_comes_back(root, tmp_path, how):
    write(root, FILES)
    os.link(root / "a/1.jpg", root / "a/hard.jpg")
    (root / "a/soft.jpg").symlink_to("../é/猫.jpg")
    (root / "alias").symlink_to("a/b")
    (root / "a/b/up").symlink_to("../..")
    name, *options = how.split()
    links = {"a/hard.jpg": "a/1.jpg", "a/soft.jpg": "é/猫.jpg", "alias/2 two.jpg": "a/b/2 two.jpg"}
    expected = FILES | {name: FILES[target] for name, target in links.items()}
    data = pack(root, tmp_path / name, *options).read_bytes()
    assert unpacked(data) == expected
    assert unpacked(data, b"alias") == {"2 two.jpg": FILES["a/b/2 two.jpg"]}


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_later_member_replaces_an_earlier_but_not_its_hard_link(form):
    entries = [("./a", b"old"), ("b", hard_link("./a")), ("c", link("a")), ("a", b"new")]
    entries += [("d", link("nowhere")), ("d", b"file"), ("e", hard_link("c"))]
    expected = {"a": b"new", "b": b"old", "c": b"new", "d": b"file", "e": b"new"}
    assert unpacked(tar_bytes(entries, form)) == expected


def test_names_and_links_never_lead_out_of_the_archive():
    names = {"../../up": b"1", "/etc/absolute": b"2", "a//b/./c": b"3"}
    for data in (tar_bytes(names), zip_bytes(names)):
        assert unpacked(data) == {"up": b"1", "etc/absolute": b"2", "a/b/c": b"3"}
    links = [link("/etc/passwd"), link("../x"), link("l"), hard_link("/etc/passwd")]
    for one in links:
        with pytest.raises(FileNotFoundError, match="leads to no file in the archive"):
            unpacked(tar_bytes({"x": b"1", "l": one}))
    assert Tree(scan(Ranges(tar_bytes({"x": b"1"})).file)).find([b"../x", b"./x"]) == [MISSING, 0]


def test_inner_tars_are_folders_one_level_deep():
    deepest = tar_bytes({"z": b"z"})
    inner = tar_bytes({"./1.jpg": b"1", "same.jpg": hard_link("./1.jpg"), "more.tar": deepest})
    outer = {"n01.tar": inner, "x/n02.TAR": tar_bytes({}), "no.tar": b"text", "._n01.tar": inner}
    expected = {"n01/1.jpg": b"1", "n01/same.jpg": b"1", "n01/more.tar": deepest}
    expected |= {"no.tar": b"text", "._n01.tar": inner}
    for data in (tar_bytes(outer), zip_bytes(outer)):
        assert unpacked(data) == unpacked(data, threads=4) == expected
        ranges = Ranges(data)
        tree = Tree(scan(ranges.file))
        rows = tree.find([b"n01.tar", b"n01.tar/1.jpg", b"n01/1.jpg"])
        assert [contents(ranges, tree.members, row) for row in rows] == [inner, b"1", b"1"]
        assert (b"x", b"n02") in dict(tree.walk(b"", Rules()))


def test_an_inner_tar_that_cannot_be_listed_is_an_error_only_where_it_is_entered():
    inner = tar_bytes({"1.jpg": contents_of(1, 3000)})
    for data in (
        tar_bytes({"good/1": b"1", "bad.tar": inner[:2048], "good/2": bytes(5000)}),
        tar_bytes({"good/1": b"1", "bad.tar": gzip.compress(inner)}),
    ):
        assert unpacked(data, b"good")["1"] == b"1"
        with pytest.raises(ArchiveError, match=r"'bad\.tar' is a tar that is compressed, damaged"):
            unpacked(data)


def test_zips_from_macs_and_windows():
    assert unpacked(zip_bytes({"a/1": b"1", "__MACOSX/a/._1": b"fork"})) == {"a/1": b"1"}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        info = zipfile.ZipInfo("a\\1.jpg")
        info.create_system = 0
        archive.writestr(info, b"1")
        archive.comment = b"a comment"
    assert unpacked(buffer.getvalue()) == {"a/1.jpg": b"1"}
    assert unpacked(b"#!/bin/sh\n" + buffer.getvalue()) == {"a/1.jpg": b"1"}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_member_is_one_request_and_its_crc_is_checked(method):
    ranges = Ranges(zip_bytes(FILES, method, zip64=True))  # the local headers have more fields
    table = scan(ranges.file)
    ranges.requests.clear()
    assert [contents(ranges, table, row) for row in range(len(FILES))] == list(FILES.values())
    assert len(ranges.requests) == len(FILES) and ranges.sent < len(ranges.data)
    damaged = bytearray(ranges.data)
    damaged[table[3].offset + 5000] ^= 1
    with pytest.raises(ArchiveError, match=r"猫\.jpg' is damaged"):
        unpacked(bytes(damaged))


def test_a_zip_with_more_than_65535_members():
    table = scan(Ranges(zip_bytes({str(i): b"" for i in range(66_000)})).file)
    assert len(table) == 66_000 and Tree(table).find([b"65999"]) == [65_999]


def test_a_failure_to_read_is_not_taken_for_a_bad_zip():
    data = zip_bytes(FILES)

    def read(start, length):
        if start:
            raise OSError(errno.EIO, "down")
        return data[:length]

    with pytest.raises(OSError, match="down"):
        scan(members.ArchiveFile(read, len(data)))


def test_what_cannot_be_read_says_what_to_do(root, tmp_path):
    plain = tar_bytes(FILES)
    with open(write(root, {"a": b"1"}) / "holes", "wb") as file:
        file.truncate(1 << 20)
    refused = [
        *((how.compress(plain), "Decompress it") for how in (gzip, bz2, lzma)),
        (pack(root, tmp_path / "secret.zip", "-P", "word").read_bytes(), "without a password"),
        (pack(root, tmp_path / "gnu.tar", "-S").read_bytes(), "without --sparse"),
        (pack(root, tmp_path / "pax.tar", "-S", "-Hpax").read_bytes(), "'holes' is a sparse"),
        (pack(root, tmp_path / "backup.tar", "-G").read_bytes(), "without -g"),
        (zip_bytes(FILES, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (plain + plain, "tar --concatenate"),
        (plain[:1536] + b"x" * 512 + plain[2048:], "damaged at byte 1,536"),
        (tar_bytes(FILES, tarfile.PAX_FORMAT, pax_headers={"size": "1"}), "global PAX"),
        (b"", "neither a tar nor a zip"),
        (b"<html>" * 500, "neither a tar nor a zip"),
    ]
    for data, remedy in refused:
        with pytest.raises(ArchiveError, match=remedy):
            unpacked(data)
    assert unpacked(tar_bytes(FILES, tarfile.PAX_FORMAT, pax_headers={"comment": "git"})) == FILES


def test_an_archive_that_is_cut_off_anywhere_is_refused():
    data = tar_bytes(FILES, tarfile.PAX_FORMAT)
    for length in range(512, len(data.rstrip(b"\0")) + 512, 256):
        with pytest.raises(ArchiveError, match="cut off"):
            scan(Ranges(data[:length], threads=2).file)
    data = zip_bytes({"a.npz": zip_bytes({"x.npy": b"x"}), **FILES})
    for length in range(4, len(data), 97):
        with pytest.raises(ArchiveError, match="cut off"):
            scan(Ranges(data[:length]).file)


def test_limits_are_enforced_without_reading_much(monkeypatch):
    bomb = bytearray(zip_bytes({"bomb": bytes(1 << 20)}, zipfile.ZIP_DEFLATED))
    entry = bomb.rindex(b"PK\1\2")
    for size, message in ((1 << 30, "limit of 1 GiB"), (10, "damaged")):
        struct.pack_into("<I", bomb, entry + 24, size)
        with pytest.raises(ArchiveError, match=message):
            unpacked(bytes(bomb))
    twice = bytearray(zip_bytes({"a": bytes(100), "b": bytes(100)}))
    struct.pack_into("<I", twice, twice.rindex(b"PK\1\2") + 42, 0)
    with pytest.raises(ArchiveError, match="overlap"):
        unpacked(bytes(twice))
    with pytest.raises(ArchiveError, match="limit of 4,096 bytes"):
        unpacked(tar_bytes({"n" * 5000: b""}))
    ranges = Ranges(tar_bytes({"n" * (2 << 20): b""}))
    with pytest.raises(ArchiveError, match="headers are past the limit"):
        scan(ranges.file)
    assert ranges.sent < 10_000
    maze = {f"{level}/{side}": link(f"../{level + 1}") for level in range(30) for side in "ab"}
    monkeypatch.setattr("ssdcache._samples.archive_tree.MOST_LINKED_FOLDERS", 1000)
    with pytest.raises(ArchiveError, match="links lead to more than"):
        unpacked(tar_bytes({**maze, "30": None}))
    monkeypatch.setattr(members, "MOST_MEMBERS", 5)
    for data in (tar_bytes(FILES), zip_bytes(FILES)):
        with pytest.raises(ArchiveError, match="limit of 5 members"):
            unpacked(data)


def tricky_tar(seed):
    """Members of every size, among them tars, and pieces of tars that rejoin the true chain."""
    rng = random.Random(seed)
    form = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])

    def some(count, depth):
        for number in range(count):
            name, choice = f"{depth}/{'x' * rng.choice([1, 1, 150])}{number}", rng.random()
            if choice < 0.06 and depth < 2:
                inner = tar_bytes(some(rng.randrange(40), depth + 1), form)
                cut = inner[: len(inner.rstrip(b"\0"))]
                yield rng.choice([(name + ".tar", inner), (name, inner), (name, cut)])
            elif choice < 0.1:
                yield name, link("x0")
            else:
                yield name, rng.choice([bytes, rng.randbytes])(rng.choice([0, 512, 900, 40_000]))

    return tar_bytes(some(200, 0), form)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(2, 16))
def test_a_parallel_scan_equals_a_serial_one_and_tarfile(seed, threads):
    data = tricky_tar(seed)
    serial = scan(Ranges(data).file)
    assert scan(Ranges(data, threads).file).encode() == serial.encode()
    with tarfile.open(fileobj=io.BytesIO(data)) as oracle:
        expected = [(m.name.encode(), m.offset, m.size) for m in oracle]
    own = range(serial.own)
    assert [(serial.name(row), serial[row].offset, serial[row].size) for row in own] == expected


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_tar_is_scanned_by_many_threads_that_read_little(nested):
    def files(count):
        return tar_bytes((f"{number}.jpg", b"x" * 60_000) for number in range(count))

    data = tar_bytes({f"{n}.tar": files(500) for n in range(4)}) if nested else files(2000)
    ranges, mine = Ranges(data), []

    def read(start, length):
        mine.append(threading.current_thread() is threading.main_thread())
        return ranges.file.read(start, length)

    assert (scan(members.ArchiveFile(read, len(data), 8)).rows["size"] == 60_000).sum() == 2000
    assert sum(mine) < 40 and len(mine) < 2200 and ranges.sent < len(data) / 8


def test_small_members_are_scanned_in_few_requests():
    ranges = Ranges(tar_bytes(shard_members(range(2000))))
    assert len(scan(ranges.file)) == 4000 and len(ranges.requests) < 20


def test_a_saved_index_serves_its_archive_and_copies_of_it_but_no_other():
    data = tar_bytes({**FILES, "l": link("top.txt")})
    origin = ORIGIN(len(data), 7, 1)
    saved = indexes.encode(scan(Ranges(data).file), origin)
    ranges = Ranges(data)
    table = indexes.load(saved, ranges.file, origin)
    assert not ranges.requests and unpacked(data, table=table) == unpacked(data)
    copy = ORIGIN(len(data), 8, 2)
    assert indexes.load(saved, ranges.file, copy).encode() == table.encode()
    with pytest.raises(StaleIndexError, match="another version"):
        indexes.load(saved, ranges.file, origin._replace(version=8 << 60))
    other = tar_bytes({name.replace("nnn.jpg", "nnm.jpg"): FILES[name] for name in FILES})
    assert len(other) == len(data)
    with pytest.raises(StaleIndexError, match="does not hold"):
        indexes.load(saved, Ranges(other).file, copy)
    with pytest.raises(StaleIndexError, match="not where the archive's index says"):
        unpacked(other, table=table)
    for place in range(0, len(saved), 7):
        flipped = saved[:place] + bytes([saved[place] ^ 1]) + saved[place + 1 :]
        for damaged in (saved[:place], flipped):
            with pytest.raises(ArchiveError):
                indexes.load(damaged, ranges.file, origin)


def listed(tmp_path, data, against=None):
    (tmp_path / "s.tar").write_bytes(data)
    index = wds2idx(tmp_path / "s.tar").read_bytes()
    return indexes.load(index, Ranges(against or data).file, ORIGIN(len(data), 1, 1))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_a_wds2idx_file_gives_the_samples_and_its_gaps_give_the_rest(tmp_path, form):
    entries = [("d", None), *shard_members(range(50), 30_000), ("l.jpg", hard_link("0000003.jpg"))]
    entries += [("in.tar", tar_bytes({"x": b"x"})), *shard_members(range(50, 99)), (".hidden", b"")]
    data = tar_bytes(entries, form)
    table, scanned = listed(tmp_path, data), scan(Ranges(data).file)
    assert list(samples_of(data, table)) == list(samples_of(data, scanned))
    ranges = Ranges(data, 4)
    assert unpacked(data, table=tar.scan(ranges.file, table)) == unpacked(data)
    assert form == tarfile.PAX_FORMAT or len(ranges.requests) < 20


def test_a_wds2idx_file_that_is_stale_or_wrong_gives_no_bytes(tmp_path):
    entries = list(shard_members(range(9)))
    for other in (entries[:-1], [*entries, ("9.jpg", b"")], list(shard_members(range(1, 10)))):
        with pytest.raises(StaleIndexError):
            listed(tmp_path, tar_bytes(entries), tar_bytes(other))
    swapped = tar_bytes([*entries[:4], *entries[6:8], *entries[4:6], *entries[8:]])
    with pytest.raises(StaleIndexError):
        unpacked(swapped, table=listed(tmp_path, tar_bytes(entries), swapped))
    for name in ("a b.jpg", "a 1 2 3 b.jpg", "é.jpg", "n" * 101 + ".jpg", "tab\t.jpg"):
        with pytest.raises(indexes.UnusableIndexError):
            listed(tmp_path, tar_bytes([*entries[:4], (name, b"1"), *entries[4:]]))


def samples_of(data, table):
    ranges, (rows, firsts, dots) = Ranges(data), shards.group(table)
    for first, end in zip(firsts, [*firsts[1:], len(rows)]):
        sample = {}
        for row, dot in zip(rows[first:end], dots[first:end]):
            key = table.joined[table.starts[row] : dot]
            extension = table.name(row)[len(key) + 1 :]
            assert sample.setdefault("__key__", key.decode()) == key.decode()
            sample[extension.decode().lower()] = contents(ranges, table, row)
        yield sample


def library_samples(data):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    samples = group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(data)}]))
    return [{k: v for k, v in sample.items() if k != "__url__"} for sample in samples]


def test_members_are_grouped_as_the_webdataset_library_does():
    names = ["__meta__/a.json", "a.jpg", "README", "a.seg.PNG", "ab.jpg", "b.jpg", "./b.jpg"]
    names += ["v1.0/a.jpg", "v1.0/a.cls", "v1.1/a.cls", "a.jpg", ".hidden", "x.tar", "__b__", "c."]
    entries = [(name, name.encode()) for name in names]
    entries[3:3] = [("folder.d", None), ("z.jpg", link("a.jpg")), ("y.jpg", hard_link("a.jpg"))]
    data = tar_bytes(entries)
    assert list(samples_of(data, scan(Ranges(data).file))) == library_samples(data)
    assert not len(shards.group(scan(Ranges(tar_bytes({})).file)).rows)


def test_a_real_shard():
    path = shared("shards/webdataset-sample.tar")
    data = path.read_bytes()
    assert list(samples_of(data, scan(Ranges(data).file))) == library_samples(data)
    names = subprocess.run(["tar", "-tf", path], capture_output=True, text=True).stdout.split()
    assert sorted(unpacked(data)) == sorted(names)
    assert (scan(Ranges(data).file).rows["kind"] == MemberKind.TAR).all()
