"""Where each of a model's columns goes in an event. It is fixed by the first rows that a monitor sees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from cpmon.config import Config
from cpmon.engine.block import LOGGED
from cpmon.engine.events import FAULT, KEY, KIND, LABEL, LABEL_TIME, LONE_LABEL, PREDICTION, TIME, VALUES
from cpmon.engine.jit import Floats
from cpmon.engine.ledger import Shape
from cpmon.engine.state import Stateful
from cpmon.errors import CpmonError, InputError, PluginError
from cpmon.kinds import Need, Schema
from cpmon.logs import cells
from cpmon.logs.cells import NAN, Cells
from cpmon.logs.classes import Classes
from cpmon.logs.columns import ROLES, Header

_LARGEST = float(np.finfo(np.float64).max)
_ROUNDING = 1e-6
"""How far outside 0 to 1 a probability may lie."""


class Layout(Stateful):
    """Reads frames into fields: arrays of shape (fields, rows) that `events.gather` turns into events."""

    state = ("classes", "categorical")

    def __init__(
        self,
        config: Config,
        schema: Schema,
        classes: Classes | None,
        forecasts: bool,
        needs: Sequence[Need] = (),
        features: Sequence[str] = (),
    ) -> None:
        self.config, self.schema, self.classes, self.forecasts = config, schema, classes, forecasts
        self.needs, self.features = list(needs), list(features)
        self.categorical: list[bool | None] = [None] * len(features)
        """Whether each feature holds categories. It is settled by the first values that the feature has."""

        self.outputs = (len(classes.names) if classes else 1) * forecasts
        self.cells = classes.cells if classes else 2
        self.logged_at = VALUES + self.outputs
        self.needs_at = self.logged_at + self.cells
        self.features_at = self.needs_at + len(needs)
        self.width = self.features_at + len(features)
        self.indices = {need.name: LOGGED + self.cells + place for place, need in enumerate(needs)}

    def shape(self) -> Shape:
        limits = np.tile([-np.inf, np.inf, 1.0], (self.width, 1))
        limits[VALUES : self.logged_at] = (
            (-_ROUNDING, 1 + _ROUNDING, 0) if self.classes else (-_LARGEST, _LARGEST, 0)
        )
        limits[self.logged_at : self.needs_at, 2] = self.forecasts
        for field, need in enumerate(self.needs, self.needs_at):
            limits[field] = need.low, need.high, need.optional
        return Shape(self.classes is not None, self.outputs, len(self.features), limits)

    def reason(self, field: int) -> str:
        """Name the fault of a row whose field this is."""
        if field >= self.features_at:
            return "bad_feature"
        if field >= self.needs_at:
            return f"bad_{self.needs[field - self.needs_at].name}"
        if field >= self.logged_at:
            return "bad_set" if self.classes else "bad_bounds"
        if field >= VALUES:
            return "bad_probability" if self.classes else "bad_prediction"
        return {KEY: "no_id", LABEL: "bad_label"}.get(field, "bad_timestamp")

    def sources(self, header: Header) -> dict[int, str]:
        """Return the column behind each field that comes straight from one, or refuse rows of another shape."""
        roles = {LABEL: "label", TIME: "timestamp", LABEL_TIME: "label_timestamp"}
        found = {field: column for field, role in roles.items() if (column := header.role(role))}
        if self.classes and self.forecasts:
            found |= self._probabilities(header, self.classes)
        elif self.forecasts and Header(self.schema.available, self.config).role("prediction"):
            found[VALUES] = header.require("prediction")
        served = ("set",) if self.classes else ("lower", "upper")
        if (VALUES not in found and VALUES + 1 not in found) or any(map(header.role, served)):
            found |= {field: header.require(role) for field, role in enumerate(served, self.logged_at)}
        for field, need in enumerate(self.needs, self.needs_at):
            if need.derive is None and (not need.optional or header.role(need.name)):
                found[field] = header.require(need.name, need.hint)
        for field, feature in enumerate(self.features, self.features_at):
            found[field] = header.find(feature) or header.require(feature, "a feature of this monitor")
        return found

    def _probabilities(self, header: Header, classes: Classes) -> dict[int, str]:
        skipped = 0 if classes.kind == "listed" else 1
        wanted = [self.config.probabilities + name for name in classes.names[skipped:]]
        given = header.probabilities()
        found = {
            field: given.get(name) or header.require(column, "a class of this monitor")
            for field, name, column in zip(
                range(VALUES + skipped, self.logged_at), classes.names[skipped:], wanted, strict=True
            )
        }
        if extra := [column for column in given.values() if column not in found.values()]:
            raise InputError(
                f"{extra[0]!r} is none of this monitor's classes; other classes need a new monitor"
            )
        return found

    def read(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of predictions, with the labels that they carry."""
        header = Header(frame.columns, self.config)
        sources = self.sources(header)
        derived = self._derive(frame)
        fields = self._blank(frame, header, PREDICTION, {*sources, *derived})
        for field, column in derived.items():
            fields[field] = column
        for field, name in sources.items():
            _put(fields, field, self._cells(field, frame[name]))

        if not self.classes and self.logged_at in sources:
            self._open_bounds(fields, [frame[sources[self.logged_at + side]] for side in (0, 1)])
        if self.forecasts and VALUES not in sources:
            # A lone probability leaves the rest to the other class; bounds alone imply their middle.
            fields[VALUES] = (
                1 - fields[VALUES + 1] if self.classes else fields[VALUES + 1 : VALUES + 3].mean(axis=0)
            )
        return fields

    def read_labels(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of labels that come apart from their predictions. Null labels are left in."""
        header = Header(frame.columns, self.config)
        header.require("id", "it joins a label to its prediction")
        label = self._cells(LABEL, frame[header.require("label")])
        fields = self._blank(frame, header, LONE_LABEL, {LABEL})
        _put(fields, LABEL, label)
        if time := header.role("label_timestamp") or header.role("timestamp"):
            _put(fields, LABEL_TIME, cells.times(frame[time]))
        return fields

    def unused(self, header: Header) -> list[str]:
        """Return the columns that have no meaning to this monitor."""
        used = {
            *self.sources(header).values(),
            *map(header.role, ROLES),
            *map(header.find, self.schema.features),
        }
        return [name for name in header.names if name not in used]

    def _blank(self, frame: pl.DataFrame, header: Header, kind: float, filled: set[int]) -> Floats:
        fields = np.empty((self.width, len(frame)))
        fields[KIND], fields[FAULT] = kind, 0
        ids = header.role("id")
        fields[KEY : KEY + 2] = cells.keys(frame[ids]).T if ids else NAN
        fields[[field for field in range(LABEL, self.width) if field not in filled]] = NAN
        return fields

    def _cells(self, field: int, column: pl.Series) -> Cells:
        if field in (TIME, LABEL_TIME):
            return cells.times(column)
        if self.classes and field == LABEL:
            return cells.by_value(column, self.classes.index)
        if self.classes and field == self.logged_at:
            return cells.by_value(column, self.classes.bits, self.cells)
        if (feature := field - self.features_at) >= 0:
            if self.categorical[feature] is None:
                self.categorical[feature] = cells.is_categorical(column)
            if self.categorical[feature]:
                return cells.by_value(column, cells.category)
        return cells.numbers(column)

    def _open_bounds(self, fields: Floats, columns: list[pl.Series]) -> None:
        """JSON writers turn infinity into null, so a null bound beside another is open. NaN is a fault."""
        bounds = fields[self.logged_at : self.needs_at]
        lone = np.isnan(bounds) & ~np.isnan(bounds[::-1])
        for side, column in enumerate(columns):
            if lone[side].any():
                bounds[side, lone[side]] = (-np.inf, np.inf)[side]
                fields[FAULT, lone[side] & column.is_not_null().to_numpy()] = self.logged_at

    def _derive(self, frame: pl.DataFrame) -> dict[int, Floats]:
        results: dict[Callable[..., Any], Mapping[str, Any]] = {}
        derived = {}
        for field, need in enumerate(self.needs, self.needs_at):
            if need.derive is None:
                continue
            try:
                if need.derive not in results:
                    results[need.derive] = need.derive(frame)
                derived[field] = np.asarray(results[need.derive][need.name], np.float64).reshape(len(frame))
            except CpmonError:
                raise
            except Exception as error:
                raise PluginError(f"computing {need.name!r} from the rows failed: {error!r}") from error
        return derived


def _put(fields: Floats, field: int, read: Cells) -> None:
    if read.values.ndim == 1:
        fields[field] = read.values
    else:
        fields[field : field + read.values.shape[1]] = read.values.T
    if read.unreadable is not None:
        fields[FAULT, read.unreadable] = field
