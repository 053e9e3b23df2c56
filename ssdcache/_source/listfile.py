"""List files: DALI's `name label` lines, bare names, and tables with a header."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, NoReturn

LONGEST_LINE = 16384
_HEADER_WITHIN = 20  # rows
_BLOCK = 1 << 20
_LABELS = range(-(2**31), 2**31)  # DALI's labels are int32

# Headers are compared without case, spaces or punctuation. A vague one counts if no clear one does.
_NAME_COLUMNS = (
    {"filename", "filepath", "path", "file", "fname", "imagepath", "imgpath", "imagename"}
    | {"imagefile", "relpath", "relativepath", "audiopath", "videopath", "filenames", "paths"},
    {"image", "img", "url", "uri", "imageurl", "audio", "video", "name", "imageid", "files"},
)
_LABEL_COLUMNS = (
    {"label", "labels", "labelid"},
    {"target", "class", "classid", "classidx", "classindex", "y"},
    {"classname", "labelname", "category", "categoryid"},
)

_DALI_LINE = re.compile(r"^([^\n]*\S)[ \t]+([0-9]{1,9})[ \t]*$", re.MULTILINE | re.ASCII)
_NUMBERED = re.compile(r"(.*\S)[ \t]+([-+]?[0-9]+)", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|[0-9]*[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average")
_SUFFIX = r"\.(?=[0-9]*[A-Za-z])[A-Za-z0-9]{1,8}[\"']?"
_WORDED = re.compile(rf"(.*?{_SUFFIX})(?:\s*[,;]\s*|\s+)(.*)")
_HAS_SUFFIX = re.compile(rf".*{_SUFFIX}")

Label = int | str | None


class Rows(NamedTuple):
    names: list[str]
    labels: list[int] | list[str]  #: -1 where the list has none


@dataclass(frozen=True)
class Format:
    name_column: str | None = None
    label_column: str | None = None
    names_only: bool = False  #: a whole line is a name, as for DALI's NumPy reader
    ignore_labels: bool = False  #: a table needs no label column


class ListFile:
    def __init__(self, file: BinaryIO, shown: str, form: Format) -> None:
        # Bytes that are not UTF-8 pass through, since they may be exactly what a file is called.
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        self._shown, self._form = shown, form
        self._first: tuple[int, Label] | None = None

    def rows(self, exists: Callable[[str], bool]) -> Iterator[Rows]:
        """Yield the samples. `exists` settles whether an odd name is meant to the letter."""
        blocks = self._blocks()
        first = next(blocks, (1, ""))
        blocks = itertools.chain([first], blocks)
        header = self._header(first[1].split("\n", 200)[:-1])
        found = self._table(blocks, *header) if header else self._lines(blocks)
        literal = None
        for names, labels in found:
            joined = "\n" + "\n".join(names)
            if any(mark in joined for mark in ("\n ", "\n\t", '\n"', "\n'", "\\")):
                tidied = list(map(_tidy, names))
                odd = next((name for name, tidy in zip(names, tidied) if name != tidy), None)
                if literal is None and odd is not None:
                    literal = exists(odd)
                names = names if literal else tidied
            yield Rows(names, labels)
        if self._first is None:
            raise ValueError(f"{self._shown} lists no files.")

    def _fail(self, line: int, cause: str) -> NoReturn:
        raise ValueError(f"{self._shown}, line {line}: {cause}")

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """Yield runs of whole lines, with the number of the first."""
        number = 1
        while block := self._text.read(_BLOCK):
            block += "" if block.endswith("\n") else self._text.readline(LONGEST_LINE + 1)
            block += "" if block.endswith("\n") else "\n"
            if "\0" in block:
                line = number + block.count("\n", 0, block.index("\0"))
                self._fail(line, "it holds NUL bytes, as UTF-16 does. Save it as UTF-8 text.")
            start = 0
            while start < len(block):
                if not (end := block.rfind("\n", start, start + LONGEST_LINE + 1) + 1):
                    line = number + block.count("\n", 0, start)
                    self._fail(line, f"it is longer than the limit of {LONGEST_LINE} characters.")
                start = end
            yield number, block
            number += block.count("\n")

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]] | None:
        """Return the header's line number, delimiter and cells, if the file is a table."""
        given = self._form.name_column
        known = {_column(given)} if given else set().union(*_NAME_COLUMNS)
        filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        filled = filled[:_HEADER_WITHIN]
        if not given and all(_DALI_LINE.match(line) for _, line in filled):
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

    def _table(
        self, blocks: Iterable[tuple[int, str]], header: int, mark: str, columns: list[str]
    ) -> Iterator[Rows]:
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

        def samples() -> Iterator[tuple[int, str, Label]]:
            line = header + 1
            try:
                for row in table:
                    row = [cell.strip() for cell in row]
                    if any(row) and row != columns and not _is_comment(row):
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

        rows = samples()
        while some := list(itertools.islice(rows, 50_000)):
            yield self._checked(some)

    def _lines(self, blocks: Iterable[tuple[int, str]]) -> Iterator[Rows]:
        for number, block in blocks:
            pairs = [] if self._form.names_only else _DALI_LINE.findall(block)
            if pairs and len(pairs) == block.count(
                "\n"
            ):  # the usual case, without a loop in Python
                self._checked([(number, pairs[0][0], pairs[0][1])])
                yield Rows([name for name, _ in pairs], [int(label) for _, label in pairs])
            else:
                lines = enumerate(block.split("\n"), number)
                yield self._checked([row for at, line in lines if (row := self._line(at, line))])

    def _line(self, number: int, line: str) -> tuple[int, str, Label] | None:
        line = line.rstrip(" \t\f\v")
        if self._form.names_only:
            return (number, line, None) if line.strip() else None
        name, label = _split_line(line)
        if number == 1 and _is_heading(line.split()):
            return None
        if not line.strip(" \t,;\x1a\xa0") or (label is None and _is_comment([line.strip()])):
            return None
        if not _NUMBERED.fullmatch(line):
            unclear = label is None and not _HAS_SUFFIX.fullmatch(name)
            if (unclear and re.search(r"[\s,;]", name.strip())) or re.search(
                "[;\t]|,.", label or ""
            ):
                self._fail(
                    number,
                    f"cannot tell the name from the label in {line[:80]!r}. Put a tab between "
                    "them or, for a table, add a header such as 'filename,label' or name its "
                    "columns as name_column and label_column.",
                )
        return number, name, label

    def _checked(self, rows: list[tuple[int, str, Label]]) -> Rows:
        """Convert labels, and insist that all are of the first one's kind."""
        labels = []
        for number, _, label in rows:
            if isinstance(label, str) and _NUMBER.fullmatch(label):
                if "," in label or not float(label).is_integer():
                    self._fail(number, f"the label {label} is a number, but not a whole one.")
                if int(float(label)) not in _LABELS:
                    self._fail(number, f"the label {label} does not fit in 32 bits.")
                label = int(float(label))
            self._first = self._first or (number, label)
            if type(label) is not type(self._first[1]):
                self._fail(
                    number,
                    f"it has {_described(label)}, but line {self._first[0]} has "
                    f"{_described(self._first[1])}. Every line needs the same kind of label.",
                )
            labels.append(-1 if label is None else label)
        return Rows([name for _, name, _ in rows], labels)  # type: ignore[arg-type]


