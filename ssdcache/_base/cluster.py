"""Which job of several nodes this process is in, as far as its launcher tells."""

import json
import os
from typing import NamedTuple

from ssdcache._base import parse
from ssdcache._base.hostlist import expand
from ssdcache._base.interactive import prompt_environment
from ssdcache._base.launcher import node_count, ranks_or_alone

SWITCH, FOLDER_VARIABLE = "SSDCACHE_PEERS", "SSDCACHE_PEER_DIR"
#: `run` and `enable` set it, to a JSON list that starts with their roots.
PLAN_VARIABLE = "SSDCACHE_JOB"

_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_ALLOCATION = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_TORCHRUN = ("MASTER_ADDR", "MASTER_PORT")
_MPI = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PMI_KVSNAME", "I_MPI_HYDRA_UUID")


class Cluster(NamedTuple):
    job: str  #: the same on every node, and not that of another job of this user
    nodes: int
    first_node: str  #: a name or an address, or "" if the launcher gives none


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def peer_folder() -> str:
    """Return where a job's nodes find each other. It is relative only for a user without a home."""
    if given := os.environ.get(FOLDER_VARIABLE, "").strip():
        return os.path.abspath(os.path.expanduser(given))
    return os.path.expanduser("~/.cache/ssdcache/peers")


def roots_of_the_job() -> list[bytes]:
    roots, *_ = json.loads(os.environ.get(PLAN_VARIABLE) or "[[]]")
    return list(map(os.fsencode, roots))


def sharing_cluster() -> Cluster | None:
    """Return the job whose nodes are to share their caches: none on one node, or if that is off."""
    if not parse.switch(os.environ.get(SWITCH, "").strip() or "on", SWITCH):
        return None
    found = cluster()
    return found if found and found.nodes > 1 else None


def cluster() -> Cluster | None:
    env, launcher = os.environ, ranks_or_alone().launcher
    if launcher == "none":
        return None
    first = env.get("MASTER_ADDR", "").strip()
    # What is typed into the shell of `srun --pty` runs on none of that step's other nodes.
    step_nodes = (
        [] if prompt_environment() is not None else expand(env.get("SLURM_STEP_NODELIST", ""))
    )
    mpi_size = env.get("OMPI_COMM_WORLD_SIZE") or env.get("PMI_SIZE")
    # Under mpirun, Slurm's variables are its daemons'. Scripts set MASTER_ADDR whenever they like.
    if len(step_nodes) > 1 and mpi_size in (None, env.get("SLURM_STEP_NUM_TASKS")):
        return Cluster(_named(_SLURM_STEP), len(step_nodes), step_nodes[0])
    for names in (_MPI, _TORCHRUN) if mpi_size else (_TORCHRUN,):
        if _named(names):
            return Cluster(_named((*_ALLOCATION, *names)), node_count(), first)
    return None


def _named(variables: tuple[str, ...]) -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name))
