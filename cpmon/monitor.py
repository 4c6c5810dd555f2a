"""The monitor: rows in, sets out, and a verdict on coverage."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from cpmon import archive, summary
from cpmon.catalogue import Catalogue
from cpmon.config import Config, validated
from cpmon.engine.admission import MAX_WAITING
from cpmon.engine.events import FAULT, KIND, LABEL, OWN_LABEL, with_own_labels
from cpmon.engine.jit import Floats, Ints
from cpmon.errors import InputError, PluginError
from cpmon.forecaster import WarmUp
from cpmon.kinds import Plugin, Schema
from cpmon.logs import cells
from cpmon.logs.classes import Classes
from cpmon.logs.columns import Header, discover
from cpmon.logs.layout import Layout
from cpmon.logs.single import UNUSUAL, SingleRows
from cpmon.logs.tables import Rows, to_frame
from cpmon.recipe import Recipe, check
from cpmon.results import Prediction, Receipt, Results
from cpmon.track import Fed, Track

QUEUE = 128
"""`observe_one` queues up to this many labels, which enter with the next call of any other kind."""


class Binding:
    """The parts of a monitor that follow from the shape of its first rows."""

    def __init__(
        self, config: Config, catalogue: Catalogue, schema: Schema, classes: Classes | None, forecasts: bool
    ) -> None:
        self.recipe = recipe = Recipe(config, catalogue, schema) if forecasts else None
        features = schema.features if recipe and recipe.uses_features() else ()
        self.layout = Layout(config, schema, classes, forecasts, recipe.needs() if recipe else (), features)
        self.single = SingleRows(self.layout)
        self.track = Track(self.layout, recipe)
        methods = [*(blend.name for blend in recipe.blends), WarmUp.method] if recipe else ["logged"]
        self.results = Results(self.layout, methods)


class Monitor:
    """Issues conformal sets for one model, joins its labels by id, and says whether coverage holds.

    Rows are a Polars or pandas frame, a dict of arrays or a list of dicts. A call of the wrong shape raises
    `InputError` and changes nothing; a bad row is set aside and counted. Threads may share a monitor.

    >>> monitor = Monitor(name="eta", alpha=0.1, method="aci")
    >>> monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    Receipt(accepted=19, rejected=0, reasons={})
    >>> monitor.predict_one({"id": "a", "prediction": 30}).upper
    48.0
    >>> monitor.observe_one("a", 41.5)
    >>> monitor.status()["coverage"]
    1.0
    """

    def __init__(self, name: str = "model", *, plugins: Iterable[type[Plugin]] = (), **settings: Any) -> None:
        """`settings` are the fields of `Config`. `plugins` are classes to know beside the installed ones."""
        given = {key: value for key, value in settings.items() if value is not None or key == "max_age_days"}
        self.config = validated(Config, {"name": name, **given})
        self._catalogue = Catalogue(plugins)
        check(self.config, self._catalogue)
        self.binding: Binding | None = None
        self.reasons: Counter[str] = Counter()
        """How many events were reported, by reason."""
        self.serves = False
        """Whether callers have taken this monitor's sets."""
        self._early: dict[str, list[Any]] = {"id": [], "label": []}
        self._queue: list[list[float]] = []
        self._suspect = False
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self.config.name

    def calibrate(self, rows: Rows) -> Receipt:
        """Calibrate on labelled rows that the model was not trained on, oldest first.

        Calls add up until the next prediction. After that, a call starts a new calibration, as after a retrain:
        labels of earlier predictions still count, but teach it nothing.
        """
        frame = to_frame(rows)
        with self._lock:
            if not len(frame):
                return Receipt(0, 0, {})
            Header(frame.columns, self.config).require("label", "calibration rows need their outcome")
            return self.calibrate_fields(self.read(frame))

    def predict(self, rows: Rows) -> pl.DataFrame:
        """Return each row's set, with null results for a bad row. A row that has a label is labelled next."""
        frame = to_frame(rows)
        with self._lock:
            ids = Header(frame.columns, self.config).role("id")
            names = frame[ids] if ids else pl.repeat(None, len(frame), dtype=pl.String, eager=True)
            if not frame.width:
                return pl.DataFrame(schema=dict.fromkeys(Prediction._fields, pl.Null))
            answers = self.feed(with_own_labels(self.read(frame))).answers
            self.serves |= len(frame) > 0
            return self._bound().results.frame(names, answers)

    def record(self, rows: Rows) -> Receipt:
        """Take in predictions that were served without this monitor's sets, such as those of a log."""
        frame = to_frame(rows)
        with self._lock:
            if not len(frame):
                return Receipt(0, 0, {})
            events = with_own_labels(self.read(frame))
            return self._receipt(events, self.feed(events).fates)

    def observe(self, labels: Rows) -> Receipt:
        """Take in labels, as rows of id and label, in any order and at any delay. A null label is passed over."""
        frame = to_frame(labels)
        with self._lock:
            if not len(frame):
                return Receipt(0, 0, {})
            if self.binding is None:
                return self._hold(frame)
            fields = self.binding.layout.read_labels(frame)
            events = with_own_labels(fields)[~np.isnan(fields[LABEL]) | (fields[FAULT] > 0)]
            receipt = self._receipt(events, self.feed(events).fates)
            return receipt._replace(accepted=len(frame) - receipt.rejected)

    def predict_one(self, row: Mapping[str, Any]) -> Prediction:
        """As `predict`, for one row, with the result columns as attributes."""
        with self._lock:
            binding = self.binding
            try:
                name, event = binding.single.prediction(row)  # type: ignore[union-attr]
            except UNUSUAL:
                return Prediction(**self.predict([row]).row(0, named=True) if row else self._refuse_empty())
            assert binding is not None
            label = event[LABEL]
            events = [event] if label != label else [event, [OWN_LABEL, *event[KIND + 1 :]]]
            answer = self._feed_queued(events).answers.tolist()[0]
            self.serves = True
            return binding.results.one(name, answer)

    def observe_one(self, id: Any, label: Any) -> None:
        """As `observe`, for one label."""
        with self._lock:
            try:
                event = self.binding.single.label(id, label)  # type: ignore[union-attr]
            except UNUSUAL:
                self.observe([{self.config.id: id, self.config.label: label}])
                return
            if event[LABEL] == event[LABEL]:
                self._queue.append(event)
                if len(self._queue) >= QUEUE:
                    self._flush()

    def status(self) -> dict[str, Any]:
        """Return the summary, as a dict of JSON values."""
        with self._lock:
            if not self._suspect:
                self._flush()
            return summary.summarise(
                self.config, self.binding, self.reasons, self.serves, len(self._early["id"])
            )

    def save(self, path: archive.Place) -> None:
        """Write all state to a file, as arrays and JSON."""
        with self._lock:
            self._flush()
            options = {key: _storable(value) for key, value in self.config.options.items()}
            tree = {
                "config": self.config.model_dump(exclude={"options"}) | {"options": options},
                "reasons": dict(self.reasons),
                "serves": self.serves,
                "early": self._early,
                "binding": None,
            }
            if binding := self.binding:
                shape = {"schema": asdict(binding.layout.schema), "forecasts": binding.layout.forecasts}
                tree["binding"] = shape | {"layout": binding.layout.export(), "track": binding.track.export()}
            archive.write(path, tree)

    @classmethod
    def load(
        cls,
        path: archive.Place,
        *,
        options: Mapping[str, Any] | None = None,
        plugins: Iterable[type[Plugin]] = (),
    ) -> "Monitor":
        """Resume a saved monitor. Code is never saved: pass again the `options` that are functions, and `plugins`."""
        tree = archive.read(path)
        settings = tree["config"]
        code = {key for key, value in settings["options"].items() if value == _CODE}
        if code != set(options or ()):
            wanted = ", ".join(f"{key!r}: ..." for key in sorted(code))
            raise InputError(
                f"load takes just the options that were functions, which is options={{{wanted}}}"
            )
        monitor = cls(plugins=plugins, **settings | {"options": settings["options"] | dict(options or {})})
        monitor.reasons, monitor.serves, monitor._early = (
            Counter(tree["reasons"]),
            tree["serves"],
            tree["early"],
        )
        if saved := tree["binding"]:
            schema = Schema(
                **{key: tuple(v) if isinstance(v, list) else v for key, v in saved["schema"].items()}
            )
            classes = saved["layout"]["classes"] and Classes(**saved["layout"]["classes"])
            monitor.binding = Binding(monitor.config, monitor._catalogue, schema, classes, saved["forecasts"])
            monitor.binding.layout.restore(saved["layout"])
            monitor.binding.track.restore(saved["track"])
        return monitor

    # The steps below are also how a replay drives a monitor.

    def read(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of predictions. The first rows that can be read settle the monitor's columns."""
        if self.binding is not None:
            return self.binding.layout.read(frame)
        classes, forecasts = discover(frame, self.config)
        features = tuple(Header(frame.columns, self.config).features())
        schema = Schema(
            classes is not None, tuple(classes.names if classes else ()), features, tuple(frame.columns)
        )
        binding = Binding(self.config, self._catalogue, schema, classes, forecasts)
        fields = binding.layout.read(frame)
        self.binding, early, self._early = binding, self._early, {"id": [], "label": []}
        self.observe({self.config.id: early["id"], self.config.label: early["label"]})
        return fields

    def calibrate_fields(self, fields: Floats) -> Receipt:
        binding = self._bound()
        if not binding.layout.forecasts:
            return Receipt(fields.shape[1], 0, {})
        self._flush()
        events = with_own_labels(fields)
        fates = binding.track.calibrate(events)
        self.reasons += binding.results.reasons(fates)
        return self._receipt(events, fates)

    def feed(self, events: Floats) -> Fed:
        self._flush()
        return self._enter(events)

    def _enter(self, events: Floats) -> Fed:
        binding = self._bound()
        fed = binding.track.feed(events)
        if fed.notable:
            self.reasons += binding.results.reasons(fed.fates)
        return fed

    def _feed_queued(self, events: list[list[float]]) -> Fed:
        """Enter the queued labels and these events as one block."""
        if self._suspect:
            self._flush()
        try:
            fed = self._enter(np.array(self._queue + events, np.float64))
        except PluginError:
            self._suspect = bool(self._queue)
            raise
        self._queue = []
        return fed

    def _flush(self) -> None:
        """Enter the queued labels. One on which a plugin has failed twice is set aside, so that the rest go on."""
        while self._suspect and self._queue:
            try:
                self._enter(np.array(self._queue[:1], np.float64))
            except PluginError:
                self._bound().track.mend()
                self.reasons["plugin_failed"] += 1
            del self._queue[0]
        self._suspect = False
        if self._queue:
            self._feed_queued([])

    def _hold(self, frame: pl.DataFrame) -> Receipt:
        """Keep labels that come before any row has shown the task."""
        header = Header(frame.columns, self.config)
        columns = {role: cells.texts(frame[header.require(role)]).to_list() for role in self._early}
        if len(self._early["id"]) + len(frame) > MAX_WAITING:
            raise InputError(
                f"more than {MAX_WAITING:,} labels came before any prediction; send predictions first"
            )
        for role, values in columns.items():
            self._early[role] += values
        return Receipt(len(frame), 0, {})

    def _receipt(self, events: Floats, fates: Ints) -> Receipt:
        rows = events[:, KIND] != OWN_LABEL
        reasons = summary.rejections(self._bound().results.reasons(fates[rows]))
        rejected = sum(reasons.values())
        return Receipt(int(rows.sum()) - rejected, rejected, reasons)

    def _bound(self) -> Binding:
        assert self.binding is not None
        return self.binding

    def _refuse_empty(self) -> dict[str, Any]:
        raise InputError("the row is empty; give at least the model's output")


_CODE = {"$code": True}


def _storable(option: Any) -> Any:
    """Return an option as JSON values and arrays, or a mark where it holds code."""
    if isinstance(option, pl.DataFrame):
        option = option.to_dict(as_series=False)
    if isinstance(option, Mapping):
        items = {key: _storable(item) for key, item in option.items()}
        return _CODE if any(item is _CODE for item in items.values()) else items
    if isinstance(option, list | tuple | range):
        values = [_storable(item) for item in option]
        return _CODE if any(item is _CODE for item in values) else values
    if isinstance(option, np.ndarray):
        return _storable(option.tolist())
    return option if option is None or isinstance(option, str | int | float | np.generic) else _CODE
