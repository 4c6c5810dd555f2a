"""How the cells of a column are read as ids, numbers, times, categories and classes.

A column's reader returns floats and marks what it could not read. Null is NaN, and is not a fault here.
"""

import ast
import json
import re
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from pydantic_core import from_json

from cpmon.engine.jit import Bools, Floats
from cpmon.engine.keys import key_of, keys_of
from cpmon.inputs import dates
from cpmon.inputs.tables import as_text

NULLS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n")
NAN = float("nan")
_COUNT = re.compile(r"-?\d+(\.\d*)?([eE][+-]?\d+)?")
_PYTHON_DICT = re.compile(r"\s*\[*\{('|\d+:|np\.)")
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\(([^()]*)\)")


class Cells(NamedTuple):
    values: Floats
    unreadable: Bools | None = None


def texts(column: pl.Series) -> pl.Series:
    """Return the column as `as_text` spells it."""
    if column.dtype.is_float():
        column = column.fill_nan(None)
        whole = column.cast(pl.Int64, strict=False)
        text = whole.cast(pl.String).zip_with((whole == column).fill_null(False), column.cast(pl.String))
        # Polars and Python differ in when and how they write an exponent.
        odd = ((column != 0) & ~column.abs().is_between(1e-4, 1e15)).arg_true()
        return text.scatter(odd, [*map(as_text, column.gather(odd).to_numpy())]) if len(odd) else text
    if isinstance(column.dtype, pl.Datetime):
        pattern = "%Y-%m-%d %H:%M:%S%.6f" + "%:z" * bool(column.dtype.time_zone)
        return column.dt.to_string(pattern).str.replace(".000000", "", literal=True)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        return pl.Series(column.name, [as_text(value) for value in column.to_list()], pl.String)
    return column.cast(pl.String)


def keys(column: pl.Series) -> Floats:
    """Return the key of each id, of shape (rows, 2). Spaces around an id do not count."""
    text = texts(column)
    text = (text if column.dtype.is_integer() else text.str.strip_chars()).fill_null("")
    joined = np.frombuffer(text.str.join().cast(pl.Binary).item(), np.uint8)
    return keys_of(joined, text.str.len_bytes().to_numpy().astype(np.int64))


def key(name: Any) -> tuple[float, float]:
    """Return the key of one id."""
    text = (as_text(name) or "").strip().encode()
    return key_of(text, 0, len(text)) if text else (NAN, NAN)


