"""The one way into a monitor. `Monitor`, replays, the service and Spark all make their calls here.

A call takes the lock, reads its rows into events, and sends them through the `Flow` within one `Transaction`.
"""

import contextlib
import inspect
import math
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import polars as pl

from cpmon.config import ADJUSTABLE, configure
from cpmon.engine.events import KIND, LABEL, OWN_LABEL, gather, given_labels, with_own_labels
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.records import MAX_WAITING
from cpmon.engine.state import Stateful
from cpmon.errors import CalibrationWarning, InputError, PluginError, Result
from cpmon.flow import Flow
from cpmon.inputs import early
from cpmon.inputs.columns import Header, discover
from cpmon.inputs.rows import read_rows
from cpmon.inputs.single import UNUSUAL
from cpmon.inputs.tables import Rows, to_frame
from cpmon.pipeline import queue
from cpmon.pipeline.answer_log import AnswerLog
from cpmon.pipeline.results import Prediction, Receipt, identity
from cpmon.pipeline.transaction import Transaction
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Plugin, Schema
from cpmon.plugin.recipe import check
from cpmon.state import archive
from cpmon.watch import notes
from cpmon.watch.summary import Summary, summarise

CELLS_AT_ONCE = 2**18
"""Large calls enter in steps of about this many cells, which fit the processor's cache."""
_EVENTS_AT_ONCE = 2**14
_SINGLE = queue.LENGTH + 2
_NOTHING = Receipt(0, 0, {})


