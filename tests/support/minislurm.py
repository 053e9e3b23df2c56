"""A throw-away multi-node Slurm cluster for tests.

Needs Linux, root, permission to create namespaces, and the Debian packages
``slurmctld slurmd slurm-client munge iproute2``. Everything runs in private
network (loopback only), PID and mount namespaces. Each node has its own host
name and /run, and sees its own directory at ``cluster.scratch``. /dev/log is the
cluster's own socket. Scripts and working directories must be reachable by the
user who runs the job.
"""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory

from tests.support.root import need_root

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_CLIENTS = ("sbatch", "srun", "salloc", "sinfo", "squeue", "scancel", "scontrol")
_CONF = """ClusterName=mini SlurmctldHost=login(127.0.0.2) SlurmUser=root MailProg=/bin/true
AuthInfo=socket={root}/munge.sock StateSaveLocation={root}/state SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none KillWait=2
SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2 TmpFS={root}/scratch"""


@dataclass(frozen=True)
class Cluster:
    root: Path  #: configuration and ``*.log`` files; removed on exit
    scratch: Path  #: the same path on every node, with different contents
    disks: dict[str, Path]  #: node name -> that node's scratch, seen from outside
    env: dict[str, str]  #: for Slurm commands; add ``MINISLURM_USER`` to run as that user
    log_socket: socket.socket

    def syslog(self) -> list[str]:
        """Return what ssdcache has sent to syslog since the last call."""
        messages = []
        with suppress(BlockingIOError):
            while True:
                messages.append(self.log_socket.recv(65536, socket.MSG_DONTWAIT).decode())
        return [one for one in messages if " ssdcache: " in one]


def _wait(ready: Callable[[], bool], root: Path) -> None:
    deadline = time.monotonic() + 30
    while not ready():
        if time.monotonic() > deadline:
            logs = (f"{log.name}:\n{log.read_text()[-2000:]}" for log in root.glob("*.log"))
            raise TimeoutError("Slurm did not start\n" + "\n".join(logs))
        time.sleep(0.2)


@contextmanager
def slurm_cluster(
    nodes: int = 2,
    prolog: Path | None = None,
    epilog: Path | None = None,
    extra_conf: Sequence[str] = (),
) -> Iterator[Cluster]:
    """Run ``node1`` .. ``nodeN`` (4 CPUs each); ``extra_conf`` adds slurm.conf lines."""
    need_root("Slurm")
    with ExitStack() as stack:
        # Not under /tmp, which job_container/tmpfs hides from the job.
        root = Path(stack.enter_context(TemporaryDirectory(prefix="slurm-", dir="/var/tmp")))
        root.chmod(0o755)
        disks = {f"node{i}": root / f"disk{i}" for i in range(1, nodes + 1)}
        for path in (root / "bin", root / "scratch", *disks.values()):
            path.mkdir()
            path.chmod(0o755 if path.name == "bin" else 0o1777)
        log_socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        log_socket.bind(str(root / "syslog"))
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))
        hosts = ["127.0.0.1 localhost", "127.0.0.2 login"]
        conf = [*_CONF.format(root=root).split(), *extra_conf]
        hooks = {"Prolog": prolog, "Epilog": epilog}
        conf += [f"{key}={Path(hook).resolve()}" for key, hook in hooks.items() if hook]
        for i, name in enumerate(disks, 1):
            hosts.append(f"127.0.1.{i} {name}")
            conf.append(f"NodeName={name} Port={17000 + i} CPUs=4 RealMemory=1000")
        conf.append("PartitionName=main Nodes=ALL Default=YES")
        for name, lines in (("hosts", hosts), ("slurm.conf", conf)):
            (root / name).write_text("\n".join(lines) + "\n")
            (root / name).chmod(0o644)
        env = {"PATH": _PATH, "SLURM_CONF": str(root / "slurm.conf")}

        def start(name: str, prefix: str, script: str) -> Popen[bytes]:
            with open(root / f"{name}.log", "wb") as log:
                argv = [*prefix.split(), "sh", "-ec", script]
                return stack.enter_context(Popen(argv, env=env, stdin=PIPE, stdout=log, stderr=log))

        # This shell is PID 1: when its stdin closes, the kernel ends the whole cluster.
        # The second address is for getaddrinfo(AI_ADDRCONFIG), which ignores 127.0.0.1.
        init = start(
            "init",
            "unshare --net --uts --pid --fork --mount-proc",
            f"""
            ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname login
            mkdir {root}/dev; mount -t tmpfs -o mode=755 dev {root}/dev; cp -ax /dev/. {root}/dev
            for one in pts shm; do mount --rbind /dev/$one {root}/dev/$one; done
            ln -sfn {root}/syslog {root}/dev/log; mount --rbind {root}/dev /dev
            mount --bind {root}/hosts /etc/hosts; touch {root}/ready; cat; exit""",
        )
        try:
            _wait((root / "ready").exists, root)
            enter = f"nsenter -t {init.pid} -n -u -m --pid=/proc/{init.pid}/ns/pid_for_children"
            start(
                "munged",
                enter,
                f"""cd {root}; exec munged -F -S {root}/munge.sock \
                --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed""",
            )
            _wait((root / "munge.sock").exists, root)
            start("slurmctld", enter, "exec slurmctld -D -i")
            for name, disk in disks.items():
                start(
                    name,
                    f"{enter} unshare --mount --uts",
                    f"""hostname {name}; mount -t tmpfs -o mode=755 run /run
                    mount --bind {disk} {root}/scratch; exec slurmd -D -N {name}""",
                )
            path_var = os.environ.get("PATH", _PATH)
            for name in _CLIENTS:  # Stand-ins that enter the namespaces, then leave PATH.
                (root / "bin" / name).write_text(
                    f"#!/bin/sh\nPATH={shlex.quote(path_var)}; u=${{MINISLURM_USER:-root}}\n"
                    f'exec {enter} env -C "$PWD" setpriv --reuid="$u" --regid="$(id -g "$u")" '
                    f'--init-groups {name} "$@"\n'
                )
                (root / "bin" / name).chmod(0o755)
            client = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
            client |= {**env, "PATH": f"{root}/bin:{path_var}"}
            sinfo = ["sinfo", "-hN", "-o%T"]
            _wait(
                lambda: (
                    subprocess.run(sinfo, env=client, capture_output=True).stdout.split()
                    == [b"idle"] * nodes
                ),
                root,
            )
            yield Cluster(root, root / "scratch", disks, client, log_socket)
        finally:
            init.communicate()
