"""Telling `srun -n8 --pty bash` from a step whose eight tasks all run our program.

Slurm's variables are the same in both. `--pty` starts every task, and gives task 0 the terminal
and the others /dev/null, so a shell that waits for typing survives only in task 0. SLURM_PTY_PORT
alone proves nothing: `srun --pty python train.py` has it, and so has every step that is started
from such a shell.
"""

import contextlib
import functools
import os
import re

_SHELL = re.compile(r"-?(ba|da|z|k|c|tc|fi|a)?sh")
_PYTHON = re.compile(r"python[0-9.]*")
_TAKES_A_VALUE = ("--rcfile", "--init-file", "-o", "-O")


def prompt_environment() -> dict[str, str] | None:
    """Return the variables that srun's interactive shell began with, if we were typed into it."""
    if not os.environ.get("SLURM_PTY_PORT") or os.environ.get("SLURM_PROCID") != "0":
        return None
    task = os.environ.get("SLURM_TASK_PID", "")
    return _find_prompt(int(task)) if task.isdecimal() else {}


@functools.cache
def _find_prompt(task: int) -> dict[str, str] | None:
    import psutil  # here, since it would add a fifth to the start of `ssdcache run`

    # The shell is the task itself, or lies between it and us, as under `apptainer shell`.
    own = psutil.Process()
    line = [own.pid, *(parent.pid for parent in own.parents())]
    between = line[: line.index(task)] if task in line else []
    for pid in (task, *reversed(between)):
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            on_terminal = os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/")
            if on_terminal and _waits_for_typing(process.cmdline() or [""]):
                return process.environ()
    return None


def _waits_for_typing(command: list[str]) -> bool:
    program, arguments = os.path.basename(command[0]), command[1:]
    if _PYTHON.fullmatch(program):
        return not arguments
    return bool(_SHELL.fullmatch(program)) and all(
        word.startswith("-") or before in _TAKES_A_VALUE for before, word in zip(command, arguments)
    )
