"""Files that nobody announced, counted at the source."""

import json
import os
import random
import sys
import time

import cv2
import numpy as np
import pytest
from torch.utils import data

import ssdcache
from ssdcache._enable.budget import GUESS_BUDGET
from ssdcache._guess.evidence import Evidence, Width
from ssdcache._guess.neighbours import Neighbours
from ssdcache._run.misses import Miss
from ssdcache._source.posix import Posix
from tests.support import unforeseeable
from tests.support.files import contents_of, number_in, numbered, write
from tests.support.processes import CLI, finish, spawn


class Stream(data.IterableDataset):
    def __init__(self, paths, read=lambda path: number_in(path.read_bytes())):
        self.paths, self.read = paths, read

    def __iter__(self):
        return map(self.read, self.paths)


def stream(paths, *read, until=lambda: True, after=12, **options):
    """Read some files, and then go on slowly `until` something holds."""
    seen, deadline = [], time.monotonic() + 100
    for sample in data.DataLoader(Stream(paths, *read), None, **options):
        seen.append(sample)
        pause = time.monotonic() + 1
        while len(seen) >= after and not until() and time.monotonic() < pause:
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)
    return seen


def shuffled(source, pattern="*/*.jpg"):
    paths = sorted(source.path.glob(pattern))
    return random.Random(0).sample(paths, len(paths))


@pytest.mark.quick
def test_neighbours_are_fetched_and_in_the_next_job_checked(root, mount):
    numbered(root / "train", 600, classes=60)
    write(root, {"train/c00/other.txt": b"another kind", "val/c00/0.jpg": b"another tree"})
    source = mount(root, 2)
    paths = shuffled(source, "train/*/*.jpg")
    for reads in (600, 0):
        source.counters()
        with ssdcache.enable(source.path):
            seen = stream(paths[:100], until=lambda: source.peek("opens") >= 600)
        counts = source.counters()
        assert seen == [int(path.stem) for path in paths[:100]]
        assert (counts["opens"], counts["reads"]) == (600, reads)


def test_a_library_in_c_reports_its_misses_from_a_worker(root, mount):
    (root / "c").mkdir()
    for number in range(200):
        cv2.imwrite(f"{root}/c/{number:03}.png", np.full((4, 4, 3), number, np.uint8))
    paths = shuffled(source := mount(root, 2), "c/*")[:100]
    with ssdcache.enable(source.path):
        seen = stream(
            paths,
            lambda path: int(cv2.imread(str(path))[0, 0, 0]),
            until=lambda: source.peek("opens") >= 200,
            num_workers=1,
        )
    assert seen == [int(path.stem) for path in paths] and source.peek("opens") >= 200


def test_a_few_misses_are_no_reason_to_guess(root, mount):
    paths = shuffled(source := mount(numbered(root, 100)))
    source.counters()
    with ssdcache.enable(source.path):
        stream(paths[:7] * 3, lambda path: time.sleep(0.1) or len(path.read_bytes()))
    assert (source.peek("opens"), source.peek("listings")) == (7, 0)


@pytest.mark.parametrize("cap", [None, "24M"])
def test_a_job_that_reads_100_files_of_100000_stays_within_the_budget(root, mount, cap):
    size, names = 100_000, [f"c{number % 10}/{number}.jpg" for number in range(100_000)]
    write(root, {f"c{number}/{number}.jpg": contents_of(number, size) for number in range(10)})
    for number, name in enumerate(names[10:], 10):
        os.link(root / names[number % 10], root / name)
    source, sent = mount(root, 1), []
    paths = [source.path / name for name in random.Random(0).sample(names, 100)]
    least = (5 << 20) if cap else GUESS_BUDGET * 0.9
    with ssdcache.enable(source.path, cache=ssdcache.Cache(max_size=cap)):
        stream(paths, until=lambda: source.peek("bytes") > least)
        time.sleep(2.5)  # which ends the guessing
        sent.append(source.counters()["bytes"])
        stream(paths, lambda path: time.sleep(0.01) or len(path.read_bytes()))
        sent.append(source.counters()["bytes"])
    assert least < sent[0] <= (GUESS_BUDGET if not cap else 24 << 20) + 9 * 100 * size
    assert sent[1] <= 1.1 * 100 * size


def test_guesses_keep_to_max_in_flight(root, mount):
    paths = shuffled(source := mount(numbered(root, 400), 20))
    with ssdcache.enable(source.path, cache=ssdcache.Cache(max_in_flight=8)):
        began = time.monotonic()
        stream(paths[:100], until=lambda: source.peek("reads") >= 400)
        assert source.peek("reads") == 400
        assert time.monotonic() - began > 400 * 2 * 0.02 / 8  # an open and a read of each


