import sys

import pytest

from tests.support.files import REPOSITORY, images
from tests.support.minislurm import slurm_cluster
from tests.support.processes import finish, free_port, spawn

PYTHON = sys.executable
MPI = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
LAUNCHERS = {
    "python": [PYTHON],
    "torchrun": [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2"],
    "spawn": [PYTHON],
    "mpirun": [*MPI, "-n", "2", PYTHON],
    "srun": ["srun", "-N2", "-n2", PYTHON],
}


@pytest.mark.parametrize("example", ["train_dali.py", "train_torch.py"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_examples_run_unchanged(root, example, launcher):
    command = [*LAUNCHERS[launcher], REPOSITORY / "examples" / example, images(root, 32)]
    command += ["--batch-size=8", *["--spawn=2"] * (launcher == "spawn")]
    env = {"MASTER_PORT": (port := str(free_port())), "PET_MASTER_PORT": port}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if launcher == "srun":
        with slurm_cluster() as cluster:
            out, _ = finish(spawn(command, cluster.env | env))
    else:
        out, _ = finish(spawn(command, env))
    assert out.count(f": 32 samples on {1 if launcher == 'python' else 2} ranks") == 2
