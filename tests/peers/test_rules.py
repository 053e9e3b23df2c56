"""Which job a process is in, where its node listens, and when it passes over its peers."""

import pytest

from ssdcache._base.cluster import cluster, sharing_cluster
from ssdcache._transfer.choice import Clocks, PeerChoice
from tests.support.processes import run
from tests.support.root import need_root

TORCHRUN = "RANK=9 WORLD_SIZE=24 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8 MASTER_ADDR=gpu1 MASTER_PORT=29500"
SRUN = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 "
    "SLURM_STEP_NODELIST=gpu[03-06]"
)
MPIRUN = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_RANK=3 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=8 PMIX_NAMESPACE=mpirun-1"
)


def found(variables, function=cluster):
    with pytest.MonkeyPatch.context() as patch:
        for pair in variables.split():
            patch.setenv(*pair.split("="))
        return function()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_JOB_ID=7 SLURM_NNODES=4 SLURM_PROCID=0", None),  # a bare sbatch script
        (TORCHRUN, (3, "gpu1")),
        (f"{TORCHRUN} GROUP_WORLD_SIZE=4", (4, "gpu1")),
        (f"{TORCHRUN} WORLD_SIZE=8 RANK=1", None),
        (f"{TORCHRUN} SSDCACHE_PEERS=0", None),
        (SRUN, (4, "gpu03")),
        (f"{SRUN} {TORCHRUN}", (4, "gpu03")),
        (f"{SRUN} SLURM_STEP_NODELIST=gpu03", None),
        (f"{SRUN} SLURM_STEP_NODELIST=gpu03 {TORCHRUN}", (3, "gpu1")),  # an srun for each node
        (MPIRUN, (2, "")),
        (f"{SRUN} {MPIRUN}", (2, "")),
    ],
)
def test_the_launcher_tells_the_nodes_and_the_first_of_them(variables, expected):
    job = found(variables, sharing_cluster)
    assert (job and (job.nodes, job.first_node)) == expected


@pytest.mark.parametrize(
    ("variables", "same", "other"),
    [
        (TORCHRUN, "RANK=17", "MASTER_PORT=1"),
        (TORCHRUN, "LOCAL_RANK=0", "SLURM_JOB_ID=8"),
        (SRUN, "SLURM_PROCID=3 MASTER_PORT=1", "SLURM_STEP_ID=1"),
        (SRUN, TORCHRUN, "SLURM_RESTART_COUNT=1"),
        (MPIRUN, "OMPI_COMM_WORLD_RANK=11 MASTER_PORT=1", "PMIX_NAMESPACE=mpirun-2"),
    ],
)
def test_a_jobs_name_is_the_same_on_all_its_nodes_and_its_own(variables, same, other):
    assert found(f"{variables} {same}").job == found(variables).job
    assert found(f"{variables} {other}").job != found(variables).job


ADDRESSES = """
    import json, os, subprocess
    from ssdcache._peers.address import own_address

    def address(first_node="", **variables):
        os.environ.update({"SSDCACHE_PEER_ADDRESS": "", "NCCL_SOCKET_IFNAME": ""} | variables)
        try:
            return own_address(first_node)
        except (OSError, ValueError) as error:
            return type(error).__name__

    def ip(*commands):
        subprocess.run(["/usr/sbin/ip", "-b", "-"], input="\\n".join(commands).encode(), check=True)

    ip("link set lo up")
    found = [address(), address("127.0.0.1")]
    ip("link add ib0 type veth peer name eth0", "link set eth0 up", "link set ib0 up")
    ip("addr add 10.1.0.2/16 dev eth0", "addr add 10.2.0.2/16 dev ib0")
    found += [address() in ("10.1.0.2", "10.2.0.2"), address("10.2.0.1"), address("10.1.0.1")]
    ip("route add default dev ib0")
    found += [address(), address("no..name")]
    found += [address(NCCL_SOCKET_IFNAME=one) for one in ("eth", "=eth", "x,eth0", "^eth")]
    given = ("eth0", " 10.1.0.2 ", "[fd00::1]", "0.0.0.0", "eth")
    found += [address(SSDCACHE_PEER_ADDRESS=one, NCCL_SOCKET_IFNAME="ib") for one in given]
    print(json.dumps(found))
"""


def test_a_node_listens_where_it_is_told_or_else_on_the_way_to_the_first_node():
    need_root("a network namespace")
    eth, ib = "10.1.0.2", "10.2.0.2"
    assert run(ADDRESSES, before=["unshare", "--net"]) == [
        *("OSError", "127.0.0.1"),
        *(True, ib, eth),
        *(ib, ib),
        *(eth, ib, eth, ib),
        *(eth, eth, "fd00::1", "ValueError", "ValueError"),
    ]


QUICK_SOURCE = {"peers": 0.3, "source": 0.1, "waiting": 0.5, "idle": 0.5}


def preferences(*periods):
    """Return whether it asks its peers after each, of which each lasts two seconds."""
    clocks, found = [Clocks(0, 0, 0, 0)], []
    choice = PeerChoice(lambda: clocks[-1])
    for period in ({**QUICK_SOURCE, **one} for one in periods):
        spent = (2, 2 * period["waiting"], 8 * period["idle"], 8)
        clocks.append(Clocks(*map(sum, zip(clocks[-1], spent))))
        choice.learn_from_peers([period["peers"]] * 10 * bool(period["peers"]))
        choice.learn_from_source([period["source"]] * 10 * bool(period["source"]))
        found.append(choice.prefers_peers(clocks[-1].now))
    return found


def test_a_source_that_stays_quicker_is_used_and_the_peers_get_another_try():
    unasked = [{"peers": 0}] * 5
    assert preferences({}, {}, {}, *unasked, {}) == [True] * 2 + [False] * 5 + [True, False]
    assert preferences({}, {}, {}, *unasked, {"peers": 0.1})[-2:] == [True, True]


def test_the_peers_are_asked_again_as_soon_as_the_source_slows_down():
    assert preferences({}, {}, {}, {"peers": 0, "source": 0.4}, {}) == [
        True,
        True,
        False,
        True,
        True,
    ]


def test_a_source_that_is_quick_only_while_it_is_spared_is_seldom_tried_again():
    found = preferences({}, {}, {}, {"peers": 0, "source": 0.4}, *[{}] * 30)
    assert found[3:] == [True] * 30 + [False]


@pytest.mark.parametrize(
    "but",
    [
        {"source": 0.2},
        {"source": 0},
        {"waiting": 0.1},
        {"idle": 0.1},
        {"peers": 0.009, "source": 0.003},
    ],
)
def test_the_peers_are_kept_unless_passing_them_over_would_help(but):
    assert all(preferences(*[but] * 5))


def test_a_hiccup_says_nothing_of_the_peers_speed():
    assert all(preferences(*[{"peers": 4}, {"peers": 4}, {"peers": 0.1}] * 3))
