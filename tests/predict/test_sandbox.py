"""The forked copy in which samplers and datasets run ahead: the script must not notice it."""

import contextlib
import ctypes
import fcntl
import mmap
import multiprocessing
import os
import resource
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from ssdcache._predict.sandbox import Sandbox
from tests.support.files import write
from tests.support.processes import result, start, wait_until


def echo(connection):
    while True:
        connection.send(connection.recv())


def test_the_sandbox_leaves_no_trace(tmp_path):
    (tmp_path / "kept").write_bytes(b"abcdef")
    counter, tensor = multiprocessing.Value("i", 0), torch.zeros(3).share_memory_()

    def meddle(connection):
        counter.value += 1
        tensor.add_(1)
        for deed in (
            lambda: (tmp_path / "new").write_bytes(b"x"),
            lambda: torch.save(tensor, tmp_path / "saved"),
            lambda: (tmp_path / "folder").mkdir(),
            lambda: (tmp_path / "kept").rename(tmp_path / "moved"),
            lambda: (tmp_path / "kept").unlink(),
            lambda: subprocess.run(["touch", tmp_path / "touched"]),
            lambda: file.write(b"x"),
        ):
            try:
                deed()
            except (OSError, RuntimeError):
                continue
        connection.send((file.read(2), counter.value))

    with open(tmp_path / "kept", "r+b", buffering=0) as file:
        file.read(1)
        sandbox = Sandbox(meddle)
        assert sandbox.connection.recv() == (b"bc", 1)
        assert file.read() == b"bcdef"
    assert (counter.value, tensor.sum()) == (0, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_large_shared_memory_can_be_written_and_stays_the_copys_own(tmp_path):
    size = 1 << 21
    file = np.memmap(tmp_path / "file", np.uint8, "w+", mmap.PAGESIZE, (size,))
    tensor = torch.zeros(size, dtype=torch.uint8).share_memory_()
    arrays = [file, tensor.numpy(), np.frombuffer(multiprocessing.RawArray("B", size), np.uint8)]
    for array in arrays:
        array[-1] = 5

    def meddle(connection):
        for array in arrays:
            array[-1] += 1
        connection.send([int(array[-1]) for array in arrays])

    sandbox = Sandbox(meddle)
    assert sandbox.connection.recv() == [6, 6, 6]
    assert [array[-1] for array in arrays] == [5, 5, 5]


def open_file_lock(file, _):
    whole = np.zeros(16, np.int16)  # a struct flock, which asks for a shared lock on all the file
    fcntl.fcntl(file, fcntl.F_OFD_SETLKW, whole.tobytes())


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf, open_file_lock])
def test_the_copy_neither_takes_a_lock_nor_waits_for_one(tmp_path, lock):
    def hold(connection):
        with open(tmp_path / "lock") as file:
            lock(file, fcntl.LOCK_SH)
            echo(connection)

    def exclude():
        fcntl.flock(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.lockf(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with open(tmp_path / "lock", "w") as ours:
        for _ in range(2):  # the second copy starts while we hold the locks
            sandbox = Sandbox(hold)
            sandbox.connection.send(1)
            assert sandbox.connection.poll(60) and sandbox.connection.recv()
            exclude()


def test_a_database_that_the_copy_is_reading_can_be_written(tmp_path):
    def read(connection):
        rows = sqlite3.connect(f"file:{tmp_path}/db?mode=ro", uri=True).execute("select * from t")
        connection.send(next(rows))
        echo(connection)

    def write(statements):
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as database:
            database.executescript(statements)

    write("create table t (x); insert into t values (1), (2), (3)")
    sandbox = Sandbox(read)
    assert sandbox.connection.recv() == (1,)
    write("delete from t")


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_lock_ends_as_soon_as_the_script_closes_its_file(tmp_path, is_mapped):
    (tmp_path / "file").write_bytes(bytes(100))
    sandboxes = []
    for _ in range(5):
        with open(tmp_path / "file") as file, contextlib.ExitStack() as mapped:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_mapped:
                mapped.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            sandboxes.append(Sandbox(echo))
    for sandbox in sandboxes:
        sandbox.connection.send(1)
        assert sandbox.connection.recv()


@pytest.mark.parametrize("crash", [os.abort, lambda: ctypes.string_at(8)], ids=["abort", "segv"])
def test_a_crash_dumps_no_core(crash):
    def work(connection):
        connection.send((os.getpid(), resource.getrlimit(resource.RLIMIT_CORE)))
        crash()

    sandbox = Sandbox(work)
    pid, limits = sandbox.connection.recv()
    assert limits == (0, 0) and os.WIFEXITED(os.waitpid(pid, 0)[1])


def test_the_copy_outlives_the_thread_that_made_it():
    def make():
        sandbox = Sandbox(echo)
        sandbox.connection.send(1)
        return sandbox.connection.recv(), sandbox, os.readlink("/proc/thread-self")

    with ThreadPoolExecutor() as pool:
        _, sandbox, thread = pool.submit(make).result()
    wait_until(lambda: not os.path.exists(f"/proc/{thread}"))
    sandbox.connection.send(2)
    assert sandbox.connection.recv() == 2


def test_a_stuck_copy_dies_with_a_killed_trainer_whose_worker_lives_on():
    def hang(connection):
        connection.send(os.getpid())
        ctypes.PyDLL(None).pause()

    def train():
        sandbox = Sandbox(hang)
        if not (worker := os.fork()):
            time.sleep(100)
            os._exit(0)
        theirs.send((sandbox.connection.recv(), worker))
        signal.pause()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return copy.status() == psutil.STATUS_ZOMBIE
        return True

    ours, theirs = multiprocessing.Pipe()
    (trainer := multiprocessing.get_context("fork").Process(target=train)).start()
    copy, worker = map(psutil.Process, ours.recv())
    try:
        assert not has_ended()
        trainer.kill()
        wait_until(has_ended, 30)
    finally:
        worker.kill()


# As libfabric does, it aborts a fork unless libibverbs has fork support.
FABRIC = """
#include <pthread.h>
#include <stdlib.h>
static void before(void) { if (!getenv("FI_EFA_FORK_SAFE")) abort(); }
void open_domain(void) { pthread_atfork(before, 0, 0); }
"""
VERBS = {
    "new": 'int ibv_is_fork_initialized(void) { return !!getenv("FI_EFA_FORK_SAFE"); }',
    "old": "void *other(void) { return malloc(1); }",
}


@pytest.mark.parametrize("verbs", VERBS)
def test_a_process_that_uses_efa_forks_only_with_fork_support(root, tmp_path, verbs):
    code = """
        import ctypes, json, os, pathlib, sys, torch, ssdcache
        from ssdcache._predict import efa

        class Files:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return int(open(f"{root}/{index}").read())

        class Backwards:
            def __iter__(self):
                return reversed(range(8))

        def epochs():
            forks.clear()
            with ssdcache.enable(root):
                loaders = [torch.utils.data.DataLoader(Files(), 8, sampler=sampler)
                           for sampler in (None, Backwards())]
                return [batch.tolist() for one in loaders for batch in one], bool(forks)

        root, folder = map(pathlib.Path, sys.argv[1:])
        efa._ADAPTERS, forks = folder / "adapters", []
        os.register_at_fork(before=lambda: forks.append(1))
        before = epochs()
        ctypes.CDLL(str(folder / "libibverbs.so.1"))
        ctypes.CDLL(str(folder / "libfabric.so.1")).open_domain()
        without = epochs()
        os.putenv("FI_EFA_FORK_SAFE", "1")
        print(json.dumps([before, without, epochs()]))
    """
    for name, text in ("libfabric", FABRIC), ("libibverbs", f"#include <stdlib.h>\n{VERBS[verbs]}"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"{name}.so.1"]
        subprocess.run(command, input=text, text=True, check=True)
    (tmp_path / "adapters/rdmap0/device").mkdir(parents=True)
    (tmp_path / "efa").mkdir()
    (tmp_path / "adapters/rdmap0/device/driver").symlink_to(tmp_path / "efa")
    for number in range(8):
        (root / str(number)).write_text(str(number))
    batches = [list(range(8)), list(range(7, -1, -1))]
    assert result(start(code, root, tmp_path)) == [
        [batches, forks] for forks in (True, False, True)
    ]


@pytest.mark.parametrize("how", ["mapped", "mapped and locked", "read"])
def test_the_copy_shows_the_script_nothing_of_a_file_that_has_replaced_its_own(root, mount, how):
    """On this FUSE mount, as on sshfs, both files are one inode, with one page cache."""
    old, new = b"o" * 8192, b"n" * 8192
    source = mount(write(root, {"a": old, "next": new}), 0)
    with open(source.path / "a", "rb", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        read = file.read if how == "read" else mapping.read
        if "locked" in how:
            fcntl.flock(file, fcntl.LOCK_SH)
        (root / "next").rename(root / "a")
        sandbox = Sandbox(lambda connection: connection.send(read()))
        assert len(sandbox.connection.recv()) == len(old) and read() == old
