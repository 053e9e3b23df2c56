"""Where this process stands in its job."""

import os
import re
import sys
from typing import NamedTuple


class Ranks(NamedTuple):
    """A process's place. Shard by `rank` of `world_size`, and compute on GPU `device`."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: int
    launcher: str


# Outer launchers leave their variables behind, so a whole set comes from the innermost.
_LAUNCHERS = (
    ("torchrun", "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"),
    (
        "Open MPI",
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE "
        "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("MPICH", "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),
    ("PMI", "PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE"),
    # Not SLURM_NTASKS: a bare sbatch script has that too, and is one process.
    ("srun", "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_GTIDS"),
)
_JOB_NAMES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE", "MASTER_PORT")


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and variable == "SLURM_GTIDS":
        return value.count(",") + 1
    if value and not re.fullmatch("-?[0-9]+", value):
        raise ValueError(f"{variable} is {value!r}, but a launcher sets it to a whole number.")
    return int(value) if value and int(value) >= 0 else None


def _visible_gpus() -> int:
    return len([gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])


def _running_group() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def ranks() -> Ranks:
    """Return this process's global and local rank, and the GPU that goes with them.

    They come from torch.distributed if it is running, else from torchrun, Open MPI, MPICH, PMI
    or srun, in that order. Any other process is rank 0 of 1.
    """
    found = [(name, *map(_number, variables.split())) for name, variables in _LAUNCHERS]
    if group := _running_group():
        found.insert(0, ("torch.distributed", *group, None, None))
    places = [(name, *numbers) for name, *numbers in found if None not in numbers[:2]]
    launcher, rank, size, _, _ = places[0] if places else ("none", 0, 1, None, None)
    assert isinstance(launcher, str) and isinstance(rank, int) and isinstance(size, int)
    if rank >= size:
        raise ValueError(f"{launcher} gives this process rank {rank} in a job of {size}.")
    gpus = _visible_gpus()
    agreeing = [place[3:] for place in places if place[1:3] == (rank, size)]
    local_rank, local_size = next((pair for pair in agreeing if pair[0] is not None), (None, None))
    if not isinstance(local_size, int):  # mp.spawn: assume a process for each GPU
        torch = sys.modules.get("torch") if group else None
        local_size = min(size, gpus or (torch.cuda.device_count() if torch else 0) or size)
    if not isinstance(local_rank, int):
        local_rank = rank % local_size
    device = local_rank % gpus if gpus else local_rank
    return Ranks(rank, size, local_rank, local_size, device, launcher)


def spare_cores() -> int:
    """Return this rank's part of the cores. A launcher may have bound it to just that part."""
    return min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // ranks().local_size)


def job_name() -> str:
    """Return a name that the ranks of a job share on a node."""
    known = (f"{name}={os.environ[name]}" for name in _JOB_NAMES if os.environ.get(name))
    return next(known, f"group={os.getpgrp()}")


def node_share() -> tuple[int, int]:
    """Return this node's index and the number of nodes, under Slurm or MPI."""
    place = ranks()
    is_task = (_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")) == place[:2]
    if is_task or place.launcher == "none":  # under mpirun, Slurm's variables are its daemons'
        index = _number("SLURM_NODEID")
        nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES")
        if index is not None and nodes:
            return index, nodes
    return place.rank // place.local_size, -(-place.world_size // place.local_size)
