"""Turns nested values into the columns that the settings name: `interval.0`, `result.price`, `p_cat`."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl
from pydantic_core import from_json

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.names import Names, plain
from cpmon.inputs.tables import as_text, to_frame
from cpmon.logs.logfile import MAX_COLUMNS


def flatten(name: str, value: Any, whole: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield each leaf under its path. A list of one value is that value. Paths in `whole` stay whole.

    >>> dict(flatten("out", {"band": [2, 4], "price": [3], "set": ["a"]}, {"out.set"}))
    {'out.band.0': 2, 'out.band.1': 4, 'out.price': 3, 'out.set': ['a']}
    """
    if not isinstance(value, list | dict) or plain(name) in whole:
        yield name, value
    elif isinstance(value, list) and len(value) == 1:
        yield from flatten(name, value[0], whole)
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(f"{name}.{key}", item, whole)


class Mapper:
    """Spreads the nested columns that the settings ask for, and names the classes of probabilities."""

    def __init__(self, config: Config, classes: Sequence[str] = ()) -> None:
        self.names, self._prefix, self._classes = Names(config), config.probabilities.strip(), list(classes)
        self._single = self.names.of("prediction", "lower", "upper") | {self.names.prefix}
        self.whole = self.names.of("set")

    def wants(self, name: str) -> bool:
        """Whether a nested value of this name is to be spread."""
        return plain(name) in self._single or self.names.is_feature(name) or self.names.reaches_into(name)

    def spreads(self, column: pl.Series) -> bool:
        return self.wants(column.name) and _is_nested(column)

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        columns: dict[str, pl.Series] = {}
        for column in frame.iter_columns():
            parts = self._spread(column) if self.spreads(column) else [column]
            columns |= {part.name: part for part in parts if part.name not in columns}
        for name in list(columns):
            # People title columns in words, as in "Label timestamp".
            joined = re.sub("[ -]", "_", plain(name))
            if joined in self.names.named and not any(plain(other) == joined for other in columns):
                columns[joined] = columns.pop(name).alias(joined)
        return pl.DataFrame(self._with_classes(list(columns.values())))

    def _spread(self, column: pl.Series) -> list[pl.Series]:
        name = column.name
        if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_numeric():
            lists = column.cast(pl.List(column.dtype.inner))
            width = int(lists.list.len().max() or 0)  # type: ignore[arg-type]
            _check_width(name, width, MAX_COLUMNS)
            paths = [name] if width == 1 else [f"{name}.{place}" for place in range(width)]
            return [lists.list.get(place, null_on_oob=True).alias(path) for place, path in enumerate(paths)]
        values = map(_parsed, column) if column.dtype == pl.String else column.to_list()
        rows = [{} if value is None else dict(flatten(name, value, self.whole)) for value in values]
        width = len({path for row in rows for path in row})
        _check_width(name, width, min(max(4 * max(map(len, rows)), 1000), MAX_COLUMNS))
        return to_frame(rows).get_columns() or [column]

    def _with_classes(self, columns: list[pl.Series]) -> list[pl.Series]:
        """If the prefix of probabilities is itself a column's name, give each class a column."""
        prefix = self.names.prefix
        parts = {
            column.name.strip()[len(self._prefix) + 1 :]: column
            for column in columns
            if plain(column.name).startswith(prefix + ".")
        }
        lone = next((column for column in columns if plain(column.name) == prefix), None)
        if parts:
            by_class = self._vector(parts)
        elif lone is not None:
            by_class = self._lone(lone)
        else:
            return columns
        # What merely starts like the column would pass for a class.
        others = [
            c for c in columns if not plain(c.name).startswith(prefix) or plain(c.name) in self.names.named
        ]
        return others + [column.alias(self._prefix + name) for name, column in by_class.items()]

    def _vector(self, parts: dict[str, pl.Series]) -> dict[str, pl.Series]:
        if not self._classes or list(parts) != [str(place) for place in range(len(parts))]:
            return parts
        columns, count = list(parts.values()), len(self._classes)
        longer = columns[count].is_not_null() if len(columns) > count else None
        if len(columns) < count or (longer is not None and longer.sum() * 2 > len(longer)):
            raise InputError(
                f"{self._prefix!r} holds {len(columns)} probabilities, but --read classes= names {count}"
            )
        if longer is not None:
            columns = [column.set(longer, None) for column in columns]
        return dict(zip(self._classes, columns, strict=False))

    def _lone(self, column: pl.Series) -> dict[str, pl.Series]:
        if len(self._classes) > 2:
            raise InputError(
                f"{self._prefix!r} holds one probability, but --read classes= names {len(self._classes)}"
            )
        if len(self._classes) < 2:
            return {"".join(self._classes): column}
        return {self._classes[0]: pl.Series(1 - cells.numbers(column).values), self._classes[1]: column}


def _check_width(name: str, width: int, most: int) -> None:
    if width > most:
        raise InputError(f"{name!r} has {width:,} different parts, which are too many; leave it out")


def _is_nested(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return isinstance(_parsed(column.first(ignore_nulls=True)), list | dict)
    return column.dtype.is_nested()


def _parsed(text: Any) -> Any:
    """Read a cell that holds JSON, or numbers as NumPy prints them. Any other stays text."""
    if not (text and text.lstrip().startswith(("[", "{"))):
        return text
    try:
        return from_json(text)
    except ValueError:
        try:
            return [float(word) for word in text.strip("[] ").replace(",", " ").split()]
        except ValueError:
            return text


def has_outputs(columns: Sequence[str], names: Names) -> bool:
    outputs = names.of("prediction", "lower", "upper", "set")
    return any(name in outputs or name.startswith(names.prefix) for name in map(plain, columns))


def no_outputs(row: Mapping[str, Any], names: Names) -> str:
    """Show the fields of a first row that has no model output, and flags to start from."""
    fields = {
        path: value
        for name, cell in row.items()
        for path, value in flatten(name, _parsed(cell) if isinstance(cell, str) else cell, set())
    }
    shown = ", ".join(f"{name[:60]!r} = {_short(value)}" for name, value in list(fields.items())[:40])
    numbers = {
        name: number
        for name, value in fields.items()
        if not names.is_known(name) and (number := _number(value)) is not None
    }
    wanted = [repr(name) for role in ("prediction", "lower", "set") for name in names.of(role)]
    flags = " ".join(map(shlex.quote, _suggestion(numbers)))
    return (
        f"no model output found: there is no column {', '.join(wanted)} or '{names.prefix}<class>'. "
        f"The first row has {shown or 'nothing'}{', ...' * (len(fields) > 40)}. "
        "Name the outputs with --prediction, --probabilities, --lower and --upper, or --set"
        + (f"; for a start: {flags}" if flags else "")
    )


def _short(value: Any) -> str:
    return repr(value[:30] if isinstance(value, str) else value if _number(value) else as_text(value))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _suggestion(numbers: dict[str, float]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name in numbers:
        groups.setdefault(name.rpartition(".")[0], []).append(name)
    lone, flags = groups.pop("", []), list[str]()
    for group, members in groups.items():
        values = [numbers[name] for name in members]
        if min(values) >= 0 and abs(sum(values) - 1) < 1e-3:
            return ["--probabilities", group]
        if len(values) == 2 and values[0] <= values[1] and not flags:
            flags = ["--lower", members[0], "--upper", members[1]]
        else:
            lone += members
    likely = [name for name in lone if re.search("pred|point|out|score|hat|mean|value", plain(name))]
    return [word for name in (likely or lone)[:1] for word in ("--prediction", name)] + flags
