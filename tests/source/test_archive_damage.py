"""An archive gives what tarfile and zipfile give for it when sound, or is refused with a cause."""

import io
import os
import random
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest
from werkzeug.wrappers import Request, Response

from ssdcache import Cache, Dataset
from ssdcache._source.archives.members import LARGEST_WHOLE, ArchiveError
from ssdcache._store.entry import LARGEST_PACKED
from tests.support.archives import pack, tar_bytes, unpacked, windows_zip, zip_bytes
from tests.support.files import contents_of, write
from tests.support.processes import cli
from tests.support.servers import serving

WORDS = {
    "cp437": ["Müller", "café", "año", "Ångström", "plain", "a b"],
    "cp932": ["表情", "表札", "ソ", "能", "猫", "plain"],
    "gbk": ["猫", "狗", "训练", "乗", "plain"],
    "cp866": ["Кот", "Пёс", "plain"],
}


def generated(rng, words=("c0", "c1", "é", "a b", "d" * 110), most=25):
    """Names in folders, and contents without a zero, so that any hole changes them."""
    files = {}
    for number in range(rng.randrange(1, most)):
        name = "/".join(rng.choices(words, k=rng.randrange(1, 4))) + f"{number}.jpg"
        files[name] = rng.randbytes(rng.choice([0, 1, 512, 700, 9000])).replace(b"\0", b"0")
    return files


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {one.name: tar.extractfile(one).read() for one in tar if one.isfile()}


