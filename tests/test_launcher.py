import pytest

from ssdcache import Schedule, ranks
from ssdcache._base.launcher import node_share

SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_GTIDS=4,5,6,7 "
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 "
    "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
)
TORCHRUN = "RANK=10 WORLD_SIZE=16 LOCAL_RANK=2 LOCAL_WORLD_SIZE=8 "


def launch(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))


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
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=0,1,2,3", (5, 8, 1, 4, 1)),
    ],
)
def test_ranks_come_from_the_innermost_launcher(monkeypatch, variables, expected):
    launch(monkeypatch, variables)
    schedule = Schedule(100, 2)
    assert ranks()[:5] == expected
    assert (schedule.shard_id, schedule.num_shards) == expected[:2]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        (SRUN + "SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2", (1, 2)),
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
