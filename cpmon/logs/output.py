"""Writes result rows, by the ending of the file's name."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from cpmon.errors import InputError

ENDINGS = (".parquet", ".csv", ".jsonl")


def check_target(path: Path, inputs: Iterable[str]) -> None:
    """Refuse, before any work, a file that cannot be written or that is one of the inputs."""
    if path.suffix.lower() not in ENDINGS:
        raise InputError(f"cannot tell the format of {path}; its name must end in {', '.join(ENDINGS)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and would be overwritten; choose another name")


def write_table(rows: pl.DataFrame, path: Path) -> None:
    if path.suffix.lower() == ".parquet":
        rows.write_parquet(path)
    else:
        raise NotImplementedError
