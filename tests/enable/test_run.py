"""`ssdcache run` as a command: what it passes through, whom it reaches and what it says."""

import json
import os
import signal
import subprocess
import sys

import pytest

from ssdcache._store import layout
from tests.support.files import numbered, write
from tests.support.minislurm import slurm_cluster
from tests.support.processes import CLI, finish, spawn

READ = "import pathlib, sys; [p.read_bytes() for p in pathlib.Path(sys.argv[1]).glob('*/*')]"


def under_run(root, *command, options=(), **more):
    return spawn([*CLI, "run", "--root", root, *options, "--", *command], **more)


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def test_the_pythons_of_a_shell_script_share_one_line(root, mount, tmp_path):
    source = mount(numbered(root, 10))
    options = ["--cache-dir", tmp_path / "chosen", "--max-size", "1G", "--immutable"]
    script = ["sh", "-c", '"$@"; "$@"; exit 7', "sh", *python(READ, source.path)]
    _, err = finish(under_run(source.path, *script, options=options), 7)
    assert err.count("\n") == 1 and "read 20.0 kB: 50% from the SSD, 50% from the source" in err
    assert source.counters()["opens"] == 10 and list((tmp_path / "chosen").rglob("*.pack"))


def test_the_command_sees_no_other_difference(root, tmp_path):
    write(tmp_path, {"site/sitecustomize.py": b"import os; MINE = os.environ['MINE'] = '1'"})
    code = """if True:
        import json, os, sitecustomize, sys
        heavy = {"numpy", "torch", "PIL", "nvidia", "psutil", "fsspec"} & set(sys.modules)
        names = sorted(set(os.environ) - {"SSDCACHE_JOB"})
        children = open(f"/proc/self/task/{os.getpid()}/children").read()
        facts = sitecustomize.MINE, sys.path, sys.argv, [*heavy], names, children, input()
        print(json.dumps(facts))
    """
    env = {"PYTHONPATH": f"{tmp_path}/site:{os.getcwd()}"}
    command = python(code, "--root", "a b", "--", "$HOME")
    plain, ours = spawn(command, env), under_run(root, *command, env=env)
    assert json.loads(ours.communicate("typed")[0]) == json.loads(plain.communicate("typed")[0])
    signals = ["grep", "^Sig[BI]", "/proc/self/status"]
    assert finish(under_run(root, *signals))[0] == finish(spawn(signals))[0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1])
def test_signals_arrive_once_and_the_line_still_comes(root, number):
    code = f"""if True:
        import signal, time
        {READ}
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        time.sleep(1.5)
        print(flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.2)
        sys.exit(40 + len(seen))
    """
    process = under_run(numbered(root, 3), *python(code, root), start_new_session=True)
    process.stdout.readline()
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    _, err = finish(process, 41 if number == signal.SIGUSR1 else -number)
    assert "read 3.0 kB: " in err


def test_the_line_counts_reads_from_before_the_cache_was_closed_and_opened_again(root):
    code = f"""if True:
        import atexit, ssdcache._enable.state as state
        state.set_loading(True)
        atexit.register(exec, {READ!r}, {{}})  # which runs after the cache's own handler
        {READ}
    """
    _, err = finish(under_run(numbered(root, 5), *python(code, root)))
    assert "read 10.0 kB: 50% from the SSD" in err


def test_fetching_ahead_does_not_open_the_cache_again_while_python_exits(root, cache_dir):
    code = """if True:
        import atexit, pathlib, sys, time, torch
        atexit.register(time.sleep, 3)
        paths = sorted(pathlib.Path(sys.argv[1]).glob("*/*"))

        class Slow:
            def __len__(self):
                return len(paths)

            def __getitem__(self, index):
                time.sleep(0.01)
                return len(paths[index].read_bytes())

        next(batches := iter(torch.utils.data.DataLoader(Slow(), 20)))
    """
    _, err = finish(under_run(numbered(root, 600), *python(code, root)))
    assert err.count("\n") == 1 and err.endswith(" s.\n")
    assert len(list(cache_dir.rglob(f"*{layout.RECORD}"))) == 1


def test_it_says_why_nothing_was_read(root, tmp_path):
    numbered(root, 2)
    assert f"no file under {root} was read" in finish(under_run(root, *python("")))[1]
    assert "no Python on this node loaded" in finish(under_run(root, "true"))[1]
    unusable = under_run(root, *python(READ, root), env={"SSDCACHE_MMAP": "perhaps"})
    assert "could not be opened: SSDCACHE_MMAP" in finish(unusable)[1]


def test_a_python_without_ssdcache_runs_on_with_one_warning(root, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    code = f"{READ}; import subprocess; subprocess.run([sys.executable, '-c', 'print(5)'])"
    bare = ["env", "-C", "/", tmp_path / "bare/bin/python", "-c", code, numbered(root, 2)]
    out, err = finish(under_run(root, *bare, env={"PYTHONPATH": ""}))
    assert out == "5\n" and err.count("cannot import ssdcache") == 1


def test_bad_arguments(root):
    write(root, {"script": b""})
    for process, code, reason in (
        (under_run(root / "absent", "true"), 2, "is not a folder"),
        (under_run(root, "true", options=["--max-size", "lots"]), 2, "--max-size"),
        (under_run(root, "no-such-program"), 127, "was not found"),
        (under_run(root, root / "script"), 126, "not executable"),
    ):
        assert reason in finish(process, code)[1]


@pytest.mark.parametrize("is_outside", [True, False])
def test_under_mpirun_there_is_one_line(root, is_outside):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    run = [*CLI, "run", "--root", numbered(root, 5), "--"]
    # The ranks overlap, as a job's do.
    wait = "import os, time; os.mknod(f'{0}/{{os.getpid()}}')\nwhile len(os.listdir('{0}')) < 2: 0"
    (met := root.parent / "met").mkdir()
    command = python(f"{READ}; {wait.format(met)}", root)
    _, err = finish(spawn([*run, *launcher, *command] if is_outside else launcher + run + command))
    assert err.count("ssdcache:") == 1 and "read 10.0 kB: " in err


def test_under_srun_each_node_has_its_line(root):
    with slurm_cluster(2) as cluster:
        command = ["srun", "-N2", "-n2", *python(READ, numbered(root, 5))]
        _, err = finish(under_run(root, *command, env=cluster.env))
    nodes = {line.split()[1] for line in err.splitlines() if "read 5.0 kB: " in line}
    assert len(nodes) == 2
