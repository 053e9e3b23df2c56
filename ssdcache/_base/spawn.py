"""Starting the processes that serve a job, and knowing who is at their sockets."""

import os
import socket
import struct
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence

from ssdcache._base.cluster import FOLDER_VARIABLE, peer_folder

NODE_SERVER = "node-server"  #: as its first argument, this makes a helper the node server
# The C extension needs it, and none of the user's threads run in a helper.
_WITH_THE_GIL = ["-X", "gil=1"] if sysconfig.get_config_var("Py_GIL_DISABLED") else []

#: Hold it while a helper's sockets are open here. A child forked meanwhile would keep them alive.
starting = threading.Lock()
os.register_at_fork(
    before=starting.acquire, after_in_parent=starting.release, after_in_child=starting.release
)


def helper_environment() -> dict[str, str]:
    """A helper works in "/", so no path in it may be relative."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    folder = {FOLDER_VARIABLE: peer_folder()} if os.environ.get(FOLDER_VARIABLE) else {}
    return {**os.environ, **folder, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def start_helper(
    arguments: Sequence[object],
    descriptor: int,
    stdin: int = subprocess.DEVNULL,
    stderr: int | None = None,
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, *_WITH_THE_GIL, "-m", "ssdcache._helper", *map(str, arguments)],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=[descriptor],
        cwd="/",
        env=helper_environment(),
    )


def own_user_at(connection: socket.socket) -> int:
    """Return the pid at a Unix socket's other end, which must be our user's."""
    facts = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, uid, _ = struct.unpack("3i", facts)
    if uid != os.geteuid():
        raise PermissionError(f"the helper's socket is in use by uid {uid}")
    return int(pid)
