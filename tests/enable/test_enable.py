"""`ssdcache.enable`: files behave as they do without it, but come from the cache."""

import builtins
import contextlib
import io
import mmap
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ssdcache
from ssdcache._enable import state
from tests.support.files import contents_of, disk_use, numbered, write

TEXT = "one\r\nzwö\nthree".encode()
LARGE = contents_of(7, 9 << 20)


@contextlib.contextmanager
def loading(is_sample=True):
    """Read as a loader's sample does, for which the source is not asked."""
    state.set_loading(is_sample)
    try:
        yield
    finally:
        state.set_loading(False)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error), re.sub(r": \d+$", "", str(error))  # less a descriptor's number


def described(path, *arguments, **options):
    with open(path, *arguments, **options) as file:
        kind = io.FileIO if isinstance(file, io.FileIO) else type(file)
        facts = [kind, file.name, file.mode, file.readable(), file.writable(), file.isatty()]
        facts += [file.readline(), file.tell(), outcome(file.seek, -(1 << 30), 2), file.read(2)]
        facts += [outcome(file.write, file.read(0))[0], outcome(os.write, file.fileno(), b"x")]
        status = os.fstat(file.fileno())
        facts += [status.st_size, status.st_mtime_ns, status.st_ino, status.st_mode]
        facts += [os.stat(file.fileno()).st_ino]
        facts += [os.get_inheritable(file.fileno()), file.read(3), file.seek(0)]
        facts += [file.read(), os.lseek(file.fileno(), 0, os.SEEK_CUR)]
    return [*facts, file.closed, outcome(file.read)[0]]


