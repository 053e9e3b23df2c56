"""List files: DALI's `name label` lines, bare names, and tables with a header."""

import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, NoReturn

from ssdcache._base.location import encoded
from ssdcache._samples.labels import as_seen
from ssdcache._samples.table import (
    DALI_LINE,
    HAS_SUFFIX,
    SUFFIX,
    Format,
    TableParser,
    is_comment,
    is_heading,
)

LONGEST_LINE = 16384
_BLOCK = 1 << 20
_LABELS = range(-(2**31), 2**31)  # DALI's labels are int32

# After a name and a tab, the number in a label such as "Boeing 747" is part of the text.
_NUMBERED = re.compile(rf"(?!.*{SUFFIX} *\t\s*\S+\s)(.*\S)[ \t]+([-+]?[0-9]+)", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|[0-9]*[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDED = re.compile(rf"(.*?{SUFFIX})(?:\s*[,;]\s*|\s+)(.*)")
_LABEL_FIRST = re.compile(
    rf"[ \t]*([-+]?[0-9]+(?=[ \t,;])|[^\t,;]+?(?= *[\t,;])|\S+)[ \t,;]+(\S.*{SUFFIX})[ \t]*"
)
_LINES_TO_JUDGE_BY = 200
_ROW_NUMBERS = 20  # this many first numbers that count up by one are no labels

Label = int | str | None


class Rows(NamedTuple):
    names: list[str]
    labels: list[int] | list[str]  #: -1 where the list has none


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
        table = TableParser(self._form, self._fail)
        top = first[1].split("\n", _LINES_TO_JUDGE_BY)[:-1]
        if header := table.header(top):
            found = self._in_runs(table.samples(blocks, *header))
        elif self._has_label_first(top, exists):
            found = self._in_runs(self._label_first_lines(blocks))
        else:
            found = self._lines(blocks)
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

    def _in_runs(self, rows: Iterator[tuple[int, str, Label]]) -> Iterator[Rows]:
        while some := list(itertools.islice(rows, 50_000)):
            yield self._checked(some)

    def _has_label_first(self, top: list[str], exists: Callable[[str], bool]) -> bool:
        """Tell `2 a/1.jpg` from the bare name `01 Intro.mp3`, which only the source can."""
        lines = [(at, line) for at, line in enumerate(top, 1) if not _is_filler(at, line)]
        matches = [match for _, line in lines if (match := _LABEL_FIRST.fullmatch(line))]
        if self._form.names_only or not lines or len(matches) <= len(lines) // 2:
            return False
        some, firsts = matches[:3], [match[1] for match in matches]
        if any(HAS_SUFFIX.fullmatch(first) for first in firsts) or any(
            exists(_tidy(_split_line(match[0].rstrip())[0])) for match in some
        ):
            return False
        if not all(re.fullmatch("[-+]?[0-9]{1,18}", first) for first in firsts):
            return any(exists(_tidy(match[2])) for match in some)
        steps = {int(after) - int(before) for before, after in itertools.pairwise(firsts)}
        if (len(firsts) >= _ROW_NUMBERS and steps == {1}) or re.match(
            r"[-+.0-9]+[\t,;]", some[0][2]
        ):
            self._fail(
                lines[0][0],
                f"the first number in {some[0][0][:80]!r} may be a row number, not a label. Add a "
                "header such as 'id,label,filename', or put each name first and its label last.",
            )
        return True

    def _label_first_lines(
        self, blocks: Iterable[tuple[int, str]]
    ) -> Iterator[tuple[int, str, Label]]:
        for first, block in blocks:
            for number, line in enumerate(block.split("\n"), first):
                if _is_filler(number, line):
                    continue
                if not (match := _LABEL_FIRST.fullmatch(line)) or HAS_SUFFIX.fullmatch(match[1]):
                    self._fail(
                        number, "other lines have a label and then a name, but not this one."
                    )
                yield number, match[2], _unquoted(match[1])

    def _lines(self, blocks: Iterable[tuple[int, str]]) -> Iterator[Rows]:
        for number, block in blocks:
            pairs = [] if self._form.names_only else DALI_LINE.findall(block)
            names = [name for name, _ in pairs]
            # The usual case, without a loop in Python.
            if pairs and len(pairs) == block.count("\n") and "\t" not in "".join(names):
                name, label = pairs[0]
                self._checked([(number, name, label)])
                yield Rows(names, [int(label) for _, label in pairs])
            else:
                lines = enumerate(block.split("\n"), number)
                yield self._checked([row for at, line in lines if (row := self._line(at, line))])

    def _line(self, number: int, line: str) -> tuple[int, str, Label] | None:
        line = line.rstrip(" \t\f\v")
        if self._form.names_only:
            return (number, line, None) if line.strip() else None
        name, label = _split_line(line)
        if number == 1 and is_heading(line.split()):
            return None
        if not line.strip(" \t,;\x1a\xa0") or (label is None and is_comment([line.strip()])):
            return None
        if not _NUMBERED.fullmatch(line):
            unclear = label is None and not HAS_SUFFIX.fullmatch(name)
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
            if isinstance(label, str) and not label.isascii() and _NUMBER.fullmatch(as_seen(label)):
                label = as_seen(label)
            if isinstance(label, str) and _NUMBER.fullmatch(label):
                if "," in label or not float(label).is_integer():
                    self._fail(number, f"the label {label} is a number, but not a whole one.")
                if int(float(label)) not in _LABELS:
                    self._fail(number, f"the label {label} does not fit in 32 bits.")
                label = int(float(label))
            self._first = self._first or (number, label)
            first_line, first_label = self._first
            if type(label) is not type(first_label):
                self._fail(
                    number,
                    f"it has {_described(label)}, but line {first_line} has "
                    f"{_described(first_label)}. Every line needs the same kind of label.",
                )
            labels.append(-1 if label is None else label)
        return Rows([name for _, name, _ in rows], labels)  # type: ignore[arg-type]


def encode(names: list[str]) -> list[bytes]:
    return encoded("\0".join(names)).split(b"\0") if names else []


def _is_filler(number: int, line: str) -> bool:
    """Tell whether a line of a list with the label first is blank, a comment or its heading."""
    if not line.strip(" \t,;\x1a\xa0") or is_comment([line.strip()]):
        return True
    return number == 1 and is_heading(line.split()[::-1])


def _split_line(line: str) -> tuple[str, str | None]:
    if match := _NUMBERED.fullmatch(line):
        return match[1], match[2]
    if "\t" in line.strip():
        indent = line[: len(line) - len(line.lstrip())]
        name, _, label = line.lstrip().partition("\t")
        return indent + name.rstrip(), _unquoted(label.strip())
    if not HAS_SUFFIX.fullmatch(line) and (match := _WORDED.fullmatch(line)):
        return match[1], _unquoted(match[2]) or None
    return line, None


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _tidy(name: str) -> str:
    return _unquoted(name.lstrip(" \t")).replace("\\", "/")


def _described(label: Label) -> str:
    kind = "number" if isinstance(label, int) else "text"
    return "no label" if label is None else f"the {kind} {label!r} as its label"
