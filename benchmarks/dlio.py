"""DLIO, the benchmark behind MLPerf Storage, unchanged and with RetinaNet's settings.

It runs if `dlio_benchmark` is installed. The dataset is scaled down, so this is no MLPerf result.
"""

import importlib.util
import json
import os
import subprocess
import sys

from benchmarks.unchanged import under_run
from tests.support.slowfs import slow_mount

BATCH, STEPS = 24, 100  # for each accelerator and epoch
SETTINGS = {
    "framework": "pytorch",
    "workflow.evaluation": False,
    "workflow.checkpoint": False,
    "dataset.format": "jpeg",
    "dataset.num_samples_per_file": 1,
    "dataset.num_subfolders_train": 0,
    "dataset.num_files_eval": 0,
    "dataset.record_length": 578_000,  # pixels of noise, which make a JPEG of 323 kB
    "reader.data_loader": "pytorch",
    "reader.batch_size": BATCH,
    "reader.read_threads": 8,
    "reader.file_shuffle": "seed",
    "reader.sample_shuffle": "seed",
    "train.epochs": 2,
}
STEP = 0.04755  # seconds of simulated compute
OPEN_MPI = dict.fromkeys(  # MPICH needs no leave for any of these
    (
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_rmaps_base_oversubscribe",
    ),
    "1",
)


def _dlio(folder, out, accelerators, files, before=(), **more):
    settings = SETTINGS | {"dataset.data_folder": folder, "dataset.num_files_train": files}
    settings |= {"output.folder": out, "checkpoint.checkpoint_folder": out} | more
    launcher = ["mpiexec", "--bind-to", "none", "-n"]
    command = [*before, *launcher, accelerators, sys.executable, "-m", "dlio_benchmark.main"]
    command += [f"++workload.{name}={value}" for name, value in settings.items()]
    ended = subprocess.run([*map(str, command), f"hydra.run.dir={out}"], capture_output=True)
    assert not ended.returncode, ended.stderr.decode()


def retinanet(bench):
    def utilization(folder, scratch, before=()):
        options = {"workflow.generate_data": False, "train.computation_time": STEP}
        _dlio(folder, scratch / "out", count, count * STEPS * BATCH, before, **options)
        found = json.loads((scratch / "out/summary.json").read_text())["metric"]
        busy = found["train_au_percentage"]
        return {f"epoch {number}, % busy": one for number, one in enumerate(busy, 1)}

    if not importlib.util.find_spec("dlio_benchmark"):
        return
    if not importlib.util.find_spec("tensorflow"):  # which DLIO imports, but here does not use
        (empty := bench.work / "empty").mkdir()
        (empty / "tensorflow.py").touch()
        os.environ["PYTHONPATH"] = f"{empty}:{os.environ.get('PYTHONPATH', '.')}"
    os.environ.update(OPEN_MPI, CUDA_VISIBLE_DEVICES="")  # the accelerators are simulated
    counts = bench.options.accelerators
    options = {"workflow.generate_data": True, "workflow.train": False}
    local, most = bench.work / "dlio", max(counts)
    _dlio(local, bench.work / "dlio-out", os.cpu_count(), most * STEPS * BATCH, **options)
    size = next(local.glob("train/*")).stat().st_size
    with slow_mount(local, 2) as mount:
        contenders = {
            "`ssdcache run`": lambda scratch: utilization(mount.path, scratch, run),
            "The mount": lambda scratch: utilization(mount.path, scratch),
            "A local copy": lambda scratch: utilization(local, scratch),
        }
        run = under_run(mount.path)
        for count in counts:
            bench.compare(f"{count} x {BATCH / STEP:.0f} files/s of {size // 1000} kB", contenders)


TABLES = [retinanet]
