"""Joins the pieces of a log into chunks of a good size that all have the same columns and types."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import polars as pl

from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.names import plain
from cpmon.inputs.tables import MAX_COLUMNS
from cpmon.logs.logfile import CHUNK_CELLS

ENOUGH_ROWS = 100_000
KEPT_BYTES = 2**27
"""A log that takes more memory than this is read twice: once for its columns, and once for its rows."""


class Columns:
    """The columns of all pieces so far. Files that spell a name in another case share the column."""

    def __init__(self, ids: set[str]) -> None:
        self._ids = ids
        self.types: dict[str, pl.DataType] = {}

    def add(self, frame: pl.DataFrame) -> None:
        for name, column in self._by_name(frame).items():
            known, new = self.types.get(name, pl.Null()), column.dtype
            if known == pl.Null:
                self.types[name] = new
            elif new not in (known, pl.Null):
                # As floats, long ids would lose digits.
                numeric = known.is_numeric() and new.is_numeric() and plain(name) not in self._ids
                self.types[name] = pl.Float64() if numeric else pl.String()
        if len(self.types) > MAX_COLUMNS:
            raise InputError(f"the log has more than {MAX_COLUMNS:,} different columns, which is the limit")

    def conform(self, frame: pl.DataFrame) -> pl.DataFrame:
        given, blank = self._by_name(frame), pl.repeat(None, len(frame), eager=True)
        return pl.DataFrame(
            [_as(given.get(name, blank), dtype).alias(name) for name, dtype in self.types.items()]
        )

    def _by_name(self, frame: pl.DataFrame) -> dict[str, pl.Series]:
        present = set(frame.columns)
        absent = {plain(name): name for name in self.types if name not in present}
        return {
            column.name if column.name in self.types else absent.pop(plain(column.name), column.name): column
            for column in frame.iter_columns()
        }


def _as(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return (
        column if column.dtype == dtype else cells.texts(column) if dtype == pl.String else column.cast(dtype)
    )


def like_first(pieces: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the pieces of one table, all with the columns and types of the first."""
    columns = Columns(set())
    for piece in pieces:
        if not columns.types:
            columns.add(piece)
        yield columns.conform(piece)


def aligned(
    pieces: Iterable[pl.DataFrame], again: Callable[[], Iterable[pl.DataFrame]], ids: set[str]
) -> Iterator[pl.DataFrame]:
    """Yield the pieces with the columns of all. A column may first appear in the last of them."""
    columns, size = Columns(ids), 0.0
    kept: deque[pl.DataFrame] = deque()
    for piece in pieces:
        columns.add(piece)
        size += piece.estimated_size()
        kept.append(piece)
        if size > KEPT_BYTES:
            kept.clear()
    while kept:
        yield columns.conform(kept.popleft())
    if size > KEPT_BYTES:
        yield from map(columns.conform, again())


def joined(pieces: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Join small pieces, such as those of a folder of hourly files."""
    gathered, rows = [], 0
    for piece in pieces:
        gathered.append(piece)
        rows += len(piece)
        if rows >= ENOUGH_ROWS or rows * piece.width >= CHUNK_CELLS // 2:
            yield pl.concat(gathered, rechunk=len(gathered) > 1)
            gathered, rows = [], 0
    if gathered:
        yield pl.concat(gathered, rechunk=True)
