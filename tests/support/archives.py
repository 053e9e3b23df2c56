"""Making archives, and reading them without a cache."""

import io
import os
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

from ssdcache._samples.archive_tree import Tree
from ssdcache._samples.trees import Rules
from ssdcache._source.archives.extract import extract, refusal
from ssdcache._source.archives.members import ArchiveFile
from ssdcache._source.archives.scan import scan
from tests.support.files import contents_of


def link(target, kind=tarfile.SYMTYPE):
    return kind, target


def hard_link(target):
    return tarfile.LNKTYPE, target


def _pairs(members):
    return members.items() if isinstance(members, dict) else members


def tar_bytes(members, form=tarfile.GNU_FORMAT, **options):
    """Pack names with their bytes, a link, or None for a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form, **options) as tar:
        for name, contents in _pairs(members):
            info = tarfile.TarInfo(name)
            info.mtime = 1.5 if form == tarfile.PAX_FORMAT else 1  # a fraction needs a PAX header
            if isinstance(contents, bytes):
                info.size = len(contents)
            else:
                (info.type, info.linkname), info.mode = contents or (tarfile.DIRTYPE, ""), 0o755
            tar.addfile(info, io.BytesIO(contents) if info.size else None)
    return buffer.getvalue()


def zip_bytes(members, method=zipfile.ZIP_STORED, zip64=False):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, contents in _pairs(members):
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(contents)
    return buffer.getvalue()


class _Unmarked(zipfile.ZipInfo):
    def _encodeFilenameFlags(self):
        try:
            return self.filename.encode(self.page, self.errors), self.flag_bits
        except UnicodeEncodeError:  # as 7-Zip does
            return super()._encodeFilenameFlags()


def windows_zip(members, page, field=False, separator="/", errors="strict", system=0):
    """Pack names in a code page, and with `field` in a Unicode Path field too."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in _pairs(members):
            info = _Unmarked(name := name.replace("/", separator))
            info.page, info.errors, info.create_system = page, errors, system
            if field:
                crc = zlib.crc32(info._encodeFilenameFlags()[0])
                info.extra = struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, crc)
                info.extra += name.encode()
            archive.writestr(info, contents)
    return buffer.getvalue()


def pack(folder, archive, *options):
    """Pack a folder's contents with the system's own tar or zip."""
    is_zip = str(archive).endswith(".zip")
    command = ["zip", "-qry", *options] if is_zip else ["tar", *options, "-cf"]
    subprocess.run([*command, archive, "."], cwd=folder, check=True)
    return Path(archive)


def wds2idx(archive, index=None):
    """Index a tar with DALI's own tool."""
    index = Path(index or Path(archive).with_suffix(".idx"))
    subprocess.run(
        [sys.executable, "-m", "wds2idx", archive, index], check=True, capture_output=True
    )
    return index


def shard_members(numbers, size=1000):
    """Return the members of samples whose `jpg` starts with its number."""
    for number in numbers:
        yield f"{number:07}.cls", b"%d" % (number % 10)
        yield f"{number:07}.jpg", contents_of(number, size)


def shards(folder, count, each, size=1000, form=tarfile.USTAR_FORMAT):
    os.makedirs(folder, exist_ok=True)
    paths = [Path(folder, f"train-{shard:04}.tar") for shard in range(count)]
    for shard, path in enumerate(paths):
        members = shard_members(range(shard * each, (shard + 1) * each), size)
        path.write_bytes(tar_bytes(members, form))
    return paths


class Ranges:
    """An archive in memory, which logs the ranges that are read."""

    def __init__(self, data, threads=1):
        self.data, self.requests = data, []
        self.file = ArchiveFile(self._read, len(data), threads)

    def _read(self, start, length):
        assert start >= 0 and length > 0 and start + length <= len(self.data)
        self.requests.append((start, length))
        return self.data[start : start + length]

    @property
    def sent(self):
        return sum(length for _, length in self.requests)


def contents(ranges, table, row, name=b""):
    member = table[row]
    if error := refusal(name, member.kind):
        raise error
    return extract(member, name, ranges.file.read(member.offset, member.length))


def unpacked(data, top=b"", threads=1, table=None):
    ranges = Ranges(data, threads)
    tree = Tree(table or scan(ranges.file))
    return {
        os.fsdecode(b"/".join((*folder, name))): contents(ranges, tree.members, row, name)
        for folder, listing in tree.walk(top, Rules(hidden=True))
        for name, row in zip(listing.files, listing.versions)
    }
