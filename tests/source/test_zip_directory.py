"""A zip's directory gives the entries that `zipfile` finds in it."""

import io
import random
import struct
import zipfile

import pytest

from ssdcache._source.archives import zip_directory
from ssdcache._source.archives.members import ArchiveError, ArchiveFile, Builder, glued
from ssdcache._source.archives.zip_directory import UTF8, Directory, MalformedError


def some_zip(chance, monkeypatch):
    buffer = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", chance.choice([20, 200, zipfile.ZIP64_LIMIT]))
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.comment = b"c" * chance.choice([0, 0, 1, 76, 77, 0xFFFF])
            for number in range(chance.randrange(9)):
                info = zipfile.ZipInfo(chance.choice(["a", "ä/ö", "dir/" * 40]) + str(number))
                info.comment, info.create_system = (
                    b"note" * chance.randrange(3),
                    chance.randrange(4),
                )
                info.extra = (struct.pack("<HH", 0xCAFE, 3) + b"xyz") * chance.randrange(3)
                info.external_attr = chance.getrandbits(32)
                method = chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
                archive.writestr(info, b"x" * chance.randrange(300), method)
    return b"#!/bin/sh\n" * chance.randrange(2) + buffer.getvalue()


def ours(data):
    file = ArchiveFile(lambda start, length: data[start : start + length], len(data), 3)
    return [tuple(entry) for entry in Directory(file)]


def theirs(data):
    return [
        (
            one.orig_filename.encode("utf-8" if one.flag_bits & UTF8 else "cp437"),
            *(one.extra, one.create_system, one.flag_bits, one.compress_type, one.CRC),
            *(one.external_attr, one.file_size, one.compress_size, one.header_offset),
        )
        for one in zipfile.ZipFile(io.BytesIO(data)).infolist()
    ]


@pytest.mark.parametrize("piece", [7, 100, 1 << 20])
def test_wherever_its_pieces_end(monkeypatch, piece):
    monkeypatch.setattr(zip_directory, "_PIECE", piece)
    for seed in range(100):
        data = some_zip(random.Random(seed), monkeypatch)
        assert ours(data) == theirs(data), seed


def test_a_damaged_one_is_refused_or_read_as_zipfile_reads_it(monkeypatch):
    refused = 0
    for chance in map(random.Random, range(2000)):
        data = bytearray(some_zip(chance, monkeypatch))
        start, end = max(data.find(b"PK\1\2"), 0), data.rfind(b"PK\5\6")
        if 0 < (wide := data.rfind(b"PK\6\6")) < end:  # which Pythons check in different ways
            end = wide - 22
        data[chance.randrange(start, end + 22)] = chance.choice([0, 1, 0x80, 0xFF])
        try:
            found = ours(bytes(data))
        except (MalformedError, ArchiveError):
            refused += 1
        else:
            assert found == theirs(bytes(data))
    assert 100 < refused < 1900


@pytest.mark.parametrize("is_in_use", [False, True])
@pytest.mark.parametrize("count", [0, 1, 100_000])
def test_gluing_a_table_gives_its_encoding_and_spoils_none_that_is_in_use(count, is_in_use):
    builder = Builder()
    for number in range(count):
        builder.add(b"folder/%020d" % number, (number, 1, 2, 3, 0, False))
    table = builder.build()
    del builder
    expected, pieces = table.encode(b"before"), table.pieces(b"before")
    table = table if is_in_use else None
    assert glued(pieces) == expected and not pieces
    assert table is None or table.encode(b"before") == expected
