"""Reads and writes tables, by the ending of the file's name."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.logs.tables import Rows, to_frame


def _csv(path: Path) -> pl.DataFrame:
    # As text, ids keep their leading zeros, and one unreadable number spoils one row only.
    return pl.read_csv(path, infer_schema=False, glob=False)


def _json_lines(path: Path) -> pl.DataFrame:
    import json

    return to_frame([json.loads(line) for line in path.read_bytes().splitlines() if line.strip()])


_READERS: dict[str, Callable[[Path], pl.DataFrame]] = {
    ".parquet": lambda path: pl.read_parquet(path, glob=False),
    ".csv": _csv,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}


class Reader:
    """Reads the logs of one monitor."""

    def __init__(
        self, config: Config, format: str | None = None, reading: Mapping[str, Any] | None = None
    ) -> None:
        if format or reading:
            raise InputError(f"unknown log format {format!r}")

    def predictions(self, source: Rows) -> Iterator[pl.DataFrame]:
        """Yield the rows of a log in file order, in chunks that all have the same columns."""
        yield _table(source)

    def labels(self, source: Rows) -> Iterator[pl.DataFrame]:
        """Yield labels that are logged apart, likewise."""
        yield _table(source)


def _table(source: Rows) -> pl.DataFrame:
    """Return rows that are given as such, as a file's path, or as a list of paths."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(paths, Sequence) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return pl.concat([_read(Path(path)) for path in paths], how="diagonal_relaxed")
    return to_frame(source)


def _read(path: Path) -> pl.DataFrame:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"cannot tell the format of {path}; its name must end in {', '.join(_READERS)}")
    try:
        return reader(path)
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
