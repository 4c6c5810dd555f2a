"""Reads one clean row without building a frame, which would take longer than all else that a prediction does.

Whatever is unusual raises one of `UNUSUAL`, and the caller then hands the row to `Layout`. That includes a
new group, version, segment or class, so reading here never changes the monitor.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from cpmon.engine.events import KEY, LABEL, LABEL_TIME, LONE_LABEL, PREDICTION, TIME, VALUES
from cpmon.engine.keys import key_of
from cpmon.inputs import cells, outputs
from cpmon.inputs.cells import NAN, parsed
from cpmon.inputs.columns import ID_SEPARATOR, Header
from cpmon.inputs.layout import Layout
from cpmon.inputs.rows import reshapes
from cpmon.inputs.tables import as_text

UNUSUAL = (KeyError, TypeError, ValueError, OverflowError, AttributeError)
_NUMBERS = (float, int, np.floating, np.integer)


def _number(value: Any) -> float:
    if isinstance(value, _NUMBERS):
        return float(value)
    if value is None:
        return NAN
    raise TypeError(value)


def _bound(value: Any) -> float:
    if (bound := _number(value)) != bound:
        raise ValueError(value)
    return bound


def _key(name: Any) -> tuple[float, float]:
    if type(name) in (str, int) and (text := str(name).strip().encode()):
        return key_of(text, 0, len(text))
    if type(name) is tuple:
        parts = [as_text(part) for part in name]
        name = None if None in parts else ID_SEPARATOR.join(str(part).strip() for part in parts)
    return cells.key(name)


class SingleRows:
    """Turns a dict into the list of an event's fields. What to do with each key is worked out once."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._keys: tuple[str, ...] | None = None
        self._steps: list[tuple[int, str, Callable[[Any], float]]] = []
        self._blank = [PREDICTION, 0.0] + [NAN] * (layout.width - KEY)
        self._label_blank = [LONE_LABEL, *self._blank[1:]]
        classes = layout.classes
        self._label = (
            _number if classes is None else lambda value: classes.of_label(as_text(value), learn=False)
        )
        self._id: Callable[[Mapping[str, Any]], Any] | None = None
        self._set: str | None = None
        self._packed: str | None = None
        self._binary = self._logits = False
        self.fresh: dict[int, str | None] = {}
        """The categories of the last row that the layout has yet to note, by feature."""
        parts = Header(layout.config.id, layout.config)
        self._time_at = parts.names.index(time) if (time := layout.id_time(parts)) else None

    def prediction(self, row: Mapping[str, Any]) -> tuple[Any, list[float]]:
        """Return the row's id and fields."""
        if tuple(row) != self._keys:
            self._plan(tuple(row))
        event, self.fresh = self._blank.copy(), {}
        for field, key, read in self._steps:
            value = row[key]
            event[field] = value if type(value) is float and read is _number else read(value)
        if self._binary:
            event[VALUES] = 0.0 if self._logits else 1 - event[VALUES + 1]
        if self._packed is not None or self._logits:
            self._put_outputs(row, event)
        if self._set is not None and (layout := self._layout).classes:
            event[layout.logged_at : layout.needs_at] = layout.classes.bits(
                as_text(row[self._set]), learn=False
            )
        name = None if self._id is None else self._id(row)
        event[KEY], event[KEY + 1] = _key(name) if self._time_at is None else self._timed_key(name)
        return name, event

    def _put_outputs(self, row: Mapping[str, Any], event: list[float]) -> None:
        classes, place = self._layout.classes, slice(VALUES, self._layout.logged_at)
        if classes and self._packed is not None:
            scores = outputs.unpack_one(row[self._packed], classes, self._logits)
        else:
            scores = np.array(event[place])
        event[place] = (outputs.softmax(scores) if self._logits else scores).tolist()

    def label(self, name: Any, label: Any) -> list[float]:
        event = self._label_blank.copy()
        event[KEY], event[KEY + 1] = _key(name) if self._time_at is None else self._timed_key(name)
        event[LABEL] = label if type(label) is float and self._label is _number else self._label(label)
        return event

    def _timed_key(self, name: Any) -> tuple[float, float]:
        """Return the key of an id that has the timestamp for a part."""
        if name is None or not self._layout.reads_id_time:
            return _key(name)
        parts = enumerate(name if type(name) is tuple else [name])
        return _key(tuple(cells.moment(part) if place == self._time_at else part for place, part in parts))

    def _plan(self, keys: tuple[str, ...]) -> None:
        layout, header = self._layout, Header(keys, self._layout.config)
        sources = layout.sources(header)
        if reshapes(keys, layout.config, layout.schema.available):
            raise TypeError("some columns are nested, or titled in words")
        self._keys, self._binary = None, layout.forecasts and VALUES not in sources
        if layout.derived or (self._binary and not layout.classes):
            raise TypeError("some fields are computed from the frame")
        self._id = itemgetter(*ids) if (ids := header.ids()) else None
        self._set = sources.pop(layout.logged_at, None) if layout.classes else None
        self._packed = sources.pop(VALUES) if layout.packed(header) else None
        self._logits = bool(layout.classes and layout.forecasts and header.has_logits)
        self._steps = [(field, name, self._reader(field)) for field, name in sources.items()]
        self._keys = keys

    def _reader(self, field: int) -> Callable[[Any], float]:
        layout = self._layout
        if layout.is_named(field):
            return lambda value: layout.code(field, as_text(value), learn=False)
        if field >= layout.features_at:
            numbers, others = layout.votes[feature := field - layout.features_at]
            if not layout.settled(feature):
                return self._unsettled
            return partial(self._category, feature) if others > numbers else _number
        if layout.logged_at <= field < layout.needs_at:
            return _bound
        return self._label if field == LABEL else cells.seconds if field in (TIME, LABEL_TIME) else _number

    def _category(self, feature: int, value: Any) -> float:
        if (text := as_text(value)) and "[" in text and isinstance(parsed(text), list):
            raise TypeError("a list of one value stands for that value")
        if self._layout.spellings.is_fresh(feature, code := cells.category(text)):
            self.fresh[feature] = text
        return code

    def note_fresh(self) -> None:
        while self.fresh:
            feature, text = self.fresh.popitem()
            self._layout.spellings.reader(feature)(text)

    def _unsettled(self, value: Any) -> float:
        """A feature's first values settle its type, which is the layout's work."""
        if value is None:
            return NAN
        self._keys = None
        raise TypeError(value)
