"""The one way into a monitor. `Monitor`, replays, the service and Spark all make their calls here.

A call reads its rows into events here, and `Calls` sends them through the `Flow`.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import polars as pl

from cpmon.calls import SINGLE, Calls, warn
from cpmon.config import ADJUSTABLE, configure
from cpmon.engine.events import KEY, LABEL, OWN_LABEL, gather, given_labels
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.records import MAX_WAITING
from cpmon.errors import InputError, PluginError
from cpmon.flow import Flow
from cpmon.inputs import early
from cpmon.inputs.columns import Header
from cpmon.inputs.rows import read_rows
from cpmon.inputs.single import UNUSUAL
from cpmon.inputs.tables import Rows, as_text, to_frame
from cpmon.inputs.task import discover
from cpmon.inputs.vocabulary import LONGEST_NAME
from cpmon.pipeline import pieces, queue
from cpmon.pipeline.calibrator import Recalibration, check_usable
from cpmon.pipeline.results import Prediction, Receipt, identity, ids_of
from cpmon.pipeline.router import unknown_version
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Plugin, Schema
from cpmon.plugin.recipe import check
from cpmon.state import archive
from cpmon.watch.summary import Summary, summarise

_EVENTS_AT_ONCE = 2**14
_NOTHING = Receipt(0, 0, {})


class Runtime(Calls):
    """All of one monitor. Any thread may call it."""

    state = {"reasons": "reasons", "serves": "serves", "early": "_early"}

    def __init__(self, plugins: Iterable[type[Plugin]] = (), **settings: Any) -> None:
        super().__init__(configure(settings))
        self._catalogue = Catalogue(plugins)
        check(self.config, self._catalogue)
        self._early: list[early.Columns] = []
        self._early_rows = 0

    # Calls with rows, as `Monitor` documents them

    def calibrate(self, rows: Rows, piece: pieces.Piece | None = None) -> Receipt:
        piece = None if piece is None else pieces.checked(piece)
        if not len(frame := self._frame(rows)):
            if piece:
                raise InputError(f"piece {piece[0]} of {piece[1]} has no rows")
            return _NOTHING
        (header := Header(frame.columns, self.config)).require("label", "calibration rows need their outcome")

        def calibrate() -> Receipt:
            receipt = self._calibrate(fields := self._read(frame), piece)
            # Release 0.1.0 took such a call, so its journal may hold one.
            if self.answer_log is None or self.answer_log.maps_columns:
                check_usable(receipt, lambda: self.started.layout.advice(fields, header))
            return receipt

        return self._call(0, calibrate)

    def predict(self, rows: Rows) -> pl.DataFrame:
        frame = self._frame(rows)
        ids = identity(frame, Header(frame.columns, self.config))
        if not len(frame) and (self.flow is None or not frame.width):
            return ids.with_columns(**dict.fromkeys(("threshold", "method", "regime")))

        def predict() -> pl.DataFrame:
            self._note_ids(fields := self._read(frame), frame)
            if len(frame) and not self._serves:
                self._start_serving()
            answers = self._enter_rows(fields)[0]
            return self.started.results.frame(ids, answers)

        return self._call(2 * len(frame), predict)

    def record(self, rows: Rows) -> Receipt:
        def record() -> Receipt:
            self._note_ids(fields := self._read(frame), frame)
            outcomes = self._enter_rows(fields)[1]
            return self.started.results.receipt(outcomes, len(frame))

        return self._call(2 * len(frame), record) if len(frame := self._frame(rows)) else _NOTHING

    def observe(self, labels: Rows) -> Receipt:
        frame = self._frame(labels)
        return self._call(len(frame), lambda: self._observe(frame)) if len(frame) else _NOTHING

    def predict_one(self, row: Mapping[str, Any]) -> Prediction:
        with self.lock:
            transaction, flow = self._transaction, self.flow
            if flow is None or transaction.open or flow.room < SINGLE or flow.queue.suspect:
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
                flow.ids.new.loose[event[KEY]] = id
                if self.clock == self.clock:
                    self._feed(np.array([event]))
                else:
                    flow.queue.put(event)

    # Calls with fields and events, for replays, which put them in order themselves

    def read(self, frame: pl.DataFrame) -> Floats:
        """Return the fields of predictions. The first rows that can be read settle the monitor's columns."""
        return self._call(0, lambda: self._read(frame))

    def read_labels(self, frame: pl.DataFrame) -> tuple[Floats, pl.Series]:
        """Return the fields of the labels that are not null, and their ids."""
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

    def retire(self, version: Any) -> None:
        name = None if (text := as_text(version)) is None else text.strip()[:LONGEST_NAME]
        if self.flow is None:
            raise unknown_version(name, [])
        self._call(0, lambda: self.started.retire(name))

    def recalibrate(self, last: int | None = None) -> Recalibration:
        if last is not None and (
            isinstance(last, bool) or not isinstance(last, int | np.integer) or last < 1
        ):
            raise InputError(f"last must be a whole number of rows, 1 or more, but it is {last!r}")

        def recalibrate() -> Recalibration:
            if self.flow and not self.flow.layout.forecasts:
                raise InputError(
                    "this monitor only audits the sets that the model serves, and has no calibration"
                )
            if not (self.flow and self.flow.router.serving()):
                raise InputError(
                    "no version is serving, so there is none to recalibrate; send predictions first"
                )
            result = self.flow.recalibrate(last and int(last))
            self._warn_of_calibrations()
            if result.too_few:
                warn(result.notes()[-1])
            return result

        return self._call(0, recalibrate)

    def review(self) -> None:
        """Let the observers judge all that they have seen, as of `clock`. That may open and close incidents."""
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

    def summary(self, review: bool = True) -> Summary:
        """Without a `review`, the figures are those of the last review or `rest`."""
        with self.lock:
            if review:
                self.review()
            waiting = early.distinct(self._early, self.config)
            summary = summarise(self.config, self.flow, Counter(self.reasons), self.serves, waiting)
            summary["notes"] += self.flow.router.notes() if self.flow else []
            return summary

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
                config.check_served(self.flow.layout.forecasts)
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

    def _read(self, frame: pl.DataFrame) -> Floats:
        if first := self.flow is None:
            classes, forecasts = discover(frame, self.config)
            self.config.check_served(forecasts)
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

    def _read_labels(self, frame: pl.DataFrame) -> tuple[Floats, pl.Series]:
        fields = self._read_with(self.started.layout.read_labels, frame)
        ids, given = ids_of(frame, Header(frame.columns, self.config)), given_labels(fields)
        return (fields, ids) if len(given) == len(frame) else (fields.take(given, axis=1), ids[given])

    def _note_ids(self, fields: Floats, frame: pl.DataFrame) -> None:
        self.started.ids.new.add(fields[KEY], ids_of(frame, Header(frame.columns, self.config)))

    def _read_with(self, reader: Callable[[pl.DataFrame], Floats], frame: pl.DataFrame) -> Floats:
        flow = self.started
        self._transaction.undo.append((flow.layout.checkpoint(),))
        fields = reader(frame)
        flow.ledger.expect_groups(len(flow.layout.groups.names))
        return fields

    def _calibrate(self, fields: Floats, piece: pieces.Piece | None = None) -> Receipt:
        flow, rows = self.started, fields.shape[1]
        if not flow.layout.forecasts:
            return Receipt(rows, 0, {})
        outcomes = flow.calibrate(gather(fields, np.arange(rows), len(fields)), piece)
        self._count(flow.results.reasons(outcomes))
        return flow.results.receipt(outcomes, rows)

    def _observe(self, frame: pl.DataFrame) -> Receipt:
        if self.flow is None:
            return self._keep_early(frame)
        (fields, ids), step, outcomes = self._read_labels(frame), self._step(), [np.zeros(0, np.int64)]
        self.flow.ids.new.add(fields[KEY], ids)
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

    def _predict_one(self, flow: Flow, name: Any, event: list[float]) -> Prediction:
        if not self._serves:
            self._start_serving()
        flow.ids.new.loose[event[KEY]] = name
        if flow.single.fresh:
            self._transaction.undo.append((flow.layout.spellings.checkpoint(),))
            flow.single.note_fresh()
        if event[LABEL] != event[LABEL]:
            self._enter_queue(flow, event)
        else:
            self._enter_queue(flow, event, [OWN_LABEL, *event[1:]])
        return flow.results.one(name, flow.ledger.answers.values[flow.admitted.records.item(0)])

    def _predict_unusual(self, row: Any) -> Prediction:
        frame = self._frame([row.to_dict() if hasattr(row, "to_dict") else row])

        def predict() -> Prediction:
            event = self._read(frame)[:, 0].tolist()
            if self.started.room < SINGLE:
                self.started.make_room(SINGLE)
            return self._predict_one(
                self.started, identity(frame, Header(frame.columns, self.config))["id"][0], event
            )

        return self._call(SINGLE, predict)
