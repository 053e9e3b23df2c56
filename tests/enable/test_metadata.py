"""`stat` and listings under `enable`, against the real calls and counted at the source."""

import glob
import os
import pickle
import random
import subprocess
import time
from pathlib import Path

import pytest
from torch.utils import data

import ssdcache
from ssdcache._enable import walks
from ssdcache._native import IS_USED
from tests.support.files import numbered, write
from tests.support.processes import CLI, cli, finish, start, wait_until

pytestmark = pytest.mark.skipif(not IS_USED, reason="these go to the source without the extension")

QUESTIONS = [
    *(lambda path, name=name: getattr(os.path, name)(path) for name in ("exists", "isfile")),
    *(lambda path, name=name: getattr(os.path, name)(path) for name in ("getsize", "isdir")),
    *(lambda path: os.access(path, os.R_OK), lambda path: Path(path).is_file()),
    lambda path: everything_in(os.stat(path)),
    lambda path: everything_in(os.stat(os.fsencode(path))),
]


def everything_in(status):
    assert pickle.loads(pickle.dumps(status)) == status
    names = [name for name in dir(status) if name.startswith("st_") and "atime" not in name]
    return status[:7], status[8:], [getattr(status, name) for name in names]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (OSError, ValueError, TypeError) as error:
        return type(error), str(error)


def in_samples(function, items, meanwhile=lambda: None):
    class Samples(data.IterableDataset):
        def __iter__(self):
            return map(function, items)

    found = []
    for sample in data.DataLoader(Samples(), None, collate_fn=lambda sample: sample):
        found.append(sample)
        meanwhile()
    return found


def answers(path):
    return [outcome(question, path) for question in QUESTIONS]


@pytest.mark.quick
def test_a_sample_gets_the_sources_answers_and_a_checked_file_costs_no_request(root, mount):
    def read_and_ask(path):
        return outcome(lambda: len(Path(path).read_bytes())), answers(path)

    def costs_nothing():
        source.forget_attributes()
        source.counters()
        assert list(map(answers, files)) == [one for _, one in expected[: len(files)]]
        return not any(source.counters().values())

    write(numbered(root, 6, classes=2), {"c00/empty": b""})
    (root / "c00/link").symlink_to("000000.jpg")
    (root / "linked").symlink_to("c01")
    source = mount(root)
    files = [str(path) for path in sorted(source.path.glob("c*/*"))]
    others = "c00", "c00/", "c00/gone", "c00/000000.jpg/", "c00/000000.jpg/x", "c00/\0", "c00/.."
    paths = [*files, *(f"{source.path}/{one}" for one in (*others, "linked/000005.jpg")), None]
    expected = list(map(read_and_ask, paths))
    with ssdcache.enable(source.path):
        assert in_samples(read_and_ask, paths) == expected
        assert in_samples(lambda _: wait_until(costs_nothing), [0]) == [True]


def test_the_helper_saves_the_stat_of_what_it_fetches_ahead(root, mount):
    class Looking:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return os.stat(paths[index]).st_size == len(paths[index].read_bytes())

    source = mount(numbered(root, 100), 2)
    paths = sorted(source.path.glob("*/*"))
    with ssdcache.enable(source.path):
        assert next(batches := iter(data.DataLoader(Looking()))).all()
        wait_until(lambda: source.peek("reads") == 100)
        source.forget_attributes(), source.forget_attributes()
        source.counters()
        assert all(batches) and source.counters()["lookups"] <= 20


def test_a_sample_sees_what_the_job_and_the_last_pass_have_changed(root):
    def sizes(path):
        return len(path.read_bytes()), os.path.getsize(path), os.stat(path).st_size

    path = write(root, {"a": b"1"}) / "a"
    with ssdcache.enable(root):
        assert in_samples(sizes, [path] * 2) == [(1, 1, 1)] * 2
        subprocess.run(["truncate", "-s2", path], check=True)
        assert os.stat(path).st_size == os.path.getsize(path) == 2
        found = in_samples(sizes, [path] * 2, lambda: path.write_bytes(b"123"))
        assert found == [(2, 2, 2), (3, 3, 3)]
        assert in_samples(os.path.exists, [path] * 2, lambda: path.unlink(True)) == [True, False]


def some_tree(root, seed):
    draw, folders = random.Random(seed), [root]
    for number in range(150):
        (folder := draw.choice(folders[: draw.choice([1, 8, 200])]) / f"é {number}").mkdir()
        write(folder, {f"{one}.jpg": b"" for one in range(draw.randrange(3))})
        folders.append(folder)
    for number, target in enumerate(("é 0", "gone", "é 1/0.jpg")):
        (root / f"link{number}").symlink_to(target)


def entries(folder):
    with os.scandir(folder) as found:
        return [(type(e), e.path, e.inode(), e.is_dir(), e.is_symlink()) for e in found]


