import os
import pty
import subprocess
import sys
import types

import pytest

from ssdcache import Schedule, ranks
from ssdcache._base.launcher import node_share, ranks_or_alone, spare_cores
from tests.support.minislurm import slurm_cluster

SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_GTIDS=4,5,6,7 "
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 "
    "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
)
TORCHRUN = "RANK=10 WORLD_SIZE=16 LOCAL_RANK=2 LOCAL_WORLD_SIZE=8 "


def launch(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0, 1, 0)),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4", (0, 1, 0, 1, 0)),
        (SRUN, (5, 8, 1, 4, 1)),
        (SRUN + "CUDA_VISIBLE_DEVICES=3", (5, 8, 1, 4, 0)),
        (SRUN + "CUDA_VISIBLE_DEVICES=0,1,2,3", (5, 8, 1, 4, 1)),
        (SRUN + "PMI_RANK=5 PMI_SIZE=8", (5, 8, 1, 4, 1)),
        (SRUN + "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", (2, 3, 0, 1, 0)),
        (SRUN + OPEN_MPI, (3, 4, 1, 2, 1)),
        (SRUN + OPEN_MPI + TORCHRUN, (10, 16, 2, 8, 2)),
        (SRUN + "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, 1, 4, 1)),  # enroot
        (SRUN + "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=3", (5, 8, 1, 4, 0)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=0", (1, 2, 1, 2, 1)),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=0,1,2,3", (5, 8, 1, 4, 1)),
    ],
)
def test_ranks_come_from_the_innermost_launcher(monkeypatch, variables, expected):
    launch(monkeypatch, variables)
    schedule = Schedule(100, 2)
    assert ranks()[:5] == expected
    assert (schedule.shard_id, schedule.num_shards) == expected[:2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        (SRUN + "SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2", (1, 2)),
        (SRUN + "SLURM_NODEID=0 SLURM_STEP_NUM_NODES=2", (1, 2)),  # ranks in topology order
        (SRUN + "SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=1 SLURM_GTIDS=1,3,5,7", (1, 2)),
        (SRUN + "SLURM_NODEID=2 SLURM_STEP_NUM_NODES=3 SLURM_STEP_TASKS_PER_NODE=2(x2),4", (2, 3)),
        (OPEN_MPI + "SLURM_NODEID=0 SLURM_NNODES=2", (1, 2)),
        (OPEN_MPI + "SLURM_NODEID=0 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=4", (1, 2)),
    ],
)
def test_a_nodes_share(monkeypatch, variables, expected):
    launch(monkeypatch, variables)
    assert node_share() == expected


def test_passing_the_local_rank_on_several_nodes_is_warned_of(monkeypatch, warned):
    launch(monkeypatch, TORCHRUN)
    Schedule(100, 2, shard_id=10, num_shards=16)
    assert not warned()
    Schedule(100, 2, shard_id=2, num_shards=16)
    assert "local rank" in warned()[0]


@pytest.mark.parametrize("variables", ["RANK=3 WORLD_SIZE=1", "RANK=first", "PMI_SIZE=2.0"])
def test_a_stray_variable_fails_only_those_who_ask_for_ranks(monkeypatch, variables):
    launch(monkeypatch, variables)
    assert ranks_or_alone()[:4] == (0, 1, 0, 1) and spare_cores() >= 1
    for ask in (ranks, node_share, lambda: Schedule(100, 2)):
        with pytest.raises(ValueError, match=r"rank 3 in a job of 1|a whole number"):
            ask()


@pytest.mark.parametrize("defined", [{}, {"is_available": lambda: True}])
def test_ranks_while_torch_is_half_imported(monkeypatch, defined):
    monkeypatch.setitem(sys.modules, "torch.distributed", types.SimpleNamespace(**defined))
    launch(monkeypatch, TORCHRUN)
    assert ranks()[:2] == (10, 16)


NOTE_RANK = """
import sys
from ssdcache._base.launcher import ranks
with open(sys.argv[1], "a") as file:
    file.write("%d/%d " % ranks()[:2])
"""


def test_a_program_typed_into_sruns_shell_is_alone_and_real_tasks_are_not(tmp_path):
    (tmp_path / "note.py").write_text(NOTE_RANK)
    train = [sys.executable, "note.py", "seen"]
    (tmp_path / "script.sh").write_text(line := " ".join(train))
    enroot = ["env", "RANK=0", "WORLD_SIZE=2", "LOCAL_RANK=0"]
    alone, both = ["0/1"], ["0/2", "1/2"]
    cases = [
        (["--pty", "bash"], line, alone),
        (["--pty", "--mpi=pmi2", "bash", "--rcfile", "/dev/null", "-i"], "sh script.sh", alone),
        (["--pty", "sh", "-c", "bash; true"], line, alone),
        (["--pty", *enroot, "bash"], line, alone),
        (["--pty", "bash"], f"RANK=0 WORLD_SIZE=2 {line}", ["0/2"]),
        (["--pty", "bash"], f"srun --overlap -n2 {line}", both),
        (["--pty", *train], None, both),
        (["--pty", "bash", "script.sh"], None, both),
        (["bash", "script.sh"], None, both),
        (train, None, both),
    ]
    with slurm_cluster(1) as cluster:
        for command, typed, expected in cases:
            keyboard, terminal = pty.openpty()
            if typed:
                os.write(keyboard, f"{typed}; exit\n".encode())
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
            env = {**cluster.env, "HOME": str(tmp_path)}
            subprocess.run(["srun", "-n2", *command], env=env, cwd=tmp_path, timeout=60, **streams)
            os.close(keyboard), os.close(terminal)
            assert sorted((tmp_path / "seen").read_text().split()) == expected, (command, typed)
            (tmp_path / "seen").unlink()
