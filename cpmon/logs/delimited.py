"""Reads CSV as text, so that ids keep their leading zeros and one bad number spoils one row only."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TextIO

import polars as pl

from cpmon.errors import InputError
from cpmon.inputs.names import Names
from cpmon.logs.reading import Findings, Reading

BLOCK = 2**24
"""How many characters are parsed at a time."""
SEARCHED_LINES = 100
_WORDS = re.compile(r"[^\W\d][\w .()%/-]*")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    line: int
    """The line of the header, counted from 1."""
    header: list[str]


def find_dialect(lines: Sequence[str], where: str, names: Names, reading: Reading) -> Dialect | None:
    """Return the line and delimiter that give the most columns known to the monitor, then the most words."""
    numbers = [reading.header] if reading.header else range(1, len(lines) + 1)
    candidates = [
        Dialect(delimiter, number, _cells(lines[number - 1], delimiter))
        for number in numbers
        if number <= len(lines) and lines[number - 1].strip()
        for delimiter in reading.delimiter or ",;\t|"
    ]
    if not candidates:
        if reading.header:
            raise InputError(f"{where} has nothing in line {reading.header}, which --read header= names")
        return None

    def merit(dialect: Dialect) -> tuple[int, int]:
        # Split at the wrong mark, a whole line would pass for one name if it starts with x_ or p_.
        words = {cell for cell in dialect.header if not re.search("[,;\t|]", cell)}
        return sum(map(names.is_known, words)), sum(bool(_WORDS.fullmatch(word)) for word in words)

    best = max(candidates, key=merit)
    if twice := [name for name, count in Counter(best.header).items() if name and count > 1]:
        raise InputError(
            f"{where}: line {best.line} names the column {twice[0][:80]!r} twice; rename one, "
            "or give --read header=LINE if the names are in another line"
        )
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def read_rows(text: TextIO, dialect: Dialect, where: str, findings: Findings) -> Iterator[pl.DataFrame]:
    """Yield the rows that follow the header, without empty ones and columns that have no name."""
    line = dialect.line
    while block := text.read(BLOCK) + text.readline():
        rows = _Block(dialect, where, line, findings)
        # Polars is several times faster, but one stray quote would make it drop or join rows.
        yield rows.by_polars(block) if _is_tidy(block, dialect.delimiter) else rows.by_csv(block, text)
        line += rows.lines


def _is_tidy(block: str, delimiter: str) -> bool:
    """Whether each pair of quotes encloses a whole cell, within one line."""
    mark = f"\\x{ord(delimiter):02x}"
    cell = rf'("([^"\n]|"")*"|[^"\n{mark}]*)'
    return '"' not in block or pl.Series([block]).str.contains(rf"\A(?:{cell}[{mark}\n])*{cell}\z").item()


class _Block:
    def __init__(self, dialect: Dialect, where: str, start: int, findings: Findings) -> None:
        self._dialect, self._where, self._start, self._findings = dialect, where, start, findings
        self._width = len(dialect.header)
        self.lines = 0

    def by_polars(self, block: str) -> pl.DataFrame:
        # A spare column catches the rows that have too many cells.
        delimiter = self._dialect.delimiter
        first = delimiter.join(f"c{place}" for place in range(self._width + 1)) + "\n"
        frame = pl.read_csv(
            (first + block).encode(),
            separator=delimiter,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        self.lines = len(frame)
        too_long = ~_is_blank(frame.to_series(self._width))
        if too_long.any():
            lines = block.split("\n")
            for row in too_long.arg_true():
                self._too_long(row + 1, lines[row])
            frame = frame.filter(~too_long)
        columns = frame.get_columns()[:-1]
        return self._rows(list(map(_without_empty, columns)) if '""' in block else columns)

    def by_csv(self, block: str, rest: TextIO) -> pl.DataFrame:
        """A cell in quotes may hold line ends, so the last row may go on into the rest of the file."""
        lines = io.StringIO(block, newline="\n").readlines()
        delimiter, width = self._dialect.delimiter, self._width
        reader = csv.reader(chain(lines, rest), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = []
        while (before := reader.line_num) < len(lines):
            try:
                row = next(reader)
            except csv.Error as error:
                lost = "".join(lines[before : reader.line_num])
                self._set_aside(
                    before + 1, f"its quotes do not close: {error}", lost, reader.line_num - before
                )
                continue
            if len(row) > width and "".join(row[width:]).strip():
                self._too_long(before + 1, lines[before])
            else:
                rows.append(row if len(row) == width else (row + [""] * width)[:width])
        self.lines = reader.line_num
        columns = [
            pl.Series(cells, dtype=pl.String) for cells in list(zip(*rows, strict=True)) or [()] * width
        ]
        return self._rows(list(map(_without_empty, columns)))

    def _too_long(self, line: int, text: str) -> None:
        self._set_aside(line, f"it has more cells than the header's {self._width}", text)

    def _set_aside(self, line: int, reason: str, text: str, count: int = 1) -> None:
        self._findings.set_aside(f"{self._where}, line {self._start + line}", reason, text, count)

    def _rows(self, columns: list[pl.Series]) -> pl.DataFrame:
        named = zip(columns, self._dialect.header, strict=True)
        frame = pl.DataFrame([column.alias(name) for column, name in named if name])
        if frame.is_empty():
            return frame
        # Files that were joined end to end repeat the header.
        for is_filler in (_is_blank, lambda column: (column == column.name).fill_null(False)):
            filler = is_filler(frame.to_series())
            for column in frame.get_columns()[1:] if filler.any() else ():
                filler &= is_filler(column)
            frame = frame.filter(~filler) if filler.any() else frame
        return self._without_total(frame)

    def _without_total(self, frame: pl.DataFrame) -> pl.DataFrame:
        for column in frame.iter_columns() if len(frame) > 1 else ():
            if (last := column[-1]) and _TOTAL.fullmatch(last) and (column == last).sum() == 1:
                self._findings.counts["Rows of totals, which were left out"] += 1
                return frame.head(-1)
            if last and not re.fullmatch(r"[\s0-9.,+-]*", last):
                break
        return frame


def _without_empty(text: pl.Series) -> pl.Series:
    return text.set(text == "", None)


def _is_blank(text: pl.Series) -> pl.Series:
    return (text.str.strip_chars() == "").fill_null(True)
