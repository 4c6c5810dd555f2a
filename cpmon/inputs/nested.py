"""Turns nested values into the columns that the settings name: `interval.0`, `result.price`, `p_cat`."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.cells import parsed
from cpmon.inputs.names import Names, plain
from cpmon.inputs.outputs import first_of_two, is_packed
from cpmon.inputs.tables import MAX_COLUMNS, to_frame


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
    """Spreads the nested columns that the settings ask for, and names the classes of probabilities.

    A column that holds all of a row's probabilities or logits stays whole, for the `Layout` to read, unless
    it has bare lists that the `classes` of `--read` are to name.

    `known` are the columns of a running monitor, which later rows must match. A column that it reads whole
    stays whole, and a part that it reads is null where a value lacks it.
    """

    def __init__(self, config: Config, classes: Sequence[str] = (), known: Sequence[str] = ()) -> None:
        self.names, self._prefix, self._classes = Names(config), config.output_prefix.strip(), list(classes)
        self._logits = config.logits is not None
        self._single = self.names.of("prediction", "lower", "upper") | {self.names.prefix}
        self.whole = self.names.of("set") | {self.names.prefix}
        self._known = set(map(plain, known))
        self._known_parts: dict[str, list[str]] = {}
        """The known paths below each column's name."""
        for path in known:
            if self._is_class(path) and self.names.prefix not in self._known:
                path = f"{self._prefix}.{path.strip()[len(self._prefix) :]}"
            for dot in re.finditer(r"\.", path):
                self._known_parts.setdefault(plain(path[: dot.start()]), []).append(path)

    def wants(self, name: str) -> bool:
        """Whether a nested value of this name is to be spread."""
        return self._is_value(name) or self.names.reaches_into(name)

    def spreads(self, column: pl.Series) -> bool:
        if not self.wants(column.name) or self._is_packed(column):
            return False
        return plain(column.name) in self._known_parts or is_nested(column)

    def _is_packed(self, column: pl.Series) -> bool:
        return plain(column.name) == self.names.prefix and is_packed(column, named_only=bool(self._classes))

    def reshapes(self, columns: Sequence[str]) -> bool:
        """Whether rows may need mapping for the names of their columns alone, whatever these hold."""
        new = [name for name in columns if plain(name) not in self._known]
        has_vector = any(f"{plain(name)}.".startswith(self.names.prefix + ".") for name in columns)
        return (
            any(self.names.reaches_into(name) or plain(name) in self._known_parts for name in columns)
            or any(map(self._role_in_words, new))
            or (has_vector and any(self._is_class(name) and plain(name) != self.names.prefix for name in new))
        )

    def __call__(self, frame: pl.DataFrame, most_empty: float = math.inf) -> pl.DataFrame:
        """`most_empty` limits the cells that spreading may add for the parts that rows lack."""
        columns: dict[str, pl.Series] = {}
        room, expected = _Room(most_empty), list[str]()
        for column in frame.iter_columns():
            parts = [column]
            if self.spreads(column):
                parts = self._spread(column, room)
                expected += self._expected(column.name, parts)
                expected += [column.name] if plain(column.name) in self._known else []
            columns |= {part.name: part for part in parts if part.name not in columns}
        present = set(map(plain, columns))
        for name in expected:
            if plain(name) not in present:
                room.take(name, len(frame))
                columns[name] = pl.repeat(None, len(frame), eager=True).alias(name)
        for name in list(columns):
            if (role := self._role_in_words(name)) and role not in present:
                columns[role] = columns.pop(name).alias(role)
                present.add(role)
        return pl.DataFrame(self._with_classes(list(columns.values())))

    def _expected(self, name: str, parts: list[pl.Series]) -> list[str]:
        """Return the known paths below a column. Classes that come in one cell need no columns of their own."""
        paths = self._known_parts.get(plain(name), [])
        if any(map(self._is_packed, parts)):
            return [path for path in paths if not self._is_class(path)]
        return paths

    def _is_value(self, name: str) -> bool:
        return plain(name) in self._single or self.names.is_feature(name)

    def _is_class(self, name: str) -> bool:
        return plain(name).startswith(self.names.prefix) and plain(name) not in self.names.named

    def _role_in_words(self, name: str) -> str | None:
        """People title columns in words, as in "Label timestamp". Return the name that this one stands for."""
        joined = re.sub("[ -]", "_", plain(name))
        is_new = joined != plain(name) and plain(name) not in self._known
        return joined if is_new and joined in self.names.named else None

    def _spread(self, column: pl.Series, room: "_Room") -> list[pl.Series]:
        name = column.name
        if plain(name) in self._known and plain(name) not in self._known_parts and self._is_value(name):
            return to_frame({name: [_unwrapped(cell) for cell in column.to_list()]}).get_columns()
        if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_numeric():
            lists = column.cast(pl.List(column.dtype.inner))
            width = int(lists.list.len().max() or 0)  # type: ignore[arg-type]
            _check_width(name, width, MAX_COLUMNS)
            room.take(name, width * len(lists) - int(lists.list.len().sum()))
            paths = [name] if width == 1 else [f"{name}.{place}" for place in range(width)]
            return [lists.list.get(place, null_on_oob=True).alias(path) for place, path in enumerate(paths)]
        values = map(parsed, column.to_list())
        whole = self.whole - ({self.names.prefix} & {plain(name)})
        rows = [{} if value is None else dict(flatten(name, value, whole)) for value in values]
        width = len({path for row in rows for path in row})
        _check_width(name, width, min(max(4 * max(map(len, rows), default=0), 1000), MAX_COLUMNS))
        room.take(name, width * len(rows) - sum(map(len, rows)))
        parts: list[pl.Series] = []
        for part in to_frame(rows).get_columns():
            # A part may be text that holds JSON in turn.
            nested = self.wants(part.name) and is_nested(part) and not self._is_packed(part)
            parts += self._spread(part, room) if nested else [part]
        return parts or [column]

    def _with_classes(self, columns: list[pl.Series]) -> list[pl.Series]:
        """If the prefix of probabilities is itself a column's name, give each class a column."""
        prefix = self.names.prefix
        parts = {
            column.name.strip()[len(self._prefix) + 1 :]: column
            for column in columns
            if plain(column.name).startswith(prefix + ".") and plain(column.name) not in self._known
        }
        lone = next((column for column in columns if plain(column.name) == prefix), None)
        if parts:
            by_class = self._vector(parts)
        elif lone is not None:
            by_class = {"": lone} if self._is_packed(lone) else self._lone(lone)
        else:
            return columns
        # What merely starts like the column would pass for a class.
        stays = self._known | ({prefix} if "" in by_class else set())
        kept = {c.name: c for c in columns if not self._is_class(c.name) or plain(c.name) in stays}
        kept |= {self._prefix + name: column for name, column in by_class.items() if name}
        return [column.alias(name) for name, column in kept.items()]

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
        first = first_of_two(cells.numbers(column).values, self._logits)
        return {self._classes[0]: pl.Series(first), self._classes[1]: column}


def _check_width(name: str, width: int, most: int) -> None:
    if width > most:
        raise InputError(f"{name!r} has {width:,} different parts, which are too many; leave it out")


class _Room:
    """One long list among many rows makes a frame that is far larger than the rows were."""

    def __init__(self, cells: float) -> None:
        self._left = cells

    def take(self, name: str, cells: float) -> None:
        self._left -= cells
        if self._left < 0:
            raise InputError(f"most rows lack parts that others have, as in {name!r}; send fewer at a time")


def is_nested(column: pl.Series) -> bool:
    """Whether a column holds lists or objects. Text goes by its first value."""
    if (dtype := column.dtype) == pl.String:
        first = column.first(ignore_nulls=True) if column.has_nulls() or not len(column) else column.item(0)
        return isinstance(parsed(first), list | dict)
    return dtype.is_nested()


def _unwrapped(cell: Any) -> Any:
    """Return the value in a list of one, and any other cell as it is."""
    value = parsed(cell)
    return _unwrapped(value[0]) if isinstance(value, list) and len(value) == 1 else cell
