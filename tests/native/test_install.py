"""Installing from a source archive, with a C compiler and without one."""

import shutil
import sys

import pytest

from ssdcache._native import SWITCH
from tests.support.files import REPOSITORY, numbered
from tests.support.processes import CLI, READER, cli, finish, result, spawn, start

BUILD = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
PIP = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]


def read_loop(out):
    [line] = [line for line in out.splitlines() if line.startswith("Read loop: ")]
    return line.removeprefix("Read loop: ")


@pytest.mark.parametrize(("compiler", "loop"), [("cc", "the C extension"), ("false", "not built")])
def test_an_install_reads_and_doctor_names_its_loop(tmp_path, root, compiler, loop):
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "ssdcache", source / "ssdcache")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    finish(spawn([sys.executable, "-c", BUILD], cwd=source))
    [archive] = (source / "dist").iterdir()
    finish(spawn([*PIP, "--no-cache-dir", "--target", target, archive], {"CC": compiler}))

    env = {"PYTHONPATH": f"{target}:{REPOSITORY}", SWITCH: ""}
    stats = result(start(READER, numbered(root, 200), 0, 2, env=env))
    assert (stats["misses"], stats["hits"]) == (200, 200)
    assert loop in read_loop(finish(spawn([*CLI, "doctor", root], env, cwd=target))[0])


def test_the_switch_takes_the_words_of_every_other(root):
    out, _ = cli("doctor", numbered(root, 5), env={SWITCH: " Off"})
    assert read_loop(out) == f"Python, because {SWITCH} is off"
    _, err = cli("warm", root, env={SWITCH: "python"}, code=2)
    assert f"{SWITCH} is 'python'; use" in err and "Traceback" not in err
