"""An incident's examples as a table of text, for the terminal and the pages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cpmon.plugin.prose import moment, number, percent

_WIDEST = 80
"""A cell is cut at so many characters."""


class Examples(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def tabled(examples: Sequence[Mapping[str, Any]]) -> Examples:
    """Return a row for each example, with the columns in which any has a value. A plugin's may lack any key."""
    examples = [each for each in examples if isinstance(each, Mapping)]
    shown = {"id": _value, "time": _time, "row": _row, "output": _output, "set": _set, "label": _value}
    keys = [key for key in shown if any(each.get(key) is not None for each in examples)]
    if "time" in keys and "row" in keys:
        keys.remove("row")
    own: list[Any] = [
        each["columns"] if isinstance(each.get("columns"), Mapping) else {} for each in examples
    ]
    names = list(dict.fromkeys(name for each in own for name in each))
    rows = [
        [shown[key](each.get(key)) for key in keys] + [_value(columns.get(name, "")) for name in names]
        for each, columns in zip(examples, own, strict=True)
    ]
    return Examples([*keys, *map(_cut, names)], [[*map(_cut, row)] for row in rows if row])


def _cut(words: str) -> str:
    return words if len(words) <= _WIDEST else f"{words[: _WIDEST - 1]}…"


def _value(value: Any) -> str:
    """A label must be seen to lie outside its set, and a code to be itself, so numbers keep seven digits or all."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.7g}"
    return number(None) if value is None else str(value)


def _time(time: Any) -> str:
    try:
        return moment(time) or _value(time)
    except (TypeError, ValueError):
        return _value(time)


def _row(row: Any) -> str:
    return f"{row:,}" if isinstance(row, int) else _value(row)


def _output(output: Any) -> str:
    if isinstance(output, Mapping) and isinstance(output.get("probability"), int | float):
        return f"{_value(output.get('class'))} ({percent(output['probability'])})"
    return _value(output)


def _set(members: Any) -> str:
    """Return a set in words.

    >>> [_set(each) for each in ([1.0, 2.5], [None, 3.0], [2.0, 1.0], ["a", "b"], [], None)]
    ['1 to 2.5', '-inf to 3', 'empty', '{a, b}', 'empty', '–']
    """
    if not isinstance(members, list):
        return _value(members)
    if len(members) != 2 or not all(isinstance(each, int | float | None) for each in members):
        return "{" + ", ".join(map(_value, members)) + "}" if members else "empty"
    low, high = (far if x is None else x for x, far in zip(members, (-math.inf, math.inf), strict=True))
    return f"{_value(low)} to {_value(high)}" if low <= high else "empty"
