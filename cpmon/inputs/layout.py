"""Where each of a model's columns goes in an event. It is fixed by the first rows that a monitor sees."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from cpmon.config import Config
from cpmon.engine.block import LOGGED
from cpmon.engine.events import (
    FAULT,
    GROUP,
    IN_CALIBRATION,
    KEY,
    KIND,
    LABEL,
    LABEL_PROPENSITY,
    LABEL_TIME,
    LONE_LABEL,
    NO_LABEL,
    NO_ROOM,
    PREDICTION,
    TIME,
    VALUES,
    VERSION,
)
from cpmon.engine.inspection import GIVEN, OPTIONAL
from cpmon.engine.jit import Floats
from cpmon.engine.ledger import Shape
from cpmon.engine.sets import CELLS
from cpmon.engine.state import Stateful, duplicate
from cpmon.errors import CpmonError, InputError, PluginError
from cpmon.inputs import cells, outputs
from cpmon.inputs.cells import NAN, Cells
from cpmon.inputs.classes import Classes
from cpmon.inputs.columns import ID_SEPARATOR, Header, joined_id
from cpmon.inputs.spellings import Spellings
from cpmon.inputs.vocabulary import Vocabulary

if TYPE_CHECKING:
    from cpmon.plugin.kinds import Need, Schema

_LARGEST = float(np.finfo(np.float64).max)
_ROUNDING = 1e-6
"""How far outside 0 to 1 a probability may lie."""
_VOTES = 20
MAX_VERSIONS = 100_000
"""How many versions a monitor can meet in its life."""
_OPTIONAL = {
    LABEL: "label",
    TIME: "timestamp",
    LABEL_TIME: "label_timestamp",
    LABEL_PROPENSITY: "label_probability",
    VERSION: "model_version",
}


class Layout(Stateful):
    """Reads frames into fields: arrays of shape (fields, rows) that `events.gather` turns into events."""

    state = {
        "classes": "classes",
        "votes": "votes",
        "groups": "groups",
        "versions": "versions",
        "segments": "segments",
        "spellings": "spellings",
        "reads_id_time": "reads_id_time",
    }

    def __init__(
        self,
        config: Config,
        schema: "Schema",
        classes: Classes | None,
        forecasts: bool,
        needs: Sequence["Need"] = (),
        features: Sequence[str] = (),
    ) -> None:
        self.config, self.schema, self.classes, self.forecasts = config, schema, classes, forecasts
        self.needs, self.features = list(needs), list(features)
        self.votes = np.zeros((len(features), 2), np.int64)
        """How many of each feature's first values were numbers, and how many were other text."""
        self.needs_features = True
        """If not, they are only watched: one that is missing or unreadable is null, and its row is taken."""

        self.outputs = (len(classes.names) if classes else 1) * forecasts
        self.cells = classes.cells if classes else 2
        self.logged_at = VALUES + self.outputs
        self.needs_at = self.logged_at + self.cells
        self.segment_at = self.needs_at + len(needs)
        self.features_at = self.segment_at + (config.segment is not None)
        self.width = self.features_at + len(features)
        names = [need.name for need in needs] + ["segment"] * (config.segment is not None)
        self.indices = {name: place for place, name in enumerate(names, LOGGED + self.cells)}

        self.block_widths = self.outputs, len(features), LOGGED + self.features_at - self.logged_at
        """How many outputs, features and columns a block has."""

        self.derived = {field: need for field, need in enumerate(needs, self.needs_at) if need.derive}

        self.groups, self.versions, self.segments = Vocabulary(), Vocabulary(), Vocabulary()
        self.spellings = Spellings(len(features))
        self.reads_id_time = True
        """Whether a timestamp that is part of the id counts as a time. Release 0.1.0 made keys of its spelling."""

    @property
    def categorical(self) -> list[bool]:
        return list((self.votes[:, 1] > self.votes[:, 0]).tolist())

    def settled(self, feature: int) -> bool:
        """Whether enough values have come to say if a feature is a number or a category."""
        return bool(self.votes[feature].sum() >= _VOTES)

    def code(self, field: int, text: str | None, learn: bool = True) -> float:
        """Return the code of a group, version or segment. Unless it may `learn`, a new one raises `KeyError`."""
        if field >= VALUES:
            return self.segments.code(text or "", self.config.max_segments, learn)
        if text is None or not text.strip():
            return 0
        names, most = (
            (self.groups, self.config.max_groups) if field == GROUP else (self.versions, MAX_VERSIONS)
        )
        if not (code := names.code(text, most, learn)):
            column, remedy = (
                (self.config.by, "raise max_groups")
                if field == GROUP
                else (self.config.model_version, "name another")
            )
            raise InputError(f"the column {column!r} has more than {most:,} values; {remedy}")
        return code

    def shape(self) -> Shape:
        limits = np.tile([-np.inf, np.inf, 1.0, 1.0], (self.width, 1))
        limits[LABEL, :OPTIONAL], limits[LABEL_PROPENSITY, :OPTIONAL] = (-_LARGEST, _LARGEST), (0, 1)
        limits[VALUES : self.logged_at, :GIVEN] = (
            (-_ROUNDING, 1 + _ROUNDING, 0) if self.classes else (-_LARGEST, _LARGEST, 0)
        )
        limits[self.logged_at : self.needs_at, OPTIONAL] = self.forecasts
        for field, need in enumerate(self.needs, self.needs_at):
            limits[field] = need.low, need.high, need.optional, need.derive is None
        answers = len(self.config.alpha) * (CELLS + self.cells) + bool(self.config.max_error)
        return Shape(
            self.classes is not None, self.config.by is not None, len(self.features), limits, answers
        )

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
        return {
            KEY: "no_id",
            NO_LABEL: "calibration_without_label",
            NO_ROOM: "past_max_versions",
            IN_CALIBRATION: "repeats_calibration",
            LABEL: "bad_label",
            LABEL_PROPENSITY: "bad_label_probability",
        }.get(field, "bad_timestamp")

    def sources(self, header: Header) -> dict[int, str]:
        """Return the column behind each field that comes straight from one, or refuse rows of another shape."""
        found = {field: column for field, role in _OPTIONAL.items() if (column := header.role(role))}
        if self.config.by:
            found[GROUP] = header.require("by", "its values are monitored apart")
        if self.config.segment:
            found[self.segment_at] = header.require("segment", "coverage is reported for its values")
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
            if (name := header.find(feature)) or self.needs_features:
                found[field] = name or header.require(feature, "a feature of this monitor")
        return found

    def packed(self, header: Header) -> str | None:
        """Return the column that holds the outputs for all classes, if there is one."""
        if not (self.classes and self.forecasts and (name := header.all_outputs())):
            return None
        # A lone probability whose class has no name goes by its column's.
        return None if self.classes.kind != "listed" and self.classes.place(name) == 1 else name

    def _probabilities(self, header: Header, classes: Classes) -> dict[int, str]:
        if name := self.packed(header):
            return {VALUES: name}
        skipped = 0 if classes.kind == "listed" else 1
        wanted = [header.prefix + name for name in classes.names[skipped:]]
        given = header.outputs()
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
        derived, logits = self._derive(frame), bool(self.classes and self.forecasts and header.has_logits)
        fields = self._blank(frame, header, PREDICTION, {*sources, *derived}, self.width)
        for field, column in derived.items():
            fields[field] = column
        if self.classes and (packed := self.packed(header)):
            fields[VALUES : self.logged_at] = outputs.unpack(frame[packed], self.classes, logits)
            self._fill(fields, frame, {field: name for field, name in sources.items() if field != VALUES})
        else:
            self._fill(fields, frame, sources)
        if not self.classes and self.logged_at in sources:
            self._open_bounds(fields, [frame[sources[self.logged_at + side]] for side in (0, 1)])
        if self.forecasts and VALUES not in sources:
            # A lone probability leaves the rest to the other class; bounds alone imply their middle.
            fields[VALUES] = (
                outputs.first_of_two(fields[VALUES + 1], logits)
                if self.classes
                else fields[VALUES + 1 : VALUES + 3].mean(axis=0)
            )
        if logits:
            fields[VALUES : self.logged_at] = outputs.softmax(fields[VALUES : self.logged_at])
        return fields

    def advice(self, fields: Floats, header: Header) -> str:
        """Say what is wrong with the outputs of these rows, if most of them are unusable for one reason."""
        if not self.classes:
            texts = self.forecasts and 2 * np.count_nonzero(fields[FAULT] == VALUES) > fields.shape[1]
            return "The predictions are no numbers; a classifier needs its probabilities or logits." * bool(
                texts
            )
        scores = fields[VALUES : self.logged_at]
        if len(scores) == 2 and np.allclose(scores.sum(axis=0), 1, equal_nan=True):
            scores = scores[1:]
        return outputs.misread(scores, header.has_logits) if scores.size else ""

    def read_labels(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of labels that come apart from their predictions. They stop before the values."""
        header = Header(frame.columns, self.config)
        header.ids("it joins a label to its prediction")
        time = header.role("label_timestamp") or header.role("timestamp")
        found = {
            LABEL_TIME: time,
            TIME: header.role("timestamp"),
            LABEL_PROPENSITY: header.role("label_probability"),
            GROUP: header.role("by"),
        }
        sources = {LABEL: header.require("label")} | {field: name for field, name in found.items() if name}
        fields = self._blank(frame, header, LONE_LABEL, set(sources), VALUES)
        self._fill(fields, frame, sources)
        return fields

    def id_time(self, header: Header) -> str | None:
        """Return the part of the id that is to be read as a time."""
        name = header.role("timestamp")
        return name if self.reads_id_time and name in header.ids() else None

    def unused(self, header: Header) -> list[str]:
        """Return the columns that have no meaning to this monitor."""
        used = {*self.sources(header).values(), *header.known(), *map(header.find, self.schema.features)}
        return [name for name in header.names if name not in used]

    def _blank(
        self, frame: pl.DataFrame, header: Header, kind: float, filled: set[int], width: int
    ) -> Floats:
        fields = np.empty((width, len(frame)))
        fields[KIND], fields[FAULT] = kind, 0
        ids = header.ids()
        if time := self.id_time(header):
            frame = frame.with_columns(cells.moments(frame[time]))
        fields[KEY : KEY + 2] = cells.keys(joined_id(frame, ids, ID_SEPARATOR)).T if ids else NAN
        for field in set(range(GROUP, width)) - filled:
            fields[field] = NAN
        return fields

    def _fill(self, fields: Floats, frame: pl.DataFrame, sources: Mapping[int, str]) -> None:
        for field, name in sources.items():
            _put(fields, field, self._cells(field, frame[name]))

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets the names and votes that rows bring from now on."""
        vocabularies, votes = (self.groups, self.versions, self.segments), self.votes.copy()
        known = [len(each.names) for each in vocabularies]
        classes = duplicate(self.classes.export()) if self.classes and self.classes.learns else None
        forget_spellings = self.spellings.checkpoint()

        def roll_back() -> None:
            forget_spellings()
            self.votes = votes
            for vocabulary, count in zip(vocabularies, known, strict=True):
                vocabulary.truncate(count)
            if self.classes and classes:
                self.classes.restore(classes)

        return roll_back

    def is_named(self, field: int) -> bool:
        return field in (GROUP, VERSION) or self.segment_at <= field < self.features_at

    def _cells(self, field: int, column: pl.Series) -> Cells:
        if field in (TIME, LABEL_TIME):
            return cells.times(column)
        if self.is_named(field):
            return cells.by_value(cells.texts(column).fill_null(""), partial(self.code, field))
        if self.classes and field == LABEL:
            return cells.by_value(column, self.classes.of_label)
        if self.classes and field == self.logged_at:
            return cells.by_value(column, self.classes.bits, self.cells)
        return (
            cells.numbers(column)
            if field < self.features_at
            else self._feature(field - self.features_at, column)
        )

    def _feature(self, feature: int, column: pl.Series) -> Cells:
        """Most of the first values decide on the type. Until there are enough, each is taken as what it looks like."""
        if not self.settled(feature):
            values, unreadable = cells.numbers(column)
            text = np.zeros(len(values), np.bool_) if unreadable is None else unreadable
            if column.dtype in (pl.Categorical, pl.Enum):
                text = column.is_not_null().to_numpy()
            self.votes[feature] += np.count_nonzero(~np.isnan(values) & ~text), np.count_nonzero(text)
            if not self.settled(feature):
                return Cells(
                    np.where(text, self._categories(feature, column).values, values) if text.any() else values
                )
        numbers, others = self.votes[feature]
        read = self._categories(feature, column) if others > numbers else cells.numbers(column)
        return read if self.needs_features else Cells(read.values)

    def _categories(self, feature: int, column: pl.Series) -> Cells:
        found = cells.by_value(column, self.spellings.reader(feature))
        if self.spellings.is_full(feature):
            # Rare values may have taken the room of common ones.
            counts, note = cells.texts(column).alias("name").value_counts(), self.spellings.reader(feature)
            common = counts.filter(pl.col("count") > 1).sort("count", "name", descending=True)
            for name in common["name"][: self.spellings.most // 2]:
                note(name)
        return found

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
        for field, need in self.derived.items():
            assert need.derive is not None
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