class Runtime(Stateful):
    """All of one monitor. Any thread may call it."""

    state = {"reasons": "reasons", "serves": "serves", "early": "_early"}

    def __init__(self, plugins: Iterable[type[Plugin]] = (), **settings: Any) -> None:
        self.config, self._catalogue = configure(settings), Catalogue(plugins)
        check(self.config, self._catalogue)
        self.flow: Flow | None = None
        self.reasons: dict[str, int] = {}
        """How many events were reported, by reason."""
        self._serves = False
        self.clock = math.nan
        """The present, in seconds since 1970, if the caller keeps it. Rows without a timestamp then expire by it."""
        self.answer_log: AnswerLog | None = None
        self.lock, self._transaction = threading.RLock(), Transaction()
        self._early: list[early.Columns] = []
        self._early_rows = 0

    @property
    def started(self) -> Flow:
        assert self.flow is not None
        return self.flow

    @property
    def serves(self) -> bool:
        """Whether callers have taken this monitor's sets."""
        return self._serves

    @serves.setter
    def serves(self, serves: bool) -> None:
        self._serves = serves
        if self.flow:
            self.flow.serves = serves

    # Calls with rows, as `Monitor` documents them

    def calibrate(self, rows: Rows) -> Receipt:
        if not len(frame := self._frame(rows)):
            return _NOTHING
        Header(frame.columns, self.config).require("label", "calibration rows need their outcome")
        return self._call(0, lambda: self._calibrate(self._read(frame)))

    def predict(self, rows: Rows) -> pl.DataFrame:
        frame = self._frame(rows)
        ids = identity(frame, Header(frame.columns, self.config))
        if not len(frame) and (self.flow is None or not frame.width):
            return ids.with_columns(**dict.fromkeys(("threshold", "method", "regime")))

        def predict() -> pl.DataFrame:
            fields = self._read(frame)
            if len(frame) and not self._serves:
                self._start_serving()
            answers = self._enter_rows(fields)[0]
            return self.started.results.frame(ids, answers)

        return self._call(2 * len(frame), predict)

    def record(self, rows: Rows) -> Receipt:
        def record() -> Receipt:
            outcomes = self._enter_rows(self._read(frame))[1]
            return self.started.results.receipt(outcomes, len(frame))

        return self._call(2 * len(frame), record) if len(frame := self._frame(rows)) else _NOTHING

    def observe(self, labels: Rows) -> Receipt:
        frame = self._frame(labels)
        return self._call(len(frame), lambda: self._observe(frame)) if len(frame) else _NOTHING

    def predict_one(self, row: Mapping[str, Any]) -> Prediction:
        with self.lock:
            transaction, flow = self._transaction, self.flow
            if flow is None or transaction.open or flow.room < _SINGLE or flow.queue.suspect:
                flow = self._ready_for_one()
            try:
                name, event = flow.single.prediction(row)  # type: ignore[union-attr]
            except UNUSUAL:
                return self._predict_unusual(row)
            assert flow is not None
            transaction.begin()
            result = self._predict_one(flow, name, event)
            transaction.commit()
            return result

    def observe_one(self, id: Any, label: Any) -> None:
        with self.lock:
            flow = self.flow
            if (
                flow is None
                or self._transaction.open
                or flow.queue.suspect
                or flow.queue.count == queue.LENGTH
            ):
                flow = self._ready_for_one()
            try:
                event = flow.single.label(id, label)  # type: ignore[union-attr]
            except UNUSUAL:
                parts = zip(self.config.id, id if isinstance(id, tuple) else [id], strict=False)
                self.observe([{**dict(parts), self.config.label: label}])
                return
            if flow and event[LABEL] == event[LABEL]:
                if self.clock == self.clock:
                    self._feed(np.array([event]))
                else:
                    flow.queue.put(event)

    # Calls with fields and events, for replays, which put them in order themselves

    def read(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of predictions. The first rows that can be read settle the monitor's columns."""
        return self._call(0, lambda: self._read(frame))

    def read_labels(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of the labels that are not null."""
        return self._call(0, lambda: self._read_labels(frame))

    def calibrate_fields(self, fields: Floats) -> Receipt:
        return self._call(0, lambda: self._calibrate(fields))

    def feed(self, fields: Floats, order: Ints, progress: Callable[[int], None] = lambda _: None) -> Floats:
        """Enter the rows of `fields` in this order, where ~i is row i's own label. Returns the predictions' answers.

        Each step is a call of its own, after which `progress` is told how many predictions it had.
        """
        flow, step = self.started, min(_EVENTS_AT_ONCE, 8 * self._step())
        answers = [flow.ledger.answers.values[:0]]
        for first in range(0, len(order), step):
            answers.append(self._feed(gather(fields, order[first : first + step], flow.layout.width)))
            progress(len(answers[-1]))
        return np.concatenate(answers)

    def _feed(self, events: Floats) -> Floats:
        return self._call(len(events), lambda: self._enter(events)[0], whole=True)

    def count_rejected(self, reasons: Mapping[str, int]) -> None:
        """Count rows that were set aside before they could be read."""
        self._call(0, lambda: self._count(Counter(reasons)))

    # Other calls

    def summary(self) -> Summary:
        with self.lock:
            self._transaction.recover()
            if flow := self.flow:
                # A plugin that still fails must not hide the counts, and a look must not cost a label.
                with contextlib.suppress(PluginError):
                    self._flush(sets_aside=False)
                self._atomically(lambda: flow.review(self.serves, self.clock))
                with contextlib.suppress(PluginError):
                    flow.tidy()
                self._transaction.recover()
            waiting = early.distinct(self._early, self.config)
            return summarise(self.config, flow, Counter(self.reasons), self.serves, waiting)

    def adjust(self, settings: Mapping[str, Any]) -> None:
        def adjust() -> None:
            config = configure(dict(self.config) | dict(settings))
            if fixed := [
                key for key, value in config if key not in ADJUSTABLE and value != getattr(self.config, key)
            ]:
                raise InputError(
                    f"{', '.join(fixed)} cannot change on a running monitor, only {', '.join(ADJUSTABLE)}; "
                    "start a new one"
                )
            self._transaction.set(self, "config", config)
            if self.flow:
                self._transaction.undo.append((self.flow.apply_limits,))
                self._transaction.set(self.flow.layout, "config", config)
                self.flow.apply_limits()

        self._call(0, adjust)

    def rest(self) -> None:
        """Free the memory that only a busy monitor needs. Nothing else changes."""
        with self.lock:
            self._flush()
            if self.flow:
                self.flow.rest()

    def export(self) -> dict[str, Any]:
        """Return all state. Its arrays are the live ones, so hold the lock until they are written."""
        with self.lock:
            self._flush()
            if self.flow:
                self.flow.tidy()
            config = dict(self.config) | {"options": archive.storable_options(self.config.options)}
            return super().export() | {"config": config, "flow": self.flow and self.flow.export()}

    def save(self, place: archive.Place) -> None:
        with self.lock:
            archive.write(place, self.export())

    @classmethod
    def resume(
        cls, saved: dict[str, Any], options: Mapping[str, Any], plugins: Iterable[type[Plugin]]
    ) -> Self:
        runtime = cls(
            plugins, **saved["config"] | {"options": archive.with_code(saved["config"]["options"], options)}
        )
        runtime.restore(saved)
        runtime._early_rows = sum(len(each[runtime.config.label]) for each in runtime._early)
        if saved["flow"]:
            runtime.flow = Flow.resume(
                saved["flow"], runtime.config, runtime._catalogue, runtime._transaction
            )
            runtime.flow.serves = runtime.serves
        return runtime

    # The frame of a call

    def _call(self, events: int, action: Callable[[], Result], whole: bool = False) -> Result:
        """Run an action that may enter so many events, in steps unless `whole`, after the labels in the queue."""
        with self.lock:
            self._flush()
            if self.flow:
                first_step = events if whole else min(events, 2 * self._step())
                if first_step > self.flow.room:
                    self.flow.tidy(max(first_step, 1))
            return self._atomically(action)

    def _atomically(self, action: Callable[[], Result]) -> Result:
        transaction = self._transaction
        transaction.begin()
        try:
            result = action()
            if transaction.unrepeatable:
                self.started.catch_up()
            transaction.commit()
        finally:
            transaction.recover()
        return result

    def _ready_for_one(self) -> Flow | None:
        self._call(_SINGLE, lambda: None)
        return self.flow

    def _flush(self, sets_aside: bool = True) -> None:
        """Enter the queued labels. If that has failed before, they go one by one, and one that fails is set aside."""
        self._transaction.recover()
        if not (flow := self.flow) or not (waiting := flow.queue).count:
            return
        if waiting.suspect or flow.room < _SINGLE:
            flow.tidy(_SINGLE)
        if not (waiting.suspect and sets_aside):
            self._atomically(lambda: self._enter_queue(flow))
        while waiting.count:
            try:
                self._atomically(lambda: self._enter(waiting.pop(self._transaction)))
            except PluginError:
                self._atomically(
                    lambda: self._count(Counter(plugin_failed=len(waiting.pop(self._transaction))))
                )
            flow.tidy(_SINGLE)

    # The steps of a call

    def _frame(self, rows: Rows) -> pl.DataFrame:
        if self.answer_log and not self.answer_log.maps_columns:
            return to_frame(rows)
        frame = read_rows(rows, self.config, flow.layout.schema.available if (flow := self.flow) else ())
        if isinstance(rows, list) and len(rows) != len(frame):
            raise InputError(
                "a row is empty; give at least a prediction or probabilities, or an id and a label"
            )
        return frame

    def _step(self) -> int:
        return max(CELLS_AT_ONCE // self.started.layout.width, 1)

    def _read(self, frame: pl.DataFrame) -> Floats:
        if first := self.flow is None:
            classes, forecasts = discover(frame, self.config)
            features = tuple(Header(frame.columns, self.config).features())
            schema = Schema(
                bool(classes), tuple(classes.names if classes else ()), features, tuple(frame.columns)
            )
            flow = Flow(self.config, self._catalogue, self._transaction, schema, classes, forecasts)
            flow.serves = self.serves
            self._transaction.set(self, "flow", flow)
            flow.start()
        fields = self._read_with(self.started.layout.read, frame)
        if first:
            for labels in early.frames(self._early):
                self._observe(labels)
            self._transaction.set(self, "_early", [])
        return fields

    def _read_labels(self, frame: pl.DataFrame) -> Floats:
        fields = self._read_with(self.started.layout.read_labels, frame)
        return fields if len(given := given_labels(fields)) == len(frame) else fields.take(given, axis=1)

    def _read_with(self, reader: Callable[[pl.DataFrame], Floats], frame: pl.DataFrame) -> Floats:
        flow = self.started
        self._transaction.undo.append((flow.layout.checkpoint(),))
        fields = reader(frame)
        flow.ledger.expect_groups(len(flow.layout.groups.names))
        return fields

    def _calibrate(self, fields: Floats) -> Receipt:
        flow, rows = self.started, fields.shape[1]
        if not flow.layout.forecasts:
            return Receipt(rows, 0, {})
        outcomes = flow.calibrate(gather(fields, np.arange(rows), len(fields)))
        self._count(flow.results.reasons(outcomes))
        return flow.results.receipt(outcomes, rows)

    def _observe(self, frame: pl.DataFrame) -> Receipt:
        if self.flow is None:
            return self._keep_early(frame)
        fields, step, outcomes = self._read_labels(frame), self._step(), [np.zeros(0, np.int64)]
        for first in range(0, fields.shape[1], step):
            places = np.arange(first, min(first + step, fields.shape[1]))
            outcomes.append(self._enter(gather(fields, places, self.flow.layout.width))[1].copy())
        return self.flow.results.receipt(np.concatenate(outcomes), len(frame))

    def _keep_early(self, frame: pl.DataFrame) -> Receipt:
        labels, unnamed = early.as_columns(frame, self.config)
        self._transaction.set(self, "_early_rows", self._early_rows + len(labels[self.config.label]))
        if self._early_rows > MAX_WAITING:
            raise InputError(
                f"more than {MAX_WAITING:,} labels came before any prediction; send predictions first"
            )
        self._transaction.append(self._early, labels)
        self._count(reasons := +Counter(no_id=unnamed))
        return Receipt(len(frame) - unnamed, unnamed, dict(reasons))

    def _enter_rows(self, fields: Floats) -> tuple[Floats, Ints]:
        """Return the answers to these rows, and their outcomes. A row that has a label is labelled next."""
        rows, log = fields.shape[1], self.answer_log
        step = (log and log.step(self.started.layout, rows)) or self._step()
        answers = np.empty((rows, self.started.ledger.answers.values.shape[1]))
        outcomes = np.empty(rows, np.int64)
        for first in range(0, rows, step):
            events = with_own_labels(fields, first, min(first + step, rows))
            answers[first : first + step], found = self._enter(events)
            outcomes[first : first + step] = found[events[:, KIND] != OWN_LABEL]
        return answers, outcomes

    def _enter(self, events: Floats) -> tuple[Floats, Ints]:
        """Return the answers to the predictions among the events, and every event's outcome until the next call."""
        flow = self.started
        if len(events) > flow.room:
            flow.make_room(len(events))
        answered, notable = flow.enter(events, self.clock)
        self._after_entering(events, answered, notable)
        records, outcomes = flow.admitted.records[:answered], flow.admitted.outcomes[: len(events)]
        return flow.ledger.answers.values.take(records, axis=0), outcomes

    def _enter_queue(self, flow: Flow, *more: list[float]) -> None:
        """Enter the waiting labels, and then these events."""
        events = flow.queue.empty(self._transaction, more)
        answered, notable = flow.enter(events, self.clock)
        if notable or flow.router.calibrated or self.answer_log:
            self._after_entering(events, answered, notable)

    def _after_entering(self, events: Floats, answered: int, notable: int) -> None:
        flow = self.started
        outcomes, records = flow.admitted.outcomes[: len(events)], flow.admitted.records[:answered]
        if notable:
            self._count(flow.results.reasons(outcomes))
        if self.answer_log:
            self.answer_log.take(events, outcomes, records, flow.ledger)
        if needed := flow.router.shortfall():
            warnings.warn(notes.too_few(needed), CalibrationWarning, stacklevel=_callers_level())

    def _predict_one(self, flow: Flow, name: Any, event: list[float]) -> Prediction:
        if not self._serves:
            self._start_serving()
        if event[LABEL] != event[LABEL]:
            self._enter_queue(flow, event)
        else:
            self._enter_queue(flow, event, [OWN_LABEL, *event[1:]])
        return flow.results.one(name, flow.ledger.answers.values[flow.admitted.records.item(0)])

    def _predict_unusual(self, row: Any) -> Prediction:
        frame = self._frame([row.to_dict() if hasattr(row, "to_dict") else row])

        def predict() -> Prediction:
            event = self._read(frame)[:, 0].tolist()
            if self.started.room < _SINGLE:
                self.started.make_room(_SINGLE)
            return self._predict_one(
                self.started, identity(frame, Header(frame.columns, self.config))["id"][0], event
            )

        return self._call(_SINGLE, predict)

    def _start_serving(self) -> None:
        self._transaction.set(self, "serves", True)

    def _count(self, reasons: Counter[str]) -> None:
        self._transaction.set(self, "reasons", dict(Counter(self.reasons) + reasons))


def _callers_level() -> int:
    """Return the `stacklevel` at which a warning points to the user's own line."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next((level for level, name in enumerate(modules) if not name.startswith("cpmon.")), 1)
