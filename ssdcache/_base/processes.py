"""What became of another process."""

import os
import signal
import threading
import time

import psutil

#: Terminals and schedulers send these to a whole job. What they mean is for the trainer to decide,
#: so the processes that serve it block them, and end when it does.
JOB_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG),
)

_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def _status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


def is_alive(pid: int) -> bool:
    return _status(pid) not in _ENDED


def is_working(pid: int) -> bool:
    """Tell whether waiting for a process makes sense: it is neither gone nor stopped."""
    return _status(pid) not in (*_ENDED, psutil.STATUS_STOPPED)


def started_at() -> int:
    """Return when this process started, in ns since 1970. psutil's figure can be a second off."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    since_boot = ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - max(0, time.clock_gettime_ns(time.CLOCK_BOOTTIME) - since_boot)


def exit_with(pid: int) -> None:
    """End this process when another ends, however that happens."""

    def watch() -> None:
        while is_alive(pid):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="ssdcache-parent", daemon=True).start()
