"""Generated file operations give the same results under `run` as without it.

FILE_MODEL_SEEDS=100:130 tries other programs, and 7:8 only one.
"""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.file_model import sides
from tests.support.file_model.programs import FIRST_GIVEN_TIME, NAMES, flatten, program
from tests.support.processes import CLI, finish, spawn

SEEDS = [*range(21), 30, 32, 40]
if chosen := os.environ.get("FILE_MODEL_SEEDS"):
    SEEDS = range(*map(int, chosen.split(":")))
READS_EVERYTHING = "import glob; [open(path, 'rb').read() for path in glob.glob('*/?')]"


class Trial:
    """Programs, and what each of their steps gives without ssdcache."""

    def __init__(self, work):
        self.work, self.root = work, work / "data"
        self.programs = {seed: program(seed) for seed in SEEDS}
        steps = {seed: one.steps for seed, one in self.programs.items()}
        (work / "programs.json").write_text(json.dumps(steps))
        sides.build(work)
        self.lay_out()
        self.expected, errors = self.perform()
        assert len(self.expected) == sum(map(len, steps.values())), errors
        assert "KeyError" not in str(self.expected)  # no step is wasted on what is not open

    def lay_out(self):
        shutil.rmtree(self.root, ignore_errors=True)
        for seed, one in self.programs.items():
            (links := self.root / str(seed) / "links").mkdir(parents=True)
            for name in NAMES:
                (links / name).symlink_to(f"../{name}")
            for number, (name, size) in enumerate(one.sizes.items(), seed * len(NAMES)):
                (path := links.with_name(name)).write_bytes(
                    np.random.default_rng(number).bytes(size)
                )
                os.utime(path, (FIRST_GIVEN_TIME + number,) * 2)

    def perform(self, *before):
        script = [sys.executable, "-m", "tests.support.file_model.steps", self.root, self.work]
        process = spawn([*before, *script])
        out, errors = process.communicate()
        return list(map(json.loads, out.splitlines())), f"{errors}Exit code {process.returncode}"

    def check(self, *before):
        """Perform the programs, and return what the job printed as it ended."""
        found, errors = self.perform(*before)
        pairs = itertools.zip_longest(self.expected, [*found, ["the job ended"]])
        failures = {}
        for seed, one in self.programs.items():
            if prefix := failing_prefix(one.steps, list(itertools.islice(pairs, len(one.steps)))):
                failures[seed] = prefix
        if failures:
            shortest = min(failures, key=lambda seed: len(failures[seed]))
            report = [f"Seed {shortest}, with files of {self.programs[shortest].sizes} bytes:"]
            report += [*failures.pop(shortest), "", errors, ""]
            report += [f"Seed {seed}: {prefix[-1].strip()}" for seed, prefix in failures.items()]
            pytest.fail("\n".join(report), pytrace=False)
        assert errors.endswith("Exit code 0"), errors
        return errors


def failing_prefix(steps, pairs):
    """Return the lines up to the first whose result differs, or none."""
    lines = []
    for step, (expected, found) in zip(steps, pairs):
        if found is None:  # an earlier program ended the job
            break
        for line, right, ours in itertools.zip_longest(flatten([step]), expected, found):
            if ours != right:
                return [*lines, f"{line} gave {ours!r}, not {right!r}"]
            lines.append(line if right is None else f"{line}  # {right}")
    return []


@pytest.fixture(scope="module")
def trial():
    with tempfile.TemporaryDirectory() as work:
        yield Trial(Path(work))


@pytest.fixture
def under_run(trial):
    trial.lay_out()
    return [*CLI, "run", "--root", trial.root, "--"]


def test_the_programs_have_one_outcome_without_ssdcache(trial):
    trial.lay_out()
    trial.check()


def test_the_results_are_the_same_with_an_empty_cache(trial, under_run):
    trial.check(*under_run)


def test_the_results_are_the_same_with_a_warm_cache(trial, under_run):
    finish(spawn([*under_run, sys.executable, "-c", READS_EVERYTHING], cwd=trial.root))
    last_words = trial.check(*under_run)
    assert re.search(r"\b[1-9]\d*% from the SSD", last_words), last_words
