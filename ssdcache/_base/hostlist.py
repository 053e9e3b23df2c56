"""Slurm's compressed node lists. Asking scontrol from every prolog would load the controller."""

import itertools
import re


def expand(hostlist: str) -> list[str]:
    """Return the names in a list such as `gpu[01-03,7],rack[1-2]n[1-2]`, in its order."""
    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        names += ["".join(parts) for parts in itertools.product(*choices)]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for first, _, last in (one.partition("-") for one in ranges.split(",")):
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers
