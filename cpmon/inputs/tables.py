"""Whatever users hold rows in, as a Polars frame."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from cpmon.errors import InputError

Rows: TypeAlias = Any
"""A Polars or pandas frame, a dict of arrays, or a list of dicts."""
MAX_COLUMNS = 20_000
_PANDAS_NULLS = ("NAType", "NaTType")


def to_frame(rows: Rows) -> pl.DataFrame:
    """Convert rows without losing any: a column of mixed types becomes text, to be read cell by cell."""
    if isinstance(rows, pl.DataFrame | pl.LazyFrame):
        return rows.collect() if isinstance(rows, pl.LazyFrame) else rows
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        named_index = [name for name in rows.index.names if name is not None and name not in rows.columns]
        rows = rows.reset_index(named_index) if named_index else rows
        columns = [(name, _from_pandas(column)) for name, column in rows.items()]
    elif isinstance(rows, Mapping):
        columns = list(rows.items())
    elif isinstance(rows, Sequence) and all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        names = dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)
        columns = [(name, [row.get(name) for row in rows]) for name in names]
    else:
        raise InputError(
            "rows must be a Polars or pandas frame, a dict of arrays or a list of dicts, "
            f"but this is a {type(rows).__name__}{' of other things' if isinstance(rows, list) else ''}"
        )

    series = [_series(str(name), values) for name, values in columns]
    if len({len(column) for column in series}) > 1:
        lengths = ", ".join(f"{column.name} has {len(column)}" for column in series)
        raise InputError(f"all columns must have the same number of rows, but {lengths}")
    if len({column.name for column in series}) < len(series):
        raise InputError("two columns have the same name; rename or drop one")
    return pl.DataFrame(series)


def _from_pandas(column: Any) -> Any:
    if getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert(None)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    return column.to_numpy(dtype=object, na_value=None)


def _series(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    values = _from_pandas(values) if hasattr(values, "iloc") else values
    if isinstance(values, np.ndarray) and values.ndim and values.dtype.kind != "O":
        values = values.astype("M8[us]") if values.dtype.kind == "M" else values
        return pl.Series(name, values[:, 0] if values.shape[1:] == (1,) else values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"column {name!r} must hold one value per row; put a single row in a list: [row]")

    values = list(values)
    types = set(map(type, values)) - {type(None)}
    if any(hasattr(kind, "tolist") for kind in types):
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        types = set(map(type, values)) - {type(None)}
    try:
        if types == {int, float} and all(abs(value) < 2**53 for value in values if type(value) is int):
            return pl.Series(name, values, pl.Float64)
        if len(types) <= 1 and not types & {list, tuple, set, frozenset, dict}:
            series = pl.Series(name, values)
            if series.dtype != pl.Object:
                return series
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        pass
    return pl.Series(name, [as_text(value) for value in values], pl.String)


def as_text(value: Any) -> str | None:
    """Spell a cell as text. A whole number has no decimal point, so that 7, 7.0 and "7" agree."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or type(value).__name__ in _PANDAS_NULLS:
        return None
    if isinstance(value, float | np.floating) and np.isnan(value):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple | set | frozenset | dict):
        plain = {_key(key): item for key, item in value.items()} if isinstance(value, dict) else list(value)
        return json.dumps(plain, default=_for_json)
    return str(value)


def _key(key: Any) -> Any:
    return key if isinstance(key, str | int | float | None) else as_text(key)


def _for_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.number | np.ndarray) else str(value)