def by_descriptor(path, flags=os.O_RDONLY, **options):
    with os.fdopen(os.open(path, flags, **options), "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]


def every_way(top):
    spellings = [f"{top}/a/t.txt", top / "a/t.txt", os.fsencode(top / "a/t.txt"), "a/t.txt"]
    spellings += [f"{top}//a/./t.txt", f"{top}/link/../a/t.txt", f"{top}/a/é \udcff", "./large"]
    faulty = ["missing", "a", "a/", "a/t.txt/", "a/t.txt/x", "dangling", "a/\0", "", "x" * 300]
    modes = [(), ("rb",), ("rt", 1), ("rb", 0), ("rb", 7), ("r", 0), ("rr",), ("rb", -1, "utf-8")]
    modes += [("r", -1, "latin-1", None, ""), ("r", -1, "nonesuch"), (3,)]
    found = [outcome(described, path, *mode) for path in spellings + faulty for mode in modes]
    found += [outcome(by_descriptor, path) for path in spellings + faulty]
    found += [outcome(by_descriptor, "a/t.txt", os.O_DIRECTORY), outcome(described, "empty")]
    found += [outcome(described, "a/t.txt", closefd=False), outcome(zipfile.ZipFile, "a/t.txt")]
    return [*found, Path("a/t.txt").read_text(), np.fromfile("a/t.txt", np.uint8).tolist()]


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("is_sample", [False, True])
def test_modes_names_descriptors_and_errors_are_as_without_it(root, monkeypatch, is_sample):
    write(root, {"a/t.txt": TEXT, "a/é \udcff": b"odd name", "large": LARGE, "empty": b""})
    os.symlink("a", root / "link")
    os.symlink("nowhere", root / "dangling")
    monkeypatch.chdir(root)
    expected = every_way(root)
    with ssdcache.Cache() as cache, ssdcache.enable(root, cache=cache), loading(is_sample):
        cache.read(root / "a/t.txt")
        for ours, theirs in zip(every_way(root), expected, strict=True):
            assert ours == theirs
        assert cache.stats()["hits"] > 40


def test_each_way_of_opening_is_cached_without_a_second_copy(root, mount, cache_dir, tmp_path):
    source = mount(numbered(root, 40, size=100_000))
    os.symlink(source.path, tmp_path / "alias")
    ways = (
        lambda path: path.read_bytes(),
        by_descriptor,
        lambda path: np.fromfile(path, np.uint8).tobytes(),
        lambda path: bytes(np.memmap(path, mode="r")),
        lambda path: Path(shutil.copy(path, tmp_path / "copy")).read_bytes(),
        lambda path: (tmp_path / "alias" / path.relative_to(source.path)).read_bytes(),
    )
    paths = sorted(source.path.rglob("*.jpg"))
    with ssdcache.enable(source.path), loading():
        for way in ways:
            assert list(map(way, paths)) == [contents_of(i, 100_000) for i in range(40)]
            assert source.counters()["opens"] == (40 if way is ways[0] else 0)
    assert disk_use(cache_dir) < 1.5 * 40 * 100_000


def in_python(code):
    return lambda path: subprocess.run([sys.executable, "-c", code, path], check=True)


def moved_over(path):
    os.replace(path.parent.parent / "other", path)


def folder_swapped(path):
    path.parent.rename(path.parent.with_name("gone"))
    path.parent.with_name("spare").rename(path.parent)


def through_a_descriptor(path):
    folder = os.open(path.parent, os.O_RDONLY)
    with open(os.open(path.name, os.O_WRONLY, dir_fd=folder), "wb") as file:
        file.write(b"new")
    os.close(folder)


def through_an_outer_link(path):
    (link := path.parents[2] / "outer").symlink_to(path)
    link.write_bytes(b"new")


CHANGES = {
    "rewritten": lambda path: path.write_bytes(b"new"),
    "renamed over": moved_over,
    "folder swapped": folder_swapped,
    "descriptor": through_a_descriptor,
    "numpy": lambda path: np.frombuffer(b"new", np.uint8).tofile(path),
    "through a link": lambda path: (path.parents[1] / "link/file").write_bytes(b"new"),
    "a link from outside": through_an_outer_link,
    "another python": in_python("import sys; open(sys.argv[1], 'r+b').write(b'new')"),
    "deleted": lambda path: os.unlink(path),
    "tree deleted": lambda path: shutil.rmtree(path.parent),
    "shell": lambda path: subprocess.run(["cp", path.parents[1] / "other", path], check=True),
}


@pytest.mark.quick
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_reads_back_new(root, change):
    write(root, {"a/file": b"old", "spare/file": b"new", "other": b"new"})
    os.symlink("a", root / "link")
    with ssdcache.Cache() as cache, ssdcache.enable(root, cache=cache):
        path = root / "a/file"
        with loading():
            assert (path.read_bytes(), cache.stats()["misses"]) == (b"old", 1)
        CHANGES[change](path)
        with loading(change != "shell"):
            found = outcome(path.read_bytes)
    assert found == outcome(path.read_bytes) != b"old"


@pytest.mark.quick
def test_leaving_puts_everything_back_and_prints_a_line(root, tmp_path, capsys):
    def snapshot():
        return (
            builtins.open,
            io.open,
            os.open,
            tarfile.bltn_open,
            dict(os.environ),
            sys.meta_path[:],
        )

    write(tmp_path, {"data/one": b"1", "more/two": b"2"})
    before = snapshot()
    with ssdcache.enable(root), loading():
        with ssdcache.enable(tmp_path / "more"):
            assert (root / "one").read_bytes() + (tmp_path / "more/two").read_bytes() == b"12"
        assert (root / "one").read_bytes() + (tmp_path / "more/two").read_bytes() == b"12"

        class Holder:
            opener = open

        Holder().opener(tmp_path / "more/two").close()
        assert pickle.loads(pickle.dumps(open)) is open and os.open in os.supports_dir_fd
        folder = ssdcache._enable.state.current.job.folder
    assert snapshot() == before and not os.path.exists(folder)
    line = r"ssdcache: \S+: read 3 B: 33% from the SSD, 67% from the source; waited [\d.]+ s\..*\n"
    assert re.fullmatch(line, capsys.readouterr().err)


def test_an_archive_is_no_folder_to_the_script(root):
    with zipfile.ZipFile(write(root, {"folder.zip/file": b"1"}) / "real.zip", "w") as archive:
        archive.writestr("file", b"2")
    with ssdcache.Cache() as cache, ssdcache.enable(root, cache=cache), loading():
        assert outcome((root / "real.zip/file").read_bytes)[0] is NotADirectoryError
        assert (root / "folder.zip/file").read_bytes() == b"1"
        with zipfile.ZipFile(root / "real.zip") as archive:
            assert archive.read("file") == b"2"
        assert cache.stats()["misses"] == 2


def test_a_cache_inside_the_root_is_left_alone(root):
    with ssdcache.Cache(root / "cache") as cache:
        numbered(root / "files", 3)
        with ssdcache.enable(root, cache=cache):
            assert (root / "files/c00/000000.jpg").read_bytes() == contents_of(0, 1000)
            assert cache.local_path(root / "files/c00/000000.jpg").read_bytes()
            assert cache.stats()["hits"] + cache.stats()["misses"] == 2


def test_bad_arguments_are_refused_before_anything_changes(root):
    before = builtins.open
    for roots, options, reason in (
        ((), {}, "at least one folder"),
        ((root / "absent",), {}, "absent' is not a folder"),
        (("",), {}, "is not a folder"),
        (("s3://bucket/data",), {}, "mounted folder"),
        (("/",), {}, "cannot be /"),
        ((root,), {"placement": "near"}, "use 'nearby'"),
    ):
        with pytest.raises(ValueError, match=reason):
            ssdcache.enable(*roots, **options)
    assert builtins.open is before
