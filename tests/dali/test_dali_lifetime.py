"""A pipeline with a drop-in survives, and exits, wherever one with the native reader does."""

import signal

import psutil
import pytest
from nvidia.dali import Pipeline, fn

from ssdcache.dali import _outputs, _versions, readers
from ssdcache.dali._source import EndlessSource
from tests.support.files import images, numbered
from tests.support.kept_outputs import check_kept_outputs
from tests.support.pipelines import built, steps
from tests.support.processes import finish, start, started_here, wait_until

PREAMBLE = """
    import tempfile
    scratch = tempfile.TemporaryDirectory()
    import multiprocessing, os, signal, sys, time, ssdcache
    from nvidia.dali import Pipeline

    def pipeline(method="fork"):
        with (pipe := Pipeline(4, 1, None, py_start_method=method)):
            pipe.set_outputs(*ssdcache.dali.readers.file(file_root=sys.argv[1], parallel=True))
        pipe.build()
        return pipe

    def labels(pipe, steps):
        return [int(x) for _ in range(steps) for x in pipe.run()[1].as_array().ravel()]
"""


@pytest.mark.parametrize("where", ["script", "child"])
def test_a_trainer_exits_with_its_pipeline_alive(root, where):
    code = """
    def train():
        global kept
        print(labels(kept := pipeline(), 1), flush=True)

    if sys.argv[2] == "script":
        train()
    else:
        (child := multiprocessing.Process(target=train)).start()
        child.join()
    """
    trainer = start(PREAMBLE + code, numbered(root, 8), where)
    assert finish(trainer, timeout=60)[0] == "[0, 0, 1, 1]\n"
    wait_until(lambda: not started_here())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_signals_to_the_whole_job_are_for_the_trainer_to_handle(root, method):
    code = """
    if __name__ == "__main__":
        os.setsid()
        pipe, caught = pipeline(sys.argv[2]), []
        found = labels(pipe, 2)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, lambda number, _: caught.append(number))
            os.killpg(0, number)
            found += labels(pipe, 10)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            found += labels(pipe, 10)
        print(len(caught), found == 2 * list(range(84)), flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.killpg(0, signal.SIGTERM)
    """
    trainer = start(PREAMBLE + code, numbered(root, 84, classes=84), method)
    out, _ = finish(trainer, -signal.SIGTERM)
    assert out == "3 True\n"
    wait_until(lambda: not started_here())


@pytest.mark.timeout(60)
@pytest.mark.parametrize("worker", [0, 1])
def test_a_worker_that_is_killed_in_its_sleep_is_an_error_and_not_a_hang(root, worker):
    pipe = built(lambda: readers.file(file_root=numbered(root, 8), parallel=True))
    pipe.run()
    workers = list(map(psutil.Process, pipe._py_pool.pids()))
    wait_until(lambda: all(one.status() == psutil.STATUS_SLEEPING for one in workers))
    workers[worker].kill()
    with pytest.raises(RuntimeError):
        steps(pipe, 100_000)
    pipe._py_pool.close()


@pytest.fixture
def interrupted(root, monkeypatch):
    """Return a pair's pipeline in which Ctrl-C comes after one reader has given its batch."""
    previous, call = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        EndlessSource.__call__,
    )

    def make(times):
        def graph():
            return [node for _ in "xy" for node in readers.file(file_root=root, parallel=False)]

        def interrupting(reader, info):
            calls.append(reader)
            for _ in range(times * (len(calls) == 8)):
                signal.raise_signal(signal.SIGINT)
            return call(reader, info)

        numbered(root, 80, classes=80)
        calls, pipe = [], built(graph)
        monkeypatch.setattr(EndlessSource, "__call__", interrupting)
        with pytest.raises(KeyboardInterrupt):
            steps(pipe, 9)
        return pipe

    yield make
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_in_the_middle_of_a_step_leaves_a_pair_in_step(interrupted):
    found = steps(interrupted(1), 5)
    assert [x for _, x, _, _ in found] == [y for _, _, _, y in found]
    assert [label for _, x, _, _ in found for label in x] == list(range(12, 32))


def test_a_second_ctrl_c_goes_through_and_the_pipeline_is_then_refused(interrupted):
    with pytest.raises(RuntimeError, match="Build it again"):
        interrupted(2).run()


def test_a_pipeline_that_nothing_else_holds_still_answers(root):
    def make():
        return built(lambda: readers.file(file_root=numbered(root, 8), name="Reader"))

    sizes = make().epoch_size()
    assert sizes == {"Reader": 8}


@pytest.mark.parametrize("copier", ["DALI", "ssdcache"])
def test_undecoded_outputs_can_be_kept(root, monkeypatch, copier):
    if copier == "ssdcache":  # as on the DALI of scripts/smoke-conda, which runs this check too
        monkeypatch.setattr(_versions, "installed", lambda: _versions.TESTED["1.53"])
    check_kept_outputs(root)


def test_only_what_may_leave_the_pipeline_is_copied(root, monkeypatch):
    def graph():
        read.extend(readers.file(file_root=images(root, 4))[0] for _ in range(3))
        return fn.decoders.image(fn.reshape(read[0], shape=[-1])), read[1], read[2][:]

    monkeypatch.setattr(_versions, "installed", lambda: _versions.TESTED["1.53"])
    read = []
    (pipe := built(graph)).build()
    exposed = _outputs.exposed_operators(pipe)
    assert [node.source.name in exposed for node in read] == [False, True, True]


@pytest.mark.parametrize(
    ("name", "changed", "cause"),
    [
        ("_start_py_workers", None, "_start_py_workers is missing"),
        ("_run_input_callbacks", lambda self, stage: None, "takes other arguments"),
        ("_get_checkpoint", lambda self, iterator_data="": self._more, "also uses _more"),
    ],
)
def test_a_dali_with_other_internals_is_refused(root, monkeypatch, name, changed, cause):
    monkeypatch.setattr(Pipeline, name, changed)
    with pytest.raises(RuntimeError, match=f"cannot run on DALI .*{cause}.*Install"):
        built(lambda: readers.file(file_root=numbered(root, 8)))


@pytest.mark.parametrize("placement", [None, "native"])
def test_a_pipeline_that_is_dropped_ends_its_workers_at_once(root, placement):
    pipe = built(
        lambda: readers.file(file_root=numbered(root, 8), placement=placement, parallel=True)
    )
    pipe.run()
    workers = pipe._py_pool.pids()
    del pipe
    assert workers and not any(map(psutil.pid_exists, workers))
