"""Writes result rows, by the ending of the file's name."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import polars as pl

from cpmon.errors import InputError
from cpmon.logs.paths import expand

_FORMULA = r"^(\s*[=+\-@\u{ff1d}\u{ff0b}\u{ff0d}\u{ff20}]|[\t\r\n])"
_NUMBER = r"^[+-]?[0-9]+(\.[0-9]+)?$"


def _member(name: str, dtype: pl.DataType) -> pl.Expr:
    """Spell a cell as a member of a JSON object. JSON has no infinity, so that is written as text."""
    cell = pl.selectors.by_name(name).as_expr()
    member = pl.struct(cell).struct.json_encode().str.strip_prefix("{").str.strip_suffix("}")
    if not dtype.is_float():
        return member
    word = pl.when(cell > 0).then(pl.lit('"Infinity"')).otherwise(pl.lit('"-Infinity"'))
    return pl.when(cell.is_infinite()).then(f"{json.dumps(name)}:" + word).otherwise(member)


def _json_lines(rows: pl.LazyFrame, path: Path) -> None:
    members = [_member(name, dtype) for name, dtype in rows.collect_schema().items()]
    lines = rows.select("{" + pl.concat_str(members, separator=",") + "}")
    lines.sink_csv(path, include_header=False, quote_style="never")


def _csv_cell(name: str, dtype: pl.DataType) -> pl.Expr:
    cell = pl.selectors.by_name(name).as_expr()
    if dtype.is_nested():
        member = pl.struct(cell.alias("_")).struct.json_encode()
        return pl.when(cell.is_not_null()).then(member.str.strip_prefix('{"_":').str.strip_suffix("}"))
    if dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cell
    # A spreadsheet would run such text as a formula. After an apostrophe it stays text.
    text = cell.cast(pl.String)
    return pl.when(text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).then("'" + text).otherwise(text)


def _csv(rows: pl.LazyFrame, path: Path) -> None:
    cells = [_csv_cell(name, dtype).alias(name) for name, dtype in rows.collect_schema().items()]
    rows.select(cells).sink_csv(path)


_WRITERS: dict[str, Callable[[pl.LazyFrame, Path], None]] = {
    ".parquet": lambda rows, path: rows.sink_parquet(path),
    ".csv": _csv,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}


def check_target(path: Path, inputs: Iterable[str]) -> None:
    """Refuse, before any work, a file that cannot be written or that is one of the inputs."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot tell the format of {path}; its name must end in {', '.join(_WRITERS)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(path.samefile(file) for source in inputs for file in expand(source)):
        raise InputError(f"{path} is also an input, and would be overwritten; choose another name")


def write_table(rows: pl.DataFrame | pl.LazyFrame, path: Path) -> None:
    """Write the rows. A file of that name is replaced only once the new one is whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}").absolute()
    try:
        _WRITERS[path.suffix.lower()](rows.lazy(), draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