def by_zipfile(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {one.filename: archive.read(one) for one in archive.infolist() if not one.is_dir()}


def zeroed(data, start, length):
    return data[:start] + bytes(len(data[start : start + length])) + data[start + length :]


def flipped(data, place, bits=1):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


@pytest.mark.parametrize("seed", range(8))
def test_a_tar_with_a_hole_or_a_bad_header_loses_no_member_in_silence(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(10):
        form = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        data = tar_bytes(generated(rng) | {"last.jpg": b"x" * 25_000}, form)
        expected = by_tarfile(data)
        assert unpacked(data, threads=rng.choice([1, 4])) == expected
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            headers = [one.offset_data - 512 for one in tar]
        for _ in range(12):
            header = rng.choice(headers)
            start = max(0, header - rng.choice([0, 0, 512, 4096]))
            length = header - start + rng.choice([512, 1024, 4096, 65536, len(data)])
            damaged = rng.choice(
                [
                    zeroed(data, start, length),
                    flipped(data, header + rng.randrange(148)),
                    data[:header],
                ]
            )
            try:
                found = unpacked(damaged, threads=rng.choice([1, 4]))
            except ArchiveError:
                refused += 1
            else:  # it is, to the byte, a tar that some record size would give
                assert not any(damaged[start:]) and found == by_tarfile(damaged)
                assert len(data) % (32 << 10) == 0 or len(data) % (100 * 512) == 0
    assert refused > 100


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_zip_gives_all_of_its_members_or_an_error(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(10):
        method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
        data = zip_bytes(generated(rng, ["c0", "c1", "a b"], 12), method, rng.random() < 0.3)
        expected, directory = by_zipfile(data), zipfile.ZipFile(io.BytesIO(data)).start_dir
        assert unpacked(data) == expected
        for _ in range(60):
            place = rng.randrange(rng.choice([0, directory, directory]), len(data))
            damaged = rng.choice(
                [
                    flipped(data, place, 1 << rng.randrange(8)),
                    flipped(data, place, 255),
                    zeroed(data, place, rng.choice([1, 8, 512])),
                ]
            )
            try:
                assert unpacked(damaged) == expected
            except (ArchiveError, FileNotFoundError):  # the second, if it has become a link
                refused += 1
    assert refused > 200


@pytest.mark.parametrize("seed", range(4))
def test_names_from_windows_are_those_of_the_format_or_are_refused(seed):
    rng, opened = random.Random(seed), 0
    for _ in range(100):
        page, field, separator = rng.choice([*WORDS]), rng.random() < 0.5, rng.choice("//\\")
        files = generated(rng, WORDS[page], 6) | {f"{WORDS[page][1]}/{WORDS[page][1]}": b""}
        data = windows_zip(files, page, field, separator)
        try:
            found = unpacked(data)
        except ArchiveError as error:
            assert "code page" in str(error) and separator == "\\" and not field
            continue
        opened += 1
        assert found == (files if field else by_zipfile(windows_zip(files, page)))
    assert opened > 80


def test_unmarked_names_in_utf8_or_from_unix_keep_their_bytes():
    files = {"é/猫.jpg": b"1", "表/1.jpg": b"2"}
    for system, separator in ((3, "/"), (0, "/"), (0, "\\"), (11, "\\")):
        assert unpacked(windows_zip(files, "utf-8", separator=separator, system=system)) == files
    data = windows_zip({"é/a\\b": b"1"}, "latin-1", system=3)
    assert unpacked(data) == {os.fsdecode(b"\xe9/a\\b"): b"1"}


def test_a_unicode_path_counts_unless_the_member_was_renamed_since():
    files = {"猫/猫.jpg": b"1", "狗/狗.jpg": b"2"}
    assert unpacked(windows_zip(files, "cp437", field=True, errors="replace")) == files
    renamed = windows_zip({"ü/1.jpg": b"1"}, "cp437", field=True).replace(b"\x81/1", b"\x81/2")
    assert unpacked(renamed) == {"ü/2.jpg": b"1"}


def test_names_that_would_merge_or_split_classes_are_refused():
    ambiguous = [
        ("half of a letter", windows_zip({"表情/1.jpg": b""}, "cp932", separator="\\")),
        (
            "lost the letters",
            windows_zip({"表情/1": b"", "表札/2": b""}, "cp437", errors="replace"),
        ),
        ("several members", windows_zip({"a/猫": b"1", "a/狗": b"2"}, "cp437", errors="replace")),
        ("same folder as 'Кот'", windows_zip({"Кот/1.jpg": b"", "Кот/猫.jpg": b""}, "cp866")),
    ]
    for cause, data in ambiguous:
        with pytest.raises(ArchiveError, match=f"code page.*{cause}.*UTF-8"):
            unpacked(data)
    files = {"Müller/1.jpg": b"1", "Müller/猫.jpg": b"2"}
    assert unpacked(windows_zip(files, "cp437")) == files


def test_a_count_of_entries_that_has_overflowed_is_no_damage(monkeypatch):
    monkeypatch.setattr("ssdcache._source.archives.zip_directory._MOST_COUNTED", 3)
    data = bytearray(zip_bytes(files := dict.fromkeys("abcde", b"1")))
    for count in (1, 3):
        struct.pack_into("<HH", data, len(data) - 14, count, count)
        assert unpacked(bytes(data)) == files


@pytest.mark.parametrize("size", [0, 1, 7000, 8704, 9216, 9300, 70_000])
def test_the_padding_that_tar_writes_is_no_damage(root, tmp_path, size):
    write(root, files := {"a": b"1", "z": bytes(size)})
    for blocks in (1, 20, 40, 64, 126, 512, 2048):
        assert unpacked(pack(root, tmp_path / "x.tar", f"-b{blocks}").read_bytes()) == files
    parts = [pack(root, tmp_path / f"{number}.tar") for number in range(3)]
    for part in parts[1:]:
        subprocess.run(["tar", "-Af", parts[0], part], check=True)
    assert unpacked(parts[0].read_bytes()) == files
    assert unpacked(parts[1].read_bytes() + b"a signature") == files


def test_a_hole_that_ends_within_long_padding_is_found(root, tmp_path):
    write(root, {"a": b"1" * 5000, "b": b"2" * 200_000})
    data = pack(root, tmp_path / "x.tar", "-b2048", "--sort=name").read_bytes()
    with pytest.raises(ArchiveError, match="more follows"):
        unpacked(zeroed(data, 4096, 65536))


def test_a_damaged_inner_tar_is_refused_rather_than_taken_for_a_file():
    inner = tar_bytes({f"{n}.jpg": b"x" * 9000 for n in range(9)})
    for damaged in (flipped(inner, 3), zeroed(inner, 0, 65536), zeroed(inner, 9000, len(inner))):
        for make in (tar_bytes, zip_bytes):
            with pytest.raises(
                ArchiveError, match=r"'b\.tar' is a tar that is compressed, damaged"
            ):
                unpacked(make({"a.tar": inner, "b.tar": damaged}))
    with pytest.raises(ArchiveError, match="damaged at byte 0"):
        unpacked(flipped(tar_bytes({"a.npz": zip_bytes({"x.npy": b"x"})}), 1))


def test_a_compressed_tar_in_a_zip_is_a_file_unless_its_members_are_asked_for(root):
    inner = tar_bytes({"1.jpg": b"1"})
    files = {"cat/1.jpg": b"1", "devkit.tar": inner, "cat.tar": inner, "more/x.tar": inner}
    write(root, {"x.zip": zip_bytes(files, zipfile.ZIP_DEFLATED)})
    write(root / "unpacked", files)
    for filters in (None, "*.jpg"):
        ours, theirs = (Dataset(root / top, file_filters=filters) for top in ("x.zip", "unpacked"))
        assert (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)
        assert [bytes(x) for x, _ in ours] == [bytes(x) for x, _ in theirs]
    with zipfile.ZipFile(root / "mixed.zip", "w") as archive:
        archive.writestr("cat.tar", inner)
        archive.writestr("dog.tar", inner, zipfile.ZIP_DEFLATED)
    for top in ("x.zip/devkit", "x.zip/devkit.tar", "x.zip/more", "mixed.zip"):
        with pytest.raises(OSError, match="Store it as a plain tar"):
            Dataset(root / top)


def test_a_file_and_a_folder_replace_each_other_as_when_unpacked(root, tmp_path):
    entries = [("a", b"1"), ("b", None), ("a", None), ("a/2.jpg", b"2"), ("b", b"3"), ("c/4", b"4")]
    (archive := tmp_path / "x.tar").write_bytes(tar_bytes(entries))
    subprocess.run(["tar", "-xf", archive, "-C", root], check=True)
    ours, theirs = Dataset(archive), Dataset(root)
    assert (ours.fingerprint, ours.classes) == (theirs.fingerprint, theirs.classes)


BIG = contents_of(1, LARGEST_PACKED + 12345)


def read_in_pieces(cache, path):
    with cache.open(path) as file:
        return b"".join(iter(lambda: file.read(1_000_003), b""))


WAYS = {
    "read": lambda cache, path: cache.read(path),
    "sample": lambda cache, path: bytes(Dataset(files=[path], cache=cache)[0][0]),
    "local_path": lambda cache, path: cache.local_path(path).read_bytes(),
    "open": read_in_pieces,
}


@pytest.mark.parametrize(
    ("way", "how"),
    [
        *((way, "cold") for way in WAYS),
        *(("sample", "warmed"), ("local_path", "warmed"), ("read", "no room"), ("open", "no room")),
    ],
)
def test_a_large_stored_member_must_pass_its_crc(root, way, how):
    assert LARGEST_WHOLE == LARGEST_PACKED
    data = zip_bytes({"big.bin": BIG})
    write(root, {"good.zip": data, "bad.zip": flipped(data, 5 << 20)})
    if how == "warmed":
        assert "fails its CRC" in "".join(cli("warm", f"{root}/bad.zip/", code=1))
    for _ in range(2):
        with Cache(max_size="6M" if how == "no room" else None) as cache:
            assert WAYS[way](cache, root / "good.zip/big.bin") == BIG
            with pytest.raises(OSError, match=r"'big\.bin' is damaged: it fails its CRC.*bad\.zip"):
                WAYS[way](cache, root / "bad.zip/big.bin")


@pytest.mark.parametrize("way", ["read", "open"])
def test_a_large_member_is_fetched_again_after_damage_and_checked_only_once(root, way, monkeypatch):
    def application(environ, respond):
        reply = Response(sent[0], headers={"ETag": '"1"'})
        return reply.make_conditional(Request(environ), True, len(data))(environ, respond)

    sent = [flipped(data := zip_bytes({"big.bin": BIG}), 5 << 20)]
    with serving(application) as web, Cache() as cache:
        with pytest.raises(OSError, match="fails its CRC"):
            WAYS[way](cache, path := f"{web.url}/x.zip/big.bin")
        sent[0] = data
        assert WAYS[way](cache, path) == BIG
        lengths, crc32 = [], zlib.crc32
        monkeypatch.setattr(
            zlib, "crc32", lambda x, *more: lengths.append(len(x)) or crc32(x, *more)
        )
        assert WAYS[way](cache, path) == BIG and sum(lengths) < 1 << 20


def test_a_large_member_with_a_damaged_name_is_refused_at_once(root):
    data = zip_bytes({"c0/big.bin": BIG})
    write(root, {"x.zip": flipped(data, data.rindex(b"c0/") + 1)})
    with pytest.raises(OSError, match=r"entry for 'c1/big\.bin'.*names 'c0/big\.bin'"):
        Dataset(root / "x.zip")