def is_null(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().is_in(NULLS).fill_null(True)


def numbers(column: pl.Series) -> Cells:
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        return Cells(column.cast(pl.Float64).to_numpy())
    if column.dtype in (pl.Datetime, pl.Date):
        return times(column)
    text = texts(column)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() == text.null_count():
        return Cells(values.to_numpy())
    failed = (values.is_null() & text.is_not_null()).arg_true()
    rest = plain_numbers(text.gather(failed)).str.to_lowercase().replace({"true": "1", "false": "0"})
    respelled, unreadable = rest.cast(pl.Float64, strict=False), np.zeros(len(text), np.bool_)
    unreadable[failed.to_numpy()] = (respelled.is_null() & ~is_null(rest)).to_numpy()
    return Cells(values.scatter(failed, respelled).to_numpy(), unreadable)


def plain_numbers(text: pl.Series) -> pl.Series:
    """Respell what leaves no doubt: wide digits, gaps between thousands, and the ways to write a minus."""
    if not text.str.contains(r"[^0-9.,eE+-]|-$").any():
        return text
    text = text.str.normalize("NFKC").str.strip_chars().str.replace("\u2212", "-", literal=True)
    grouped = text.str.contains(r"^[(+-]?[0-9]{1,3}([ '\u{2019}][0-9]{3})+([.,][0-9]*)?[)-]?$")
    text = text.str.replace_all(r"[ '\u{2019}]", "").zip_with(grouped.fill_null(False), text)
    return text.str.replace(r"^\(([0-9.,]+)\)$|^([0-9.,]+)-$", "-${1}${2}")


def times(column: pl.Series) -> Cells:
    """Return seconds since 1970. A time without a zone is taken as UTC."""
    if column.dtype in (pl.Datetime, pl.Date):
        return Cells(column.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6)
    if not column.dtype.is_numeric():
        text = texts(column)
        if (counts := text.cast(pl.Float64, strict=False)).null_count() > text.null_count():
            return _spelled_times(text)
        column = counts
    values = numbers(column).values
    return Cells(values / _per_second(values), np.isinf(values))


def moments(column: pl.Series) -> pl.Series:
    """Return times as whole microseconds, so that all spellings of one are the same part of an id."""
    return pl.Series(column.name, np.rint(times(column).values * 1e6)).cast(pl.Int64, strict=False)


def moment(value: Any) -> int | None:
    """As `moments`, for one time."""
    return None if np.isnan(time := seconds(value)) else round(time * 1e6)


def _spelled_times(text: pl.Series) -> Cells:
    counts = dates.iso_microseconds(text)
    values = counts.cast(pl.Float64).to_numpy() / 1e6
    if counts.null_count() == text.null_count():
        return Cells(values)
    rest = by_value(text.set(counts.is_not_null(), None), seconds)
    return Cells(np.fmax(values, rest.values), rest.unreadable)


def _per_second(count: Any) -> Any:
    """Counts since 1970 that would pass the year 5000 in seconds are milli-, micro- or nanoseconds."""
    size = abs(count)
    return 1000.0 ** (1 * (size > 1e11) + (size > 1e14) + (size > 1e17))


def seconds(value: Any, order: str | None = None, zone: str | None = None) -> float:
    """Read one time, as `dates.parse` does. Raises ValueError if it is none."""
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in NULLS:
            return NAN
        is_count = "%" not in (order or "") and _COUNT.fullmatch(text)
        value = float(text) if is_count else dates.parse(text, order, zone)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return dates.seconds(moment, zone)
    if value is not None and abs(value) == np.inf:
        raise ValueError(value)
    return NAN if value is None else float(value / _per_second(value))


@lru_cache(maxsize=4096)
def category(text: str | None) -> float:
    """Return a category's code: a hash, so that it needs no state, that a 32-bit float holds exactly.

    Case and the way that accents are stored make no difference. "None" is a category, as in no holiday.
    """
    text = unicodedata.normalize("NFKC", text or "").strip().casefold()
    return NAN if text in NULLS and text != "none" else float(zlib.crc32(text.encode()) & 0xFFFFFF)


def is_categorical(column: pl.Series) -> bool | None:
    """Whether most of a feature's values are not numbers. None if it has no values."""
    values, unreadable = numbers(column)
    text, readable = 0 if unreadable is None else unreadable.sum(), np.count_nonzero(~np.isnan(values))
    return bool(text > readable or column.dtype in (pl.Categorical, pl.Enum)) if text + readable else None


def parsed(cell: Any) -> Any:
    """Read text that holds JSON, dicts as pandas writes them, or numbers as NumPy does. Other cells stay."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return from_json(cell)
    except ValueError:
        try:
            if _PYTHON_DICT.match(cell):
                return ast.literal_eval(_NUMPY_SCALAR.sub(r"\1", cell.strip()))
            return [float(word) for word in cell.strip("[] ").replace(",", " ").split()]
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return cell


def names_in(text: str | None) -> list[str] | None:
    """Read a set of classes: a JSON array, or names parted by commas, semicolons or bars."""
    if text is None or text.strip().lower() in NULLS:
        return None
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError):
        listed = None
    if isinstance(listed, list):
        return [name for item in listed if (name := as_text(item)) is not None]
    return [name for part in re.split("[,;|]", text.strip(" []{}()")) if (name := part.strip(" '\""))]


def by_value(
    column: pl.Series, read: Callable[[str | None], float | Sequence[float]], width: int = 0
) -> Cells:
    """Read each distinct text once. `read` gives a number, or `width` of them, or raises ValueError."""
    text = texts(column)
    distinct = text.drop_nulls().unique(maintain_order=True)
    table = np.full((len(distinct) + 1, max(width, 1)), NAN)
    unreadable = np.zeros(len(distinct) + 1, np.bool_)
    for place, value in enumerate(distinct.to_list()):
        try:
            table[place] = read(value)
        except (ValueError, OverflowError) as error:
            if type(error) not in (ValueError, OverflowError):
                raise
            unreadable[place] = True
    places = text.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    return Cells(table[places] if width else table[places, 0], unreadable[places])