WALKS = [
    lambda top: list(os.walk(top)),
    lambda top: list(os.walk(os.fsencode(top), topdown=False, followlinks=True)),
    lambda top: glob.glob(f"{top}/*/*/*.jpg") + glob.glob(f"{top}/**", recursive=True),
    lambda top: list(Path(top).rglob("*.jpg")),
    lambda top: [outcome(entries, f"{top}/{name}/") for name in sorted(os.listdir(top))],
    lambda top: [
        (outcome(os.listdir, path), path.is_dir(), everything_in(path.lstat()))
        for path in Path(top).iterdir()
    ],
]


@pytest.mark.parametrize("seed", range(3))
def test_every_way_to_walk_gives_what_it_does_without_us(root, mount, seed, monkeypatch):
    some_tree(root, seed)
    source = mount(root)
    source.set(hide_types=seed == 1)
    monkeypatch.chdir(source.path.parent)
    top = source.path.name if seed == 2 else str(source.path)
    expected = [walk(top) for walk in WALKS]
    with ssdcache.enable(source.path):
        assert [walk(top) for walk in WALKS] == expected


@pytest.fixture
def classes(root, mount):
    source = mount(write(root, {f"{number:03}/0.jpg": b"" for number in range(100)}), 5)
    with ssdcache.enable(source.path):
        yield source


@pytest.mark.quick
def test_a_walk_is_listed_ahead(classes, monkeypatch):
    monkeypatch.setattr(walks, "_waits", int)  # or the threads of pytest could interrupt it
    monkeypatch.setattr(walks, "_LONGEST_GAP", 10**10)
    leads = []
    for number in range(100):
        assert os.listdir(classes.path / f"{number:03}") == ["0.jpg"]
        leads.append(classes.peek("listings") - number)
    assert max(leads) > 10 and classes.peek("listings") <= 120


@pytest.mark.parametrize("by", ["another process", "a write", "mkdir"])
def test_a_walk_sees_a_change_that_it_could_know_of(classes, root, by):
    for number in range(100):
        if number % 20 == 10:
            new = root / f"{number:03}/new"
            if by == "another process":
                subprocess.run(["touch", new], check=True)
            else:
                new.mkdir() if by == "mkdir" else new.write_bytes(b"")
        assert len(os.listdir(classes.path / f"{number:03}")) == 1 + (number % 20 == 10)


def test_a_walk_that_keeps_waiting_for_other_things_wastes_few_listings(classes):
    for number in range(100):
        os.listdir(classes.path / f"{number:03}")
        time.sleep(0.001)
    assert classes.peek("listings") <= 170


LOOKS_AND_READS = """
    import glob, json, os, sys
    root = sys.argv[1]
    for name in sys.argv[2:]:
        open(f"{root}/c00/{name}", "w").close()
    found = [sorted(glob.glob(f"{root}/*/*")), list(os.walk(root))]
    found += [[os.stat(path).st_mtime_ns, len(open(path, "rb").read())] for path in found[0]]
    print(json.dumps([found, os.path.realpath(f"{root}/c01"), os.path.isdir(f"{root}/c02")]))
"""


def immutable_job(root, *arguments):
    before = [*CLI, "run", f"--root={root}", "--immutable", "--"]
    return finish(start(LOOKS_AND_READS, root, *arguments, before=before))[0]


def test_a_second_job_asks_an_immutable_source_about_nothing_but_its_root(root, mount):
    source = mount(numbered(root, 200, classes=20))
    expected = finish(start(LOOKS_AND_READS, source.path))[0]
    assert immutable_job(source.path) == expected
    source.forget_attributes()
    source.counters()
    began = time.monotonic()
    assert immutable_job(source.path) == expected
    counts = source.counters()
    assert counts.pop("lookups") <= 1 + time.monotonic() - began and not any(counts.values())


def test_a_job_that_writes_to_an_immutable_root_has_it_listed_again(root):
    immutable_job(numbered(root, 20))
    assert "c00/new" in immutable_job(root, "new")
    assert "c00/new" in immutable_job(root)


def test_warming_without_the_flag_has_an_immutable_root_listed_again(root):
    immutable_job(numbered(root, 20))
    write(root, {"c00/new": b"new"})
    assert "c00/new" not in immutable_job(root)
    cli("warm", root)
    assert "c00/new" in immutable_job(root)


CHECKS = """
    import glob, sys, torch
    class Files:
        names = glob.glob(sys.argv[1] + "/*/*")
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            return len(open(self.names[index], "rb").read())
    list(torch.utils.data.DataLoader(Files()))
"""


def test_a_job_whose_time_goes_on_checks_names_the_flag(root, mount):
    def last_line(*options):
        before = [*CLI, "run", f"--root={source.path}", *options, "--"]
        return finish(start(CHECKS, source.path, before=before, env=one_at_a_time))[1]

    source, one_at_a_time = mount(numbered(root, 40, classes=1)), {"SSDCACHE_MAX_IN_FLIGHT": "1"}
    assert "--immutable" not in last_line()
    source.set(latency_us=60_000)
    assert "--immutable skips the checks" in last_line()
    assert "--immutable" not in last_line("--immutable")
