"""The soak's readers. Each makes passes until it is killed."""

import errno
import functools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import ssdcache
from benchmarks import loaders
from benchmarks.soak.ledger import ARCHIVES, SOURCE_ERRORS, Pass
from benchmarks.soak.source import CAP, CLASSES, COUNT, MEMBERS, TOKENS, identify
from ssdcache._cache import runtime_of
from ssdcache._fetch.ref import Ref
from tests.support.processes import CLI, spawn

_BATCH = 120  # large enough for DALI's to be copied in two threads


def _pass_of(cache, ledger, number):
    ledger.peer_hits[number] = int(cache.stats()["peer_hits"])
    return Pass(ledger, number, lambda: cache.stats()["unchecked"])


def _row(cache, ledger, path):
    runtime = runtime_of(cache)
    entry, runs = runtime.reader.entry(Ref(bytes(path))), runtime.store.runs
    return (
        f"Its row is of kind {entry.kind} in pack {entry.pack:x}, checked at "
        f"{ledger.clock(entry.checked)}. The run trusts checks from "
        f"{ledger.clock(runtime.state.since)}, and has {len(runs.pins(runtime.run.id))} pins "
        f"and {len(runs.roots(runtime.run.id))} roots."
    )


def _files(top, ledger, number, *, refreshes, by_path):
    cache, root = ssdcache.Cache(max_size=CAP, mmap=by_path), top / "files"
    while True:
        this = _pass_of(cache, ledger, number)
        try:
            cache.refresh() if refreshes else runtime_of(cache).begin_pass()
            data = ssdcache.Dataset(root, cache=cache)
            data.prefetch(order := random.Random().sample(range(COUNT), 1500))
            for index in order:
                path = root / data.name(index)
                found = identify(cache.read(path) if by_path else bytes(data[index][0]))
                this.judge(index, found, explain=functools.partial(_row, cache, ledger, path))
        except OSError as error:
            this.fail(error)


def _archive(top, ledger, number, *, name):
    """Every member of one dataset must be of one version of the archive."""
    cache = ssdcache.Cache(max_size=CAP, mmap=False)
    while True:
        this, first = _pass_of(cache, ledger, number), None
        cache.refresh()
        try:
            data = ssdcache.Dataset(top / name, cache=cache)
            data.prefetch(order := random.Random().sample(range(MEMBERS), MEMBERS))
            for index in order:
                _, version, _ = found = identify(bytes(data[index][0]))
                first = version if first is None else first
                flaw = f"follow some of version {first}" * (version != first)
                this.judge(index, found, slot=ARCHIVES, flaw=flaw)
        except OSError as error:
            time.sleep(1.5)  # until a replacement that is under way has been counted
            if error.errno != errno.ESTALE or ledger.settled[ARCHIVES] == this.oldest[ARCHIVES]:
                this.fail(error)


def _dali(top, ledger, number):
    """An epoch must have each sample once, with its own label."""
    cache = ssdcache.Cache(max_size=CAP)
    while True:
        this, seen = _pass_of(cache, ledger, number), set()
        cache.refresh()
        try:
            pipe = loaders.pipeline(loaders.ours(top / "files", cache=cache), _BATCH)
            for samples, labels in (pipe.run() for _ in range(COUNT // _BATCH)):
                for sample, (label,) in zip(samples.as_array(), labels.as_array()):
                    index, _, _ = found = identify(bytes(sample))
                    flaw = "come twice" * (index in seen)
                    flaw += f"have label {label}" * (int(label) != index * CLASSES // COUNT)
                    this.judge(index, found, flaw=flaw)
                    seen.add(index)
        except (OSError, RuntimeError) as error:
            this.fail(error)


def _script(top, ledger, number):
    command = [*CLI, "run", "--root", top, "--max-size", CAP, "--"]
    command += [sys.executable, Path(__file__).with_name("script.py"), top / "files"]
    while True:
        with tempfile.NamedTemporaryFile() as log:
            said = Path(log.name).read_text
            this = Pass(ledger, number, lambda: said().count("Cannot reach"))  # noqa: B023
            with spawn(command, stderr=log) as script:
                for line in script.stdout:
                    for index, found, token, first in json.loads(line):
                        is_right = token == [index % TOKENS, first, True]
                        is_right &= first >= this.oldest[ARCHIVES]
                        flaw = f"come with token {token}, from a mapping of version {first}"
                        this.judge(index, found, flaw="" if is_right else flaw)
            # A page of a mapping that the source fails to send is a bus error, as without us.
            is_the_sources = this.overlaps(SOURCE_ERRORS) and "Bus error" in said()
            if script.returncode not in (0, -signal.SIGKILL) and not is_the_sources:
                this.fail(said()[-2000:])


READERS = {
    "read, refreshes": functools.partial(_files, refreshes=True, by_path=True),
    "data[i], each pass checks": functools.partial(_files, refreshes=False, by_path=False),
    "read, each pass checks": functools.partial(_files, refreshes=False, by_path=True),
    "data[i], refreshes": functools.partial(_files, refreshes=True, by_path=False),
    "DALI": _dali,
    "tar": functools.partial(_archive, name="all.tar"),
    "zip": functools.partial(_archive, name="all.zip"),
    "ssdcache run": _script,
}


def read(top, ledger, number, variables):
    os.environ.update(variables)
    logging.disable(logging.WARNING)
    list(READERS.values())[number](top, ledger, number)
