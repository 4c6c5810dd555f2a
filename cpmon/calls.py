"""The frame of every call: it takes the lock, and sends events through the `Flow` within one `Transaction`."""

import inspect
import math
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np

from cpmon.config import Config
from cpmon.engine.events import KIND, OWN_LABEL, with_own_labels
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.state import Stateful
from cpmon.errors import CalibrationWarning, PluginError, Result
from cpmon.flow import Flow
from cpmon.pipeline import queue
from cpmon.pipeline.answer_log import AnswerLog
from cpmon.pipeline.transaction import Transaction
from cpmon.watch import notes

CELLS_AT_ONCE = 2**18
"""Large calls enter in steps of about this many cells, which fit the processor's cache."""
SINGLE = queue.LENGTH + 2
"""The most events that a call with a single row enters."""


class Calls(Stateful):
    """The base of `Runtime`: what any call needs, whatever its rows are."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.flow: Flow | None = None
        self.reasons: dict[str, int] = {}
        """How many events were reported, by reason."""
        self._serves = False
        self.clock = math.nan
        """The present, in seconds since 1970, if the caller keeps it. Rows without a timestamp then expire by it."""
        self.answer_log: AnswerLog | None = None
        self.lock, self._transaction = threading.RLock(), Transaction()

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
        self._call(SINGLE, lambda: None)
        return self.flow

    def _flush(self, sets_aside: bool = True) -> None:
        """Enter the queued labels. If that has failed before, they go one by one, and one that fails is set aside."""
        self._transaction.recover()
        if not (flow := self.flow) or not (waiting := flow.queue).count:
            return
        if waiting.suspect or flow.room < SINGLE:
            flow.tidy(SINGLE)
        if not (waiting.suspect and sets_aside):
            self._atomically(lambda: self._enter_queue(flow))
        while waiting.count:
            try:
                self._atomically(lambda: self._enter(waiting.pop(self._transaction)))
            except PluginError:
                self._atomically(
                    lambda: self._count(Counter(plugin_failed=len(waiting.pop(self._transaction))))
                )
            flow.tidy(SINGLE)

    # Entering events

    def _step(self) -> int:
        return max(CELLS_AT_ONCE // self.started.layout.width, 1)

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
        if self.answer_log:
            self.answer_log.prepare(flow.ledger)
        answered, notable = flow.enter(events, self.clock)
        self._after_entering(events, answered, notable)
        records, outcomes = flow.admitted.records[:answered], flow.admitted.outcomes[: len(events)]
        return flow.ledger.answers.values.take(records, axis=0), outcomes

    def _enter_queue(self, flow: Flow, *more: list[float]) -> None:
        """Enter the waiting labels, and then these events."""
        events = flow.queue.empty(self._transaction, more)
        if self.answer_log:
            self.answer_log.prepare(flow.ledger)
        answered, notable = flow.enter(events, self.clock)
        calibrator = flow.router.calibrator
        if notable or calibrator.started or calibrator.refused or self.answer_log:
            self._after_entering(events, answered, notable)

    def _after_entering(self, events: Floats, answered: int, notable: int) -> None:
        flow = self.started
        outcomes, records = flow.admitted.outcomes[: len(events)], flow.admitted.records[:answered]
        if notable:
            self._count(flow.results.reasons(outcomes))
        if self.answer_log:
            self.answer_log.take(events, outcomes, records, flow.ledger)
        self._warn_of_calibrations()

    def _warn_of_calibrations(self) -> None:
        calibrator = self.started.router.calibrator
        refusals, calibrator.refused = calibrator.refused, []
        if needed := calibrator.shortfall():
            warn(notes.too_few(needed))
        if refusals:
            warn(refusals[0])

    def _start_serving(self) -> None:
        if self.flow:
            self.flow.show_watchers()  # the rows so far were not served
        self._transaction.set(self, "serves", True)

    def _count(self, reasons: Counter[str]) -> None:
        self._transaction.set(self, "reasons", dict(Counter(self.reasons) + reasons))


def warn(message: str) -> None:
    """Issue a `CalibrationWarning` that points to the user's own line."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    level = next((level for level, name in enumerate(modules, 1) if not name.startswith("cpmon.")), 1)
    warnings.warn(message, CalibrationWarning, stacklevel=level)
