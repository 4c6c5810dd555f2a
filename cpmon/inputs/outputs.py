"""A classifier's outputs as they are logged: all in one cell, only the top few, or as logits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.jit import Floats
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.cells import NAN, parsed
from cpmon.inputs.classes import Classes
from cpmon.inputs.tables import as_text

Pairs = list[tuple[str, float]]
Scores = float | list[float] | Pairs
"""What a cell holds: the last class's score, a score for each class in order, or classes with their scores."""

_KEYS = (("label", "score"), ("key", "value"))
"""What a class and its score are called. The second pair is how Parquet and Arrow store a mapping."""
_FAULTS = (ValueError, TypeError, LookupError, OverflowError, RecursionError)
_SAMPLED = 100
_MOST_UNSEEN = 0.01
"""The share of later rows that may be expected to name a class which the first rows did not."""


def scores_in(cell: Any) -> Scores | None:
    """Read a cell. None stands for one that is null or cannot be read.

    >>> scores_in('[{"label": "cat", "score": 0.7}]'), scores_in({"cat": 0.7}), scores_in([[0.3, 0.7]])
    ([('cat', 0.7)], [('cat', 0.7)], [0.3, 0.7])
    """
    try:
        return _scores(parsed(cell))
    except _FAULTS:
        return None


def _scores(value: Any) -> Scores | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return _named([_pair(value)] if "label" in value and "score" in value else value.items())
    if not isinstance(value, list | tuple):
        return float(value)
    if isinstance(value[0], Mapping) and any(name in value[0] for name, _ in _KEYS):
        return _named(map(_pair, value))
    return _scores(value[0]) if len(value) == 1 else list(map(float, value))


def _pair(item: Mapping[str, Any]) -> tuple[Any, Any]:
    name, score = _KEYS[_KEYS[0][0] not in item]
    return item[name], item[score]


def _named(items: Any) -> Pairs | None:
    """A frame gives each mapping all the keys that any has, so a null score is one that was left out."""
    return [
        ((as_text(name) or "").strip(), float(score)) for name, score in items if score is not None
    ] or None


def _is_named(scores: Scores | None) -> bool:
    return isinstance(scores, list) and isinstance(scores[0], tuple)


def _readable(column: pl.Series) -> Iterator[Scores]:
    return (scores for cell in column.drop_nulls().to_list() if (scores := scores_in(cell)) is not None)


def first_scores(column: pl.Series) -> Scores | None:
    """Return the first cell that can be read, which stands for the column's form."""
    column = column.drop_nulls() if column.has_nulls() else column
    found = (scores_in(column.slice(i, 1).to_list()[0]) for i in range(min(len(column), _SAMPLED)))
    return next((scores for scores in found if scores is not None), None)


def is_packed(column: pl.Series, named_only: bool = False) -> bool:
    """Whether a column's cells each hold several scores, or scores with their classes."""
    if column.dtype != pl.String and not column.dtype.is_nested():
        return False
    if (first := first_scores(column)) is None:
        return column.dtype.is_nested()
    return _is_named(first) if named_only else isinstance(first, list)


def classes_in(column: pl.Series, given: tuple[str, ...]) -> list[str]:
    """Return the classes of the first rows' packed column: those `given`, or else those that its cells show."""
    if given:
        first = first_scores(column)
        if first is not None and not _is_named(first):
            width = _usual_width(column.head(_SAMPLED))
            if width not in (0, len(given)) and (width, len(given)) != (1, 2):
                raise InputError(
                    f"{column.name!r} holds {width} scores a row, but classes names {len(given)}"
                )
        return list(given)
    if not _is_named(first_scores(column)):
        names = [str(place) for place in range(_usual_width(column.head(10 * _SAMPLED)))]
    else:
        names = _names_seen([row for row in _readable(column) if _is_named(row)])  # type: ignore[misc]
    if not names:
        raise InputError(
            f"the first rows of {column.name!r} are too few to show all the classes; "
            "name them with --classes or classes="
        )
    return names