def encode(names: list[str]) -> list[bytes]:
    return os.fsencode("\0".join(names)).split(b"\0") if names else []


def _split_line(line: str) -> tuple[str, str | None]:
    if match := _NUMBERED.fullmatch(line):
        return match[1], match[2]
    if "\t" in line.strip():
        indent = line[: len(line) - len(line.lstrip())]
        name, _, label = line.lstrip().partition("\t")
        return indent + name.rstrip(), _unquoted(label.strip())
    if not _HAS_SUFFIX.fullmatch(line) and (match := _WORDED.fullmatch(line)):
        return match[1], _unquoted(match[2]) or None
    return line, None


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _tidy(name: str) -> str:
    return _unquoted(name.lstrip(" \t")).replace("\\", "/")


def _is_sample(line: str, mark: str) -> bool:
    """Tell a sample from a title, which may well be the list's own file name."""
    first = _cells(line, mark)[0].lower()
    return bool(_HAS_SUFFIX.fullmatch(first)) and not first.endswith((".csv", ".tsv", ".xlsx"))


def _is_heading(words: list[str]) -> bool:
    columns = (_NAME_COLUMNS, _LABEL_COLUMNS)
    return len(words) == 2 and all(_column(w) in set().union(*c) for w, c in zip(words, columns))


def _is_comment(cells: list[str]) -> bool:
    first = cells[0]
    return first.startswith("#") and not any(cells[1:]) and not _HAS_SUFFIX.fullmatch(first)


def _swallows_rows(row: list[str], mark: str, columns: list[str]) -> bool:
    """Tell a cell of several lines from an open quote that ran over the rows after it."""
    later = (line for cell in row for line in cell.split("\n")[1:])
    return any(line.count(mark) >= len(columns) - 1 and re.search(_SUFFIX, line) for line in later)


def _cells(line: str, mark: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    ]


def _column(cell: str) -> str:
    return re.sub(r"[\s_#\"'-]", "", cell).casefold()


def _columns(cells: Iterable[str]) -> set[str]:
    return set(map(_column, cells))


def _described(label: Label) -> str:
    kind = "number" if isinstance(label, int) else "text"
    return "no label" if label is None else f"the {kind} {label!r} as its label"
