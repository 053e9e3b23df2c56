"""Recognising and reading a list file that is a table with a header."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

_HEADER_WITHIN = 20  # rows

# Headers are compared without case, spaces or punctuation. A vague one counts if no clear one does.
_NAME_COLUMNS = (
    {"filename", "filepath", "path", "file", "fname", "imagepath", "imgpath", "imagename"}
    | {"imagefile", "relpath", "relativepath", "audiopath", "videopath", "filenames", "paths"},
    {"image", "img", "url", "uri", "imageurl", "audio", "video", "name", "imageid", "files"},
    {
        subject + kind + plural
        for subject in (
            "file",
            "image",
            "img",
            "imagefile",
            "photo",
            "audio",
            "wav",
            "video",
            "full",
        )
        for kind in ("path", "name", "filename", "filepath")
        for plural in ("", "s")
    },
)
_LABEL_COLUMNS = (
    {"label", "labels", "labelid"},
    {"target", "class", "classid", "classidx", "classindex", "y"},
    {"classname", "labelname", "category", "categoryid"},
    {"classes", "targets", "categories", "classlabel", "classlabels", "classnames", "labelidx"},
)

_SUMMARIES = ("total", "totals", "grand total", "sum", "average")

DALI_LINE = re.compile(r"^([^\n]*\S)[ \t]+([0-9]{1,9})[ \t]*$", re.MULTILINE | re.ASCII)
SUFFIX = r"\.(?=[0-9]*[A-Za-z])[A-Za-z0-9]{1,8}[\"']?"
HAS_SUFFIX = re.compile(rf".*{SUFFIX}")


@dataclass(frozen=True)
class Format:
    name_column: str | None = None
    label_column: str | None = None
    names_only: bool = False  #: a whole line is a name, as for DALI's NumPy reader
    ignore_labels: bool = False  #: a table needs no label column


class TableParser:
    def __init__(self, form: Format, fail: Callable[[int, str], NoReturn]) -> None:
        self._form, self._fail = form, fail

    def header(self, lines: list[str]) -> tuple[int, str, list[str]] | None:
        """Return the header's line number, delimiter and cells, if the file is a table."""
        given = self._form.name_column
        known = {_column(given)} if given else set().union(*_NAME_COLUMNS)
        filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        filled = filled[:_HEADER_WITHIN]
        if not given and all(DALI_LINE.match(line) for _, line in filled):
            filled = []
        for place, (number, line) in enumerate(filled):
            splits = [(mark, _cells(line, mark)) for mark in ",;\t|"]
            mark, cells = max(splits, key=lambda s: (bool(known & _columns(s[1])), len(s[1])))
            if known & _columns(cells):
                samples = [at for at, above in filled[:place] if _is_sample(above, mark)]
                if samples and len(cells) == 1:
                    return None  # among bare names, a file that happens to be called "image"
                if samples:
                    self._fail(samples[0], f"this looks like a sample, but line {number} a header.")
                return number, mark, cells
        if given or self._form.label_column:
            wanted = repr(given) if given else "of file names, such as 'filename' or 'path'"
            self._fail(1, f"no header in the first {_HEADER_WITHIN} rows has a column {wanted}.")
        return None

    def _pick(
        self, line: int, cells: list[str], given: str | None, usual: Iterable[set[str]], what: str
    ) -> int | None:
        for choices in [{_column(given)}] if given else usual:
            places = [place for place, cell in enumerate(cells) if _column(cell) in choices]
            if len(places) > 1:
                both = " and ".join(repr(cells[place]) for place in places)
                self._fail(line, f"{both} could each be the {what}. Name one as {what}_column.")
            if places:
                return places[0]
        if given:
            self._fail(line, f"there is no column {given!r} among {cells}.")
        return None

    def samples(
        self, blocks: Iterable[tuple[int, str]], header: int, mark: str, columns: list[str]
    ) -> Iterator[tuple[int, str, str | None]]:
        """Yield the line number, name and label of each row below the header."""
        name_at = self._pick(header, columns, self._form.name_column, _NAME_COLUMNS, "name") or 0
        label_at = None
        if not (self._form.names_only or self._form.ignore_labels):
            label_at = self._pick(header, columns, self._form.label_column, _LABEL_COLUMNS, "label")
            if label_at is None and sum(map(bool, columns)) > 1:
                self._fail(
                    header,
                    f"none of the columns {columns} is a usual name for the label. Name one as "
                    "label_column, or keep only the column of file names.",
                )
        lines = (line + "\n" for _, block in blocks for line in block.split("\n")[:-1])
        table = csv.reader(
            itertools.islice(lines, header, None), delimiter=mark, skipinitialspace=True
        )
        line = header + 1
        try:
            for row in table:
                row = [cell.strip() for cell in row]
                if any(row) and row != columns and not is_comment(row):
                    if any(row[len(columns) :]):
                        self._fail(
                            line,
                            f"it has more cells than the header's {len(columns)}. "
                            f"Put quotes around a cell that holds {mark!r}.",
                        )
                    row += [""] * len(columns)
                    label = None if label_at is None else row[label_at]
                    if not row[name_at] or label == "":
                        self._fail(line, f"the {'label' if row[name_at] else 'name'} is empty.")
                    if row[name_at].lower().rstrip(":") in _SUMMARIES:
                        self._fail(line, "this looks like a total, not a sample. Remove it.")
                    if header + table.line_num > line and _swallows_rows(row, mark, columns):
                        self._fail(line, "a quote opens here and is not closed on this line.")
                    yield line, row[name_at], label
                line = header + table.line_num + 1
        except csv.Error as error:
            self._fail(line, f"{error}; is a quote left open?")


def _is_sample(line: str, mark: str) -> bool:
    """Tell a sample from a title, which may well be the list's own file name."""
    first = _cells(line, mark)[0].lower()
    return bool(HAS_SUFFIX.fullmatch(first)) and not first.endswith((".csv", ".tsv", ".xlsx"))


def is_heading(words: list[str]) -> bool:
    columns = (_NAME_COLUMNS, _LABEL_COLUMNS)
    return len(words) == 2 and all(_column(w) in set().union(*c) for w, c in zip(words, columns))


def is_comment(cells: list[str]) -> bool:
    first = cells[0]
    return first.startswith("#") and not any(cells[1:]) and not HAS_SUFFIX.fullmatch(first)


def _swallows_rows(row: list[str], mark: str, columns: list[str]) -> bool:
    """Tell a cell of several lines from an open quote that ran over the rows after it."""
    later = (line for cell in row for line in cell.split("\n")[1:])
    return any(line.count(mark) >= len(columns) - 1 and re.search(SUFFIX, line) for line in later)


def _cells(line: str, mark: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    ]


def _column(cell: str) -> str:
    return re.sub(r"[\s_#\"'-]", "", cell).casefold()


def _columns(cells: Iterable[str]) -> set[str]:
    return set(map(_column, cells))