def _usual_width(column: pl.Series) -> int:
    widths = Counter(len(row) if isinstance(row, list) else 1 for row in _readable(column))
    return max(widths, key=widths.__getitem__, default=0)


def _names_seen(rows: list[Pairs]) -> list[str]:
    """Return the classes that these rows name, or nothing if later rows are likely to name others.

    The classes that were named just once tell how often a row brings a new one (the Good-Turing estimate).
    """
    counts = Counter(name for row in rows for name, _ in row)
    if len(rows) == 1 and abs(sum(score for _, score in rows[0]) - 1) < 1e-6:
        return list(counts)
    if sum(count == 1 for count in counts.values()) > _MOST_UNSEEN * len(rows):
        return []
    return list(counts) if min(counts.values()) == len(rows) else sorted(counts)


def unpack(column: pl.Series, classes: Classes, logits: bool) -> Floats:
    """Return a column's scores, of shape (classes, rows). Those of a cell that cannot be read are NaN."""
    count, dtype = len(classes.names), column.dtype
    found = np.full((len(column), count), NAN)
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        lists = column.cast(pl.List(pl.Float64))
        whole = (lists.list.len() == count).fill_null(False)
        found[whole.to_numpy()] = lists.filter(whole).list.to_array(count).to_numpy().reshape(-1, count)
        rest = (~whole).arg_true()
    elif count == 2 and dtype.is_numeric():
        last = cells.numbers(column).values
        return np.stack([first_of_two(last, logits), last])
    else:
        rest = column.is_not_null().arg_true()
    for row, cell in zip(rest.to_list(), column.gather(rest).to_list(), strict=True):
        found[row] = unpack_one(cell, classes, logits)
    return found.T


def unpack_one(cell: Any, classes: Classes, logits: bool) -> Floats:
    """As `unpack`, for one cell. The probability that its classes leave over is spread evenly over the others."""
    scores: Any = scores_in(cell)
    found = np.full(len(classes.names), NAN)
    if _is_named(scores):
        places, values = [classes.place(name) for name, _ in scores], [score for _, score in scores]
        if min(places) >= 0 and len(set(places)) == len(places):
            # Logits do not say how much is left, unless one stands alone against its opposite.
            if len(places) == 1 and len(found) == 2:
                found[:] = first_of_two(values[0], logits)
            elif len(places) < len(found) and not logits:
                found[:] = max(1 - sum(values), 0) / (len(found) - len(places))
            found[places] = values
    elif isinstance(scores, list) and len(scores) == len(found):
        found[:] = scores
    elif isinstance(scores, float) and len(found) == 2:
        found[:] = first_of_two(scores, logits), scores
    return found


def first_of_two(second: Any, logits: bool) -> Any:
    """Return the score of a binary model's other class."""
    return np.zeros_like(second) if logits else 1 - second


def softmax(logits: Floats) -> Floats:
    """Return probabilities of shape (classes, ...). A logit of minus infinity rules its class out."""
    with np.errstate(invalid="ignore", over="ignore"):
        odds = np.exp(np.subtract(logits, logits.max(axis=0), order="C"))
    # Unlike a plain sum, this adds in the same order for one row as for many.
    return np.asarray(odds / np.cumsum(odds, axis=0)[-1])


def misread(scores: Floats, logits: bool) -> str:
    """Say what scores of shape (classes, rows) look like, if most rows of them are no probabilities."""
    read = scores[:, ~np.isnan(scores).any(axis=0)]
    if 2 * read.shape[1] < scores.shape[1]:
        whole = (
            "a logit for every class" if logits else "a number for each class, or the top few by their names"
        )
        return f"The outputs are null, name other classes or cannot be read; a row needs {whole}."
    if 2 * np.count_nonzero(((read < 0) | (read > 1)).any(axis=0)) <= read.shape[1]:
        return ""
    if read.min() >= 0 and read.max() <= 100 and (len(read) == 1 or 50 <= np.median(read.sum(axis=0)) <= 102):
        return "The probabilities look like percentages; divide them by 100."
    return "The probabilities look like logits; name their column or prefix with --logits or logits= instead."