@pytest.mark.parametrize("share", [1, 1 / 1000])
def test_the_next_shards_are_guessed_only_for_a_reader_of_whole_ones(root, mount, share):
    def read(path):
        if not path:  # a step that reads nothing, since a second read might come from the source
            return True
        with open(path, "rb") as file:
            return file.read(int(size * share)) == contents[path.name][: int(size * share)]

    def settled():
        sent = -1
        while sent != (sent := source.peek("bytes")):
            time.sleep(1.5)
        return sent

    size = 9 << 20
    contents = {f"{number}.tar": contents_of(number, size) for number in range(6)}
    source = mount(write(root, contents))
    paths = [source.path / "0.tar", source.path / "1.tar", *[None] * 40]
    with ssdcache.enable(source.path):
        until = lambda: share < 1 or source.peek("bytes") >= 3 * size  # noqa: E731
        assert all(stream(paths, read, until=until, after=2))
        assert (settled() >= 3 * size) == (share == 1)
        assert all(stream(sorted(source.path.iterdir())[2:], read))
        assert share < 1 or source.peek("bytes") <= 6.1 * size


def test_a_guessed_file_that_changes_is_new_in_the_next_pass(root, mount):
    paths = shuffled(source := mount(numbered(root, 200), 1))
    with ssdcache.enable(source.path):
        stream(paths[:100], until=lambda: source.peek("reads") >= 200)
        assert source.peek("reads") == 200
        (root / paths[-1].relative_to(source.path)).write_bytes(contents_of(999, 1000))
        source.forget_attributes()
        assert stream(paths[-1:]) == [999]


@pytest.mark.timeout(400)
def test_real_loaders_give_the_same_batches_and_each_file_is_sent_once(root, mount):
    def digests(folder, *before):
        command = [*before, sys.executable, "-m", unforeseeable.__name__, folder, 400, 2, *names]
        out, err = finish(spawn(command), timeout=380)
        return [{**json.loads(line), "s": 0} for line in out.splitlines()], err

    names = "iterable", "triplets", "exists", "monai", "lhotse", "grain", "grain_workers"
    for name in (names := (*names, "webdataset")):
        unforeseeable.make(root, name, 96, 48)
    source, (expected, _) = mount(root, 2), digests(root)
    found, err = digests(source.path, *CLI, "run", f"--root={source.path}", "--")
    assert found == expected and len(found) == len(names), err
    files, counts = [path for path in root.rglob("*") if path.is_file()], source.counters()
    assert counts["bytes"] <= 1.2 * sum(path.stat().st_size for path in files)
    assert counts["opens"] <= 1.5 * len(files)  # though five of them read the same photographs


def test_a_pass_of_grain_sees_a_change(root):
    import grain

    paths = sorted(numbered(root, 8).glob("*/*"))
    with ssdcache.enable(root):
        samples = grain.MapDataset.source(paths).map(lambda path: number_in(path.read_bytes()))
        assert list(samples.to_iter_dataset()) == list(range(8))
        finish(spawn(["cp", paths[1], paths[0]]))
        assert list(samples.to_iter_dataset()) == [1, *range(1, 8)]


def neighbours(root, *missed):
    found, posix = [], Posix()
    walks = Neighbours((bytes(root) + b"/",), posix.list)
    for name in missed:
        walks.note_miss(bytes(root / name))
    while more := walks.take(1000, ()):
        found += [os.path.relpath(os.fsdecode(path), root) for path in more]
    return found


@pytest.mark.quick
def test_the_missed_folder_comes_first_and_then_what_lies_between_the_misses(root):
    names = [f"{tree}/{folder}/{n}.jpg" for tree in "tv" for folder in "abc" for n in range(3)]
    write(root, dict.fromkeys([*names, "t/a/0.txt"], b""))
    (root / "t/link").symlink_to("../v")
    assert neighbours(root, "t/b/1.jpg") == ["t/b/2.jpg", "t/b/0.jpg", "t/b/1.jpg"]
    found = neighbours(root, "t/a/0.jpg", "t/b/2.jpg")
    assert sorted(found[:6]) + found[6:] == names[:9]
    assert sorted(neighbours(root, "t/a/0.jpg", "t/b/0.jpg", "v/a/0.jpg")) == names
    assert len(neighbours(root / "t/a", "0.jpg", "../b/0.jpg")) <= 6  # it stays under the root


@pytest.mark.parametrize(("every", "calls_at"), [(0.01, 801), (1, 63), (3, None)])
def test_an_announced_pass_must_keep_missing_for_long(every, calls_at):
    evidence, calls = Evidence(), []
    for number in range(1000):
        evidence.add(Miss(10, b"/%d" % number), now := number * every)
        calls += [number] * evidence.calls_for_guesses(now, True, 10**9)
    assert next(iter(calls), None) == calls_at


@pytest.mark.parametrize(("capacity", "least", "most"), [(1, 2, 16), (10_000, 512, 512)])
def test_guesses_take_only_what_the_source_has_to_spare(capacity, least, most):
    width, widths = Width(), []
    for _ in range(5000):
        width.learn("file", 0.01 * max(1, width.value / capacity))
        widths.append(width.value)
    assert least <= min(widths[-1000:]) and max(widths) <= most
