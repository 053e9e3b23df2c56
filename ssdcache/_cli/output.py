"""What the commands print and how they exit."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click

FAILED, INVALID, DID_NOT_FIT, DEADLINE = 1, 2, 3, 4


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on, since file names can hold anything."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Align the first column to the left and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]


def emit(as_json: bool, facts: dict[str, Any], lines: Iterable[str]) -> None:
    click.echo(json.dumps(facts) if as_json else "\n".join(map(printable, lines)))
