"""The monitor: rows in, sets out, and a verdict on coverage."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from cpmon.config import ADJUSTABLE, configure
from cpmon.engine.events import KIND, LABEL, OWN_LABEL, gather, given_labels, with_own_labels
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.records import MAX_WAITING
from cpmon.errors import CalibrationWarning, InputError
from cpmon.inputs import cells
from cpmon.inputs.columns import ID_SEPARATOR, Header, joined_id
from cpmon.inputs.rows import read_rows
from cpmon.inputs.single import UNUSUAL
from cpmon.inputs.tables import Rows
from cpmon.pipeline.audit import CELLS
from cpmon.pipeline.binding import Binding
from cpmon.pipeline.fleet import Fed
from cpmon.pipeline.results import Prediction, Receipt, identity
from cpmon.pipeline.tape import Tape
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Plugin
from cpmon.plugin.recipe import check
from cpmon.state import archive
from cpmon.watch import notes, summary

CELLS_AT_ONCE = 2**18
"""Large calls enter in steps of about this many cells."""
_NOTHING = Receipt(0, 0, {})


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
        self.config = configure({"name": name, **settings})
        self._catalogue = Catalogue(plugins)
        check(self.config, self._catalogue)
        self.binding: Binding | None = None
        self.reasons: Counter[str] = Counter()
        """How many events were reported, by reason."""
        self.serves = False
        """Whether callers have taken this monitor's sets."""
        self.clock: float | None = None
        """The present, in seconds since 1970, if the caller keeps it. Rows without a timestamp then expire by it."""
        self.tape: Tape | None = None
        self._early: list[dict[str, list[str | None]]] = []
        self._unchecked = False
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self.config.name

    def calibrate(self, rows: Rows) -> Receipt:
        """Calibrate on labelled rows that the model was not trained on, oldest first.

        Calls add up until the next prediction. After that, a call starts a new calibration, as after a retrain:
        labels of earlier predictions still count, but teach it nothing.
        """
        frame = _frame(rows, self)
        if not len(frame):
            return _NOTHING
        Header(frame.columns, self.config).require("label", "calibration rows need their outcome")
        with self._lock:
            return self.calibrate_fields(self.read(frame))

    def predict(self, rows: Rows) -> pl.DataFrame:
        """Return each row's set, with null results for a bad row. A row that has a label is labelled next."""
        frame = _frame(rows, self)
        ids = identity(frame, Header(frame.columns, self.config))
        with self._lock:
            if not len(frame) and (self.binding is None or not frame.width):
                return ids.with_columns(**dict.fromkeys(("threshold", "method", "regime")))
            answers = self._feed_rows(self.read(frame))[0]
            self.serves |= len(frame) > 0
            return self.bound.results.frame(ids, answers)

    def record(self, rows: Rows) -> Receipt:
        """Take in predictions that were served without this monitor's sets, such as those of a log."""
        frame = _frame(rows, self)
        if not len(frame):
            return _NOTHING
        with self._lock:
            outcomes = self._feed_rows(self.read(frame))[1]
            return self.bound.results.receipt(outcomes, len(frame))

    def observe(self, labels: Rows) -> Receipt:
        """Take in labels, as rows of id and label, in any order and at any delay. A null label is passed over."""
        frame = _frame(labels, self)
        if not len(frame):
            return _NOTHING
        with self._lock:
            if self.binding is None:
                return self._hold(frame)
            fields, width = self.binding.layout.read_labels(frame), self.binding.layout.width
            given = given_labels(fields)
            steps = np.array_split(given, len(given) * width // CELLS_AT_ONCE + 1)
            outcomes = [self.feed(gather(fields, step, width))[1][:, 0] for step in steps]
            return self.binding.results.receipt(np.concatenate(outcomes), len(frame))

    def predict_one(self, row: Mapping[str, Any]) -> Prediction:
        """As `predict`, for one row, with the result columns as attributes."""
        with self._lock:
            try:
                binding: Binding = self.binding  # type: ignore[assignment]
                name, event = binding.single.prediction(row)
            except UNUSUAL:
                frame = _frame([row.to_dict() if hasattr(row, "to_dict") else row], self)
                event, binding = self.read(frame)[:, 0].tolist(), self.bound
                name = identity(frame, Header(frame.columns, self.config))["id"][0]
            label = event[LABEL]
            if binding.queue.suspect:
                self._flush()
            if label != label:
                answers = binding.queue.send(self._enter, event)[0]
            else:
                answers = binding.queue.send(self._enter, event, [OWN_LABEL, *event[1:]])[0]
            self.serves = True
            return (
                binding.results.one(name, answers[0])
                if len(answers) == 1
                else binding.results.nested(name, answers)
            )

    def observe_one(self, id: Any, label: Any) -> None:
        """As `observe`, for one label. An id of several columns is a tuple."""
        with self._lock:
            try:
                event, queue = self.binding.single.label(id, label), self.binding.queue  # type: ignore[union-attr]
            except UNUSUAL:
                parts = zip(self.config.id, id if isinstance(id, tuple) else [id], strict=False)
                self.observe([{**dict(parts), self.config.label: label}])
                return
            if queue.suspect:
                self._flush()
            if event[LABEL] == event[LABEL] and (queue.put(event) or self.clock is not None):
                self._flush()

    def status(self) -> dict[str, Any]:
        """Return the summary, as a dict of JSON values."""
        with self._lock:
            if self.binding and not self.binding.queue.suspect:
                self._flush()
            ids = [[labels[name] for name in Header(labels, self.config).ids()] for labels in self._early]
            early = len({parts for columns in ids for parts in zip(*columns, strict=True)})
            return summary.summarise(self.config, self.binding, self.reasons, self.serves, early)

    def adjust(self, **settings: Any) -> None:
        """Change settings that nothing learned depends on, such as `max_pending`. Others may only be repeated."""
        with self._lock:
            config = configure(dict(self.config) | settings)
            fixed = [
                key for key, value in config if key not in ADJUSTABLE and value != getattr(self.config, key)
            ]
            if fixed:
                raise InputError(
                    f"{', '.join(fixed)} cannot change on a running monitor, "
                    f"only {', '.join(ADJUSTABLE)}; start a new one"
                )
            self._flush()
            self.config = config
            if self.binding:
                self.binding.layout.config = config
                for track in self.binding.fleet.tracks():
                    track.apply_limits()

    def rest(self) -> None:
        """Free the memory that only a busy monitor needs. Nothing else changes."""
        with self._lock:
            self._flush()
            for track in self.binding.fleet.tracks() if self.binding else ():
                track.rest()

    def save(self, path: archive.Place) -> None:
        """Write all state to a file, as arrays and JSON."""
        with self._lock:
            archive.write(path, self.export())

    @classmethod
    def load(
        cls,
        path: archive.Place,
        *,
        options: Mapping[str, Any] | None = None,
        plugins: Iterable[type[Plugin]] = (),
    ) -> "Monitor":
        """Resume a saved monitor. Code is never saved: pass again the `options` that are functions, and `plugins`."""
        return cls.resume(archive.read(path), options or {}, plugins)

    # The steps below are also how a replay drives a monitor.

    def export(self) -> dict[str, Any]:
        self._flush()
        config = dict(self.config) | {"options": archive.storable_options(self.config.options)}
        own = {"config": config, "reasons": dict(self.reasons), "serves": self.serves, "early": self._early}
        return own | {"binding": self.binding and self.binding.export()}

    @classmethod
    def resume(
        cls, saved: dict[str, Any], options: Mapping[str, Any], plugins: Iterable[type[Plugin]]
    ) -> "Monitor":
        settings = saved["config"] | {"options": archive.with_code(saved["config"]["options"], options)}
        monitor = cls(plugins=plugins, **settings)
        monitor.reasons, monitor.serves, monitor._early = (
            Counter(saved["reasons"]),
            saved["serves"],
            saved["early"],
        )
        if saved["binding"]:
            monitor.binding = Binding.resume(saved["binding"], monitor.config, monitor._catalogue)
        return monitor

    @property
    def bound(self) -> Binding:
        assert self.binding is not None
        return self.binding

    def read(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of predictions. The first rows that can be read settle the monitor's columns."""
        if self.binding is not None:
            return self.binding.layout.read(frame)
        binding = Binding.discover(frame, self.config, self._catalogue)
        fields = binding.layout.read(frame)
        self.binding, early, self._early = binding, self._early, []
        for labels in early:
            self.observe(labels)
        return fields

    def calibrate_fields(self, fields: Floats) -> Receipt:
        if not self.bound.layout.forecasts:
            return Receipt(fields.shape[1], 0, {})
        self._flush()
        self._unchecked = True
        outcomes = self.bound.fleet.calibrate(gather(fields, np.arange(fields.shape[1]), len(fields)))
        self.reasons += self.bound.results.reasons(outcomes)
        return self.bound.results.receipt(outcomes, fields.shape[1])

    def feed(self, events: Floats) -> Fed:
        self._flush()
        return self._enter(events)

    def _feed_rows(self, fields: Floats) -> tuple[list[Floats], Ints]:
        """Return each alpha's answers to these rows, and their outcomes.

        A call must fail whole, so it is taken in steps that fit the cache only where no plugin can fail.
        """
        binding, rows = self.bound, fields.shape[1]
        answers = [np.empty((rows, CELLS + binding.layout.cells)) for _ in self.config.alpha]
        outcomes, step = (
            np.empty(rows, np.int64),
            max(CELLS_AT_ONCE // len(fields) if binding.reliable else rows, 1),
        )
        for first in range(0, rows, step):
            events = with_own_labels(fields, first, min(first + step, rows))
            found, fates, _ = self.feed(events)
            outcomes[first : first + step] = fates[events[:, KIND] != OWN_LABEL, 0]
            for level, part in zip(answers, found, strict=True):
                level[first : first + step] = part
        return answers, outcomes

    def _enter(self, events: Floats) -> Fed:
        binding = self.binding
        assert binding is not None
        fed = binding.fleet.feed(events, self.clock, self.tape)
        if fed[2]:
            self.reasons += binding.results.reasons(fed[1][:, 0])
        if self._unchecked and len(fed[0][0]):
            self._unchecked = False
            if needed := max(track.shortfall() or 0 for track in binding.fleet.tracks()):
                warnings.warn(notes.too_few(needed), CalibrationWarning, stacklevel=4)
        return fed

    def _flush(self) -> None:
        """Enter the queued labels. One on which a plugin has failed twice is set aside, so that the rest go on."""
        if self.binding and (queue := self.binding.queue).count:
            if not queue.suspect:
                queue.send(self._enter)
            elif dropped := queue.sort_out(self._enter, self.binding.fleet.mend):
                self.reasons["plugin_failed"] += dropped

    def _hold(self, frame: pl.DataFrame) -> Receipt:
        """Keep labels that come before any row has shown the task."""
        header = Header(frame.columns, self.config)
        ids = cells.texts(joined_id(frame, header.ids("it joins a label to its prediction"), ID_SEPARATOR))
        given, named = (
            ~cells.is_null(cells.texts(frame[header.require("label")])),
            ids.str.strip_chars().ne_missing("") & ids.is_not_null(),
        )
        rows, unnamed, frame = len(frame), int((given & ~named).sum()), frame.filter(given & named)
        labels = {
            name: cells.texts(frame[name]).to_list() for name in frame.columns if name in header.known()
        }
        labels[self.config.label] = labels.pop(header.require("label"))
        if sum(len(each[self.config.label]) for each in self._early) + len(frame) > MAX_WAITING:
            raise InputError(
                f"more than {MAX_WAITING:,} labels came before any prediction; send predictions first"
            )
        if self._early and self._early[-1].keys() == labels.keys():
            for name, values in labels.items():
                self._early[-1][name] += values
        else:
            self._early.append(labels)
        self.reasons += Counter(no_id=unnamed)
        return Receipt(rows - unnamed, unnamed, {"no_id": unnamed} if unnamed else {})


def _frame(rows: Rows, monitor: Monitor) -> pl.DataFrame:
    frame = read_rows(
        rows, monitor.config, monitor.binding.layout.schema.available if monitor.binding else ()
    )
    if isinstance(rows, list) and len(rows) != len(frame):
        raise InputError("a row is empty; give at least a prediction or probabilities, or an id and a label")
    return frame
