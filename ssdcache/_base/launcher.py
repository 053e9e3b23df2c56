"""Where this process stands in its job."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ssdcache._base.interactive import prompt_environment


class Ranks(NamedTuple):
    """A process's place. Shard by `rank` of `world_size`, and compute on GPU `device`."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: int
    launcher: str


class _Claim(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None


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


def _running_group() -> _Claim | None:
    distributed = sys.modules.get("torch.distributed")
    # Another thread may be halfway through importing torch, or through destroying the group.
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        if distributed and distributed.is_available() and distributed.is_initialized():
            rank, size = distributed.get_rank(), distributed.get_world_size()
            return _Claim("torch.distributed", rank, size, None, None)
    return None


def _claims() -> Iterator[_Claim]:
    """Yield what each launcher says of this process, innermost first."""
    prompt = prompt_environment()
    for launcher, names in _LAUNCHERS:
        variables = names.split()
        rank, size, local_rank, local_size = map(_number, variables)
        # What srun's shell was born with describes tasks that are not running this program.
        is_the_shells = prompt is not None and (
            launcher == "srun" or all(os.environ.get(one) == prompt.get(one) for one in variables)
        )
        if rank is not None and size is not None and not is_the_shells:
            yield _Claim(launcher, rank, size, local_rank, local_size or None)


def ranks() -> Ranks:
    """Return this process's global and local rank, and the GPU that goes with them.

    They come from torch.distributed if it is running, else from torchrun, Open MPI, MPICH, PMI
    or srun, in that order. Any other process is rank 0 of 1, as is one that was typed into the
    shell of `srun --pty`.
    """
    group = _running_group()
    claims = [*filter(None, [group]), *_claims()]
    launcher, rank, size, _, _ = claims[0] if claims else ("none", 0, 1, None, None)
    if rank >= size:
        raise ValueError(f"{launcher} gives this process rank {rank} in a job of {size}.")
    gpus = _visible_gpus()
    agreeing = [one for one in claims if (one.rank, one.size) == (rank, size)]
    local_rank = next((one.local_rank for one in agreeing if one.local_rank is not None), None)
    # enroot copies srun's ranks into torchrun's variables, all but the local size.
    sizes = (one.local_size for one in agreeing if one.local_rank == local_rank is not None)
    local_size = next(filter(None, sizes), None)
    if local_size is None:  # mp.spawn: assume a process for each GPU
        torch = sys.modules.get("torch") if group else None
        local_size = min(size, gpus or (torch.cuda.device_count() if torch else 0) or size)
    if local_rank is None:
        local_rank = rank % local_size
    device = local_rank % gpus if gpus else local_rank
    return Ranks(rank, size, local_rank, local_size, device, launcher)


def ranks_or_alone() -> Ranks:
    """Return `ranks()`, or rank 0 of 1 where a stray variable makes no sense.

    For sizing and reporting. What picks a shard must call `ranks()`, and let it raise.
    """
    try:
        return ranks()
    except ValueError:
        return Ranks(0, 1, 0, 1, 0, "none")


def node_count() -> int:
    """Return how many nodes torchrun or MPI has, or 1 if the launcher does not say."""
    with contextlib.suppress(ValueError):
        for claim in _claims():
            if claim.local_size:
                said = claim.launcher == "torchrun" and _number("GROUP_WORLD_SIZE")
                return said or -(-claim.size // claim.local_size)
    return 1


def spare_cores() -> int:
    """Return this rank's part of the cores. A launcher may have bound it to just that part."""
    return min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // ranks_or_alone().local_size)


def job_name() -> str:
    """Return a name that the ranks of a job share on a node."""
    known = (f"{name}={os.environ[name]}" for name in _JOB_NAMES if os.environ.get(name))
    return next(known, f"group={os.getpgrp()}")


def _in_equal_blocks(place: Ranks, nodes: int) -> bool:
    """Tell whether srun gave every node the same number of consecutive ranks."""
    first = place.rank - place.rank % place.local_size
    block = ",".join(map(str, range(first, first + place.local_size)))
    return (
        place.world_size == nodes * place.local_size
        and os.environ.get("SLURM_GTIDS", block) == block
        and "," not in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    )


def node_share() -> tuple[int, int]:
    """Return this node's index and the number of nodes, under Slurm or MPI."""
    place = ranks()
    is_task = (_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")) == place[:2]
    if is_task or place.launcher == "none":  # under mpirun, Slurm's variables are its daemons'
        index = _number("SLURM_NODEID")
        nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES")
        # From Slurm 26.05 ranks follow the network's topology, and node ids do not.
        if index is not None and nodes and not (is_task and _in_equal_blocks(place, nodes)):
            return index, nodes
    return place.rank // place.local_size, -(-place.world_size // place.local_size)
